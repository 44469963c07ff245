"""TCP connections that begin with a secret and a greeting."""

import contextlib
import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable

from msgspec import Struct

from ascend_ray.console import log
from ascend_ray.transport import greeting, wire
from ascend_ray.transport.greeting import VersionMismatchError

_SECRET_BYTES = 32
CONNECT_TIMEOUT_S = 10.0
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # a vanished node is noticed in 30 s


class Endpoint(Struct, frozen=True):
    host: str
    port: int
    secret: bytes  # our sockets are outside Ray's authentication

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


def open_port(host: str, port: int = 0) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024)


_mismatches: dict[Endpoint, VersionMismatchError] = {}


def dial(endpoint: Endpoint, timeout: float = CONNECT_TIMEOUT_S, peer: str = "the peer") -> socket.socket:
    """An endpoint belongs to one process, so one that speaks another protocol is never dialled again."""
    if known := _mismatches.get(endpoint):
        raise known.with_traceback(None)
    connection = socket.create_connection((endpoint.host, endpoint.port), timeout)
    try:
        connection.sendall(endpoint.secret)
        greeting.exchange(connection, f"{peer} at {endpoint}")
        _tune(connection)
    except Exception as error:
        connection.close()
        if isinstance(error, VersionMismatchError):
            _mismatches[endpoint] = error
            log.error("Cannot connect: %s", error)
        raise
    return connection


def _tune(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Listener:
    """Admits callers who know one of its secrets and speak our protocol.

    `on_caller` gets each connection on a new thread, with the number of the endpoint that was dialled, and owns it.
    """

    def __init__(
        self,
        host: str,
        on_caller: Callable[[socket.socket, int], None],
        peer: str,
        count: int = 1,
        *,
        known: Endpoint | None = None,
    ) -> None:
        """The port and the secrets are random, unless callers come to a `known` endpoint without being told."""
        self._socket, self._on_caller, self._peer = open_port(host, known.port if known else 0), on_caller, peer
        self.address, port, *_ = self._socket.getsockname()
        self.endpoints = [known or Endpoint(host, port, secrets.token_bytes(_SECRET_BYTES)) for _ in range(count)]
        self.mismatch: VersionMismatchError | None = None  # the latest
        self._is_open = True
        threading.Thread(target=self._accept, name="listener", daemon=True).start()

    def close(self) -> None:
        self._is_open = False
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which ends a waiting accept
        self._socket.close()

    def _accept(self) -> None:
        while self._is_open:
            try:
                connection, (host, *_) = self._socket.accept()
                threading.Thread(target=self._admit, args=(connection, host), name="caller", daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(1)

    def _admit(self, connection: socket.socket, host: str) -> None:
        try:
            connection.settimeout(CONNECT_TIMEOUT_S)
            wire.read_into(connection, offered := bytearray(_SECRET_BYTES))
            matches = [hmac.compare_digest(offered, each.secret) for each in self.endpoints]
            if not any(matches):
                raise ConnectionRefusedError
            greeting.exchange(connection, f"{self._peer} on {host}")
            _tune(connection)
        except (OSError, VersionMismatchError) as error:
            if isinstance(error, VersionMismatchError):
                log.error("Refused a connection: %s", error)
                self.mismatch = error
            connection.close()
        else:
            self._on_caller(connection, matches.index(True))


def listen(host: str, serve: Callable[[socket.socket], None], peer: str = "a peer") -> Endpoint:
    """For as long as the process lives, call `serve` on a new thread for each caller, and then hang up."""

    def on_caller(connection: socket.socket, number: int) -> None:
        with connection, contextlib.suppress(OSError):
            serve(connection)

    return Listener(host, on_caller, peer).endpoints[0]
