"""Routing on the card, experts as grouped products, and their exchange between cards."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascend_ray.backends.ascend.hccl import HcclCommunicator
from ascend_ray.backends.ascend.integers import AscendIntegers
from ascend_ray.backends.operands import Arrivals, Batch, ExpertRouter, Experts, RoutingRule
from ascend_ray.backends.portable import mixture
from ascend_ray.parallel.mesh import Mesh

_CUMULATIVE, _COUNTS = 0, 1  # the two ways to give the groups' sizes
_MOST_GATED_ON_310P = 1024  # tokens in one call
_SWIGLU_MULTIPLE_ON_310P = 32
_MC2_MOST_TOKENS, _MC2_MOST_CHOICES = 256, 16


class _Mc2Trip(NamedTuple):
    counts: Tensor
    arguments: dict[str, Any]  # for the way back
    first_token: int


def can_use_mc2(mesh: Mesh, rule: RoutingRule) -> bool:
    return rule.experts % len(mesh.expert_group) == 0 and rule.top_k <= _MC2_MOST_CHOICES


class AscendMixture(AscendIntegers):
    def swiglu(self, gate_up: Tensor) -> Tensor:
        if "swiglu" not in self.fused or (self.is_310p and gate_up.shape[1] % _SWIGLU_MULTIPLE_ON_310P):
            return super().swiglu(gate_up)
        activated: Tensor = self.ops.npu_swiglu(gate_up)
        return activated

    def route(self, x: Tensor, router: ExpertRouter, batch: Batch) -> tuple[Tensor, Tensor]:
        """Padding rows take experts too, since the operators know no id for none."""
        rule, wide = router.rule, router.rule.groups > 1 or router.rule.sigmoid
        logits = functional.linear(*(part.float() if wide else part for part in (x, router.matrix.data)))
        ids, weights = self._choose(logits[:, : rule.experts], router)
        if router.load is not None:
            is_real = batch.state_slots.clamp(max=1) if batch.is_decode else torch.ones_like(batch.positions)
            router.load.index_add_(0, ids.flatten(), is_real[:, None].expand_as(ids).flatten())
        if not rule.shared:
            return ids, weights
        always = self.constant(("shared", rule), lambda: mixture.shared_ids(rule, self.device))
        return mixture.with_shared(ids, weights, logits[:, rule.experts :], always)

    def _choose(self, logits: Tensor, router: ExpertRouter) -> tuple[Tensor, Tensor]:
        rule = router.rule
        is_plain, is_fused = rule.groups == 1 and not rule.sigmoid, "route" in self.fused and router.gains is None
        if is_fused and is_plain and rule.renormalise and not self.is_310p:
            weights, ids, _ = self.ops.npu_moe_gating_top_k_softmax_v2(logits.contiguous(), k=rule.top_k, renorm=1)
            return ids, weights if rule.scale == 1 else weights * rule.scale
        if is_fused and is_plain and not (self.is_310p and len(logits) > _MOST_GATED_ON_310P):
            weights, ids, _ = self.ops.npu_moe_gating_top_k_softmax(logits.contiguous(), None, rule.top_k)
            if rule.renormalise:
                weights = weights / weights.sum(dim=1, keepdim=True)
            return ids, weights if rule.scale == 1 else weights * rule.scale
        # The grouped operator renormalises a sigmoid and never a softmax, and cannot take one from each group.
        is_grouped = not (self.is_310p or rule.one_per_group) and rule.experts // rule.groups > 2
        if is_fused and is_grouped and rule.sigmoid == rule.renormalise:
            weights, ids, _ = self.ops.npu_moe_gating_top_k(
                logits.contiguous(),
                rule.top_k,
                bias=router.bias,
                k_group=rule.kept_groups,
                group_count=rule.groups,
                group_select_mode=rule.judged_by - 1,
                norm_type=int(rule.sigmoid),
                routed_scaling_factor=rule.scale,
            )
            return ids, weights
        return mixture.choose(logits.float(), router)

    def experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, addend: Tensor | None, batch: Batch
    ) -> Tensor:
        has_integers = experts.gate_up.scheme or experts.down.scheme
        if not (self.runs_integer_experts if has_integers else "experts" in self.fused):
            upright = Experts(experts.gate_up.upright(), experts.down.upright(), experts.first, experts.total)
            return super().experts(x, ids, weights.float(), upright, addend, batch)
        first, count, total = experts.first, len(experts.down.data), experts.total
        weights = weights.to(x.dtype)
        if count < total and "remote_experts" not in self.fused:  # compute them all here, with no weight
            local = (ids - first).clamp(0, count - 1)
            ids, weights, first, total = local, weights.masked_fill(local + first != ids, 0), 0, count
        form = _CUMULATIVE if self.is_310p or count == 1 else _COUNTS
        rows, places, sizes, _ = self.ops.npu_moe_init_routing_v2(
            x.contiguous(),
            ids.contiguous(),
            active_num=ids.numel(),
            expert_num=total,
            expert_tokens_num_type=form,
            expert_tokens_num_flag=True,
            active_expert_range=[first, first + count],
        )
        results = self._grouped(rows, sizes.long(), form, experts)
        if count == total:
            out: Tensor = self.ops.npu_moe_token_unpermute(results, places, weights)
        else:
            # Rows past the groups are undefined. A remote choice points at one of its own token's, with no weight.
            places = places.view(ids.shape)
            is_remote, stand_in = places < 0, places.amax(dim=1, keepdim=True)
            places = torch.where(is_remote, stand_in.clamp(min=0), places).flatten()
            out = self.ops.npu_moe_token_unpermute(results, places, weights.masked_fill(is_remote, 0))
            out = out.masked_fill(stand_in < 0, 0)
        return out if addend is None else out + addend

    def _grouped(self, rows: Tensor, sizes: Tensor, form: int, experts: Experts) -> Tensor:
        activated = self.swiglu(self.grouped_product(rows, experts.gate_up, sizes, form))
        return self.grouped_product(activated, experts.down, sizes, form)

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, mesh: Mesh, rule: RoutingRule, batch: Batch
    ) -> Callable[[], Arrivals]:
        """MC2 for small steps. It runs on the card's own stream, so micro-batches gather instead."""
        comm, share = self.comms.experts, -(-max(len(x), batch.dp_tokens) // mesh.tensor_size)
        is_possible = {"mc2", "experts"} <= self.fused and can_use_mc2(mesh, rule) and batch.micro_batch is None
        if not (isinstance(comm, HcclCommunicator) and is_possible and share <= _MC2_MOST_TOKENS):
            return super().dispatch(x, ids, weights.float(), mesh, rule, batch)

        # The ranks of a tensor group all have the same tokens, so each sends a share.
        own, missing = (
            slice(mesh.tensor_rank * share, (mesh.tensor_rank + 1) * share),
            share * mesh.tensor_size - len(x),
        )
        if missing:
            x, weights = (functional.pad(part, (0, 0, 0, missing)) for part in (x, weights))
            ids = torch.cat([ids, ids[:1].expand(missing, -1)])
        group = {"group_ep": comm.communicator, "ep_world_size": comm.size, "ep_rank_id": comm.rank}
        common = group | {"moe_expert_num": rule.experts, "expert_ids": ids[own], "expert_scales": weights[own].float()}
        sent = self.ops.npu_moe_distribute_dispatch_v2(x=x[own], expert_token_nums_type=_CUMULATIVE, **common)
        rows, _, assist, counts, received, _, scales = sent
        way_back = common | {"assist_info_for_combine": assist, "ep_send_counts": received, "expand_scales": scales}
        return lambda: Arrivals(rows, ids, weights, _Mc2Trip(counts, way_back, own.start))

    def serve_arrivals(self, arrivals: Arrivals, experts: Experts, batch: Batch) -> Tensor:
        if isinstance(arrivals.way_back, _Mc2Trip):  # they come sorted by expert
            return self._grouped(arrivals.x, arrivals.way_back.counts, _CUMULATIVE, experts)
        return self.experts(arrivals.x, arrivals.ids.clamp(min=0), arrivals.weights, experts, None, batch)

    def combine(self, results: Tensor, arrivals: Arrivals, batch: Batch) -> Callable[[], Tensor]:
        if not isinstance(trip := arrivals.way_back, _Mc2Trip):
            return super().combine(results, arrivals, batch)
        own: Tensor = self.ops.npu_moe_distribute_combine_v2(expand_x=results, **trip.arguments)
        if len(own) < len(arrivals.ids):
            own = functional.pad(own, (0, 0, trip.first_token, len(arrivals.ids) - trip.first_token - len(own)))
        return lambda: own[: len(batch.token_ids)]
