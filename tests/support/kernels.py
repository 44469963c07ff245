"""Operands for the tests of the cpu kernels, and the portable back end that they are compared with."""

import numpy as np
import pytest
import torch

from ascend_ray.backends.operands import Batch, SamplingBatch
from ascend_ray.backends.portable import PortableBackend

portable = PortableBackend(torch.float32)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
CLOSE = {"atol": 2e-5, "rtol": 2e-5}


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def matrix(backend, values):
    stored = backend.new_matrix(*values.shape)
    cut = len(values) // 3 + 1
    for first, rows in ((cut, values[cut:]), (0, values[:cut])):
        if len(rows):
            backend.write_rows(stored, first, rows)
    return stored


def stack(backend, values):
    stored = backend.new_matrix(*values.shape[1:], len(values))
    for index, rows in enumerate(values):
        backend.write_rows(stored[index], 0, rows)
    return stored


def make_batch(spans, page_table, page_size):
    """`spans` holds (cached, new) token counts, one for each row of `page_table`."""
    positions = [(row, p) for row, (cached, new) in enumerate(spans) for p in range(cached, cached + new)]
    slots = [page_table[row, p // page_size].item() * page_size + p % page_size for row, p in positions]
    starts = np.cumsum([0, *(new for _, new in spans)], dtype=np.int32)
    lengths = np.array([sum(span) for span in spans], np.int32)
    positions = ints([p for _, p in positions])
    states = len(spans) - torch.arange(len(spans)).int()
    return Batch(positions, positions, ints(slots), ints(starts), ints(lengths), states, page_table, starts, lengths)


def sampling_batch(rows):
    temperature, top_p, min_p, top_k = zip(*rows, strict=True)
    seeds = torch.randint(-(2**31), 2**31, (2, len(rows))).int()
    floats = (torch.tensor(column, dtype=torch.float32) for column in (temperature, top_p, min_p))
    return SamplingBatch(*floats, ints(top_k), seeds, torch.randint(10_000, (len(rows),)).int())


PREFILL, DECODE = (make_batch([(0, count)], ints([[0]]), 16) for count in (2, 1))


def random_choices(tokens, count, top_k):
    return torch.rand(tokens, count).topk(top_k).indices.int(), torch.rand(tokens, top_k)
