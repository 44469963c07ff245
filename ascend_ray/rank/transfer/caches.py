"""A rank's caches in the form that travels: flat, and the same for every back end."""

import hashlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_ray.backends.base import Backend
from ascend_ray.backends.operands import KeyValueCache, StateCache
from ascend_ray.checkpoint.tensors import index_tensors
from ascend_ray.layers.scope import DeclaredCache
from ascend_ray.protocol.transfer import CacheShard
from ascend_ray.rank.planning.model_spec import ModelSpec
from ascend_ray.rank.transfer.routes import Part

_SAMPLED_TENSORS, _SAMPLED_BYTES = 64, 4096


class Spot(NamedTuple):
    """Where a piece lies on this rank: in `pages`, which hold `tokens`, or without any, in the state's `slot`."""

    pages: list[int]
    tokens: int
    slot: int


class Caches:
    def __init__(self, backend: Backend, declared: dict[str, DeclaredCache], page_size: int, model: str) -> None:
        self.backend, self.page_size, self._declared = backend, page_size, declared
        self.shards = {name: _describe(name, declared) for name, declared in declared.items()}
        self.terms = {"model": model, "dtype": str(backend.dtype), "page size": str(page_size)}  # peers must agree

    def of_kind(self, parts: list[Part], *, paged: bool) -> list[Part]:
        return [part for part in parts if self.shards[part.name].is_paged == paged]

    def numbers(self, parts: list[Part], pages: int) -> list[int]:
        """In each part of a piece of that many pages. A piece without pages is a state."""
        return [part.count * self.shards[part.name].width * (pages * self.page_size or 1) for part in parts]

    def total_numbers(self, pages: int) -> int:
        """In that many pages and a state."""
        return sum(
            sum(stop - start for start, stop in each.units)
            * each.width
            * (pages * self.page_size if each.is_paged else 1)
            for each in self.shards.values()
        )

    def dtype(self, pages: int) -> torch.dtype:
        return self.backend.dtype if pages else torch.float32

    def read(self, parts: list[Part], spot: Spot) -> Tensor:
        backend, pieces = self.backend, []
        pages = torch.tensor(spot.pages, dtype=torch.int64, device=backend.device)
        for part in parts:
            cache, _, axis = self._declared[part.name]
            if isinstance(cache, StateCache):
                pieces.append(backend.read_state(cache, spot.slot).narrow(axis, part.source, part.count))
            else:
                pieces.append(backend.read_pages(cache, pages).flatten(0, 1).narrow(1, part.source, part.count))
                if spot.tokens < len(pieces[-1]):
                    pieces[-1][spot.tokens :] = 0  # what an earlier sequence left in the last page
        return torch.cat([piece.flatten() for piece in pieces])

    def write(self, parts: list[Part], spot: Spot, numbers: Tensor) -> None:
        backend, count = self.backend, len(spot.pages)
        pages = torch.tensor(spot.pages, dtype=torch.int64, device=backend.device)
        for part, values in zip(parts, numbers.split(self.numbers(parts, count)), strict=True):
            cache, _, axis = self._declared[part.name]
            if isinstance(cache, StateCache):
                state = backend.read_state(cache, spot.slot).clone(memory_format=torch.contiguous_format)
                own = state.narrow(axis, part.target, part.count)
                own.copy_(values.view(own.shape))
                backend.write_state(cache, spot.slot, state)
            else:
                backend.write_pages(cache, pages, part.target, values.view(count, self.page_size, part.count, -1))


def _describe(name: str, declared: DeclaredCache) -> CacheShard:
    cache, units = declared.cache, [(each.start, each.stop) for each in declared.units]
    if isinstance(cache, StateCache):
        return CacheShard(name, False, math.prod(cache.shape) // cache.shape[declared.axis], units)
    return CacheShard(name, True, 2 * cache.head_size if isinstance(cache, KeyValueCache) else cache.size, units)


def fingerprint(model_spec: ModelSpec, *, has_weights: bool) -> str:
    """Of the configuration and a sample of the weights, which tells two fine-tunes of one model apart."""
    digest = hashlib.sha256(repr((model_spec.config, model_spec.quantisation.format)).encode())
    stored = sorted(index_tensors(model_spec.folder).items()) if has_weights else []
    for name, tensor in stored[:: 1 + len(stored) // _SAMPLED_TENSORS]:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            digest.update(name.encode() + file.read(min(tensor.nbytes, _SAMPLED_BYTES)))
    return digest.hexdigest()[:16]
