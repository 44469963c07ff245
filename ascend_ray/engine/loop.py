"""The step loop: plans step n + 1 while step n runs, and sends each gateway one frame per step."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ascend_ray.console import log
from ascend_ray.engine.scheduler import Scheduler
from ascend_ray.messages import Abort, Failure, Frame, Limits, Step, StepResult, Submit, Update

_STEPS_IN_FLIGHT = 2

Sink = Callable[[Frame | Failure], None]  # writes to one gateway, and raises OSError once that has gone


class _Command(NamedTuple):
    message: Submit | Abort
    gateway: Sink


class EngineLoop:
    """Runs on two threads, one for the scheduler and one for the rank. Both sleep while there is no work."""

    def __init__(self, execute: Callable[[Step], StepResult], limits: Limits, *, prefix_caching: bool) -> None:
        self._execute = execute
        self._scheduler = Scheduler(limits, prefix_caching=prefix_caching)
        self._events: queue.SimpleQueue[_Command | StepResult | Exception] = queue.SimpleQueue()
        self._steps: queue.SimpleQueue[Step] = queue.SimpleQueue()
        self._gateways: set[Sink] = set()
        self._owners: dict[str, Sink] = {}
        self._step_started: float | None = None
        self.failure: str | None = None
        threading.Thread(target=self._run_scheduler, name="scheduler", daemon=True).start()
        threading.Thread(target=self._run_rank, name="rank", daemon=True).start()

    @property
    def step_age(self) -> float:
        """Seconds that the current step has been running."""
        started = self._step_started
        return 0.0 if started is None else time.monotonic() - started

    def handle(self, message: Submit | Abort, gateway: Sink) -> None:
        """Safe from any thread. The sequences' updates will be written to `gateway`."""
        self._events.put(_Command(message, gateway))

    def _run_rank(self) -> None:
        try:
            while True:
                step = self._steps.get()
                self._step_started = time.monotonic()
                self._events.put(self._execute(step))
                self._step_started = None
        except Exception as error:
            self._events.put(error)

    def _run_scheduler(self) -> None:
        try:
            while True:
                self._turn()
        except Exception as error:
            log.exception("The engine has stopped")
            self.failure = f"the engine has stopped: {type(error).__name__}: {error}"
            for gateway in self._gateways:
                with contextlib.suppress(OSError):
                    gateway(Failure(self.failure))

    def _turn(self) -> None:
        scheduler, updates, stepped = self._scheduler, [], False
        event: _Command | StepResult | Exception | None = self._events.get()
        while event is not None:
            if isinstance(event, Exception):
                raise event
            if isinstance(event, StepResult):
                updates += scheduler.complete(event)
                stepped = True
            else:
                self._obey(*event)
            event = None if self._events.empty() else self._events.get()

        while scheduler.steps_in_flight < _STEPS_IN_FLIGHT and (step := scheduler.plan()):
            self._steps.put(step)
        # A frame tells the gateway that we are alive, so none is sent while a step is merely under way.
        if stepped or not scheduler.steps_in_flight:
            self._send(updates)

    def _obey(self, message: Submit | Abort, gateway: Sink) -> None:
        if isinstance(message, Submit):
            self._gateways.add(gateway)
            for request in message.sequences:
                self._owners[request.id] = gateway
                self._scheduler.add(request)
        else:
            for sequence_id in message.ids:
                self._owners.pop(sequence_id, None)
                self._scheduler.abort(sequence_id)

    def _send(self, updates: list[Update]) -> None:
        stats = self._scheduler.take_stats()
        frames = {gateway: Frame([], stats) for gateway in self._gateways}
        for update in updates:
            if gateway := self._owners.pop(update.id, None) if update.finish_reason else self._owners.get(update.id):
                frames[gateway].updates.append(update)
        for gateway, frame in frames.items():
            try:
                gateway(frame)
            except OSError:
                self._gateways.discard(gateway)
                self._obey(Abort([key for key, owner in self._owners.items() if owner is gateway]), gateway)
                self.handle(Abort([]), gateway)  # a further turn, to use the room that this has freed
