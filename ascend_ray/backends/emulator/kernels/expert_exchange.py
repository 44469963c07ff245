"""MC2: sending tokens to the ranks that hold their experts, and back.

The limits are from op-plugin's docs/zh/custom_APIs/torch_npu/torch_npu-npu_moe_distribute_dispatch_v2.md and CANN's
moe_distribute_dispatch_v2_tiling.cpp. Where releases differ, the lowest holds.
"""

import os

import torch
from torch import Tensor

from ascend_ray.backends.emulator.device import device
from ascend_ray.backends.emulator.hccl import ProcessGroupHCCL, communicator
from ascend_ray.backends.emulator.limits import HALVES, check, check_range, emulated_only, require, undefined
from ascend_ray.backends.emulator.registry import A2, kernel

_WORLD_SIZES = {
    "fullmesh": (*range(2, 9), 16, 32, 64, 128, 256),
    "hierarchy": (16, 32, 64),
    "fullmesh_v1": tuple(range(2, 769)),  # the A3's
}
_HIDDEN_SIZES = {"fullmesh": range(32, 7169, 32), "hierarchy": range(32, 10241, 32), "fullmesh_v1": range(1024, 8193)}
_ASSIST_WIDTH = 128


@kernel(A2)
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    x_active_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
    comm_alg: str = "",
) -> tuple[Tensor, ...]:
    group, algorithm = _group(group_ep, ep_world_size, ep_rank_id, moe_expert_num, comm_alg)
    pairs, sent = _outgoing(expert_ids, x_active_mask, moe_expert_num, ep_world_size)
    (tokens, k), local = expert_ids.shape, moe_expert_num // ep_world_size
    width = check("x", x, HALVES, (tokens, None)).shape[1]
    sizes = _HIDDEN_SIZES[algorithm]
    require(width in sizes, f"the hidden size must be a multiple of {sizes.step} from {sizes[0]} to {sizes[-1]}")
    require(algorithm != "hierarchy" or expert_scales is not None, "a hierarchy needs expert_scales")
    require(algorithm != "fullmesh_v1" or expert_scales is None, "the A3's full mesh takes no expert_scales")
    require(expert_token_nums_type in (0, 1), "expert_token_nums_type must be 0 or 1")
    if expert_scales is not None:
        check("expert_scales", expert_scales, torch.float32, expert_ids.shape)
    batch = global_bs or tokens * ep_world_size
    capacity = batch * min(local, k)
    needed = window_bytes(algorithm, batch // ep_world_size, ep_world_size, local, k, width)
    require(needed <= group.buffer_bytes(), f"the HCCL buffer must hold {needed} bytes")

    ones = [1] * ep_world_size
    header = torch.tensor([batch, tokens, tokens * k - len(pairs)]).expand(ep_world_size, -1)
    batches, lengths, masked = group.exchange(header, ones, ones).T
    require((batches == lengths.max() * ep_world_size).all(), "global_bs must be the largest batch times the ranks")
    require((lengths == tokens).all() or not masked.any(), "when the ranks' batches differ, every token must be active")
    received = group.exchange(sent, ones, ones)
    splits = sent.sum(1).tolist(), received.sum(1).tolist()
    by_expert = torch.arange(local).repeat(ep_world_size).repeat_interleave(received.flatten()).argsort(stable=True)

    rows = undefined(capacity, width, dtype=x.dtype)
    rows[: len(by_expert)] = group.exchange(x[pairs // k], *splits)[by_expert]
    assist = torch.full((capacity * _ASSIST_WIDTH,), -1, dtype=torch.int32)
    assist[: len(by_expert)] = by_expert
    counts, ends, scales = received.sum(0), received.T.flatten().cumsum(0).int(), undefined(0)
    if expert_scales is not None:
        scales = undefined(capacity)
        scales[: len(by_expert)] = group.exchange(expert_scales.flatten()[pairs], *splits)[by_expert]
        ends = torch.cat([ends, ends.new_full((2 * batch * k * (ep_world_size // 8),), -1)])
    counts = counts if expert_token_nums_type else counts.cumsum(0)
    return rows, undefined(capacity), assist, counts, ends, torch.empty(0, dtype=torch.int32), scales


@kernel(A2)
def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expand_scales: Tensor | None = None,
    global_bs: int = 0,
    comm_alg: str = "",
) -> Tensor:
    """Rows are weighted on arrival, where a hierarchy would use `expand_scales`; `tp_send_counts` is reserved."""
    group, algorithm = _group(group_ep, ep_world_size, ep_rank_id, moe_expert_num, comm_alg)
    pairs, expected = _outgoing(expert_ids, x_active_mask, moe_expert_num, ep_world_size)
    (tokens, k), local = expert_ids.shape, moe_expert_num // ep_world_size
    capacity = (global_bs or tokens * ep_world_size) * min(local, k)
    width = check("expand_x", expand_x, HALVES, (capacity, None)).shape[1]
    check("assist_info_for_combine", assist_info_for_combine, torch.int32, (capacity * _ASSIST_WIDTH,))
    check("expert_scales", expert_scales, torch.float32, expert_ids.shape)
    require(algorithm != "fullmesh_v1" or expand_scales is None, "the A3's full mesh takes no expand_scales")
    if algorithm == "hierarchy":
        check("expand_scales", expand_scales, torch.float32, (capacity,))
    ends = check("ep_send_counts", ep_send_counts, torch.int32, (None,))[:moe_expert_num].long()
    held = ends.diff(prepend=ends.new_zeros(1)).view(local, ep_world_size).T

    ones = [1] * ep_world_size
    require(
        torch.equal(group.exchange(held, ones, ones), expected), "expert_ids or x_active_mask differ from dispatch's"
    )
    by_rank = assist_info_for_combine[: int(ends[-1])].argsort()
    returned = group.exchange(expand_x[by_rank], held.sum(1).tolist(), expected.sum(1).tolist())
    out = torch.zeros(tokens, width)
    out.index_add_(0, pairs // k, returned.float() * expert_scales.flatten()[pairs, None])
    out[len(pairs) // k :] = torch.nan
    return out.to(expand_x.dtype)


def window_bytes(algorithm: str, tokens: int, ranks: int, local: int, k: int, width: int, shared: int = 1) -> int:
    """CheckWinSize. `shared` is `shared_expert_num`."""

    def align(size: int, to: int) -> int:
        return (size + to - 1) // to * to

    if algorithm == "fullmesh":
        return 2 * (tokens * ranks * min(local, k) * width * 2 + (2 << 20))
    if algorithm == "hierarchy":
        return (local * ranks + ranks // 4) * align(tokens * (width * 2 + 4 * align(k, 8) * 4), 512) + (8 << 20)
    dispatched = local * tokens * ranks * align(align(2 * width, 32) + 64, 512)
    return 2 * (dispatched + (k + shared) * tokens * align(2 * width, 512))


def check_layout(chip: str, algorithm: str, size: int, experts: int) -> str:
    """Returns the algorithm that runs."""
    if chip == "a3":
        emulated_only(algorithm in ("", "fullmesh_v1"), "the A3's first full mesh")
        algorithm, most_experts = "fullmesh_v1", 1024
    else:
        is_layered = (os.environ.get("HCCL_INTRA_PCIE_ENABLE"), os.environ.get("HCCL_INTRA_ROCE_ENABLE")) == ("1", "0")
        algorithm, most_experts = algorithm or ("hierarchy" if is_layered else "fullmesh"), 512
        require(algorithm in ("fullmesh", "hierarchy"), "comm_alg must be fullmesh or hierarchy")
    require(size in _WORLD_SIZES[algorithm], f"ep_world_size cannot be {size} in a {algorithm}")
    is_even = 0 < experts <= most_experts and experts % size == 0
    require(is_even, f"moe_expert_num must be a multiple of the ranks, up to {most_experts}")
    require(algorithm != "fullmesh" or experts // size <= 24, "a rank of the A2's full mesh has at most 24 experts")
    return algorithm


def _group(name: str, size: int, rank: int, experts: int, algorithm: str) -> tuple[ProcessGroupHCCL, str]:
    algorithm, group = check_layout(device.chip, algorithm, size, experts), communicator(name)
    require((group.size(), group.rank()) == (size, rank), "ep_world_size and ep_rank_id must be the communicator's")
    return group, algorithm


def _outgoing(expert_ids: Tensor, active: Tensor | None, experts: int, ranks: int) -> tuple[Tensor, Tensor]:
    """This rank's active (token, choice) pairs in order of expert, and their counts as [ranks, local experts]."""
    tokens, k = check("expert_ids", expert_ids, torch.int32, (None, None)).shape
    require(0 < tokens <= 256 and 0 < k <= 16, "a rank must have 1 to 256 tokens, with 1 to 16 experts each")
    if active is not None:
        emulated_only(active.dim() == 1, "a 1-D x_active_mask")
        tokens = int(check("x_active_mask", active, torch.bool, (tokens,)).sum())
        require(active[:tokens].all(), "active tokens must come first")
    ids = expert_ids[:tokens]
    check_range("expert_ids", ids, 0, experts - 1)
    require(ids.sort().values.diff().all(), "a token's experts must be distinct")
    return ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=experts).view(ranks, -1)
