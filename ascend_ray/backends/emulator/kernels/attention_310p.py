"""The 310P's attention over NZ caches, with the limits in ATB's paged_attention_operation.cpp."""

import itertools

import torch
from torch import Tensor

from ascend_ray.backends.emulator.kernels.paging import attend, check_causal_mask, future, read, spans, tiled_pages
from ascend_ray.backends.emulator.limits import check, require
from ascend_ray.backends.emulator.registry import ONLY_310P, kernel


@kernel(ONLY_310P, "atb")
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
) -> None:
    check("query", query, torch.float16, (None, num_heads, None))
    _attend(query, key_cache, value_cache, num_kv_heads, scale_value, block_table, context_lens, [1] * len(query), out)


@kernel(ONLY_310P, "atb")
def _npu_paged_attention_splitfuse_v2(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    *,
    out: Tensor,
) -> None:
    check("query", query, torch.float16, (None, num_heads, None))
    check_causal_mask(check("mask", mask, torch.float16, (None, None), contiguous=True), -10000)
    counts = check("seq_len", seq_len, torch.int32, (None,)).tolist()
    if len(counts) != len(query):  # GetPaParallelCheck in ATB's paged_attention_tiling.cpp
        require(key_cache.shape[2] <= 128, "with chunks, the block size must not exceed 128")
        require(len(counts) <= 2000 and num_heads <= 256, "with chunks, there may be 2000 sequences and 256 heads")
    _attend(query, key_cache, value_cache, num_kv_heads, scale_value, block_table, context_lens, counts, out)


def _attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    kv_heads: int,
    scale: float,
    table: Tensor,
    lengths: Tensor,
    counts: list[int],
    out: Tensor,
) -> None:
    tokens, heads, size = query.shape
    require(heads % kv_heads == 0, "num_heads must be a multiple of num_kv_heads")
    require(size <= 256, "the head size must not exceed 256")
    keys = tiled_pages("key_cache", key_cache, kv_heads, size)
    values = tiled_pages("value_cache", value_cache, kv_heads, size)
    check("block_table", table, torch.int32, (len(counts), None))
    check("context_lens", lengths, torch.int32, (len(counts),))
    check("out", out, query.dtype, query.shape, contiguous=True)
    for span, blocks, length in zip(
        spans([*itertools.accumulate(counts)], tokens), table, lengths.tolist(), strict=True
    ):
        count = span.stop - span.start
        seen = read(keys, blocks, length, kv_heads), read(values, blocks, length, kv_heads)
        out[span] = attend(query[span], *seen, scale, future(count, length)) if count <= length else torch.nan
