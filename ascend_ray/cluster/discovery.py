"""Keeps a gateway connected to every replica of one pool."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

from ray.serve.handle import DeploymentHandle

from ascend_ray.cluster.directory import Directory, ReplicaEntry, is_dead
from ascend_ray.cluster.replica_log import repeat
from ascend_ray.config.roles import Role
from ascend_ray.console import log
from ascend_ray.gateway.routing.replicas import Replica
from ascend_ray.gateway.routing.router import Router
from ascend_ray.launch.summary import log_notices
from ascend_ray.protocol.events import EngineEvent, EngineInfo, LogLine, Notice
from ascend_ray.transport import sockets, wire

_PERIOD_S = 0.5


class Discovery:
    def __init__(self, router: Router, role: Role, directory: Directory, pool: DeploymentHandle[Any]) -> None:
        self._router, self._role, self._directory, self._pool = router, role, directory, pool
        self._connected: set[ReplicaEntry] = set()
        self._dead: set[ReplicaEntry] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_waking = False
        self._has_started = False

    async def start(self) -> None:
        self._spawn(self._watch())
        await asyncio.sleep(_PERIOD_S)
        self._has_started = True

    def wake(self) -> None:
        if not self._is_waking:
            self._is_waking = True
            self._spawn(self._wake())

    async def _wake(self) -> None:
        with contextlib.suppress(Exception):
            await self._pool.wake.remote()
        await asyncio.sleep(_PERIOD_S)
        self._is_waking = False

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(Exception):  # while Ray's head is away, the replicas that we know go on serving
                for entry in await asyncio.to_thread(self._find_newcomers, set(self._connected)):
                    self._connected.add(entry)
                    self._spawn(self._attend(entry))
            await asyncio.sleep(_PERIOD_S)

    def _find_newcomers(self, known: set[ReplicaEntry]) -> list[ReplicaEntry]:
        others = set(self._directory.entries()) - known
        self._dead = {entry for entry in others if entry in self._dead or is_dead(entry)}
        return list(others - self._dead)

    async def _attend(self, entry: ReplicaEntry) -> None:
        router, closed = self._router, asyncio.Event()
        replica = Replica(entry.id, self._role, entry.number)

        def on_event(event: EngineEvent | LogLine) -> None:
            if isinstance(event, LogLine):
                repeat(event)
            elif not closed.is_set():
                if isinstance(event, EngineInfo):
                    if self._has_started:
                        log.info("%s is ready: %s", str(replica).capitalize(), "; ".join(map(str, event.ranks)))
                    log_notices(str(replica).capitalize(), event)
                elif isinstance(event, Notice) and event.state == "draining" and not router.refusal:
                    log.info("%s is being removed", str(replica).capitalize())
                router.on_event(replica, event)

        def hang_up(reason: str) -> None:
            closed.set()
            router.remove(replica, reason)

        def send(command: object) -> None:
            if not closed.is_set():
                receiver.transport.write(wire.pack(command))

        receiver = wire.MessageProtocol(
            EngineEvent | LogLine, on_event, lambda: hang_up("its process or its node was lost")
        )
        replica.send, replica.hang_up = send, hang_up
        try:
            connection = await asyncio.to_thread(sockets.dial, entry.endpoint)
            router.replicas.append(replica)
            await asyncio.get_running_loop().create_connection(lambda: receiver, sock=connection)
            await closed.wait()
            receiver.transport.abort()
        except OSError as error:
            hang_up(str(error))
        finally:
            self._connected.remove(entry)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
