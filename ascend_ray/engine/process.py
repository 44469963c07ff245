"""The engine as a child process. It speaks over the socket it inherits, and exits when its parent closes that."""

import os
import queue
import socket
import sys
import threading
from collections.abc import Callable

from ascend_ray import wire
from ascend_ray.console import configure_logging, log
from ascend_ray.engine.loop import EngineLoop
from ascend_ray.engine.startup import describe_failure, start_engine
from ascend_ray.messages import Abort, EngineInfo, Failure, Frame, Launch, Submit


class Parent:
    def __init__(self) -> None:
        self._connection = socket.socket(fileno=int(sys.argv[1]))
        self._engine: EngineLoop | None = None
        self.launches: queue.SimpleQueue[Launch] = queue.SimpleQueue()
        # On a thread, so that the parent's death is noticed during a long load too.
        threading.Thread(target=self._listen, name="parent", daemon=True).start()

    def serve(self, engine: EngineLoop, info: EngineInfo) -> str:
        """Until the engine stops. Returns why."""
        self._engine = engine
        self.send(info)
        engine.stopped.wait()
        self._engine = None
        return str(engine.failure)

    def send(self, message: object) -> None:
        self._connection.sendall(wire.pack(message))

    def _listen(self) -> None:
        def sink(message: Frame | Failure) -> None:
            if isinstance(message, Frame):  # a failure is reported by whoever called `serve`
                self.send(message)

        try:
            for message in wire.receive(self._connection, Launch | Submit | Abort):
                if isinstance(message, Launch):
                    self.launches.put(message)
                elif engine := self._engine:
                    engine.handle(message, sink)
        except Exception:
            log.exception("The engine received a message that it cannot read")
        os._exit(0)  # without waiting for a step that nobody wants


def run_child(body: Callable[[Parent], None]) -> None:
    configure_logging()
    parent = Parent()
    try:
        body(parent)
    except Exception as error:
        parent.send(describe_failure(error))
    threading.Event().wait()


def _run_one_rank(parent: Parent) -> None:
    import ascend_ray.rank.driver  # noqa: F401 (torch loads while the parent finds the model)

    parent.send(Failure(parent.serve(*start_engine(parent.launches.get()))))


if __name__ == "__main__":
    run_child(_run_one_rank)
