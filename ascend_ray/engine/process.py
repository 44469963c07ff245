"""The engine as a child process. It speaks over the socket it inherits, and exits when its parent closes that."""

import gc
import os
import socket
import sys
import threading
from collections.abc import Iterator

from ascend_ray import wire
from ascend_ray.console import configure_logging, log
from ascend_ray.engine.loop import EngineLoop
from ascend_ray.errors import UserError
from ascend_ray.messages import Abort, Failure, Launch, Submit
from ascend_ray.rank.startup import start_rank


def main() -> None:
    configure_logging()
    gateway = socket.socket(fileno=int(sys.argv[1]))
    messages = wire.receive(gateway, Launch | Submit | Abort)
    if (launch := next(messages, None)) is None:
        return
    engines: list[EngineLoop] = []
    # Reading starts at once, so that the parent's death is noticed during a long load too.
    reader = threading.Thread(target=_relay, args=(messages, engines, gateway), name="commands")
    reader.start()
    try:
        runner, info = start_rank(launch)
    except UserError as error:
        gateway.sendall(wire.pack(Failure(str(error), user_error=True)))
    except Exception as error:
        log.exception("The engine could not start")
        gateway.sendall(wire.pack(Failure(f"the engine could not start: {type(error).__name__}: {error}")))
    else:
        engines.append(EngineLoop(runner.execute, info.limits, prefix_caching=launch.settings.enable_prefix_caching))
        gc.freeze()  # or each full collection would pause a step to walk all of torch
        gateway.sendall(wire.pack(info))
    reader.join()


def _relay(commands: Iterator[Submit | Abort], engines: list[EngineLoop], gateway: socket.socket) -> None:
    try:
        for command in commands:
            engines[0].handle(command, gateway)
    except Exception:
        log.exception("The engine received a message that it cannot read")
    os._exit(0)  # without waiting for a step that nobody wants


if __name__ == "__main__":
    main()
