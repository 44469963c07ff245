"""Gives the ranks on one host disjoint cores, even if they belong to different replicas."""

import contextlib
import os
import socket
import sys
from typing import NamedTuple

from ascend_ray.host import system
from ascend_ray.protocol.launch import Launch

_claims: list[socket.socket] = []  # held for as long as the process lives


class CoreShare(NamedTuple):
    threads: int
    is_exclusive: bool


def claim_cores(launch: Launch) -> CoreShare:
    """Pins the calling thread, and those that it starts later, unless the ranks outnumber the cores."""
    ranks, usable = launch.ranks_on_host, system.usable_cores()
    threads = launch.settings.device.cpu_threads or max(1, usable // ranks)
    share = CoreShare(threads, is_exclusive=threads * ranks <= usable)
    if ranks > 1 and share.is_exclusive and launch.settings.device.enable_cpu_binding and sys.platform == "linux":
        # A socket's abstract name is a lock that needs no file, and that a dead rank gives back.
        _claims.append(claim := socket.socket(socket.AF_UNIX))
        cores = system.physical_cores()
        size = len(cores) // ranks
        for number in range(ranks):
            with contextlib.suppress(OSError):
                claim.bind(f"\0ascend-ray/{launch.name}/{number}")
                os.sched_setaffinity(0, set().union(*cores[number * size : (number + 1) * size]))
                break
    return share
