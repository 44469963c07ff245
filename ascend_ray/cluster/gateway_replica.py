"""The gateway as Serve's ingress."""

import asyncio
import gc
import logging
from collections import deque
from typing import Any

import msgspec
import ray
from ray.serve.handle import DeploymentHandle

from ascend_ray.api.app import build_app
from ascend_ray.cluster.engine_replica import Call
from ascend_ray.cluster.push import FrameListener
from ascend_ray.config import EngineSettings
from ascend_ray.console import log
from ascend_ray.errors import EngineError
from ascend_ray.gateway.gateway import Gateway
from ascend_ray.gateway.model_text import ModelFolders, ModelText
from ascend_ray.messages import EngineInfo, EngineStats, Failure, Frame, SequenceRequest

_PROBE_TIMEOUT_S = 5.0


class GatewayLaunch(msgspec.Struct):
    settings: EngineSettings
    folders: ModelFolders
    model_names: list[str]
    key_digests: list[bytes]
    replicas: int


class GatewayReplica:
    """Also the gateway's link to the engines: one Serve call for each sequence, whose tokens come back by push."""

    async def __init__(self, message: bytes, engines: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        launch = msgspec.msgpack.decode(message, type=GatewayLaunch)
        self._log = _LogBuffer()
        log.addHandler(self._log)
        log.setLevel(logging.INFO)
        self._engines = engines
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._draining = False
        text = ModelText(launch.settings, launch.folders)
        self._info: bytes = await engines.info.remote()
        info = msgspec.msgpack.decode(self._info, type=EngineInfo)
        self._gateway = Gateway(launch.settings, launch.model_names[0], text, info, self)
        for engine in range(launch.replicas):
            self._gateway.metrics.engine(engine)
        self._listener = FrameListener(self._on_message, self._on_engine_gone)
        self._address = await self._listener.listen(ray.util.get_node_ip_address())
        self._app = build_app(self._gateway, launch.model_names, launch.key_digests)
        gc.freeze()

    async def __serve_build_asgi_app__(self) -> Any:
        return self._app

    # For the launcher

    async def info(self) -> bytes:
        return self._info

    async def take_log(self) -> list[tuple[int, str]]:
        return [self._log.lines.popleft() for _ in range(len(self._log.lines))]

    async def drain(self, give_up: bool) -> int:
        """Refuse new requests, and return how many are still running."""
        self._draining = True
        if give_up:
            self._gateway.fail("the server is shutting down")
        return self._gateway.load

    # For the gateway

    def submit(self, sequences: list[SequenceRequest]) -> None:
        self._refuse_if_draining()
        for sequence in sequences:
            self._calls[sequence.id] = asyncio.create_task(self._call(sequence))

    def abort(self, ids: list[str]) -> None:
        for sequence_id in ids:
            if call := self._calls.pop(sequence_id, None):
                call.cancel()

    async def probe(self) -> None:
        self._refuse_if_draining()
        response = self._engines.info.remote()
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                await response
        except Exception:
            response.cancel()
            raise EngineError("no engine replica answers") from None

    async def _call(self, sequence: SequenceRequest) -> None:
        response = self._engines.generate.remote(msgspec.msgpack.encode(Call(sequence, self._address)))
        try:
            await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except Exception as error:
            cause = getattr(error, "cause", error)
            reason = str(cause) if isinstance(cause, EngineError) else f"the engine was lost ({type(cause).__name__})"
            self._calls.pop(sequence.id, None)
            self._gateway.fail(reason, [sequence.id])
        finally:
            self._calls.pop(sequence.id, None)

    def _refuse_if_draining(self) -> None:
        if self._draining:
            raise EngineError("the server is shutting down")

    def _on_message(self, message: Frame | Failure, engine: int) -> None:
        if isinstance(message, Frame):
            self._gateway.on_frame(message, engine)
        else:
            log.error("Replica %d: %s", engine, message.message)

    def _on_engine_gone(self, engine: int) -> None:
        self._gateway.on_frame(Frame([], EngineStats()), engine)
        if not self._draining:
            log.warning("Replica %d has gone; Serve will replace it", engine)


class _LogBuffer(logging.Handler):
    """Keeps our log lines for the launcher to print, since a replica has no terminal."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[tuple[int, str]] = deque(maxlen=1000)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, record.getMessage()))
