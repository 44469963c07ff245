"""The launcher for one device on one host: the engine runs in a child process, and no Ray is started."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable

from ascend_ray import host, wire
from ascend_ray.config import EngineSettings
from ascend_ray.console import Stopwatch
from ascend_ray.errors import EngineError
from ascend_ray.gateway.gateway import Gateway
from ascend_ray.gateway.model_text import ModelText, fetch_model
from ascend_ray.messages import Abort, EngineInfo, Failure, Frame, Launch, SequenceRequest, Submit


class LocalEngine:
    """Call `load`, then `connect` on the event loop, and always `close`."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._socket, theirs = socket.socketpair()
        with theirs:
            # A fresh interpreter, unlike multiprocessing, does not run the user's script again.
            # Its own session keeps Ctrl-C away from it, so that requests can drain first.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ascend_ray.engine.process", str(theirs.fileno())],
                env=os.environ | host.python_path(),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._parent_pid = os.getpid()
        self._watchdog: asyncio.TimerHandle | None = None
        self._waiting_since = 0.0  # the last frame, or the arrival of work after a pause
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None

    def load(self, stopwatch: Stopwatch) -> EngineInfo:
        """The child loads the weights while this process loads the tokenizer."""
        with stopwatch.phase("download"):
            folders = fetch_model(self._settings)
        try:
            self._socket.sendall(wire.pack(Launch(self._settings.for_engine(), folders.model)))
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
        receiver = wire.Receiver(Frame | Failure, self._on_message, lambda: self._fail(self._describe_exit()))
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: receiver, sock=self._socket
        )
        return self._gateway

    def close(self) -> None:
        if os.getpid() == self._parent_pid:  # a forked copy of the user's program must leave the engine alone
            self.failure = self.failure or "the engine has been shut down"
            self.process.kill()
            self.process.wait()

    def disconnect(self) -> None:
        """Release the socket. Must run on the event loop."""
        if transport := getattr(self, "_transport", None):
            transport.abort()
        else:
            self._socket.close()

    def submit(self, sequences: list[SequenceRequest]) -> None:
        if self.failure:
            raise EngineError(self.failure)
        self._transport.write(wire.pack(Submit(sequences)))
        if self._gateway.is_idle:
            self._waiting_since = time.monotonic()
        if self._watchdog is None:
            self._watch()

    def abort(self, ids: list[str]) -> None:
        if not self.failure:
            self._transport.write(wire.pack(Abort(ids)))

    async def probe(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    def _on_message(self, message: Frame | Failure) -> None:
        if isinstance(message, Failure):
            self._fail(message.message)
        else:
            self._waiting_since = time.monotonic()
            self._gateway.on_frame(message)

    def _watch(self) -> None:
        """Healthy means that steps complete while work waits. A frozen process cannot say so itself."""
        timeout = self._settings.stall_timeout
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
