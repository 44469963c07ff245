"""Starts a rank for its device, and feeds it steps."""

import time
from collections.abc import Callable

from ascend_ray.backends.ascend.card import is_ascend
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.protocol.events import EngineInfo
from ascend_ray.protocol.launch import Launch
from ascend_ray.protocol.steps import RankEvent, Step, StepResult
from ascend_ray.rank.startup.card import CardStartup
from ascend_ray.rank.startup.phases import RankStartup
from ascend_ray.rank.step.runner import Runner

_POLL_S = 0.0002


def begin_startup(launch: Launch, mesh: Mesh, isa: str | None = None) -> RankStartup:
    return (CardStartup if is_ascend(launch.settings.device.kind) else RankStartup)(launch, mesh, isa)


def start_rank(launch: Launch) -> tuple[Runner, EngineInfo]:
    """For an engine that has a single rank."""
    startup = begin_startup(launch, Mesh.of(launch))
    info = startup.run()
    return startup.runner, info


def run_steps(
    runner: Runner,
    take: Callable[[float | None], Step | None],
    deliver: Callable[[StepResult], None],
    report: Callable[[RankEvent], None],
) -> None:
    """Forever. `take(timeout)` gives the next step. One that comes while the device still works is queued behind."""
    runner.bind_thread()
    for feature in runner.features.all:
        feature.report = report
    while True:
        step = None
        while step is None and runner.is_busy:
            start, step = time.monotonic(), take(_POLL_S)
            runner.count_wait(time.monotonic() - start)
        if step is None:
            runner.flush()
            step = take(None)
        if step is None:
            continue
        if runner.profile and runner.profile.steps_left and (step.req_indices or step.dp_tokens):
            with runner.profile.around(step):
                runner.submit(step, deliver)
        else:
            runner.submit(step, deliver)
