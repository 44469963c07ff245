"""A command's children. Each reads its orders from a pipe, and ends when that closes, so none outlives the command."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from ascend_ray.host import system
from ascend_ray.transport import wire


def spawn(module: str, orders: object, descriptors: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    """Its own session keeps Ctrl-C away from it, so that requests can drain first."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        env=os.environ | system.python_path(),
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        start_new_session=True,
    )
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # its end shows elsewhere
        process.stdin.write(wire.pack(orders))
        process.stdin.flush()
    return process


def kill(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.communicate()


def take_orders(expected: Any) -> Any:
    """In the child."""
    unpacker, orders = wire.Unpacker(expected, "the command"), list[Any]()
    while not orders:
        orders = unpacker.feed(_read_or_exit())
    threading.Thread(target=_read_or_exit, name="parent", daemon=True).start()
    return orders[0]


def _read_or_exit() -> bytes:
    if not (data := os.read(sys.stdin.fileno(), 1 << 16)):
        os._exit(0)
    return data
