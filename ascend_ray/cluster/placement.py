"""Which of a cluster's devices the ranks get."""

import math
import time
from typing import Any, NamedTuple

import msgspec
import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from ascend_ray.config import EngineSettings
from ascend_ray.errors import UserError

_SETTLE_S = 5.0  # for the devices of a server that has just stopped to be counted as free
_ONE_NODE_TIMEOUT_S = 5.0
_TIMEOUT_S = 30.0  # long enough for a failed group's devices to come back
_SMALLEST_CPU_SHARE = 1 / 64


class Demand(msgspec.Struct, frozen=True):
    """What each rank takes from Ray."""

    resource: str
    amount: float

    def fits(self, resources: dict[str, float]) -> int:
        return math.floor(resources.get(self.resource, 0) / self.amount + 1e-6)


class Bundle(NamedTuple):
    group: PlacementGroup
    number: int
    node: dict[str, Any]  # as in ray.nodes()


def wants_npus(settings: EngineSettings) -> bool:
    is_declared = bool(ray.cluster_resources().get("NPU"))
    return settings.device == "npu" or (is_declared and settings.device not in ("cpu", "portable"))


def choose_demand(settings: EngineSettings) -> Demand:
    """An NPU each where the cluster has them. Otherwise a CPU each, or a fraction if there are too few."""
    deadline = time.monotonic() + _SETTLE_S
    while True:
        demand, free = _demand_now(settings), available_resources_per_node().values()
        if sum(map(demand.fits, free)) >= settings.total_ranks:
            return demand
        if time.monotonic() > deadline:
            raise _shortage(demand, settings.total_ranks)
        time.sleep(0.2)


def _demand_now(settings: EngineSettings) -> Demand:
    ranks, free = settings.total_ranks, available_resources_per_node().values()
    if wants_npus(settings):
        demand = Demand("NPU", 1)
    elif settings.cpu_threads and settings.ray_address:
        demand = Demand("CPU", settings.cpu_threads)
    else:
        demand = Demand("CPU", 1)
        while sum(map(demand.fits, free)) < ranks and demand.amount > _SMALLEST_CPU_SHARE:
            demand = Demand("CPU", demand.amount / 2)
    return demand


def reserve_tensor_group(demand: Demand, ranks: int) -> list[Bundle]:
    """On one node if any has room, since these ranks talk twice in every layer. Neighbours in the list share nodes."""
    attempts = [("PACK", _TIMEOUT_S)]
    if ranks > 1 and max(map(demand.fits, available_resources_per_node().values())) >= ranks:
        attempts.insert(0, ("STRICT_PACK", _ONE_NODE_TIMEOUT_S))
    for strategy, timeout in attempts:
        group = placement_group([{demand.resource: demand.amount}] * ranks, strategy)
        if group.wait(timeout):
            nodes = {node["NodeID"]: node for node in ray.nodes()}
            placed = sorted(placement_group_table(group)["bundles_to_node_id"].items(), key=lambda item: item[::-1])
            return [Bundle(group, number, nodes[node]) for number, node in placed]
        remove_placement_group(group)
    raise _shortage(demand, ranks)


def _shortage(demand: Demand, ranks: int) -> UserError:
    name, free = demand.resource, available_resources_per_node()
    nodes = [
        (node["NodeManagerAddress"], free.get(node["NodeID"], {}).get(name, 0), node["Resources"].get(name, 0))
        for node in ray.nodes()
        if node["Alive"]
    ]
    each = ", ".join(f"{available:g} of {total:g} on {address}" for address, available, total in nodes)
    return UserError(
        f"asked for {ranks * demand.amount:g} {name}s ({ranks} ranks of {demand.amount:g}), "
        f"but {sum(available for _, available, _ in nodes):g} are free: {each}"
    )
