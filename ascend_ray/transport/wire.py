"""Messages on a socket: a 4-byte length, then MessagePack."""

import asyncio
import contextlib
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

_LENGTH = struct.Struct("<I")
_MOST_UNSENT_BYTES = 256 << 20
_PIECE_BYTES = 1 << 20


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
    except (ConnectionError, TimeoutError):
        return


def read_message(connection: socket.socket, expected: Any) -> Any:
    """Exactly one, so that raw bytes can follow it."""
    read_into(connection, header := bytearray(_LENGTH.size))
    body, (size,) = bytearray(), _LENGTH.unpack(header)
    while len(body) < size:  # in pieces, since a damaged length may claim 4 GiB
        read_into(connection, piece := bytearray(min(size - len(body), _PIECE_BYTES)))
        body += piece
    return msgspec.msgpack.decode(body, type=expected)


def read_into(connection: socket.socket, buffer: Any) -> None:
    rest = memoryview(buffer)
    while rest:
        if not (size := connection.recv_into(rest)):
            raise ConnectionError("the peer has closed the connection")
        rest = rest[size:]


class Outbox:
    """Sends from any thread without ever waiting. A reader that falls too far behind is cut off."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._lock = threading.Lock()

    def send(self, message: object) -> None:
        data = pack(message)
        with self._lock, contextlib.suppress(OSError):  # whoever reads the socket learns that it has closed
            if self._unsent_bytes > _MOST_UNSENT_BYTES:
                self._connection.shutdown(socket.SHUT_RDWR)
                return
            if not self._unsent:
                with contextlib.suppress(BlockingIOError):
                    data = data[self._connection.send(data, socket.MSG_DONTWAIT) :]
                if not data:
                    return
                threading.Thread(target=self._catch_up, name="outbox", daemon=True).start()
            self._unsent.append(data)
            self._unsent_bytes += len(data)

    def _catch_up(self) -> None:
        with self._lock:
            data = self._unsent[0]
        with contextlib.suppress(OSError):
            while data:
                self._connection.sendall(data)
                with self._lock:
                    self._unsent_bytes -= len(self._unsent.popleft())
                    data = self._unsent[0] if self._unsent else b""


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


class MessageProtocol(asyncio.Protocol):
    """Hands each message to `on_message`, on the event loop."""

    def __init__(self, expected: Any, on_message: Callable[[Any], None], on_close: Callable[[], None]) -> None:
        self._unpacker = Unpacker(expected)
        self._on_message = on_message
        self._on_close = on_close

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()
