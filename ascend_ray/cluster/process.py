"""The engine of a group as a child process. It embeds or joins a Ray, and rebuilds its group after a failure."""

from concurrent.futures import Future

from ascend_ray.cluster.connection import use_ray
from ascend_ray.engine.process import run_child
from ascend_ray.engine.server import EngineServer
from ascend_ray.protocol.launch import Launch


def _run_group(server: EngineServer, awaited: Future[Launch]) -> None:
    launch = awaited.result()
    with use_ray(launch.settings):
        from ascend_ray.cluster.group_keeper import GroupKeeper
        from ascend_ray.cluster.placement import choose_resources

        keeper = GroupKeeper(server, launch, choose_resources(launch.settings, launch.settings.total_ranks))
        while True:
            keeper.run()
            keeper.rebuild()


if __name__ == "__main__":
    run_child(EngineServer(rebuilds=True, resizes=True), _run_group)
