from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ascend_ray import host
from ascend_ray.backends.base import Backend, Batch, Matrix, PagedCache, SamplingBatch
from ascend_ray.backends.portable import attention, sampling


class PortableBackend(Backend):
    name = "portable"
    default_page_size = 16
    page_size_multiple = 1
    default_step_tokens = 512

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        self.device = torch.device(device)
        self.dtype = self.activation_dtype = dtype

    def describe_device(self) -> str:
        return f"{self.device}, {torch.get_num_threads()} threads"

    def free_memory(self) -> int:
        return host.free_memory_bytes()

    def new_matrix(self, rows: int, columns: int) -> Matrix:
        return Matrix(torch.empty(rows, columns, dtype=self.dtype, device=self.device), rows, columns)

    def write_rows(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        matrix.data[first_row : first_row + len(rows)] = rows

    def page_bytes(self, caches: Sequence[PagedCache], page_size: int) -> int:
        return sum(2 * cache.heads * cache.head_size for cache in caches) * page_size * self.dtype.itemsize

    def allocate_pages(self, caches: Sequence[PagedCache], num_pages: int, page_size: int) -> None:
        for cache in caches:
            shape = (2, num_pages, page_size, cache.heads, cache.head_size)
            cache.keys, cache.values = torch.empty(shape, dtype=self.dtype, device=self.device)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return functional.embedding(token_ids, table.data)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight.data, bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self.rms_norm(total, weight, eps), total

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotary_and_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: PagedCache, batch: Batch
    ) -> Tensor:
        angles = cos_sin[batch.positions]
        attention.write_cache(cache, attention.rotate(key, angles), value, batch)
        return attention.rotate(query, angles)

    def attention(self, query: Tensor, cache: PagedCache, batch: Batch, scale: float) -> Tensor:
        return (attention.decode if batch.is_decode else attention.prefill)(query, cache, batch, scale)

    def sample(self, logits: Tensor, params: SamplingBatch) -> Tensor:
        return sampling.sample(logits, params)
