"""The engine as a child process. It speaks over the socket it inherits, and exits when its parent closes that."""

import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ascend_ray.console import configure_logging, log, use_log_format
from ascend_ray.engine.server import EngineServer
from ascend_ray.engine.startup import describe_failure, start_engine
from ascend_ray.protocol.launch import Launch
from ascend_ray.transport import wire


def run_child(server: EngineServer, body: Callable[[EngineServer, Future[Launch]], None]) -> None:
    configure_logging()
    launch: Future[Launch] = Future()
    # On a thread, so that the parent's death is noticed during a long load too.
    threading.Thread(target=_listen, args=(server, launch), name="parent", daemon=True).start()
    try:
        body(server, launch)
    except Exception as error:
        server.announce(describe_failure(error))
    threading.Event().wait()


def _listen(server: EngineServer, launch: Future[Launch]) -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    try:
        first = wire.read_message(connection, Launch)
        use_log_format(first.settings.observability.log_format)
        server.attend(connection, on_joined=lambda: launch.set_result(first))
    except ConnectionError:
        pass
    except Exception:
        log.exception("The engine received a message that it cannot read")
    os._exit(0)  # without waiting for a step that nobody wants


def _run_one_rank(server: EngineServer, launch: Future[Launch]) -> None:
    import ascend_ray.rank.driver  # noqa: F401 (torch loads while the parent finds the model)

    server.serve(*start_engine(launch.result()))


if __name__ == "__main__":
    run_child(EngineServer(), _run_one_rank)
