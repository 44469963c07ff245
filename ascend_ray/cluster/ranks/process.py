"""The engine of a group as a child process. It embeds or joins a Ray, and rebuilds its group after a failure."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future

from ascend_ray.cluster.runtime.connection import use_ray
from ascend_ray.engine.process import run_child
from ascend_ray.engine.startup import RankLauncher
from ascend_ray.protocol.launch import Launch


@contextlib.contextmanager
def _on_ray(launch: Future[Launch]) -> Iterator[RankLauncher]:
    settings = launch.result().settings
    with use_ray(settings):
        from ascend_ray.cluster.ranks.launcher import ActorLauncher
        from ascend_ray.cluster.ranks.placement import choose_resources

        yield ActorLauncher(choose_resources(settings, settings.total_ranks))


if __name__ == "__main__":
    run_child(_on_ray, rebuilds=True)
