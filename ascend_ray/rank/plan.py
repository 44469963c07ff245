"""What a model would need on a device, worked out from its config.json alone."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from ascend_ray import host
from ascend_ray.backends.portable import PortableBackend
from ascend_ray.config import EngineSettings, PlanSettings
from ascend_ray.errors import UserError
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.rank.blueprint import Blueprint
from ascend_ray.rank.budget import Budget, Memory, budget_for_host, describe_cuts, make_budget, tightest_budget

_GIB = 2**30
_CORE_GB_PER_S, _HOST_GB_PER_S = 15, 200  # typical of one core, and of one socket


class _Card(NamedTuple):
    memory_gib: int
    gb_per_s: int
    has_bfloat16: bool = True


# One rank's share: an A3 card has two dies, and a 300I Duo two 310P chips. The bandwidths come from trade reports, not
# from data sheets, and those for the A2 disagree; some A2 cards have 32 GiB.
_CARDS = {"a2": _Card(64, 1600), "a3": _Card(64, 1600), "310p": _Card(48, 204, has_bfloat16=False)}


class _CardOutline(PortableBackend):
    name = "ascend"
    default_page_size = 128  # what the vendor's attention operators are tuned for
    page_size_multiple = 16
    default_step_tokens = 2048


class Plan(msgspec.Struct, kw_only=True):
    """docs/plan.md describes each field."""

    format_version: int = 1
    fits: bool
    problem: str | None
    notices: list[str]
    ranks: int
    device: str
    device_memory_bytes: int
    dtype: str
    weight_bytes_per_rank: int
    workspace_bytes_per_rank: int
    state_bytes_per_rank: int
    state_bytes_per_sequence: int
    state_snapshots: int
    kv_cache_bytes_per_rank: int
    kv_cache_tokens: int
    max_model_len: int
    max_num_seqs: int
    concurrency_at_full_length: int
    read_bytes_per_token: int
    assumed_bandwidth_gb_per_s: int
    estimated_floor_ms_per_token: float


def make_plan(folder: Path, settings: PlanSettings) -> Plan:
    blueprint, mesh = Blueprint.read(folder, settings), _mesh(settings)
    size = int(settings.device_memory_gb * _GIB) if settings.device_memory_gb else None
    if card := _CARDS.get(settings.device):
        size, bandwidth = size or card.memory_gib * _GIB, card.gb_per_s
        blueprint = replace(blueprint, dtype=_dtype_on(card, blueprint.dtype, settings))
        memory, outline = (
            Memory(size, settings.gpu_memory_utilization, is_card=True),
            _CardOutline(blueprint.dtype, "meta"),
        )
        budget_of = partial(make_budget, blueprint, settings, outline=outline, memory=memory)
    else:
        ranks, size = settings.total_ranks, size or host.free_memory_bytes()
        threads = settings.cpu_threads or max(1, host.usable_cores() // ranks)
        bandwidth = max(1, min(threads * _CORE_GB_PER_S, _HOST_GB_PER_S // ranks))
        budget_of = partial(budget_for_host, blueprint, settings, ranks_on_host=ranks, free_bytes=size)
    budget = tightest_budget(mesh, budget_of)
    if budget.problem and card and (larger := _larger_mesh_that_fits(mesh, budget_of)):
        budget.problem += f"; or --tensor-parallel-size {larger.tensor_size} would fit"
    return _report(settings, budget, size, bandwidth, blueprint.wanted_len)


def check_fit(folder: Path, settings: EngineSettings) -> None:
    """What `serve` can refuse before it downloads weights or starts Ray. A cluster's ranks check their own memory."""
    blueprint = Blueprint.read(folder, settings)
    budget_of = partial(budget_for_host, blueprint, settings, ranks_on_host=settings.total_ranks)
    if (problem := tightest_budget(_mesh(settings), budget_of).problem) and not settings.ray_address:
        raise UserError(problem)


def _mesh(settings: EngineSettings) -> Mesh:
    members = settings.data_parallel_size // settings.replicas
    return Mesh(
        members, settings.pipeline_parallel_size, settings.tensor_parallel_size, settings.enable_expert_parallel
    )


def _larger_mesh_that_fits(mesh: Mesh, budget_of: Callable[[Mesh], Budget]) -> Mesh | None:
    with contextlib.suppress(UserError):  # the search ends at the first size that the model cannot be divided by
        while True:
            mesh = replace(mesh, tensor_size=1 << mesh.tensor_size.bit_length())
            if not tightest_budget(mesh, budget_of).problem:
                return mesh
    return None


def _dtype_on(card: _Card, dtype: torch.dtype, settings: PlanSettings) -> torch.dtype:
    if settings.dtype == "auto":
        return torch.bfloat16 if card.has_bfloat16 and dtype != torch.float16 else torch.float16
    if dtype == torch.bfloat16 and not card.has_bfloat16:
        raise UserError(f"the {settings.device} has no bfloat16; use --dtype float16")
    return dtype


def _report(settings: PlanSettings, budget: Budget, memory_bytes: int, bandwidth: int, wanted_len: int) -> Plan:
    limits = budget.limits
    length = wanted_len if budget.problem else limits.max_model_len
    return Plan(
        fits=budget.problem is None,
        problem=budget.problem,
        notices=[] if budget.problem else describe_cuts(settings, budget, wanted_len),
        ranks=settings.total_ranks,
        device=settings.device if settings.device in _CARDS else "cpu",
        device_memory_bytes=memory_bytes,
        dtype=str(budget.dtype).removeprefix("torch."),
        weight_bytes_per_rank=budget.weight_bytes,
        workspace_bytes_per_rank=budget.workspace_bytes,
        state_bytes_per_rank=budget.state_bytes,
        state_bytes_per_sequence=budget.sequence_state_bytes,
        state_snapshots=limits.num_snapshots or 0,
        kv_cache_bytes_per_rank=budget.cache_bytes,
        kv_cache_tokens=limits.num_pages * limits.page_size,
        max_model_len=length,
        max_num_seqs=limits.max_sequences,
        concurrency_at_full_length=min(limits.max_sequences, limits.num_pages // -(-length // limits.page_size)),
        read_bytes_per_token=budget.read_bytes_per_token,
        assumed_bandwidth_gb_per_s=bandwidth,
        estimated_floor_ms_per_token=round(budget.read_bytes_per_token / bandwidth / 1e6, 3),
    )
