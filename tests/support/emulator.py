"""Inputs and naive formulas for the tests of the emulator."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
from torch.nn import functional as F

BF16, FP16 = torch.bfloat16, torch.float16
MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
COUNTS, LENGTHS = (3, 1), (20, 7)


def rand(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def close(actual, expected):
    """Equal but for one rounding to the output's type."""
    torch.testing.assert_close(actual.float(), expected.float(), rtol=torch.finfo(actual.dtype).eps, atol=1e-5)


def paged(*tail, block=16, dtype=BF16):
    """Two sequences, and a cache that holds them among large numbers and a page of NaN. The unused entry is -1."""
    sequences = [rand(length, *tail, dtype=dtype) for length in LENGTHS]
    table = ints([3, 1], [2, -1])
    slots = torch.cat(
        [row[torch.arange(n) // block] * block + torch.arange(n) % block for row, n in zip(table, LENGTHS, strict=True)]
    )
    cache = torch.full((4, block, *tail), torch.nan, dtype=dtype)
    cache[1:] = 999
    cache.flatten(0, 1)[slots] = torch.cat(sequences)
    return sequences, cache, table, slots.int()


def causal(query, keys, values, counts=COUNTS, scale=0.1):
    outputs = []
    for q, k, v in zip(query.split(counts), keys, values, strict=True):
        visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        heads_first = (x.float().transpose(0, 1) for x in (q, k, v))
        outputs.append(F.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


def attention_case(size=128):
    (keys, key_cache, table, _), (values, value_cache, _, _) = paged(2, size), paged(2, size)
    query = rand(4, 4, size)
    options = {
        "atten_mask": MASK,
        "actual_seq_lengths": [3, 4],
        "actual_seq_lengths_kv": list(LENGTHS),
        "block_table": table,
        "num_heads": 4,
        "num_key_value_heads": 2,
        "scale": 0.1,
        "input_layout": "TND",
        "sparse_mode": 3,
        "block_size": 16,
    }
    return (query, key_cache.flatten(2), value_cache.flatten(2)), options, keys, values


def on_ranks(npu, size, work):
    store = torch.distributed.HashStore()
    hccl = npu._C._distributed_c10d.ProcessGroupHCCL

    def run(rank):
        options = hccl.Options()
        options._timeout = timedelta(seconds=20)
        with torch.inference_mode():
            return work(hccl(store, rank, size, options), rank)

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))
