"""Keeps an engine behind its server: starts it, resizes it and, if so asked, rebuilds it after a failure."""

import secrets
from collections.abc import Callable

from msgspec import structs

from ascend_ray.engine.loop import EngineLoop
from ascend_ray.engine.server import EngineServer
from ascend_ray.engine.startup import RankLauncher, describe_failure
from ascend_ray.protocol.commands import Resize
from ascend_ray.protocol.events import EngineInfo, Notice
from ascend_ray.protocol.launch import Launch


class Supervisor:
    def __init__(
        self, server: EngineServer, launcher: RankLauncher, on_ready: Callable[[EngineInfo], None] = lambda info: None
    ) -> None:
        self._server, self._launcher, self._on_ready = server, launcher, on_ready
        self._engine: EngineLoop | None = None  # whose ranks hold devices, even if it has failed

    def start(self, launch: Launch) -> None:
        """Any present engine serves until the new one is ready."""
        engine, self.info = self._launcher.start(launch)
        self._server.serve(engine, self.info)
        self._stop_ranks()
        # Gateways go on checking requests against the first engine's context.
        settings = launch.settings.replace(max_model_len=self.info.limits.max_model_len)
        self._engine, self._launch = engine, structs.replace(launch, settings=settings)
        self._on_ready(self.info)

    def run(self) -> None:
        """Returns, with the devices freed, after a failure that is not to be mended here."""
        while True:
            if isinstance(event := self._server.events.get(), Resize):
                problem = None
                try:
                    self._resize(event.dp_size)
                except Exception as error:
                    problem = describe_failure(error)
                    if not self._engine:
                        self.start(self._launch)
                self._server.announce(Notice("ready", problem))
            elif not (event.restarting and self._server.engine):  # or a resize has replaced the one that failed
                self._stop_ranks()
                if not self._server.rebuilds:
                    return
                self.start(self._launch)

    def _stop_ranks(self) -> None:
        if self._engine:
            self._launcher.stop(self._engine)
        self._engine = None

    def _resize(self, dp_size: int) -> None:
        old = self._launch
        if dp_size == old.dp_size:
            return
        new = structs.replace(with_dp_size(old, dp_size), name=secrets.token_hex(8))
        if not self._launcher.check_resize(old, self.info, new):
            self._server.withdraw("the group is being resized in place")
            self._stop_ranks()
        self.start(new)


def with_dp_size(launch: Launch, dp_size: int) -> Launch:
    settings = launch.settings.replace(data_parallel_size=dp_size)
    ranks_on_host = launch.ranks_on_host + settings.total_ranks - launch.settings.total_ranks
    return structs.replace(launch, settings=settings, dp_size=dp_size, ranks_on_host=ranks_on_host)
