"""Where layers declare their weights and caches, under their names in the checkpoint."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ascend_ray.backends.base import Backend, Matrix, PagedCache
from ascend_ray.checkpoint.loader import Weight


@dataclass
class Declarations:
    """All that a model needs from the checkpoint and from the device."""

    weights: list[Weight] = field(default_factory=list)
    paged_caches: list[PagedCache] = field(default_factory=list)
    weight_bytes: int = 0


@dataclass(frozen=True)
class Scope:
    """`scope / "mlp"` is the scope of the tensors whose names go on with "mlp."."""

    backend: Backend
    declared: Declarations = field(default_factory=Declarations)
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def matrix(self, parts: dict[str, int], columns: int) -> Matrix:
        """One matrix that stacks the named tensors, each with the given number of rows."""
        matrix = self.backend.new_matrix(sum(parts.values()), columns)
        self.declared.weight_bytes += matrix.data.nbytes

        def write(offset: int, first_row: int, rows: Tensor) -> None:
            self.backend.write_rows(matrix, offset + first_row, rows)

        offset = 0
        for name, rows in parts.items():
            self.declared.weights.append(Weight(self.prefix + name, (rows, columns), partial(write, offset)))
            offset += rows
        return matrix

    def vector(self, parts: dict[str, int]) -> Tensor:
        """One vector that joins the named tensors, each of the given size."""
        vector = torch.empty(sum(parts.values()), dtype=self.backend.activation_dtype, device=self.backend.device)
        self.declared.weight_bytes += vector.nbytes
        for name, part in zip(parts, vector.split(list(parts.values())), strict=True):
            self.declared.weights.append(Weight(self.prefix + name, tuple(part.shape), partial(_write_plain, part)))
        return vector

    def paged_cache(self, heads: int, head_size: int) -> PagedCache:
        cache = PagedCache(heads, head_size)
        self.declared.paged_caches.append(cache)
        return cache


def _write_plain(target: Tensor, first_row: int, rows: Tensor) -> None:
    target[first_row : first_row + len(rows)] = rows
