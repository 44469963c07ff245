"""`python -m ascend_ray.cluster.drain_node SECONDS`, on a node that is about to go: Serve moves its replicas away."""

import logging
import sys
import time

import ray
from ray._private import state
from ray.core.generated import autoscaler_pb2


def drain_this_node(seconds: float) -> None:
    """Returns once no replica is left here, or the time is up."""
    ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
    node, deadline = ray.get_runtime_context().get_node_id(), time.time() + seconds
    reason = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
    gcs = ray._private.worker.global_worker.gcs_client
    gcs.drain_node(node, reason, "the node is being removed", int(deadline * 1000))
    while time.time() < deadline and any(
        actor["Address"]["NodeID"] == node and actor["ActorClassName"].startswith("ServeReplica")
        for actor in state.actors(actor_state_name="ALIVE").values()
    ):
        time.sleep(0.5)


if __name__ == "__main__":
    drain_this_node(float(sys.argv[1]))
