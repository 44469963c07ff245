"""The images and sounds of the running prompts: their rotary positions, and their features once a step needs them."""

from collections import OrderedDict
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ascend_ray.backends.operands import Batch, MediaInputs
from ascend_ray.models.model import MediaEncoder
from ascend_ray.protocol.requests import MAX_ITEM_TOKENS, Media
from ascend_ray.protocol.steps import NewRequest
from ascend_ray.rank.step.batch import RunningStep
from ascend_ray.rank.step.feature import Feature, RankContext
from ascend_ray.rank.step.request_table import Ints


class MediaEncoding(Feature):
    def __init__(self, context: RankContext, model: MediaEncoder) -> None:
        self._model, self._encodes = model, context.mesh.is_first_stage
        self._shifts = context.requests.position_shifts = np.zeros_like(context.requests.length)
        self._prompts: dict[int, tuple[list[Media], Ints]] = {}  # by request index, with [3, tokens] positions
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self._most_kept = 2 * min(len(model.cos_sin), MAX_ITEM_TOKENS)

    def remove(self, req_index: int) -> None:
        del self._prompts[req_index]
        self._shifts[req_index] = 0

    def add(self, request: NewRequest) -> bool:
        if not request.media:
            return False
        positions, shift = np.tile(np.arange(len(request.token_ids), dtype=np.int32), (3, 1)), 0
        for item in request.media:
            offsets = _offsets(item)
            for start in item.starts:
                stop = start + offsets.shape[1]
                positions[:, start:stop] = start + shift + offsets
                positions[:, stop:] += (gain := int(offsets.max()) + 1 - offsets.shape[1])
                shift += gain
        self._shifts[request.req_index], self._prompts[request.req_index] = shift, (request.media, positions)
        return True

    def before_forward(self, run: RunningStep) -> None:
        if run.step.reads_media:
            run.batch.add_media = self._add_media

    def _add_media(self, batch: Batch, owners: Ints, places: Ints) -> Batch:
        table, device = self._model.cos_sin, self._model.backend.device
        if not len(owners):
            return batch
        positions, rows, features = np.tile(places + self._shifts[owners], (3, 1)), [], []
        for req_index in sorted(self._prompts.keys() & set(owners.tolist())):
            media, known = self._prompts[req_index]
            [own] = ((owners == req_index) & (places < known.shape[1])).nonzero()
            positions[:, own] = known[:, places[own]]
            for item in media if self._encodes else ():
                length = _offsets(item).shape[1]
                for run, start in enumerate(item.starts):
                    if len(inside := own[(start <= places[own]) & (places[own] < start + length)]):
                        first = run * length + int(places[inside[0]]) - start
                        rows.append(inside)
                        features.append(self._encode(item)[first : first + len(inside)].clone())
        index = torch.from_numpy(positions.clip(0, len(table) - 1))[self._model.axes].T.long().contiguous()
        chosen = torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *rows])).to(device)
        inputs = MediaInputs(table.gather(0, index.to(device)), chosen, torch.cat(features) if features else None)
        return replace(batch, positions=torch.arange(len(owners), dtype=torch.int32).to(device), media=inputs)

    def _encode(self, item: Media) -> Tensor:
        if (features := self._features.pop(item.key, None)) is None:
            features = self._model.encode(item)
        while sum(map(len, self._features.values())) > self._most_kept - len(features) and self._features:
            self._features.popitem(last=False)
        self._features[item.key] = features
        return features


def _offsets(item: Media) -> Ints:
    return np.frombuffer(item.offsets, np.int32).reshape(3, -1)
