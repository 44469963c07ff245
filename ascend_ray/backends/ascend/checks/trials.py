"""Tries each form that a model would use, in the table's order, against the portable operator in float32."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from ascend_ray.backends.ascend import mc2, table
from ascend_ray.backends.ascend.backend import AscendBackend
from ascend_ray.backends.ascend.checks.bench import NEAR, Bench, Case, Reach
from ascend_ray.backends.ascend.forms import Form, Selection
from ascend_ray.backends.ascend.operators.mixture import EXCHANGE
from ascend_ray.backends.base import Backend
from ascend_ray.backends.op_specs import Mixture, OpSpec
from ascend_ray.backends.portable import PortableBackend
from ascend_ray.parallel.mesh import Mesh

_LONGEST_ERROR = 300


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """All that decides a self-check's inputs."""

    specs: list[OpSpec]
    page_size: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    use_graphs: bool
    reach: Reach = NEAR
    disabled: list[str] = []
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    is_timed: bool = False


class Trial(msgspec.Struct, frozen=True, tag=True):
    name: str
    calls: tuple[str, ...]
    case: str
    spec: OpSpec


class OperatorReport(msgspec.Struct, tag=True):
    name: str
    problem: str | None = None
    error: float | None = None
    microseconds: float | None = None
    failed: Trial | None = None


def try_forms(
    backend: Backend,
    plan: Plan,
    known: Sequence[OperatorReport] = (),
    announce: Callable[[Trial], None] = lambda trial: None,
) -> Iterator[OperatorReport]:
    """Forms are switched on one at a time, so a failure is its own. It goes on from the `known` results."""
    reports, reference = {report.name: report for report in known}, PortableBackend(torch.float32)
    use_graphs = plan.use_graphs and _can_capture(backend)
    for name in table.NAMES:
        if name in reports or name in plan.disabled:
            continue
        report = OperatorReport(name)
        trials = _plan_trials(backend, plan, [*reports.values(), report])
        for (case, spec), form in trials.items():
            trial = Trial(name, form.calls, case.__name__.strip("_").replace("_", " "), spec)
            same = {"dtype": backend.dtype, "page_size": plan.page_size, "reach": plan.reach, "seed": plan.seed}
            make_bench = partial(Bench, **same)
            expected = case(spec, make_bench(reference, use_graphs=False, is_reference=True))
            announce(trial)
            bench = make_bench(backend, use_graphs=use_graphs)
            _judge(report, partial(case, spec, bench), expected, form.tolerance)
            if report.problem:
                report.failed = trial
                break
            if plan.is_timed and case is form.cases[0]:
                report.microseconds = max(report.microseconds or 0, _time(backend, bench.timed[-1]))
        if trials:
            reports[name] = report
            yield report


def select(backend: AscendBackend, reports: Sequence[OperatorReport], lost: Sequence[str] = ()) -> None:
    """Only what has passed is used."""
    failed = [report.name for report in reports if report.problem]
    backend.forms = Selection(backend.card.chip, backend.dtype, (each.name for each in reports), [*failed, *lost])


def try_mc2(backend: AscendBackend, specs: Sequence[OpSpec], mesh: Mesh) -> OperatorReport | None:
    """Against the exchange by all-gather. Every rank of the expert group must call this together."""
    spec, before = next((each for each in specs if isinstance(each, Mixture)), None), backend.forms
    with_mc2 = Selection(before.chip, before.dtype, {*before.names, "mc2"}, before.lost)
    form = with_mc2.choose(EXCHANGE, None)
    if not (spec and form.name == "mc2" and mc2.can_use(backend.comms.experts, mesh, spec.rule)):
        return None
    round_trip = mc2.check_case(backend, Bench(backend, backend.dtype, 16, False), spec, mesh)
    expected, report = round_trip(), OperatorReport("mc2")
    backend.forms = with_mc2
    _judge(report, round_trip, expected, form.tolerance)
    return report


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Of the worst token. One whose terms happen to cancel is measured against the others' size."""
    actual, expected = (x.cpu().float().flatten(1) for x in (actual, expected))
    sizes = expected.norm(dim=1)
    errors = (actual - expected).norm(dim=1) / sizes.clamp(min=sizes.mean() + 1e-6)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def _plan_trials(
    backend: Backend, plan: Plan, reports: list[OperatorReport]
) -> dict[tuple[Case, OpSpec], Form[Any, Any]]:
    """Switches the last report's forms on, and finds where they would be chosen."""
    name = reports[-1].name
    if isinstance(backend, AscendBackend):
        select(backend, reports, plan.disabled)
        forms = backend.forms
    else:  # `doctor` tries the CPU's kernels by an A2's cases. They write the cache as they rotate
        forms = Selection("a2", torch.bfloat16, (report.name for report in reports), ["cache_write"])
    chosen = (
        (forms.choose(operator, shape), spec)
        for spec in plan.specs
        for operator in table.OPERATORS
        for shape in operator.shapes_of(spec)
    )
    return {(case, spec): form for form, spec in chosen if form.name == name for case in form.cases}


def _can_capture(backend: Backend) -> bool:
    """If nothing can be captured, that is no operator's fault."""
    x = torch.ones(1, device=backend.device)
    try:
        backend.capture(lambda: (x + x,))
    except RuntimeError:
        return False
    return True


def _judge(report: OperatorReport, run: Callable[[], list[Tensor]], expected: list[Tensor], tolerance: float) -> None:
    try:
        error = max((relative_error(*pair) for pair in zip(run(), expected, strict=True)), default=0.0)
    except Exception as failure:
        report.problem = f"it raised {type(failure).__name__}: {' '.join(str(failure).split())[:_LONGEST_ERROR]}"
        return
    report.error = min(max(report.error or 0, error), 1e9)
    if error > tolerance:
        report.problem = f"its result is off by {error:.2g} of the portable one's size"


def _time(backend: Backend, operator: Callable[[], object], repeats: int = 5) -> float:
    """Of an eager call, so it includes Python's share."""
    settle = backend.card.runtime.synchronize if isinstance(backend, AscendBackend) else lambda: None
    settle()
    start = time.perf_counter()
    for _ in range(repeats):
        operator()
    settle()
    return (time.perf_counter() - start) / repeats * 1e6
