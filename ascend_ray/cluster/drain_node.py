"""`python -m ascend_ray.cluster.drain_node SECONDS`, on a node that is about to go: Serve moves its replicas away."""

import logging
import sys
import time

import psutil
import ray
from ray._private import state
from ray.experimental.internal_kv import internal_kv_get_gcs_client

_PREEMPTION = 2  # the one DrainNodeReason that a busy node cannot refuse


def drain_this_node(seconds: float) -> None:
    """Returns once no replica is left here, or the time is up."""
    ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
    ours = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    node = next(each["NodeID"] for each in ray.nodes() if each["Alive"] and each["NodeManagerAddress"] in ours)
    deadline = time.time() + seconds
    internal_kv_get_gcs_client().drain_node(node, _PREEMPTION, "the node is being removed", int(deadline * 1000))
    while time.time() < deadline and any(
        actor["Address"]["NodeID"] == node and actor["ActorClassName"].startswith("ServeReplica")
        for actor in state.actors(actor_state_name="ALIVE").values()
    ):
        time.sleep(0.5)


if __name__ == "__main__":
    drain_this_node(float(sys.argv[1]))
