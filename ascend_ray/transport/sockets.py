"""TCP connections that begin with a secret."""

import contextlib
import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable

from msgspec import Struct

SECRET_BYTES = 32
CONNECT_TIMEOUT_S = 10.0
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # a vanished node is noticed in 30 s


class Endpoint(Struct, frozen=True):
    host: str
    port: int
    secret: bytes  # our sockets are outside Ray's authentication

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


def open_port(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024)


def dial(endpoint: Endpoint, timeout: float = CONNECT_TIMEOUT_S) -> socket.socket:
    connection = socket.create_connection((endpoint.host, endpoint.port), timeout)
    connection.sendall(endpoint.secret)
    tune(connection)
    return connection


def tune(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def read_secret(connection: socket.socket, timeout: float) -> bytes:
    connection.settimeout(timeout)
    offered = b""
    while len(offered) < SECRET_BYTES and (piece := connection.recv(SECRET_BYTES - len(offered))):
        offered += piece
    return offered


def listen(host: str, serve: Callable[[socket.socket], None]) -> Endpoint:
    """For as long as the process lives, call `serve` on a new thread for each caller who knows the secret."""
    listener = open_port(host)
    endpoint = Endpoint(host, listener.getsockname()[1], secrets.token_bytes(SECRET_BYTES))

    def greet(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            if hmac.compare_digest(read_secret(connection, CONNECT_TIMEOUT_S), endpoint.secret):
                tune(connection)
                serve(connection)

    def accept() -> None:
        while True:
            try:
                threading.Thread(target=greet, args=(listener.accept()[0],), name="caller", daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(1)

    threading.Thread(target=accept, name="listener", daemon=True).start()
    return endpoint
