"""Connects a rank to the others, and proves the connections before any weight is read."""

import socket

import torch

from ascend_ray.backends.base import Backend
from ascend_ray.errors import EngineError
from ascend_ray.parallel.link import LANES, Link, Links, Meeting, Store
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.parallel.protocol import Join

_PROBE_TIMEOUT_S = 4.0
_DEADLINE_SHARE = 0.8  # of the stall timeout: those who wait must speak up before the engine names the silent
_LARGEST_ALL_REDUCE_GROUP = 8


def probe_nodes(join: Join) -> None:
    """A plain connection tells which node is at fault, where a failed collective would not."""
    own = join.everyone[join.rank].place
    for peer in {hello.place.node: hello for hello in join.everyone if hello.place.node != own.node}.values():
        try:
            socket.create_connection((peer.place.address, peer.probe_port), _PROBE_TIMEOUT_S).close()
        except OSError as error:
            raise EngineError(
                f"node {own.address} cannot reach node {peer.place.address} ({error}); "
                "ranks need every TCP port open between their nodes"
            ) from None


def connect_links(backend: Backend, join: Join, store: Store, largest_message: int, may_spin: bool) -> Links:
    mesh, settings = Mesh.of(join.launch, join.rank), join.launch.settings
    address, deadline = join.everyone[mesh.rank].place.address, settings.scheduler.stall_timeout * _DEADLINE_SHARE
    lanes = LANES if settings.parallel.enable_dbo else 0

    def is_on_one_host(ranks: list[int]) -> bool:
        return len({join.everyone[rank].place.node for rank in ranks}) == 1

    def connect(kind: str, ranks: list[int], lanes: int, all_to_all: bool = False) -> Link:
        if len(ranks) == 1:
            return Link()
        place = f"{kind}/{ranks[0]}", ranks.index(mesh.rank), len(ranks), address, is_on_one_host(ranks)
        meeting = Meeting(*place, store, deadline, largest_message, may_spin)
        link = backend.connect(meeting, lanes, all_to_all=all_to_all)
        if all_to_all and backend.fuses_all_to_all:
            return link  # MC2 must have its communicator to itself, and the self-check tries it
        if (count := link.all_reduce(torch.ones(1, 1, device=backend.device))().item()) != link.size:
            raise EngineError(f"a test collective over {link.kind} counted {count:g} of {link.size} ranks")
        return link

    links, experts = Links(connect("tensor", mesh.tensor_group, lanes)), mesh.expert_group
    is_large = len(experts) > _LARGEST_ALL_REDUCE_GROUP and (backend.fuses_all_to_all or not is_on_one_host(experts))
    by_all_to_all = (
        is_large if settings.parallel.expert_exchange == "auto" else settings.parallel.expert_exchange == "all-to-all"
    )
    if mesh.expert_parallel and by_all_to_all and len(experts) > 1:
        links.experts = connect("experts", experts, lanes, all_to_all=True)
    if not links.experts or backend.fuses_all_to_all:  # a fused one takes only small steps
        links.gang = connect("gang", mesh.gang_group, lanes)
    if not mesh.is_first_stage:
        links.previous_stage = connect("stage", [mesh.rank - mesh.tensor_size, mesh.rank], 1)
    if not mesh.is_last_stage:
        links.next_stage = connect("stage", [mesh.rank, mesh.rank + mesh.tensor_size], 1)
    return links
