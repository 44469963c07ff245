"""A gateway's control calls to the replicas of one model."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from ascend_ray.config.roles import Role
from ascend_ray.errors import EngineError, RequestError
from ascend_ray.gateway.routing.replicas import Replica
from ascend_ray.protocol.control import Call, Operation, Reply
from ascend_ray.protocol.events import Failure

_GRACE_S = 5.0  # an engine keeps the deadline too, and knows who is late


async def _no_registry(role: Role, operation: Operation) -> None:
    pass


class ControlCalls:
    def __init__(self, replicas: list[Replica]) -> None:
        self._replicas, self._ids = replicas, itertools.count()
        self._pending: dict[tuple[Replica, int], asyncio.Future[Reply]] = {}
        # Stores a pool's wanted state, and then connects to any replica that may have read it too early.
        self.commit: Callable[[Role, Operation], Awaitable[None]] = _no_registry

    async def call(self, operation: Operation, roles: Collection[Role]) -> list[Any]:
        """On every replica of these pools. It goes on if the caller is cancelled, or the pools would be left uneven."""
        return await asyncio.shield(self._call_pools(operation, roles))

    def on_reply(self, replica: Replica, reply: Reply) -> None:
        if (future := self._pending.get((replica, reply.id))) and not future.done():
            future.set_result(reply)

    def on_loss(self, replica: Replica, reason: str) -> None:
        for own, call_id in list(self._pending):
            if own is replica:
                self.on_reply(replica, Reply(call_id, problem=Failure(f"it was lost before it answered: {reason}")))

    async def _call_pools(self, operation: Operation, roles: Collection[Role]) -> list[Any]:
        """Only what the serving replicas have carried out becomes wanted state, and reaches those that are starting."""
        serving = [each for each in self._replicas if each.role in roles and (each.info or each.is_resizing)]
        results = await self._call_replicas(operation, serving)
        for role in roles:
            await self.commit(role, operation)
        others = [each for each in self._replicas if each.role in roles and each not in serving]
        return results + await self._call_replicas(operation, others)

    async def _call_replicas(self, operation: Operation, replicas: list[Replica]) -> list[Any]:
        replies = await asyncio.gather(*(self._call_replica(operation, each) for each in replicas))
        problems = {
            replica: reply.problem
            for replica, reply in zip(replicas, replies, strict=True)
            if reply.problem and not replica.is_draining  # which takes no further request
        }
        if problems:
            done = [str(replica) for replica, reply in zip(replicas, replies, strict=True) if not reply.problem]
            message = "; ".join(f"{replica}: {problem.message}" for replica, problem in problems.items())
            kind = RequestError if all(problem.user_error for problem in problems.values()) else EngineError
            raise kind(message + f"; but it was carried out on {', '.join(done)}" * bool(done))
        return [result for reply in replies for result in reply.results]

    async def _call_replica(self, operation: Operation, replica: Replica) -> Reply:
        call = Call(next(self._ids), operation)
        if replica not in self._replicas:
            return Reply(call.id, problem=Failure("it was lost before it was asked"))
        self._pending[replica, call.id] = future = asyncio.Future[Reply]()
        replica.send(call)
        try:
            return await asyncio.wait_for(future, operation.timeout + _GRACE_S)
        except TimeoutError:
            return Reply(call.id, problem=Failure(f"it did not answer {operation} within {operation.timeout:g} s"))
        finally:
            del self._pending[replica, call.id]
