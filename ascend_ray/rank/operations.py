"""What a rank does for each control call. It runs on the thread of the steps, with none of them unfinished."""

from functools import singledispatch
from typing import Any, NamedTuple

from ascend_ray.errors import EngineError
from ascend_ray.protocol.control import Call, Reply, StartProfile, StopProfile
from ascend_ray.rank.profile import Profiler
from ascend_ray.rank.step.runner import Runner


class Worker(NamedTuple):
    """All that a started rank has."""

    runner: Runner
    profiler: Profiler


def answer(call: Call, worker: Worker) -> Reply:
    """A handler that fails must leave the rank able to go on."""
    return call.answer(lambda: [apply(call.operation, worker)])


@singledispatch
def apply(operation: Any, worker: Worker) -> Any:
    raise EngineError(f"ranks have no handler for {operation}")


@apply.register
def _start_profile(operation: StartProfile, worker: Worker) -> None:
    worker.profiler.start()


@apply.register
def _stop_profile(operation: StopProfile, worker: Worker) -> str | None:
    return worker.profiler.stop()
