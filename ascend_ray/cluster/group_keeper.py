"""Keeps a group of ranks behind an engine server: builds it, resizes it and, if so asked, rebuilds it."""

import secrets
from collections.abc import Callable

from msgspec import structs

from ascend_ray import host
from ascend_ray.cluster.placement import Demand, has_room, shortage
from ascend_ray.cluster.rank_actors import RankActors
from ascend_ray.engine.server import EngineServer
from ascend_ray.engine.startup import describe_failure
from ascend_ray.messages import EngineInfo, Launch, Notice, Resize

_MEMORY_MARGIN = 2  # times the weights, for a second group on this host's CPU


class GroupKeeper:
    def __init__(self, server: EngineServer, launch: Launch, demand: Demand) -> None:
        self._server, self._demand = server, demand
        self._actors: RankActors | None = None
        self.on_change: Callable[[EngineInfo], None] = lambda info: None
        self._build(launch)

    def run(self) -> str:
        """Until the group fails. Returns why, with its devices freed."""
        while isinstance(event := self._server.events.get(), Resize):
            problem = None
            try:
                self._resize(event.members)
            except Exception as error:
                problem = describe_failure(error)
                if not self._actors:
                    self.rebuild()
            self._server.announce(Notice("ready", problem))
        if self._server.engine:  # the group that failed has been replaced meanwhile
            return self.run()
        self.close()
        return event.message

    def rebuild(self) -> None:
        self._build(self._launch)

    def close(self) -> None:
        if self._actors:
            self._actors.close()
        self._actors = None

    def _build(self, launch: Launch) -> None:
        """Any present group serves until the new one is ready."""
        actors = RankActors(launch, self._demand)
        engine, self.info = actors.start_engine()
        self._server.serve(engine, self.info)
        self.close()
        # Gateways go on checking requests against the first group's context.
        settings = structs.replace(launch.settings, max_model_len=self.info.limits.max_model_len)
        self._actors, self._launch = actors, structs.replace(launch, settings=settings)
        self.on_change(self.info)

    def _resize(self, members: int) -> None:
        old = self._launch
        if members == old.members:
            return
        new = structs.replace(with_members(old, members), name=secrets.token_hex(8))
        ranks, own = new.settings.total_ranks, old.settings.total_ranks
        if not has_room(self._demand, ranks - own):
            raise shortage(self._demand, ranks - own)
        is_on_this_cpu = self._demand.resource == "CPU" and not old.settings.ray_address
        lacks_memory = is_on_this_cpu and host.free_memory_bytes() < _MEMORY_MARGIN * ranks * self.info.weight_bytes
        if lacks_memory or not has_room(self._demand, ranks):
            self._server.withdraw("the group is being resized in place")
            self.close()
        self._build(new)


def with_members(launch: Launch, members: int) -> Launch:
    settings = structs.replace(launch.settings, data_parallel_size=members)
    ranks_on_host = launch.ranks_on_host + settings.total_ranks - launch.settings.total_ranks
    return structs.replace(launch, settings=settings, members=members, ranks_on_host=ranks_on_host)
