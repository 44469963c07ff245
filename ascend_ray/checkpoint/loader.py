"""Fills a model's declared weights from a checkpoint, in small pieces and in parallel."""

import math
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from ascend_ray.checkpoint.tensors import index_tensors
from ascend_ray.console import progress
from ascend_ray.errors import UserError

_PIECE_ELEMENTS = 1 << 20
_THREADS = 8


@dataclass(frozen=True, slots=True)
class Weight:
    """A checkpoint tensor that the model needs. `write(first_row, rows)` puts some of it in its final place."""

    name: str
    shape: tuple[int, ...]
    write: Callable[[int, torch.Tensor], None]


def load_weights(weights: Sequence[Weight], folder: Path, skipped: Iterable[str]) -> None:
    """`skipped` holds patterns for tensors that may be left unread. Any other leftover means a different model."""
    stored = index_tensors(folder)
    if missing := [weight.name for weight in weights if weight.name not in stored]:
        raise UserError(f"{folder} lacks {_some_of(missing)}")
    for weight in weights:
        if (shape := stored[weight.name].shape) != weight.shape:
            raise UserError(f"{weight.name} has the shape {list(shape)}, but config.json implies {list(weight.shape)}")
    is_skipped = re.compile("|".join(skipped)).fullmatch
    if unused := sorted(name for name in stored.keys() - {weight.name for weight in weights} if not is_skipped(name)):
        raise UserError(f"{folder} holds {_some_of(unused)}, for which the model in config.json has no place")
    _fill(weights, lambda weight, start, stop: stored[weight.name].read_rows(start, stop))


def load_random_weights(weights: Sequence[Weight]) -> None:
    def invent(weight: Weight, start: int, stop: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(weight.name.encode(), start))
        noise = torch.empty(stop - start, *weight.shape[1:]).uniform_(-0.02, 0.02, generator=generator)
        return noise + 1 if weight.name.endswith("norm.weight") else noise

    _fill(weights, invent)


def _fill(weights: Sequence[Weight], read: Callable[[Weight, int, int], torch.Tensor]) -> None:
    pieces = []
    for weight in weights:
        rows = max(1, _PIECE_ELEMENTS // math.prod(weight.shape[1:]))
        pieces += [(weight, start, min(start + rows, weight.shape[0])) for start in range(0, weight.shape[0], rows)]

    def fill_piece(piece: tuple[Weight, int, int]) -> None:
        weight, start, stop = piece
        weight.write(start, read(weight, start, stop))

    with progress("Loading weights", len(pieces)) as advance, ThreadPoolExecutor(_THREADS) as threads:
        for _ in threads.map(fill_piece, pieces):
            advance(1)


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tensor{'s' if len(names) > 1 else ''} {', '.join(names[:3])}{more}"
