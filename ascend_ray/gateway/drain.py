"""How a server that takes no further requests ends those that it has."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from ascend_ray.console import log

SHUTTING_DOWN = "the server is shutting down"
_POLL_S = 0.1


async def drain(
    count_running: Callable[[], Awaitable[int]],
    fail_running: Callable[[], Awaitable[object]],
    timeout: float,
    is_urgent: Callable[[], bool],
) -> None:
    deadline = time.monotonic() + timeout
    if running := await count_running():
        log.info("Draining %d requests for up to %g s; Ctrl-C ends them now", running, timeout)
    while running and not is_urgent() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
        running = await count_running()
    await fail_running()
