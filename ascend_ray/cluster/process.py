"""The engine of a group as a child process. It embeds or joins a Ray, and rebuilds its group after a failure."""

from msgspec import structs

from ascend_ray.cluster.connection import use_ray
from ascend_ray.engine.process import Parent, run_child
from ascend_ray.messages import Failure


def _run_group(parent: Parent) -> None:
    launch = parent.launches.get()
    with use_ray(launch.settings):
        from ascend_ray.cluster.placement import choose_demand
        from ascend_ray.cluster.rank_actors import RankActors

        demand = choose_demand(launch.settings)
        while True:
            with RankActors(launch, demand) as actors:
                engine, info = actors.start_engine()
                parent.send(Failure(parent.serve(engine, info), restarting=True))
            # The gateway goes on checking requests against the first group's context.
            settings = structs.replace(launch.settings, max_model_len=info.limits.max_model_len)
            launch = structs.replace(launch, settings=settings)


if __name__ == "__main__":
    run_child(_run_group)
