"""Sorting rows by expert, multiplying each group, and summing back per token."""

import itertools

import torch
from torch import Tensor

from ascend_ray.backends.emulator.device import device
from ascend_ray.backends.emulator.limits import (
    FLOATS,
    check,
    check_range,
    distinct,
    emulated_only,
    require,
    undefined,
    undocumented,
)
from ascend_ray.backends.emulator.registry import BOTH, kernel


@kernel(BOTH)
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    active_expert_range: list[int] | None = None,
    row_idx_type: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check("x", x, FLOATS, (None, None))
    ids = check("expert_idx", expert_idx, torch.int32, (len(x), None)).flatten()
    emulated_only(active_num in (-1, 0) or active_num >= len(ids), "routing that keeps every row")
    emulated_only(expert_tokens_num_type in (0, 1) and row_idx_type == 0, "plain or cumulative counts, gather indices")
    require(0 < expert_num <= 10240, "expert_num must be between 1 and 10240")
    first, end = active_expert_range or (0, expert_num)
    require(0 <= first < end <= expert_num, "active_expert_range must lie within the experts")
    check_range("expert_idx", ids, 0, expert_num - 1)

    order = ids.argsort(stable=True)
    order = order[(ids[order] >= first) & (ids[order] < end)]
    rows = undefined(len(ids), x.shape[1], dtype=x.dtype)
    rows[: len(order)] = x[order // expert_idx.shape[1]]
    index = torch.full((len(ids),), -1, dtype=torch.int32)
    index[order] = torch.arange(len(order), dtype=torch.int32)
    counts = ids.bincount(minlength=expert_num)[first:end]
    if expert_tokens_num_type == 0 or device.chip == "310p":
        counts = counts.cumsum(0)
    return rows, index, counts if expert_tokens_num_flag else torch.tensor(-1), undefined(len(ids))


@kernel(BOTH)
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Tensor | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
) -> list[Tensor]:
    emulated_only(len(x) == len(weight) == 1 and group_type == 0, "one input and one weight, with group_type 0")
    emulated_only(group_list_type in (0, 1), "group_list_type 0 and 1")
    require(split_item in (2, 3), "split_item must be 2 or 3")
    rows = check("x", x[0], FLOATS if device.chip == "a2" else torch.float16, (None, None))
    require(rows.stride(1) == 1 or rows.is_contiguous(), "x must not be transposed")
    groups, inner, width = check("weight", weight[0], rows.dtype, (None, rows.shape[1], None)).shape
    require(groups <= 1024, "there must be at most 1024 groups")
    require(max(inner, width) < 65536, "K and N must be below 65536")
    require(device.chip == "a2" or width % 16 == 0, "on the 310P, N must be a multiple of 16")
    require(group_list_type == 0 or groups > 1, "group_list_type 1 needs more than one group")
    listed = check("group_list", group_list, torch.int64, (groups,))
    bounds = [0, *(listed.cumsum(0) if group_list_type else listed).tolist()]
    require(bounds == sorted(bounds) and bounds[-1] <= len(rows), "groups must not be negative, nor exceed the rows")
    if bounds[-1] < len(rows):
        undocumented("a group_list that covers only some of the rows")

    out = undefined(len(rows), width, dtype=rows.dtype)
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if start < end:
            out[start:end] = rows[start:end].float() @ weight[0][group].float()
    return [out]


@kernel(BOTH)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: list[int] | None = None,
) -> Tensor:
    require(not padded_mode and restore_shape is None, "padded_mode and restore_shape are not supported")
    rows, width = check("permuted_tokens", permuted_tokens, FLOATS, (None, None)).shape
    check_range("sorted_indices", check("sorted_indices", sorted_indices, torch.int32, (rows,)), 0, rows - 1)
    if not distinct(sorted_indices):
        undocumented("repeating an index")
    if probs is None:
        return permuted_tokens[sorted_indices]
    check("probs", probs, FLOATS, (None, None))
    require(probs.numel() == rows and probs.shape[1] <= 512, "probs must have one entry per row, up to 512 per token")
    gathered = permuted_tokens[sorted_indices].float().view(*probs.shape, width)
    return (gathered * probs.float()[..., None]).sum(1).to(permuted_tokens.dtype)
