"""The step loop: plans step n + 1 while step n runs, and sends each gateway one frame per step."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ascend_ray.console import log
from ascend_ray.engine.executors import Executor, Outcome
from ascend_ray.engine.scheduler import Scheduler
from ascend_ray.errors import EngineError
from ascend_ray.messages import Abort, Failure, Frame, Launch, Limits, Step, Submit, Update

Sink = Callable[[Frame | Failure], None]  # writes to one gateway, and raises OSError once that has gone


class _Command(NamedTuple):
    message: Submit | Abort
    gateway: Sink


class EngineLoop:
    """Runs on its own thread, which sleeps while there is no work.

    Each member has a scheduler. One loop plans for them all, so a gang needs no vote on whether to step or to rest.
    """

    def __init__(self, executor: Executor, limits: Limits, launch: Launch) -> None:
        self.executor = executor
        stages, caching = launch.settings.pipeline_parallel_size, launch.settings.enable_prefix_caching
        self._schedulers = [Scheduler(limits, prefix_caching=caching, stages=stages) for _ in range(launch.members)]
        self._most_in_flight = stages + 1
        self._in_flight: deque[list[int]] = deque()  # for each step, the members that have work in it
        self._events: queue.SimpleQueue[_Command | Outcome | Exception] = queue.SimpleQueue()
        self._gateways: set[Sink] = set()
        self._owners: dict[str, Sink] = {}
        self.failure: str | None = None
        self.stopped = threading.Event()
        threading.Thread(target=self._run, name="scheduler", daemon=True).start()
        executor.start(self._events.put)

    def handle(self, message: Submit | Abort, gateway: Sink) -> None:
        """Safe from any thread. The sequences' updates will be written to `gateway`."""
        self._events.put(_Command(message, gateway))

    def _run(self) -> None:
        try:
            while True:
                self._turn()
        except EngineError as error:
            self.failure = str(error)
        except Exception as error:
            log.exception("The engine has stopped")
            self.failure = f"the engine has stopped: {type(error).__name__}: {error}"
        for gateway in self._gateways:
            with contextlib.suppress(OSError):
                gateway(Failure(self.failure))
        self.stopped.set()

    def _turn(self) -> None:
        updates: list[list[Update]] = [[] for _ in self._schedulers]
        loads, stepped = [], False
        event: _Command | Outcome | Exception | None = self._events.get()
        while event is not None:
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Outcome):
                for member in self._in_flight.popleft():
                    updates[member] += self._schedulers[member].complete(event.results[member])
                loads += event.expert_load
                stepped = True
            else:
                self._obey(*event)
            event = None if self._events.empty() else self._events.get()

        while len(self._in_flight) < self._most_in_flight and any(steps := [each.plan() for each in self._schedulers]):
            self._in_flight.append([member for member, step in enumerate(steps) if step])
            self.executor.submit([step or Step.empty() for step in steps])
        # A frame tells the gateway that we are alive, so none is sent while a step is merely under way.
        if stepped or not self._in_flight:
            for member, own in enumerate(updates):
                self._send(member, own, [] if member else list(map(sum, zip(*loads, strict=True))))

    def _obey(self, message: Submit | Abort, gateway: Sink) -> None:
        if isinstance(message, Submit):
            self._gateways.add(gateway)
            for request in message.sequences:
                self._owners[request.id] = gateway
                min(self._schedulers, key=lambda scheduler: scheduler.load).add(request)
        else:
            for sequence_id in message.ids:
                self._owners.pop(sequence_id, None)
                for scheduler in self._schedulers:
                    scheduler.abort(sequence_id)

    def _send(self, member: int, updates: list[Update], expert_load: list[int]) -> None:
        stats = self._schedulers[member].take_stats()
        stats.expert_load = expert_load
        frames = {gateway: Frame([], stats, member) for gateway in self._gateways}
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
