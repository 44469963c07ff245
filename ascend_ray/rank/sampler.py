"""Chooses each sequence's next token, and reports log-probabilities."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from ascend_ray.backends.base import NOT_FINITE, Backend
from ascend_ray.backends.operands import SamplingBatch, Staging
from ascend_ray.messages import Seating, TokenScore
from ascend_ray.rank.batch import Ints
from ascend_ray.rank.logit_edits import LogitEdits, apply_edits
from ascend_ray.rank.split_vocabulary import SplitVocabulary, contenders_needed

_FLOAT_FIELDS, _SEAT_FIELDS = 3, 6  # of SamplingBatch, in its order; the positions come last
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Sampler:
    def __init__(self, backend: Backend, vocabulary: SplitVocabulary, max_sequences: int) -> None:
        self._vocabulary = vocabulary
        self._contenders = np.zeros(max_sequences, np.int32)
        self._by_seat = np.zeros((_SEAT_FIELDS, max_sequences), np.int32)
        self._staging = Staging((_SEAT_FIELDS + 1) * max_sequences, backend.device)
        self._by_row = self._staging.host.reshape(-1, max_sequences)
        self._views: dict[int, SamplingBatch] = {}
        self._edits: dict[int, LogitEdits] = {}
        self._alternatives: dict[int, int] = {}  # for the seats that want log-probabilities

    def take_seat(self, seating: Seating) -> None:
        seat, sampling = seating.seat, seating.sampling
        seeds = hashlib.blake2b(f"{sampling.seed}/{seating.choice}".encode(), digest_size=8).digest()
        self._by_seat.view(np.float32)[:_FLOAT_FIELDS, seat] = sampling.temperature, sampling.top_p, sampling.min_p
        self._by_seat[_FLOAT_FIELDS:, seat] = sampling.top_k, *np.frombuffer(seeds, "<i4")
        self._contenders[seat] = contenders_needed(sampling)
        self._edits.pop(seat, None)
        self._alternatives.pop(seat, None)
        if LogitEdits.needed_by(sampling):
            self._edits[seat] = LogitEdits(seating)
        if sampling.logprobs is not None:
            self._alternatives[seat] = sampling.logprobs

    def sample(self, logits: Tensor, seats: Ints, positions: Ints) -> tuple[list[int], dict[int, TokenScore]]:
        """Return a token or NOT_FINITE for each row, and the scores that were asked for. Spoils `logits`."""
        rows = list(enumerate(seats.tolist())) if self._edits or self._alternatives else []
        edits = [(row, self._edits[seat]) for row, seat in rows if seat in self._edits]
        alternatives = {row: self._alternatives[seat] for row, seat in rows if seat in self._alternatives}
        unedited = self._vocabulary.whole(logits[list(alternatives)]) if alternatives else None
        if edits:
            apply_edits(logits, edits, self._vocabulary.share.own.start)

        params = self._upload(seats, positions)
        token_ids: list[int] = self._vocabulary.sample(logits, params, self._contenders[seats]).tolist()

        for row, edit in edits:
            edit.record(max(token_ids[row], 0))
        if unedited is None:
            return token_ids, {}
        scores = score_tokens(unedited, [max(token_ids[row], 0) for row in alternatives], [*alternatives.values()])
        for row, score in zip(alternatives, scores, strict=True):
            if math.isnan(score.logprob):
                token_ids[row] = NOT_FINITE
        return token_ids, dict(zip(alternatives, scores, strict=True))

    def _upload(self, seats: Ints, positions: Ints) -> SamplingBatch:
        size = len(seats)
        self._by_row[:_SEAT_FIELDS, :size] = self._by_seat[:, seats]
        self._by_row[_SEAT_FIELDS, :size] = positions
        self._staging.upload(self._by_row.size)
        if size not in self._views:
            fields = self._staging.device.view(self._by_row.shape)[:, :size]
            temperature, top_p, min_p = fields[:_FLOAT_FIELDS].view(torch.float32)
            self._views[size] = SamplingBatch(temperature, top_p, min_p, fields[3], fields[4:6], fields[6])
        return self._views[size]


def score_tokens(logits: Tensor, token_ids: list[int], alternatives: list[int]) -> list[TokenScore]:
    """Score one token in each row, along with that row's number of likeliest `alternatives`."""
    logprobs = logits.log_softmax(dim=-1).clamp_(min=_LOWEST_LOGPROB)
    chosen = logprobs.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])
    ranks = (logprobs > chosen).sum(dim=-1) + 1
    top = logprobs.topk(max(alternatives), dim=-1)
    columns = (chosen[:, 0].tolist(), ranks.tolist(), top.indices.tolist(), top.values.tolist(), alternatives)
    return [
        TokenScore(logprob, rank, ids[:count], values[:count])
        for logprob, rank, ids, values, count in zip(*columns, strict=True)
    ]
