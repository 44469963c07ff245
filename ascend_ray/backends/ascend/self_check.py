"""Proves each fused operator on the rank's own card, and strikes out those that fail."""

import time
from collections.abc import Callable, Collection
from functools import partial

import msgspec
import torch
from torch import Tensor

from ascend_ray.backends import op_specs
from ascend_ray.backends.ascend import mc2
from ascend_ray.backends.ascend.attention import MIXED_HEAD_SIZES
from ascend_ray.backends.ascend.check_cases import Bench, CheckCase, cases_for
from ascend_ray.backends.ascend.device import FUSED, AscendDevice
from ascend_ray.backends.base import Backend
from ascend_ray.backends.portable import PortableBackend
from ascend_ray.parallel.mesh import Mesh

# Of a token's error against its size. Rounding to bfloat16 gives up to about 0.01, and a wrong operator about 1.
TOLERANCE = 0.04
_INTEGER_TOLERANCE = 0.1  # rounding inputs to int8, or not, moves an expert's result by up to about 0.04
_ORDER = [
    *("rms_norm", "swiglu", "rotary", "cache_write", "attention", "attention_by_sequence", "latent_attention"),
    *("indexer", "delta_rule", "route", "experts", "remote_experts", "nz_weights", "sample"),
    *("integer_linear", "integer_experts"),
]


class OperatorReport(msgspec.Struct):
    name: str
    problem: str | None = None
    error: float | None = None
    microseconds: float | None = None


def check_operators(
    backend: Backend, wanted: Collection[op_specs.OpSpec], page_size: int, *, use_graphs: bool, timed: bool = False
) -> list[OperatorReport]:
    """Operators are switched on one at a time, so a failure is its own. Only those that pass stay on."""
    cases: dict[str, list[CheckCase]] = {name: [] for name in _ORDER}
    for spec in wanted:
        for name, case in cases_for(spec):
            cases[name].append(case)
    use_graphs = use_graphs and _can_capture(backend)
    reference, reports = PortableBackend(torch.float32), []
    fused: set[str] = set()
    head_sizes, is_310p = {spec.size for spec in wanted if isinstance(spec, op_specs.Heads)}, False
    offered = set(_ORDER) - {"nz_weights", "cache_write"}  # the doctor also tries the CPU's kernels
    if isinstance(backend, AscendDevice):
        backend.fused, offered, is_310p = fused, FUSED[backend.card.chip], backend.is_310p
    for name, own in cases.items():
        is_moot = {
            "attention": not is_310p and head_sizes.isdisjoint(MIXED_HEAD_SIZES),
            "attention_by_sequence": "attention" in fused and head_sizes <= set(MIXED_HEAD_SIZES),
            "remote_experts": "experts" not in fused,
            "integer_experts": "experts" not in fused,
        }
        if not own or name not in offered or is_moot.get(name):
            continue
        fused.add(name)
        reports.append(report := OperatorReport(name))
        for case in own:
            bench = Bench(backend, backend.dtype, page_size, use_graphs)
            _judge(report, partial(case, bench), case(Bench(reference, backend.dtype, page_size, False)))
            if timed and not report.problem:
                report.microseconds = max(report.microseconds or 0, _time(backend, bench.timed[-1]))
        if report.problem:
            fused.remove(name)
    return reports


def check_mc2(backend: AscendDevice, wanted: Collection[op_specs.OpSpec], mesh: Mesh) -> list[OperatorReport]:
    """Against the exchange by all-gather. Every rank of the expert group must call this together."""
    spec = next((each for each in wanted if isinstance(each, op_specs.Mixture)), None)
    if not (spec and "mc2" in FUSED[backend.card.chip] and mc2.can_use(backend.comms.experts, mesh, spec.rule)):
        return []
    round_trip = mc2.check_case(backend, Bench(backend, backend.dtype, 16, False), spec, mesh)
    expected, report = round_trip(), OperatorReport("mc2")
    backend.fused.add("mc2")
    _judge(report, round_trip, expected)
    return [report]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Of the worst token. One whose terms happen to cancel is measured against the others' size."""
    actual, expected = (x.cpu().float().flatten(1) for x in (actual, expected))
    sizes = expected.norm(dim=1)
    errors = (actual - expected).norm(dim=1) / sizes.clamp(min=sizes.mean() + 1e-6)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def _can_capture(backend: Backend) -> bool:
    """If nothing can be captured, that is no operator's fault."""
    x = torch.ones(1, device=backend.device)
    try:
        backend.capture(lambda: (x + x,))
    except RuntimeError:
        return False
    return True


def _judge(report: OperatorReport, run: Callable[[], list[Tensor]], expected: list[Tensor]) -> None:
    try:
        error = max(relative_error(*pair) for pair in zip(run(), expected, strict=True))
    except Exception as failure:
        report.problem = f"it raised {type(failure).__name__}: {' '.join(str(failure).split())[:300]}"
        return
    report.error = min(max(report.error or 0, error), 1e9)
    if error > (_INTEGER_TOLERANCE if report.name == "integer_experts" else TOLERANCE):
        report.problem = f"its result is off by {error:.2g} of the portable one's size"


def _time(backend: Backend, operator: Callable[[], object], repeats: int = 5) -> float:
    """Of an eager call, so it includes Python's share."""
    settle = backend.card.runtime.synchronize if isinstance(backend, AscendDevice) else lambda: None
    settle()
    start = time.perf_counter()
    for _ in range(repeats):
        operator()
    settle()
    return (time.perf_counter() - start) / repeats * 1e6
