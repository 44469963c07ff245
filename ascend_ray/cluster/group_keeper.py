"""Keeps a group of ranks behind an engine server: builds it, resizes it and, if so asked, rebuilds it."""

import secrets
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from ascend_ray.cluster.placement import ResourceRequest, has_room, shortage
from ascend_ray.cluster.rank_actors import RankActors
from ascend_ray.console import format_bytes
from ascend_ray.engine.server import EngineServer
from ascend_ray.engine.startup import describe_failure
from ascend_ray.errors import UserError
from ascend_ray.host import system
from ascend_ray.protocol.commands import Resize
from ascend_ray.protocol.events import EngineInfo, Notice
from ascend_ray.protocol.launch import Launch

_PROCESS_BYTES = 512 << 20  # what a rank takes before it has any weights


class GroupKeeper:
    def __init__(self, server: EngineServer, launch: Launch, resource_request: ResourceRequest) -> None:
        self._server, self._resource_request = server, resource_request
        self._actors: RankActors | None = None
        self.on_change: Callable[[EngineInfo], None] = lambda info: None
        self._build(launch)

    def run(self) -> str:
        """Until the group fails. Returns why, with its devices freed."""
        while isinstance(event := self._server.events.get(), Resize):
            problem = None
            try:
                self._resize(event.dp_size)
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
        actors = RankActors(launch, self._resource_request)
        engine, self.info = actors.start_engine()
        self._server.serve(engine, self.info)
        self.close()
        # Gateways go on checking requests against the first group's context.
        settings = launch.settings.replace(max_model_len=self.info.limits.max_model_len)
        self._actors, self._launch = actors, structs.replace(launch, settings=settings)
        self.on_change(self.info)

    def _resize(self, dp_size: int) -> None:
        old = self._launch
        if dp_size == old.dp_size:
            return
        new = structs.replace(with_dp_size(old, dp_size), name=secrets.token_hex(8))
        ranks, own = new.settings.total_ranks, old.settings.total_ranks
        if not has_room(self._resource_request, ranks - own):
            raise shortage(self._resource_request, ranks - own)
        if not (self._check_memory(new) and has_room(self._resource_request, ranks)):
            self._server.withdraw("the group is being resized in place")
            self.close()
        self._build(new)

    def _check_memory(self, new: Launch) -> bool:
        """Refuses what cannot fit while the old group still serves. Returns whether both fit at once."""
        from ascend_ray.rank.planning.plan import weights_per_rank  # imports torch, which is needed only now

        old, folder = self.info, Path(new.folder)
        weights = weights_per_rank(folder, new.settings) if folder.exists() else old.weight_bytes
        if self._resource_request.resource == "NPU" or new.settings.parallel.ray_address:
            needed, free, freed = weights, 0, old.weight_bytes + old.cache_bytes + old.state_bytes
            needed *= old.has_own_memory  # a cluster's CPU ranks check their own nodes
        else:
            needed, free = new.settings.total_ranks * (weights + _PROCESS_BYTES), system.free_memory_bytes()
            freed = len(old.ranks) * (old.weight_bytes + _PROCESS_BYTES)
        if needed > free + freed:
            raise UserError(
                f"{new.dp_size} members need {format_bytes(needed)}, but {format_bytes(free + freed)} is there"
            )
        return not free or needed < free


def with_dp_size(launch: Launch, dp_size: int) -> Launch:
    settings = launch.settings.replace(data_parallel_size=dp_size)
    ranks_on_host = launch.ranks_on_host + settings.total_ranks - launch.settings.total_ranks
    return structs.replace(launch, settings=settings, dp_size=dp_size, ranks_on_host=ranks_on_host)
