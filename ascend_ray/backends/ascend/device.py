"""Memory, layouts, graphs and links of the Ascend back end. Its operators are in the classes built on this one."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from ascend_ray.backends.ascend.card import Card
from ascend_ray.backends.ascend.graphs import Graphs
from ascend_ray.backends.ascend.hccl import HcclCommunicator, HcclPair
from ascend_ray.backends.ascend.staging import Copies
from ascend_ray.backends.base import Graph
from ascend_ray.backends.op_specs import Heads, OpSpec
from ascend_ray.backends.operands import (
    Batch,
    KeyValueCache,
    Matrix,
    PagedCache,
    Readback,
    RowCache,
    Staging,
    StateCache,
)
from ascend_ray.backends.portable import PortableBackend
from ascend_ray.backends.traces import TorchTrace, Trace
from ascend_ray.checkpoint.schemes import Scheme
from ascend_ray.errors import UserError
from ascend_ray.parallel.communicator import Communicator, Pair, Rendezvous

NZ_FORMAT, NZ_TILE = 29, 16
_COMMON = {"rms_norm", "swiglu", "rotary", "attention", "route", "experts", "remote_experts", "sample"}
_COMMON |= {"integer_linear", "integer_experts"}
_A2 = _COMMON | {"cache_write", "attention_by_sequence", "latent_attention", "indexer", "delta_rule", "mc2"}
FUSED = {"a2": _A2, "a3": _A2, "310p": _COMMON | {"nz_weights"}}

_LARGEST_310P_PAGE = 16384  # tokens times head size


class AscendDevice(PortableBackend):
    name = "ascend"
    default_page_size = 128  # meets every documented case of the attention operators
    page_size_multiple = 16
    most_draft_rows = 256
    max_recurrent_query_len = 8  # that the recurrent operator takes
    is_asynchronous = True
    has_own_memory = True
    can_pair = True
    fuses_all_to_all = True
    folds_shared_experts = True
    has_wide_norm_weights = False

    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.card, self.ops, self.device = card, card.ops, card.device
        self.is_310p = card.chip == "310p"
        self.default_step_tokens = 1024 if self.is_310p else 2048
        self.cache_share = 0.5 if self.is_310p else 1.0  # its operators take large workspaces
        self.fused = set(FUSED[card.chip])  # the self-check strikes out what fails, before any layout is chosen
        self._constants: dict[Hashable, Tensor] = {}
        self.graphs, self.copies = Graphs(card), Copies(card)

    @classmethod
    def meta(cls, card: Card, dtype: torch.dtype) -> Self:
        """With the real layouts and sizes, but no memory."""
        return cls(replace(card, device=torch.device("meta")), dtype)

    def describe_device(self) -> str:
        return self.card.describe()

    def name_place(self) -> str:
        return super().name_place() if self.card.is_emulated else f"NPU {self.card.number}"

    def bind_thread(self) -> None:
        if self.device.type == "npu":
            self.card.runtime.set_device(self.device)

    def start_trace(self) -> Trace:
        return super().start_trace() if self.card.is_emulated else TorchTrace(self.card.ops.profiler, "CPU", "NPU")

    def constant(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """One that is first made inside a graph has no value outside it, and so is not kept."""
        if (known := self._constants.get(key)) is None:
            known = make()
            if not self.graphs.is_capturing:
                self._constants[key] = known
        return known

    def host_lengths(self, batch: Batch) -> list[int]:
        return self.graphs.host_lengths(batch)

    # Memory

    def new_matrix(self, rows: int, columns: int, count: int | None = None, scheme: Scheme | None = None) -> Matrix:
        if scheme and scheme.bits == 4 and self.is_310p:
            raise UserError(f"a 310P has no operator for {scheme}; use a W8A8 checkpoint")
        if scheme or not count:
            return super().new_matrix(rows, columns, count, scheme)
        return Matrix(self._allocate((count, columns, rows), self.dtype), rows, columns, transposed=True)

    def write_rows(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        self.bind_thread()
        super().write_rows(matrix.upright(), first_row, rows.to(self.dtype))

    def finish_matrix(self, matrix: Matrix) -> None:
        if "nz_weights" in self.fused and not (matrix.rows % NZ_TILE or matrix.columns % NZ_TILE):
            matrix.data = self.ops.npu_format_cast(matrix.data, NZ_FORMAT)

    def choose_page_size(self, op_specs: Iterable[OpSpec]) -> int:
        widest = max((spec.size for spec in op_specs if isinstance(spec, Heads)), default=1)
        return 64 if self.is_310p and widest * self.default_page_size > _LARGEST_310P_PAGE else self.default_page_size

    def allocate_pages(self, caches: Sequence[PagedCache], num_pages: int, page_size: int) -> None:
        """Zeroed, because a kernel may multiply the unused part of a page by a weight of zero."""

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(num_pages, page_size, *shape, dtype=self.dtype, device=self.device)

        def tiled(width: int) -> Any:
            size = num_pages, width // NZ_TILE, page_size, NZ_TILE
            return self.ops.empty_with_format(size=size, dtype=self.dtype, device=self.device, acl_format=NZ_FORMAT)

        for cache in caches:
            if isinstance(cache, RowCache):
                apart = cache.rotary_size if "latent_attention" in self.fused else 0
                cache.rows, cache.rotary_rows = zeros(cache.size - apart), zeros(apart) if apart else None
            elif self.is_tiled(cache):
                cache.keys, cache.values = (tiled(cache.heads * cache.head_size).zero_() for _ in range(2))
            else:
                cache.keys, cache.values = zeros(cache.heads, cache.head_size), zeros(cache.heads, cache.head_size)

    def page_layout(self, cache: PagedCache) -> Hashable:
        return super().page_layout(cache), isinstance(cache, KeyValueCache) and self.is_tiled(cache)

    def is_tiled(self, cache: KeyValueCache) -> bool:
        """The layout of the 310P's attention operators, which the portable form cannot read."""
        return self.is_310p and "attention" in self.fused and cache.window is None

    def state_bytes(self, caches: Sequence[StateCache]) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in map(self._state_layout, caches))

    def allocate_states(self, caches: Sequence[StateCache], num_slots: int) -> list[Tensor]:
        """The kernels want each layer's slots together."""
        alike, pools = defaultdict(list), []
        for cache in caches:
            alike[self._state_layout(cache)].append(cache)
        for (shape, dtype), members in alike.items():
            pool = torch.zeros(len(members), num_slots, *shape, dtype=dtype, device=self.device)
            for cache, slots in zip(members, pool, strict=True):
                cache.slots = slots
            pools.append(pool.transpose(0, 1))
        return pools

    def _state_layout(self, cache: StateCache) -> tuple[tuple[int, ...], torch.dtype]:
        match cache.shape:
            case heads, key_size, size if "delta_rule" in self.fused:
                return (heads, size, key_size), torch.bfloat16
            case _, _:
                return cache.shape, self.dtype  # a convolution's window holds inputs as they came
        return cache.shape, torch.float32

    def read_state(self, cache: StateCache, slot: int) -> Tensor:
        state = super().read_state(cache, slot)
        return state.mT if state.dim() == 3 and "delta_rule" in self.fused else state

    def write_state(self, cache: StateCache, slot: int, state: Tensor) -> None:
        super().write_state(cache, slot, state.mT if state.dim() == 3 and "delta_rule" in self.fused else state)

    def staging(self, size: int) -> Staging:
        return self.copies.staging(size)

    def read_later(self, tensor: Tensor) -> Readback:
        return self.copies.read_later(tensor)

    # Other ranks

    def connect(self, rendezvous: Rendezvous, micro_batches: int, *, all_to_all: bool = False) -> Communicator:
        return HcclCommunicator(rendezvous, self.card, for_mc2=all_to_all)

    def pair(self, rendezvous: Rendezvous) -> Pair:
        return HcclPair(rendezvous, self.card)

    # Graphs

    def graph_sizes(self, max_sequences: int, graphs_each: int = 1) -> list[int]:
        return self.graphs.sizes(max_sequences, graphs_each, self.comms.count)

    def capture(self, step: Callable[[], tuple[Tensor, ...]]) -> Graph:
        return self.graphs.capture(step)
