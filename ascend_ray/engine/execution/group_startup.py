"""Leads the ranks of a group through their start-up, phase by phase."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from ascend_ray.console import progress
from ascend_ray.engine.execution.rank_sockets import RankSockets
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.protocol import rank_messages
from ascend_ray.protocol.events import EngineInfo
from ascend_ray.protocol.launch import Launch
from ascend_ray.protocol.limits import Limits
from ascend_ray.transport import wire

_LEAST_PATIENCE_S = 30.0  # a rank's imports can hold up its heartbeat for longer than a short stall timeout


def start_group(ranks: RankSockets, launches: Sequence[Launch]) -> EngineInfo:
    """`launches` has one for each rank."""
    rendezvous = _Rendezvous(ranks, max(launches[0].settings.scheduler.stall_timeout, _LEAST_PATIENCE_S))
    hellos: list[rank_messages.Hello] = rendezvous.ask([])
    ranks.places = {rank: hello.place for rank, hello in enumerate(hellos)}
    rooms = rendezvous.ask([rank_messages.Join(launch, rank, hellos) for rank, launch in enumerate(launches)])
    fallbacks = {name: problem for room in rooms for name, problem in room.fallbacks.items()}
    with progress("Loading weights, in percent of each rank's", 100 * len(ranks)) as advance:
        rendezvous.ask([rank_messages.Load(_common_limits(rooms), fallbacks)] * len(ranks), advance)
    rooms = rendezvous.ask([rank_messages.Measure()] * len(ranks))
    captured = rendezvous.ask([rank_messages.Capture(_common_limits(rooms))] * len(ranks))
    sizes = sorted(set.intersection(*(set(each.graph_sizes) for each in captured)))
    meshes = (Mesh.of(launch, rank) for rank, launch in enumerate(launches))
    shards = ([own for rank in mesh.model_parallel_group for own in captured[rank].shards] for mesh in meshes)
    infos: list[EngineInfo] = rendezvous.ask([rank_messages.WarmUp(sizes, each) for each in shards])
    return structs.replace(
        max(infos, key=lambda info: info.weight_bytes),
        state_bytes=max(info.state_bytes for info in infos),
        notices=list(dict.fromkeys(notice for info in infos for notice in info.notices)),
        comms=sorted({comm for info in infos for comm in info.comms}),
        ranks=[hello.place for hello in hellos],
        kv_endpoints=[kv_endpoint for info in infos for kv_endpoint in info.kv_endpoints],
        fallbacks={name: problem for info in infos for name, problem in info.fallbacks.items()},
        dp_size=launches[0].dp_size,
    )


def _common_limits(rooms: list[rank_messages.Room]) -> Limits:
    """A stage without recurrent state has no opinion on snapshots."""
    columns = zip(*(structs.astuple(room.limits) for room in rooms), strict=True)
    least: list[Any] = [min((value for value in column if value is not None), default=None) for column in columns]
    return Limits(*least)


class _Rendezvous:
    def __init__(self, ranks: RankSockets, patience: float) -> None:
        self._ranks, self._patience = ranks, patience
        self._values: dict[str, bytes] = {}
        self._takers: defaultdict[str, list[int]] = defaultdict(list)
        self._percents = [0] * len(ranks)

    def ask(self, commands: Sequence[object], advance: Callable[[int], None] = lambda amount: None) -> list[Any]:
        ranks = self._ranks
        answers: dict[int, Any] = {}
        for rank, command in enumerate(commands):
            ranks.send(rank, wire.pack(command))
        heard = dict.fromkeys(range(len(ranks)), time.monotonic())
        while len(answers) < len(ranks):
            for rank, message in ranks.receive(1.0):
                heard[rank] = time.monotonic()
                if isinstance(message, rank_messages.Alive):
                    advance(message.percent_loaded - self._percents[rank])
                    self._percents[rank] = message.percent_loaded
                elif isinstance(message, rank_messages.Put | rank_messages.Take):
                    self._serve_store(rank, message)
                else:
                    answers[rank] = message
            longest_silence = max((time.monotonic() - heard[rank] for rank in heard.keys() - answers), default=0)
            if ranks.stuck or longest_silence > self._patience:
                raise ranks.blame(dict.fromkeys(answers, 0))
        return [answers[rank] for rank in range(len(ranks))]

    def _serve_store(self, rank: int, message: rank_messages.Put | rank_messages.Take) -> None:
        if isinstance(message, rank_messages.Put):
            self._values[message.key] = wire.pack(message)
        else:
            self._takers[message.key].append(rank)
        if message.key in self._values:
            for taker in self._takers.pop(message.key, []):
                self._ranks.send(taker, self._values[message.key])
