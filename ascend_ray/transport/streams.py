"""Short conversations between event loops. They begin as those of `sockets` do, and notice a peer that is frozen."""

import asyncio
import contextlib
import hmac
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from msgspec import Struct

from ascend_ray.console import log
from ascend_ray.transport import greeting, wire
from ascend_ray.transport.sockets import CONNECT_TIMEOUT_S, Endpoint

_HEARTBEAT_S = 1.0
_LEAST_PATIENCE_S = 5 * _HEARTBEAT_S


class _Heartbeat(Struct, tag=True):
    pass


class MessageStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str, patience: float) -> None:
        self._reader, self._writer, self._peer = reader, writer, peer
        self._patience = max(patience, _LEAST_PATIENCE_S)

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.pack(message))

    async def receive(self, expected: Any) -> Any:
        while isinstance(message := await self._next(expected | _Heartbeat), _Heartbeat):
            pass
        return message

    async def wait_for_end(self) -> None:
        with contextlib.suppress(OSError, wire.ProtocolError):
            await self.receive(_Heartbeat)

    @contextlib.asynccontextmanager
    async def greeted(self) -> AsyncIterator["MessageStream"]:
        self.send(greeting.own_version())
        if (theirs := await self._next(greeting.Version)).protocol != greeting.PROTOCOL_VERSION:
            raise greeting.VersionMismatchError(self._peer, theirs)
        beating = asyncio.create_task(self._beat())
        try:
            yield self
        finally:
            beating.cancel()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            self.send(_Heartbeat())

    async def _next(self, expected: Any) -> Any:
        try:
            async with asyncio.timeout(self._patience):
                return await wire.receive_message(self._reader, expected, self._peer)
        except TimeoutError:
            raise TimeoutError(f"{self._peer} has been silent for {self._patience:g} s") from None
        except OSError as error:
            if not error.errno:  # one of ours, which names the peer
                raise
            raise ConnectionError(f"the connection to {self._peer} is lost: {error.strerror}") from None


@contextlib.asynccontextmanager
async def dial(endpoint: Endpoint, peer: str, patience: float) -> AsyncIterator[MessageStream]:
    peer = f"{peer} at {endpoint}"
    try:
        async with asyncio.timeout(min(patience, CONNECT_TIMEOUT_S)):
            reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
    except OSError as error:
        raise ConnectionError(f"{peer} cannot be reached: {str(error) or 'it does not answer'}") from None
    with contextlib.closing(writer):
        writer.write(endpoint.secret)
        async with MessageStream(reader, writer, peer, patience).greeted() as stream:
            yield stream


async def serve(
    port: socket.socket, secret: bytes, answer: Callable[[MessageStream], Awaitable[None]], peer: str, patience: float
) -> None:
    """Until it is cancelled. Nothing is read from a caller beyond a wrong secret."""

    async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                offered = await reader.readexactly(len(secret))
            if hmac.compare_digest(offered, secret):
                async with MessageStream(reader, writer, peer, patience).greeted() as stream:
                    await answer(stream)
        except greeting.VersionMismatchError as error:
            log.error("Refused a connection: %s", error)
        except (OSError, EOFError, wire.ProtocolError, asyncio.CancelledError):
            pass  # the caller has something to lose, so it is the one to report this
        finally:
            writer.close()

    with contextlib.closing(await asyncio.start_server(admit, sock=port, backlog=socket.SOMAXCONN)):
        await asyncio.Event().wait()
