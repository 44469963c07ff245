"""Messages on a socket: a 4-byte length, then MessagePack."""

import asyncio
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

_LENGTH = struct.Struct("<I")


def pack(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Unpacker:
    """Cuts a stream of bytes into messages of the expected types."""

    def __init__(self, expected: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(expected)
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        pending = self._pending
        pending += data
        while len(pending) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(pending)[0]
            if len(pending) < end:
                return
            body = pending[_LENGTH.size : end]
            del pending[:end]
            yield self._decoder.decode(body)


def receive(connection: socket.socket, expected: Any) -> Iterator[Any]:
    """Yield messages from a blocking socket until its other end closes."""
    unpacker = Unpacker(expected)
    try:
        while data := connection.recv(1 << 16):
            yield from unpacker.feed(data)
    except ConnectionError:
        return


class Inbox:
    """Messages from a blocking socket, one at a time."""

    def __init__(self, connection: socket.socket, expected: Any) -> None:
        self._connection, self._unpacker = connection, Unpacker(expected)
        self._messages: deque[Any] = deque()

    def take(self, timeout: float | None = None) -> Any:
        """None if none comes in time. Raises EOFError once the other end has closed."""
        while not self._messages:
            if timeout is not None and not _is_readable(self._connection, timeout):
                return None
            try:
                data = self._connection.recv(1 << 16)
            except OSError:
                data = b""
            if not data:
                raise EOFError
            self._messages.extend(self._unpacker.feed(data))
        return self._messages.popleft()


def _is_readable(connection: socket.socket, timeout: float) -> bool:
    """poll counts whole milliseconds, and select fails on high descriptors."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    if not poller.poll(0):
        time.sleep(timeout)
    return bool(poller.poll(0))


class Receiver(asyncio.Protocol):
    """Hands each message to `on_message`, on the event loop."""

    def __init__(self, expected: Any, on_message: Callable[[Any], None], on_close: Callable[[], None]) -> None:
        self._unpacker = Unpacker(expected)
        self._on_message = on_message
        self._on_close = on_close

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()
