"""Choosing each token's experts."""

import torch
from torch import Tensor

from ascend_ray.backends.emulator.device import device
from ascend_ray.backends.emulator.limits import FLOATS, check, emulated_only, require, undefined
from ascend_ray.backends.emulator.registry import A2, BOTH, kernel


@kernel(BOTH)
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    emulated_only(finished is None and x.dim() == 2, "a 2-D input with no finished rows")
    tokens, experts = check("x", x, FLOATS if device.chip == "a2" else torch.float16).shape
    require(device.chip == "a2" or tokens <= 1024, "the 310P takes at most 1024 tokens a call")
    require(0 < k <= min(experts, 1024), "k must be between 1 and the number of experts, 1024 at most")
    scores = x.float().softmax(-1)
    chosen = _best(scores, k)
    rows = torch.arange(tokens * k, dtype=torch.int32).view(k, tokens).T.contiguous()
    return scores.gather(1, chosen).to(x.dtype), chosen.int(), rows


@kernel(A2)
def npu_moe_gating_top_k_softmax_v2(x: Tensor, *, k: int = 1, renorm: int | None = 0) -> tuple[Tensor, Tensor, Tensor]:
    emulated_only(renorm == 1, "renorm 1, which takes the softmax after the top k")
    logits = check("x", x, FLOATS, (None, None), contiguous=True).float()
    require(0 < k <= min(logits.shape[1], 1024), "k must be between 1 and the number of experts, 1024 at most")
    chosen = _best(logits, k)
    return logits.gather(1, chosen).softmax(-1).to(x.dtype), chosen.int(), torch.empty(0, dtype=torch.float32)


@kernel(A2)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, experts = check("x", x, FLOATS, (None, None)).shape
    require(renorm == 0, "renorm must be 0")
    require(norm_type in (0, 1) and group_select_mode in (0, 1), "norm_type and group_select_mode must be 0 or 1")
    require(1 <= k_group <= group_count, "k_group must be between 1 and group_count")
    group = experts // group_count
    require(experts % group_count == 0 and group > 2, "groups must be equal, with more than 2 experts each")
    require(-(-group // 32) * 32 * group_count <= 2048, "groups, padded to 32 experts, must total at most 2048")
    require(1 <= k <= group * k_group, "k must be between 1 and the number of experts in the chosen groups")

    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    biased = scores if bias is None else scores + check("bias", bias, x.dtype, (experts,)).float()
    grouped = biased.reshape(tokens, group_count, group)
    best_groups = _best(grouped.topk(1 + group_select_mode).values.sum(-1), k_group)
    closed = torch.ones(tokens, group_count, dtype=torch.bool).scatter_(1, best_groups, False)
    chosen = _best(grouped.masked_fill(closed[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, chosen)
    if norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), chosen.int(), scores if out_flag else undefined(*x.shape)


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count].contiguous()
