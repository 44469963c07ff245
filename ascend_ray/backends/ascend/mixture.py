"""Routing on the card, experts as grouped products, and their exchange between cards."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ascend_ray.backends.ascend import mc2
from ascend_ray.backends.ascend.integers import AscendIntegers
from ascend_ray.backends.operands import Arrivals, Batch, ExpertRouter, Experts, RoutingRule
from ascend_ray.backends.portable import mixture
from ascend_ray.parallel.mesh import Mesh

_CUMULATIVE, _COUNTS = 0, 1  # the two ways to give the groups' sizes
_MOST_GATED_ON_310P = 1024  # tokens in one call
_SWIGLU_MULTIPLE_ON_310P = 32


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
        is_on = {"mc2", "experts"} <= self.fused
        if is_on and (arrivals := mc2.dispatch(self.ops, self.comms.experts, x, ids, weights, mesh, rule, batch)):
            return lambda: arrivals
        return super().dispatch(x, ids, weights.float(), mesh, rule, batch)

    def serve_arrivals(self, arrivals: Arrivals, experts: Experts, batch: Batch) -> Tensor:
        if isinstance(arrivals.way_back, mc2.Trip):
            return self._grouped(arrivals.x, arrivals.way_back.counts, _CUMULATIVE, experts)
        return self.experts(arrivals.x, arrivals.ids.clamp(min=0), arrivals.weights, experts, None, batch)

    def combine(self, results: Tensor, arrivals: Arrivals, batch: Batch) -> Callable[[], Tensor]:
        if not isinstance(arrivals.way_back, mc2.Trip):
            return super().combine(results, arrivals, batch)
        own = mc2.combine(self.ops, results, arrivals, batch)
        return lambda: own
