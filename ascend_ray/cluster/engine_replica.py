"""An engine as a Serve replica. On an embedded Ray, a single rank runs in the replica's own process."""

import asyncio
import threading

import msgspec

from ascend_ray import wire
from ascend_ray.cluster import push
from ascend_ray.cluster.placement import Demand
from ascend_ray.cluster.rank_actors import RankActors
from ascend_ray.engine.startup import start_engine
from ascend_ray.errors import EngineError
from ascend_ray.messages import Abort, Failure, Frame, Launch, SequenceRequest, Submit


class Call(msgspec.Struct):
    sequence: SequenceRequest
    reply_to: push.ReplyAddress


class EngineReplica:
    """Arguments and results are MessagePack, so Ray pickles nothing but bytes."""

    def __init__(self, message: bytes) -> None:
        launch, demand = msgspec.msgpack.decode(message, type=tuple[Launch, Demand | None])
        if demand:
            actors = RankActors(launch, demand)
            self._engine, self._info = actors.start_engine()
            threading.Thread(target=self._free_after_failure, args=(actors,), daemon=True).start()
        else:
            self._engine, self._info = start_engine(launch)
        self._stall_timeout = launch.settings.stall_timeout
        self._gateways: dict[push.ReplyAddress, _GatewaySink] = {}

    async def info(self) -> bytes:
        await self.check_health()
        return msgspec.msgpack.encode(self._info)

    async def generate(self, message: bytes) -> None:
        """Lasts as long as the sequence, so that Serve counts it as load and can cancel it."""
        await self.check_health()
        call = msgspec.msgpack.decode(message, type=Call)
        # Replicas on different nodes can have different room, and the gateway has asked only one.
        sampling, room = call.sequence.sampling, self._info.limits.max_model_len - len(call.sequence.prompt)
        if room < min(1, sampling.max_tokens):
            raise EngineError("the prompt is too long for this replica's cache; set --max-model-len")
        call.sequence.sampling = msgspec.structs.replace(sampling, max_tokens=min(sampling.max_tokens, room))
        if (sink := self._gateways.get(call.reply_to)) is None or sink.broken:
            sink = self._gateways[call.reply_to] = _GatewaySink(call.reply_to, self._stall_timeout)
        finished = sink.unfinished[call.sequence.id] = asyncio.get_running_loop().create_future()
        self._engine.handle(Submit([call.sequence]), sink)
        try:
            await finished
        except asyncio.CancelledError:
            self._engine.handle(Abort([call.sequence.id]), sink)
            raise
        finally:
            del sink.unfinished[call.sequence.id]

    async def check_health(self) -> None:
        if self._engine.failure:
            raise EngineError(self._engine.failure)
        if self._engine.executor.step_age > self._stall_timeout:
            failure = f"the engine has finished no step for {self._stall_timeout:g} s (--stall-timeout)"
            for sink in self._gateways.values():
                sink.settle(list(sink.unfinished), failure)
            raise EngineError(failure)

    def _free_after_failure(self, actors: RankActors) -> None:
        self._engine.stopped.wait()
        actors.close()


class _GatewaySink:
    """Called on the scheduler's thread. Writes the frame, then ends the calls whose sequences are over."""

    def __init__(self, address: push.ReplyAddress, timeout: float) -> None:
        self._connection = push.connect(address, timeout)
        self._loop = asyncio.get_running_loop()
        self.unfinished: dict[str, asyncio.Future[None]] = {}
        self.broken = False

    def __call__(self, message: Frame | Failure) -> None:
        try:
            self._connection.sendall(wire.pack(message))
        except OSError as error:
            self._connection.close()
            self._loop.call_soon_threadsafe(self._break, f"the engine lost its link to the gateway: {error}")
            raise
        if isinstance(message, Failure):
            self._loop.call_soon_threadsafe(self._break, message.message)
        elif ended := [update.id for update in message.updates if update.finish_reason]:
            self._loop.call_soon_threadsafe(self.settle, ended)

    def settle(self, ids: list[str], failure: str | None = None) -> None:
        for sequence_id in ids:
            if (future := self.unfinished.get(sequence_id)) and not future.done():
                future.set_exception(EngineError(failure)) if failure else future.set_result(None)

    def _break(self, failure: str) -> None:
        self.broken = True
        self.settle(list(self.unfinished), failure)
