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

from ascend_ray.config.topology import ServedModel
from ascend_ray.console import Stopwatch, log
from ascend_ray.errors import EngineError
from ascend_ray.gateway.gateway import Gateway
from ascend_ray.gateway.routing.replicas import Replica
from ascend_ray.gateway.text.model_text import ModelText, fetch_model
from ascend_ray.host import system
from ascend_ray.launch.summary import log_notices, log_ranks
from ascend_ray.protocol.events import EngineEvent, EngineInfo, Failure
from ascend_ray.protocol.launch import Launch
from ascend_ray.transport import wire

_EXIT_TIMEOUT_S = 3.0


class LocalEngine:
    """Call `load`, then `connect` on the event loop, and always `close`."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._settings = settings = model.settings
        self._uses_ray = settings.total_ranks > 1 or bool(settings.parallel.ray_address)
        module = "ascend_ray.cluster.process" if self._uses_ray else "ascend_ray.engine.process"
        self._socket, theirs = socket.socketpair()
        with theirs:
            # A fresh interpreter, unlike multiprocessing, does not run the user's script again.
            # Its own session keeps Ctrl-C away from it, so that requests can drain first.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                env=os.environ | system.python_path(),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._parent_pid = os.getpid()
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None

    def load(self, stopwatch: Stopwatch) -> EngineInfo:
        """The child loads the weights while this process loads the tokenizer."""
        with stopwatch.phase("download"):
            folders = fetch_model(
                self._settings, with_weights=not (self._settings.parallel.ray_address and system.is_in_ray_job())
            )
        settings = self._settings
        dp_size, ranks = settings.parallel.data_parallel_size, settings.total_ranks
        launch = Launch(
            settings.for_engine(), folders.model, dp_size, ranks, system.free_memory_bytes(), revision=folders.revision
        )
        try:
            self._socket.sendall(wire.pack(launch))
        except OSError:
            raise EngineError(self._describe_exit()) from None
        with stopwatch.phase("tokenizer"):
            self._text = ModelText(self._settings, folders)
        try:
            outcome: EngineInfo | Failure = wire.read_message(self._socket, EngineInfo | Failure)
        except ConnectionError:
            raise EngineError(self._describe_exit()) from None
        if isinstance(outcome, Failure):
            raise outcome.as_error()
        self._info: EngineInfo = outcome
        return self._info

    async def connect(self) -> Gateway:
        self._gateway = Gateway(self._model, self._text, self._info)
        self._replica = Replica(self._info.id, "both", 0, self._send, self._fail)
        self._gateway.router.replicas.append(self._replica)
        receiver = wire.MessageProtocol(EngineEvent, self._on_event, lambda: self._fail(self._describe_exit()))
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: receiver, sock=self._socket
        )
        self._gateway.router.on_event(self._replica, self._info)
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

    def _send(self, command: object) -> None:
        if not self.failure:
            self._transport.write(wire.pack(command))

    def _on_event(self, event: EngineEvent) -> None:
        if isinstance(event, Failure) and not event.restarting:
            self._fail(event.message)
        elif not self.failure:
            if isinstance(event, EngineInfo):
                log.info("A new group is serving")
                log_ranks(event)
                log_notices("The new group", event)
            self._gateway.router.on_event(self._replica, event)

    def _fail(self, message: str) -> None:
        if not self.failure:
            self.failure = self._gateway.router.refusal = message
            self._gateway.fail(message)
            self._gateway.router.remove(self._replica, message)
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
