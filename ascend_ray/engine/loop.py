"""The step loop: plans step n + 1 while step n runs, and sends each gateway one frame per step."""

import queue
import threading
import time
from collections import deque
from typing import NamedTuple

from ascend_ray.console import log
from ascend_ray.engine.audience import Audience, Sink
from ascend_ray.engine.draft_depth import DraftDepth
from ascend_ray.engine.executors import Executor, Outcome
from ascend_ray.engine.grammars import Grammars
from ascend_ray.engine.leases import LeaseEvent, Leases
from ascend_ray.engine.scheduler import Scheduler
from ascend_ray.errors import EngineError
from ascend_ray.messages import (
    Abort,
    Compiled,
    EngineStats,
    Launch,
    Limits,
    Moved,
    Order,
    Recall,
    Report,
    Step,
    Submit,
    Subscribe,
    Update,
)

_LEASE_PERIOD_S = 0.25


class _Command(NamedTuple):
    order: Order | None
    gateway: Sink


class _Flight(NamedTuple):
    members: list[int]  # that have work in the step
    planned_at: float
    is_decode: bool
    depth: int


_Event = _Command | Outcome | Report | Exception


class EngineLoop:
    """Runs on its own thread, which sleeps while there is no work.

    Each member has a scheduler. One loop plans for them all, so a gang needs no vote on whether to step or to rest.
    """

    def __init__(self, executor: Executor, limits: Limits, launch: Launch) -> None:
        self.executor = executor
        stages, caching = launch.settings.parallel.pipeline_parallel_size, launch.settings.cache.enable_prefix_caching
        ranks = stages * launch.settings.parallel.tensor_parallel_size
        self._schedulers = [
            Scheduler(
                limits,
                prefix_caching=caching,
                stages=stages,
                leases=Leases(launch.transfer, ranks),
                grammars=Grammars(ranks),
            )
            for _ in range(launch.members)
        ]
        self._most_in_flight = stages + 1
        self._in_flight: deque[_Flight] = deque()
        speculation = launch.settings.speculation
        self._depth = DraftDepth(limits, adaptive=speculation.adaptive) if speculation else None
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._audience = Audience()
        self._updates: list[list[Update]] = [[] for _ in self._schedulers]  # yet to be told, by member
        self._aborted: set[str] = set()  # since the last frame, so news of them may still be waiting
        self._is_in_pool = launch.transfer is not None
        self.stats = [EngineStats() for _ in self._schedulers]  # the latest
        self.last_step_time = 0.0
        self.failure: str | None = None
        self.stopped = threading.Event()
        threading.Thread(target=self._run, name="scheduler", daemon=True).start()
        executor.start(self._events.put)

    def handle(self, order: Order | None, gateway: Sink) -> None:
        """Safe from any thread. A gateway's first order is Subscribe, and None says that it has gone."""
        self._events.put(_Command(order, gateway))

    def stop(self, reason: str) -> None:
        """No frame is sent after this returns."""
        self._events.put(EngineError(reason))
        self.stopped.wait()

    def _run(self) -> None:
        try:
            while True:
                self._turn()
        except EngineError as error:
            self.failure = str(error)
        except Exception as error:
            log.exception("The engine has stopped")
            self.failure = f"the engine has stopped: {type(error).__name__}: {error}"
        self.stopped.set()

    def _turn(self) -> None:
        loads, stepped = [], False
        event = self._wait()
        while event is not None:
            if isinstance(event, Outcome):
                self._complete(event)
                loads += event.expert_load
                stepped = True
            elif isinstance(event, Exception):
                raise event
            elif isinstance(event, Moved):
                self._record(event)
            elif isinstance(event, Compiled):
                for scheduler in self._schedulers:
                    scheduler.release(event.ticket)
            else:
                self._obey(*event)
            event = None if self._events.empty() else self._events.get()
        if self._is_in_pool:
            for own, scheduler in zip(self._updates, self._schedulers, strict=True):
                own += scheduler.settle_transfers()

        planned = []
        while len(self._in_flight) < self._most_in_flight and (steps := self._plan()):
            planned.append(steps)
        if must_tell_first := any(scheduler.has_urgent_news for scheduler in self._schedulers):
            self._tell(loads)
        for each in planned:
            self.executor.submit(each)
        # A frame tells the gateway that we are alive, so none is sent while a step is merely under way.
        if not must_tell_first and (stepped or any(self._updates) or not self._in_flight):
            self._tell(loads)

    def _plan(self) -> list[Step] | None:
        depth = self._depth.choose(max(each.running for each in self._schedulers)) if self._depth else 0
        if not any(own := [each.plan(depth) for each in self._schedulers]):
            return None
        steps = [step or Step.empty() for step in own]
        is_decode = bool(self._depth) and all(sum(step.counts) == len(step.seats) for step in steps)
        if depth:  # members that share experts must run the drafter equally often
            depth = min((step.depth for step in steps if step.seats), default=0)
            for step in steps:
                step.depth = depth
        members = [member for member, step in enumerate(own) if step]
        self._in_flight.append(_Flight(members, time.monotonic(), is_decode, depth))
        return steps

    def _complete(self, outcome: Outcome) -> None:
        flight = self._in_flight.popleft()
        for member in flight.members:
            self._updates[member] += self._schedulers[member].complete(outcome.results[member])
        seconds = max(1e-6, outcome.time - max(flight.planned_at, self.last_step_time))
        for member in flight.members:
            self._schedulers[member].count_time(seconds, outcome.results[member].device_seconds)
        if self._depth and flight.is_decode:
            self._depth.record(list(outcome.results.values()), flight.depth, seconds)
        self.last_step_time = outcome.time

    def _wait(self) -> _Event | None:
        has_leases = self._is_in_pool and any(scheduler.leases for scheduler in self._schedulers)
        try:
            return self._events.get(timeout=_LEASE_PERIOD_S if has_leases else None)
        except queue.Empty:
            return None

    def _obey(self, order: Order | None, gateway: Sink) -> None:
        audience = self._audience
        if isinstance(order, Submit):
            for request in order.sequences:
                if earlier := audience.owners.get(request.id):  # from a connection whose end is yet to be noticed
                    self._obey(Abort([request.id]), earlier)
            if any(request.id in self._aborted for request in order.sequences):
                self._tell([])  # while those ids have no owner, or news of an earlier run would pass for the new one's
            for request in order.sequences:
                audience.accept(gateway, request.member, request.id)
                self._schedulers[request.member].add(request, order.table)
        elif isinstance(order, Abort | None):
            for sequence_id in order.ids if order else audience.leave(gateway):
                if audience.owners.get(sequence_id) is gateway:
                    del audience.owners[sequence_id]
                    self._aborted.add(sequence_id)
                    for scheduler in self._schedulers:
                        scheduler.abort(sequence_id)
        elif isinstance(order, Subscribe):
            audience.join(gateway, [scheduler.prefixes.held for scheduler in self._schedulers], order.wants_prefixes)
        elif isinstance(order, Recall):
            self._schedulers[order.member].recall(order.count, lambda key: audience.owners.get(key) is gateway)
        else:
            self._record(order)

    def _record(self, event: LeaseEvent) -> None:
        for scheduler in self._schedulers:
            scheduler.leases.record(event)

    def _tell(self, expert_loads: list[list[int]]) -> None:
        updates, self._updates = self._updates, [[] for _ in self._schedulers]
        self._aborted.clear()
        for member, scheduler in enumerate(self._schedulers):
            news = scheduler.take_news()
            news.updates, self.stats[member] = updates[member], news.stats
            if expert_loads and not member:
                news.stats.expert_load = list(map(sum, zip(*expert_loads, strict=True)))
            self._audience.tell(member, news)
