"""Where layers declare their weights and caches, under their names in the checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ascend_ray.backends.base import Backend
from ascend_ray.backends.operands import Matrix, PagedCache, StateCache
from ascend_ray.checkpoint.loader import Weight

Paged = TypeVar("Paged", bound=PagedCache)


class Rows(NamedTuple):
    """Some rows of the projection `name`, which has `total` in the checkpoint."""

    name: str
    total: int
    taken: range

    @classmethod
    def all(cls, name: str, total: int) -> "Rows":
        return cls(name, total, range(total))

    @classmethod
    def of_each_head(cls, name: str, heads: int, head_size: int, *within: range) -> list["Rows"]:
        """The same rows of every head, head after head."""
        return [
            cls(name, heads * head_size, range(start + part.start, start + part.stop, part.step))
            for start in range(0, heads * head_size, head_size)
            for part in within
        ]


@dataclass
class Declarations:
    """All that a model needs from the checkpoint and from the device."""

    weights: list[Weight] = field(default_factory=list)
    paged_caches: list[PagedCache] = field(default_factory=list)
    state_caches: list[StateCache] = field(default_factory=list)
    weight_bytes: int = 0
    unread_bytes: int = 0  # of the weights, what one token does not touch: other experts and other embeddings
    working_size: int = 0  # the most numbers that a layer holds at once for one token


@dataclass(frozen=True)
class Scope:
    """`scope / "mlp"` is the scope of the tensors whose names go on with "mlp."."""

    backend: Backend
    declared: Declarations = field(default_factory=Declarations)
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def matrix(self, parts: Sequence[Rows], columns: int) -> Matrix:
        """One matrix with the weights of `parts`, one below the other."""
        matrix = self._new_matrix(sum(len(part.taken) for part in parts), columns)
        self._declare(parts, "weight", (columns,), partial(self.backend.write_rows, matrix))
        return matrix

    def stack(self, members: Sequence[Sequence[Rows]], columns: int, *, transposed: bool = False) -> Matrix:
        """Equal matrices, such as experts. A transposed one must be a single part."""
        rows = sum(len(part.taken) for part in members[0])
        stack = self._new_matrix(*((columns, rows) if transposed else (rows, columns)), count=len(members))

        def write(index: int, first_row: int, values: Tensor) -> None:
            self.backend.write_rows(stack[index], first_row, values.T if transposed else values)

        for index, parts in enumerate(members):
            self._declare(parts, "weight", (columns,), partial(write, index), whole=transposed)
        return stack

    def bias(self, parts: Sequence[Rows]) -> Tensor:
        bias = self._new_tensor((sum(len(part.taken) for part in parts),), self.backend.activation_dtype)
        self._declare(parts, "bias", (), partial(_write_plain, bias))
        return bias

    def tensor(
        self, name: str, *shape: int, convert: Callable[[Tensor], Tensor] = lambda stored: stored, exact: bool = False
    ) -> Tensor:
        """A small tensor, which `convert` gets in float32. If `exact`, it stays so on every back end."""
        dtype = torch.float32 if exact else self.backend.activation_dtype
        tensor = self._new_tensor(convert(torch.zeros(shape)).shape, dtype)

        def write(first_row: int, stored: Tensor) -> None:
            _write_plain(tensor, first_row, convert(stored.float()))

        self.declared.weights.append(Weight(self.prefix + name, shape, range(shape[0]), write, whole=True))
        return tensor

    def paged_cache(self, cache: Paged) -> Paged:
        self.declared.paged_caches.append(cache)
        return cache

    def state_cache(self, *shape: int) -> StateCache:
        self.declared.state_caches.append(cache := StateCache(shape))
        return cache

    def works_with(self, numbers_per_token: int) -> None:
        self.declared.working_size = max(self.declared.working_size, numbers_per_token)

    def _new_matrix(self, rows: int, columns: int, count: int | None = None) -> Matrix:
        matrix = self.backend.new_matrix(rows, columns, count)
        self.declared.weight_bytes += matrix.data.nbytes
        return matrix

    def _new_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.backend.device)
        self.declared.weight_bytes += tensor.nbytes
        return tensor

    def _declare(
        self,
        parts: Sequence[Rows],
        suffix: str,
        row_shape: tuple[int, ...],
        write: Callable[[int, Tensor], None],
        whole: bool = False,
    ) -> None:
        first_row = 0
        for name, total, taken in parts:
            weight = Weight(f"{self.prefix}{name}.{suffix}", (total, *row_shape), taken, write, first_row, whole)
            self.declared.weights.append(weight)
            first_row += len(taken)


def _write_plain(target: Tensor, first_row: int, rows: Tensor) -> None:
    target[first_row : first_row + len(rows)] = rows
