"""The contract between layers and devices.

Operators are coarse, cut along the fused operators that Ascend offers. They return new tensors and leave their
arguments alone, except for caches. T counts a step's tokens and B its sequences.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NOT_FINITE = -1  # what `sample` gives for a row that has a NaN or no finite maximum


@dataclass(frozen=True, slots=True)
class Matrix:
    """A [rows, columns] weight. Only the back end that made it knows the layout of `data`."""

    data: Tensor
    rows: int
    columns: int


@dataclass(eq=False, slots=True)
class PagedCache:
    """What one layer keeps for each token. `allocate_pages` gives it storage, in the back end's own layout."""

    heads: int
    head_size: int
    keys: Tensor = field(init=False)
    values: Tensor = field(init=False)


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's inputs, all int32. A captured step reads the same buffers at every replay."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    cache_slots: Tensor  # [T] page * page size + place in the page
    query_starts: Tensor  # [B + 1] where each sequence's tokens begin
    lengths: Tensor  # [B] tokens in the cache, this step's included
    page_table: Tensor  # [B, pages] entries past a sequence's end are valid pages with arbitrary contents
    # Copies for operators that take lengths on the host. A graph that uses them must read them again at each replay.
    host_query_starts: NDArray[np.int32]
    host_lengths: NDArray[np.int32]

    @property
    def is_decode(self) -> bool:
        """Every sequence has exactly one token in this step."""
        return self.token_ids.shape[0] == self.lengths.shape[0]


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    temperature: Tensor  # [B] float32; 0 is greedy
    top_p: Tensor  # [B] float32
    min_p: Tensor  # [B] float32
    top_k: Tensor  # [B] int32; 0 keeps every token
    seeds: Tensor  # [2, B] int32
    positions: Tensor  # [B] int32, of the token being chosen


class Staging:
    """An int32 buffer that the host fills and the device reads."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._host = torch.zeros(size, dtype=torch.int32)
        self.host: NDArray[np.int32] = self._host.numpy()
        self.device = self._host.to(device)

    def upload(self, size: int) -> None:
        if self.device is not self._host:
            self.device[:size].copy_(self._host[:size])


class Graph(Protocol):
    def replay(self) -> tuple[Tensor, ...]:
        """Run the captured step on what its buffers hold now. The results last until any graph is replayed."""


class Backend(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype  # of weight matrices and caches
    activation_dtype: torch.dtype  # of everything else that is floating point
    default_page_size: int
    page_size_multiple: int
    default_step_tokens: int

    @abstractmethod
    def describe_device(self) -> str: ...

    # Memory

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def new_matrix(self, rows: int, columns: int) -> Matrix: ...

    @abstractmethod
    def write_rows(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        """Store host rows of any float type. Several threads may write different rows at once."""

    @abstractmethod
    def page_bytes(self, caches: Sequence[PagedCache], page_size: int) -> int:
        """Memory that one page takes, over all of `caches`."""

    @abstractmethod
    def allocate_pages(self, caches: Sequence[PagedCache], num_pages: int, page_size: int) -> None: ...

    # Graphs

    def graph_sizes(self, max_sequences: int) -> list[int]:
        """The batch sizes worth capturing, in ascending order."""
        return []

    def capture(self, step: Callable[[], tuple[Tensor, ...]]) -> Graph:
        """Record `step`, which must not read a tensor on the host, nor have shapes that depend on data."""
        raise NotImplementedError(f"the {self.name} back end has no graphs")

    # Operators

    @abstractmethod
    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        """[T] -> [T, columns]"""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        """[T, columns] -> [T, rows]"""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise the last dimension of [T, size] or [T, heads, size]."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Return the normalised sum, and the sum."""

    @abstractmethod
    def swiglu(self, gate_up: Tensor) -> Tensor:
        """silu(first half) * second half"""

    @abstractmethod
    def rotary_and_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: PagedCache, batch: Batch
    ) -> Tensor:
        """Rotate query and key, all [T, heads, size]; store key and value; return the query.

        A row of `cos_sin` holds a position's cosines, then its sines. Dimensions past its width are not rotated.
        """

    @abstractmethod
    def attention(self, query: Tensor, cache: PagedCache, batch: Batch, scale: float) -> Tensor:
        """Causal attention of [T, heads, size] over the cache, for any mix of prefills and decodes."""

    @abstractmethod
    def sample(self, logits: Tensor, params: SamplingBatch) -> Tensor:
        """float32 [B, vocabulary] -> int32 [B]. `portable/sampling.py` defines the draw."""
