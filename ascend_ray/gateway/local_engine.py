"""The launcher for one engine, which runs in a child process. With a single rank, no Ray is started."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

from ascend_ray import host, wire
from ascend_ray.config import EngineSettings
from ascend_ray.console import Stopwatch, log
from ascend_ray.errors import EngineError
from ascend_ray.gateway.gateway import Gateway
from ascend_ray.gateway.model_text import ModelText, fetch_model
from ascend_ray.gateway.summary import log_ranks
from ascend_ray.messages import Abort, EngineInfo, EngineStats, Failure, Frame, Launch, SequenceRequest, Submit

_GROUP_GRACE_S = 10.0  # a group watches its own ranks and names the late one, so it gets to speak first
_EXIT_TIMEOUT_S = 3.0


class LocalEngine:
    """Call `load`, then `connect` on the event loop, and always `close`."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._uses_ray = settings.total_ranks > 1 or bool(settings.ray_address)
        module = "ascend_ray.cluster.process" if self._uses_ray else "ascend_ray.engine.process"
        self._socket, theirs = socket.socketpair()
        with theirs:
            # A fresh interpreter, unlike multiprocessing, does not run the user's script again.
            # Its own session keeps Ctrl-C away from it, so that requests can drain first.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                env=os.environ | host.python_path(),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._parent_pid = os.getpid()
        self._watchdog: asyncio.TimerHandle | None = None
        self._waiting_since = 0.0  # the last frame, or the arrival of work after a pause
        self.failure: str | None = None
        self._outage: str | None = None  # why the group is being rebuilt
        self.on_failure: Callable[[], None] = lambda: None

    def load(self, stopwatch: Stopwatch) -> EngineInfo:
        """The child loads the weights while this process loads the tokenizer."""
        with stopwatch.phase("download"):
            folders = fetch_model(self._settings)
        settings = self._settings.for_engine()
        members, ranks = settings.data_parallel_size, settings.total_ranks
        launch = Launch(settings, folders.model, members, ranks, host.free_memory_bytes(), revision=folders.revision)
        try:
            self._socket.sendall(wire.pack(launch))
        except OSError:
            raise EngineError(self._describe_exit()) from None
        with stopwatch.phase("tokenizer"):
            self._text = ModelText(self._settings, folders)
        outcome: EngineInfo | Failure | None = next(wire.receive(self._socket, EngineInfo | Failure), None)
        if outcome is None:
            raise EngineError(self._describe_exit())
        if isinstance(outcome, Failure):
            raise outcome.as_error()
        self._info: EngineInfo = outcome
        return self._info

    async def connect(self, model_name: str) -> Gateway:
        self._gateway = Gateway(self._settings, model_name, self._text, self._info, self)
        receiver = wire.Receiver(
            Frame | Failure | EngineInfo, self._on_message, lambda: self._fail(self._describe_exit())
        )
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: receiver, sock=self._socket
        )
        return self._gateway

    def close(self) -> None:
        if os.getpid() == self._parent_pid:  # a forked copy of the user's program must leave the engine alone
            self.failure = self.failure or "the engine has been shut down"
            descendants = []
            if self._uses_ray and self.process.poll() is None:
                descendants = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            self.process.wait()
            _see_off(descendants)

    def disconnect(self) -> None:
        """Release the socket. Must run on the event loop."""
        if transport := getattr(self, "_transport", None):
            transport.abort()
        else:
            self._socket.close()

    def submit(self, sequences: list[SequenceRequest]) -> None:
        self._require_health()
        self._transport.write(wire.pack(Submit(sequences)))
        if self._gateway.is_idle:
            self._waiting_since = time.monotonic()
        if self._watchdog is None:
            self._watch()

    def abort(self, ids: list[str]) -> None:
        if not self.failure:
            self._transport.write(wire.pack(Abort(ids)))

    async def probe(self) -> None:
        self._require_health()

    def _require_health(self) -> None:
        if problem := self.failure or self._outage:
            raise EngineError(problem)

    def _on_message(self, message: Frame | Failure | EngineInfo) -> None:
        self._waiting_since = time.monotonic()
        if isinstance(message, Frame):
            self._gateway.on_frame(message)
        elif isinstance(message, EngineInfo):
            log.info("The group is serving again")
            log_ranks(message)
            self._outage = None
        elif message.restarting:
            self._outage = f"{message.message}; the group is being rebuilt"
            log.error("%s", self._outage)
            self._gateway.fail(self._outage)
            for member in range(self._info.members):
                self._gateway.on_frame(Frame([], EngineStats(), member))
        else:
            self._fail(message.message)

    def _watch(self) -> None:
        """Healthy means that steps complete while work waits. A frozen process cannot say so itself."""
        timeout = self._settings.stall_timeout + _GROUP_GRACE_S * self._uses_ray
        silence = time.monotonic() - self._waiting_since
        self._watchdog = None
        if silence < timeout:
            self._watchdog = asyncio.get_running_loop().call_later(timeout - silence, self._watch)
        elif not self._gateway.is_idle:
            self._fail(f"the engine has finished no step for {timeout:g} s (--stall-timeout)")

    def _fail(self, message: str) -> None:
        if not self.failure:
            self.failure = message
            self._gateway.fail(message)
            self.on_failure()

    def _describe_exit(self) -> str:
        try:
            status = self.process.wait(timeout=1)
        except subprocess.TimeoutExpired:
            return "the engine has closed its connection"
        hint = "; the system may have run out of memory" if status == -9 else ""
        return f"the engine process has ended with {f'signal {-status}' if status < 0 else f'status {status}'}{hint}"


def _see_off(processes: list[psutil.Process]) -> None:
    """An embedded Ray ends by itself once the engine has gone. Wait for that, and kill what is late."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline + _EXIT_TIMEOUT_S:
                    break
                if time.monotonic() > deadline:
                    process.kill()
                time.sleep(0.01)
