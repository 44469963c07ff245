"""The engine's sockets to its ranks, and the question of which rank is to blame."""

import contextlib
import selectors
import socket
import time
from collections.abc import Iterator
from typing import Any

from ascend_ray.console import log
from ascend_ray.errors import EngineError, UserError
from ascend_ray.protocol import rank_messages
from ascend_ray.protocol.events import Failure, LogLine, Place
from ascend_ray.transport import wire

_GRACE_S = 1.5  # for the ranks that wait on the same peer to say so too


class RankSockets:
    def __init__(self, connections: list[socket.socket], stall_timeout: float) -> None:
        self.places: dict[int, Place] = {}
        self._connections, self._stall_timeout = connections, stall_timeout
        self._selector = selectors.DefaultSelector()
        for rank, connection in enumerate(connections):
            inbox = wire.Inbox(connection, rank_messages.FromRank, f"rank {rank}")
            self._selector.register(connection, selectors.EVENT_READ, (rank, inbox))
        self.stuck: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._connections)

    def send(self, rank: int, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a rank that has gone
            self._connections[rank].sendall(data)

    def receive(self, timeout: float) -> Iterator[tuple[int, Any]]:
        """What arrives first. Raises if a rank has died or failed, notes those that are stuck, and logs their lines."""
        for key, _ in self._selector.select(timeout):
            rank, inbox = key.data
            try:
                messages = inbox.read()
            except EOFError:
                raise EngineError(f"{self.name(rank)} has died") from None
            for message in messages:
                if isinstance(message, Failure):
                    raise (UserError if message.user_error else EngineError)(f"{self.name(rank)}: {message.message}")
                if isinstance(message, rank_messages.Stuck):
                    self.stuck[rank] = message.message
                elif isinstance(message, LogLine):
                    log.log(message.level, "From %s: %s", self.name(rank), message.message)
                else:
                    yield rank, message

    def blame(self, owed: dict[int, int]) -> EngineError:
        """The others wait for a rank that neither gives the answers it `owed`, nor complains of a peer."""
        owed, deadline = dict(owed), time.monotonic() + _GRACE_S
        while (left := deadline - time.monotonic()) > 0:
            for rank, message in self.receive(left):
                if isinstance(message, rank_messages.Alive):
                    owed[rank] = 0
                elif rank in owed:
                    owed[rank] -= 1
        silent = [rank for rank in range(len(self)) if owed.get(rank, 1) > 0 and rank not in self.stuck]
        if silent := [rank for rank in silent if rank not in owed] or silent:  # those that are behind come first
            names = " and ".join(map(self.name, silent[:4])) + (" and more" if silent[4:] else "")
            return EngineError(f"{names} did not answer within {self._stall_timeout:g} s (--stall-timeout)")
        reports = "; ".join(f"{self.name(rank)}: {message}" for rank, message in sorted(self.stuck.items())[:4])
        return EngineError(f"a collective failed though every rank is alive, so check the network. {reports}")

    def name(self, rank: int) -> str:
        return f"rank {rank} ({self.places[rank]})" if rank in self.places else f"rank {rank}"

    def close(self) -> None:
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # this also ends a send that is blocked on a frozen rank
            connection.close()
