"""The engine as a child process. It speaks over the socket it inherits, and exits when its parent closes that."""

import os
import socket
import sys
import threading

from ascend_ray import wire
from ascend_ray.console import configure_logging, log
from ascend_ray.engine.loop import EngineLoop
from ascend_ray.engine.startup import start_engine
from ascend_ray.messages import Abort, Launch, Submit


class _Child:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._engine: EngineLoop | None = None

    def run(self) -> None:
        send = self._send  # one object, because the engine tells gateways apart by it
        for message in wire.receive(self._connection, Launch | Submit | Abort):
            if isinstance(message, Launch):
                # On a thread, so that the parent's death is noticed during a long load too.
                threading.Thread(target=self._start, args=(message,), name="start", daemon=True).start()
            elif self._engine:
                self._engine.handle(message, send)

    def _start(self, launch: Launch) -> None:
        self._engine, outcome = start_engine(launch)
        self._send(outcome)

    def _send(self, message: object) -> None:
        self._connection.sendall(wire.pack(message))


if __name__ == "__main__":
    configure_logging()
    try:
        _Child(socket.socket(fileno=int(sys.argv[1]))).run()
    except Exception:
        log.exception("The engine received a message that it cannot read")
    os._exit(0)  # without waiting for a step that nobody wants
