"""MC2, the fused all-to-all that takes tokens to the ranks of their experts and back."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascend_ray.backends.ascend.hccl import HcclCommunicator
from ascend_ray.backends.base import Backend
from ascend_ray.backends.op_specs import Mixture
from ascend_ray.backends.operands import Arrivals, Batch, Experts, RoutingRule
from ascend_ray.parallel.communicator import Communicator
from ascend_ray.parallel.mesh import Mesh

if TYPE_CHECKING:
    from ascend_ray.backends.ascend.check_cases import Bench

_CUMULATIVE = 0  # the form of the experts' counts
_MOST_TOKENS, _MOST_CHOICES = 256, 16


class Trip(NamedTuple):
    """The `way_back` of arrivals that came by MC2. They are sorted by expert."""

    counts: Tensor  # cumulative
    arguments: dict[str, Any]
    first_token: int


def can_use(comm: Communicator | None, mesh: Mesh, rule: RoutingRule) -> bool:
    is_even = rule.experts % len(mesh.expert_group) == 0
    return isinstance(comm, HcclCommunicator) and is_even and rule.top_k <= _MOST_CHOICES


def dispatch(
    ops: Any,
    comm: Communicator | None,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    mesh: Mesh,
    rule: RoutingRule,
    batch: Batch,
) -> Arrivals | None:
    """None if the step must gather instead: it is large, or a micro-batch, while MC2 runs on the card's own stream."""
    share = -(-max(len(x), batch.dp_tokens) // mesh.tensor_size)
    if not can_use(comm, mesh, rule) or batch.micro_batch is not None or share > _MOST_TOKENS:
        return None
    assert isinstance(comm, HcclCommunicator)

    # The ranks of a tensor group all have the same tokens, so each sends a share.
    own, missing = slice(mesh.tensor_rank * share, (mesh.tensor_rank + 1) * share), share * mesh.tensor_size - len(x)
    if missing:
        x, weights = (functional.pad(part, (0, 0, 0, missing)) for part in (x, weights))
        ids = torch.cat([ids, ids[:1].expand(missing, -1)])
    group = {"group_ep": comm.communicator, "ep_world_size": comm.size, "ep_rank_id": comm.rank}
    common = group | {"moe_expert_num": rule.experts, "expert_ids": ids[own], "expert_scales": weights[own].float()}
    sent = ops.npu_moe_distribute_dispatch_v2(x=x[own], expert_token_nums_type=_CUMULATIVE, **common)
    rows, _, assist, counts, received, _, scales = sent
    way_back = common | {"assist_info_for_combine": assist, "ep_send_counts": received, "expand_scales": scales}
    return Arrivals(rows, ids, weights, Trip(counts, way_back, own.start))


def combine(ops: Any, results: Tensor, arrivals: Arrivals, batch: Batch) -> Tensor:
    trip: Trip = arrivals.way_back
    own: Tensor = ops.npu_moe_distribute_combine_v2(expand_x=results, **trip.arguments)
    if len(own) < len(arrivals.ids):
        own = functional.pad(own, (0, 0, trip.first_token, len(arrivals.ids) - trip.first_token - len(own)))
    return own[: len(batch.token_ids)]


def check_case(backend: Backend, bench: "Bench", spec: Mixture, mesh: Mesh) -> Callable[[], list[Tensor]]:
    """A trip to the experts and back, by whichever exchange is on. Every rank of the group must run it together."""
    rule, group = spec.rule, mesh.expert_group
    count = rule.experts // len(group)
    bench.chance.manual_seed(mesh.rank)
    stacks = bench.weights(count, 64, spec.hidden_size), bench.weights(count, spec.hidden_size, 32)
    experts, batch = Experts(*stacks, group.index(mesh.rank) * count, rule.experts), bench.batch([(0, 1)] * 5)
    bench.chance.manual_seed(mesh.dp_rank)
    ids = torch.rand(5, rule.experts, generator=bench.chance).topk(rule.top_k).indices.int().to(backend.device)
    x, weights = bench.random(5, spec.hidden_size), bench.random(*ids.shape)

    def round_trip() -> list[Tensor]:
        arrivals = backend.dispatch(x, ids, weights, mesh, rule, batch)()
        own = backend.combine(backend.serve_arrivals(arrivals, experts, batch), arrivals, batch)()
        return [backend.comms.tensor.all_reduce(own)()]

    return round_trip
