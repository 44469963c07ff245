"""What runs the engine's steps: a rank in this process, or a group of ranks behind sockets."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from ascend_ray.engine.execution.rank_sockets import RankSockets
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.protocol.control import Call, Reply
from ascend_ray.protocol.rank_messages import Done
from ascend_ray.protocol.steps import RankEvent, Step, StepResult
from ascend_ray.transport import wire

_LONGEST_PAUSE_S = 5.0  # between two looks at the ranks of an idle group


@dataclass
class ExecutorOutput:
    results: dict[int, StepResult]  # by DP rank
    expert_load: list[list[int]]
    time: float = field(default_factory=time.monotonic)


Emit = Callable[[ExecutorOutput | RankEvent | Exception], None]
RunSteps = Callable[
    [Callable[[float | None], Step | Call | None], Callable[[StepResult], None], Callable[[RankEvent | Reply], None]],
    None,
]


class Executor(Protocol):
    def start(self, report: Emit) -> None:
        """Outcomes are reported from another thread, in the order of their steps. An exception is the last report."""

    def submit(self, steps: list[Step]) -> None:
        """One step for each DP rank."""

    def call(self, call: Call) -> list[Future[Reply]]:
        """To every rank. One at a time, with no step in flight. The caller keeps the deadline, not the executor."""

    @property
    def step_age(self) -> float:
        """Seconds that a step has been running, unless the executor watches that itself."""


class InProcess:
    def __init__(self, run_steps: RunSteps, take_load: Callable[[], list[int] | None]) -> None:
        self._run_steps, self._take_load = run_steps, take_load
        self._steps: queue.SimpleQueue[Step | Call] = queue.SimpleQueue()
        self._started: deque[float] = deque()

    def start(self, report: Emit) -> None:
        threading.Thread(target=self._run, args=(report,), name="rank", daemon=True).start()

    def submit(self, steps: list[Step]) -> None:
        self._steps.put(steps[0])

    def call(self, call: Call) -> list[Future[Reply]]:
        self._reply = Future[Reply]()
        self._steps.put(call)
        return [self._reply]

    @property
    def step_age(self) -> float:
        return time.monotonic() - min(self._started.copy(), default=time.monotonic())

    def _take(self, timeout: float | None) -> Step | Call | None:
        try:
            step = self._steps.get(timeout=timeout)
        except queue.Empty:
            return None
        if type(step) is not Call:
            self._started.append(time.monotonic())
        return step

    def _run(self, report: Emit) -> None:
        def deliver(result: StepResult) -> None:
            load = self._take_load()
            self._started.popleft()
            report(ExecutorOutput({0: result}, [load] if load else []))

        def on_event(event: RankEvent | Reply) -> None:
            if isinstance(event, Reply):
                self._reply.set_result(event)
            else:
                report(event)

        try:
            self._run_steps(self._take, deliver, on_event)
        except Exception as error:
            report(error)


class Group:
    """A step is over when every rank has answered it. An idle group gets an empty one now and then, to the same end."""

    step_age = 0.0

    def __init__(self, ranks: RankSockets, mesh: Mesh, stall_timeout: float) -> None:
        self._ranks, self._mesh, self._stall_timeout = ranks, mesh, stall_timeout
        self._model_parallel_size = mesh.size // mesh.dp_size
        self._answers: list[deque[Done]] = [deque() for _ in range(mesh.size)]
        self._is_wanted: deque[bool] = deque()  # for each step in flight; false for our own empty ones
        self._replies: dict[tuple[int, int], Future[Reply]] = {}  # still to come, by call and rank
        self._sending = threading.Lock()
        self._last_progress = time.monotonic()

    def start(self, report: Emit) -> None:
        threading.Thread(target=self._watch, args=(report,), name="ranks", daemon=True).start()

    def submit(self, steps: list[Step]) -> None:
        if self._mesh.expert_parallel and len(steps) > 1:  # the DP group must agree on the shape of its collectives
            tokens = max(sum(step.counts) * (1 + step.num_draft_tokens) for step in steps)
            prefills = any(sum(step.counts) > len(step.req_indices) or step.reads_media for step in steps)
            for step in steps:
                step.dp_tokens, step.dp_prefills = tokens, prefills
        with self._sending:
            self._send(steps, is_wanted=True)

    def call(self, call: Call) -> list[Future[Reply]]:
        replies, data = [Future[Reply]() for _ in range(self._mesh.size)], wire.pack(call)
        with self._sending:
            for rank, reply in enumerate(replies):
                self._replies[call.id, rank] = reply
                self._ranks.send(rank, data)
        return replies

    def _send(self, steps: list[Step], is_wanted: bool) -> None:
        if not self._is_wanted:
            self._last_progress = time.monotonic()
        self._is_wanted.append(is_wanted)
        packed = list(map(wire.pack, steps))
        for rank in range(self._mesh.size):
            self._ranks.send(rank, packed[rank // self._model_parallel_size])

    def _watch(self, report: Emit) -> None:
        ranks, pause = self._ranks, min(_LONGEST_PAUSE_S, self._stall_timeout / 4)
        try:
            while True:
                for rank, message in ranks.receive(pause):
                    if isinstance(message, Done):
                        self._answers[rank].append(message)
                    elif isinstance(message, RankEvent):
                        report(message)
                    elif isinstance(message, Reply):
                        self._replies.pop((message.id, rank)).set_result(message)
                while all(self._answers):
                    self._finish_step(report)
                is_busy = bool(self._is_wanted)
                waited = time.monotonic() - self._last_progress
                if ranks.stuck or (is_busy and waited > self._stall_timeout):
                    raise ranks.blame(self._still_answering())
                if not is_busy and waited > pause / 2 and self._sending.acquire(blocking=False):
                    if not self._replies:  # or it would wait behind the call, and pass for a stall
                        self._send([Step.empty()] * self._mesh.dp_size, is_wanted=False)
                    self._sending.release()
        except Exception as error:
            ranks.close()
            report(error)

    def _still_answering(self) -> dict[int, int]:
        """A stage can freeze after its answer, with its output unsent. So those that are ahead must answer again."""
        ahead = {rank: len(self._is_wanted) - len(each) + 1 for rank, each in enumerate(self._answers) if each}
        if self._sending.acquire(blocking=False):
            for rank in ahead:
                self._ranks.send(rank, wire.pack(Step.empty()))
            self._sending.release()
            return ahead
        return dict.fromkeys(ahead, 0)

    def _finish_step(self, report: Emit) -> None:
        answers = [each.popleft() for each in self._answers]
        self._last_progress = time.monotonic()
        if self._is_wanted.popleft():
            results = {
                rank // self._model_parallel_size: done.result for rank, done in enumerate(answers) if done.result
            }
            report(ExecutorOutput(results, [done.expert_load for done in answers if done.expert_load]))
