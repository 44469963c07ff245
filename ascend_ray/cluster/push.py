"""The socket on which an engine pushes its frames to a gateway. No token travels through Ray."""

import asyncio
import hmac
import secrets
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from ascend_ray import wire
from ascend_ray.messages import Failure, Frame

SECRET_BYTES = 32
_CONNECT_TIMEOUT_S = 10.0


class ReplyAddress(msgspec.Struct, frozen=True):
    host: str
    port: int
    secret: bytes  # the socket is outside Ray's authentication


def connect(address: ReplyAddress, send_timeout: float | None) -> socket.socket:
    connection = socket.create_connection((address.host, address.port), _CONNECT_TIMEOUT_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(address.secret)
    connection.settimeout(send_timeout)
    return connection


class FrameListener:
    """Numbers the engines that connect from 0, and reuses the number of one that has gone."""

    def __init__(self, on_message: Callable[[Frame | Failure, int], None], on_close: Callable[[int], None]) -> None:
        self.on_message = on_message
        self.on_close = on_close
        self.secret = secrets.token_bytes(SECRET_BYTES)
        self.engines: set[int] = set()

    async def listen(self, host: str) -> ReplyAddress:
        self._server = await asyncio.get_running_loop().create_server(lambda: _Connection(self), host, 0)
        return ReplyAddress(host, self._server.sockets[0].getsockname()[1], self.secret)


class _Connection(asyncio.Protocol):
    def __init__(self, listener: FrameListener) -> None:
        self._listener = listener
        self._unpacker = wire.Unpacker(Frame | Failure)
        self._greeting = b""
        self._engine: int | None = None

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._deadline = asyncio.get_running_loop().call_later(_CONNECT_TIMEOUT_S, transport.abort)

    def data_received(self, data: bytes) -> None:
        listener = self._listener
        if self._engine is None:
            self._greeting += data
            if len(self._greeting) < SECRET_BYTES:
                return
            if not hmac.compare_digest(self._greeting[:SECRET_BYTES], listener.secret):
                self._transport.abort()
                return
            self._deadline.cancel()
            self._engine = min(set(range(len(listener.engines) + 1)) - listener.engines)
            listener.engines.add(self._engine)
            data = self._greeting[SECRET_BYTES:]
        for message in self._unpacker.feed(data):
            listener.on_message(message, self._engine)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._engine is not None:
            self._listener.engines.discard(self._engine)
            self._listener.on_close(self._engine)
