import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from ascend_ray.backends.base import Batch, Graph, Matrix, PagedCache, SamplingBatch
from ascend_ray.backends.cpu.graph import CpuGraph
from ascend_ray.backends.cpu.memory import Arena, BufferPool
from ascend_ray.backends.portable import PortableBackend

# Padding that the layouts in kernels/kernels.h ask for.
_STRIP = 64
_PANEL = 16
_OS_PAGE = 4096


def available_isas() -> list[str]:
    """The instruction sets that this CPU can run, best first. Empty if the kernels were not built."""
    try:
        return list(_kernels("generic").supported_isas())
    except ModuleNotFoundError:
        return []


def _kernels(isa: str) -> ModuleType:
    return importlib.import_module(f"{__package__}._kernels_{isa}")


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class CpuBackend(PortableBackend):
    name = "cpu"
    page_size_multiple = _PANEL

    def __init__(self, dtype: torch.dtype, threads: int, isa: str) -> None:
        super().__init__(dtype)
        self.activation_dtype = torch.float32
        self._description = f"cpu ({isa}), {threads} thread{'s' if threads > 1 else ''}"
        self._module = _kernels(isa)
        self.stream = self._module.Stream(threads)
        self._arena = Arena()
        self._buffers = BufferPool(self._arena)
        # Graphs have their own, because a replay overwrites blocks that the pool believes to be free.
        self._graph_buffers = BufferPool(self._arena)

    def describe_device(self) -> str:
        return self._description

    def new_matrix(self, rows: int, columns: int) -> Matrix:
        return Matrix(self._arena.take((_round_up(rows, _STRIP), _round_up(columns, 2)), self.dtype), rows, columns)

    def write_rows(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        self.stream.pack_rows(matrix.data, rows.to(self.dtype).contiguous(), first_row)

    def page_bytes(self, caches: Sequence[PagedCache], page_size: int) -> int:
        elements = sum(2 * cache.heads * page_size * _round_up(cache.head_size, _PANEL) for cache in caches)
        # An odd number of OS pages, or a sequence's pages would all compete for the same sets of the CPU's cache.
        return (-(-elements * self.dtype.itemsize // _OS_PAGE) | 1) * _OS_PAGE

    def allocate_pages(self, caches: Sequence[PagedCache], num_pages: int, page_size: int) -> None:
        # All layers of a page lie together, so memory is committed in step with the pages in use.
        rest = self._arena.take((num_pages, self.page_bytes(caches, page_size) // self.dtype.itemsize), self.dtype)
        for cache in caches:
            width = _round_up(cache.head_size, _PANEL)
            size = 2 * cache.heads * page_size * width
            cache.keys, cache.values = rest[:, :size].unflatten(1, (2, cache.heads, page_size, width)).unbind(1)
            rest = rest[:, size:]

    def graph_sizes(self, max_sequences: int) -> list[int]:
        # A padding row costs a CPU as much as a real one, so sizes are at most an eighth apart.
        sizes = [1]
        while sizes[-1] < max_sequences:
            sizes.append(min(max_sequences, sizes[-1] + (1 << max(0, sizes[-1].bit_length() - 4))))
        return sizes

    def capture(self, step: Callable[[], tuple[Tensor, ...]]) -> Graph:
        eager_buffers, self._buffers = self._buffers, self._graph_buffers
        try:
            return CpuGraph(self._module.CommandList(), self.stream, step)
        finally:
            self._buffers = eager_buffers

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        out = self._buffers.take(token_ids.shape[0], table.columns)
        self.stream.embed(out, table.data, token_ids)
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        out = self._buffers.take(x.shape[0], weight.rows)
        self.stream.linear(out, x, weight.data, bias)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.dim() == 2:
            return self.rms_norm(x.unsqueeze(1), weight, eps).squeeze(1)
        out = self._buffers.take(*x.shape)
        self.stream.rms_norm(out, x, weight, eps)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, total = self._buffers.take(*x.shape), self._buffers.take(*x.shape)
        self.stream.add_rms_norm(out, total, x, residual, weight, eps)
        return out, total

    def swiglu(self, gate_up: Tensor) -> Tensor:
        tokens, size = gate_up.shape
        out = self._buffers.take(tokens, size // 2)
        self.stream.swiglu(out, gate_up)
        return out

    def rotary_and_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: PagedCache, batch: Batch
    ) -> Tensor:
        out = self._buffers.take(*query.shape)
        self.stream.rotary_and_cache(
            out, query, key, value, cos_sin, batch.positions, batch.cache_slots, cache.keys, cache.values
        )
        return out

    def attention(self, query: Tensor, cache: PagedCache, batch: Batch, scale: float) -> Tensor:
        out = self._buffers.take(*query.shape)
        self.stream.attention(
            out, query, cache.keys, cache.values, batch.query_starts, batch.lengths, batch.page_table, scale
        )
        return out

    def sample(self, logits: Tensor, params: SamplingBatch) -> Tensor:
        out = self._buffers.take(logits.shape[0], dtype=np.int32)
        self.stream.sample(
            out, logits, params.temperature, params.top_k, params.top_p, params.min_p, params.seeds, params.positions
        )
        return out
