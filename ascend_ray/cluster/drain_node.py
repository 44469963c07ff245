"""`python -m ascend_ray.cluster.drain_node SECONDS`, on a node that is about to go: Serve moves its replicas away."""

import logging
import sys
import time

import psutil
import ray

from ascend_ray.cluster.runtime import compat


def drain_this_node(seconds: float) -> None:
    """Returns once no replica is left here, or the time is up."""
    ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
    ours = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    node = next(each["NodeID"] for each in ray.nodes() if each["Alive"] and each["NodeManagerAddress"] in ours)
    deadline = time.time() + seconds
    compat.drain_node(node, "the node is being removed", deadline)
    while time.time() < deadline and compat.has_serve_replicas(node):
        time.sleep(0.5)


if __name__ == "__main__":
    drain_this_node(float(sys.argv[1]))
