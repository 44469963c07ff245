"""Latent attention and its indexer: the native kernels against the portable operators."""

import pytest
import torch
from torch.testing import assert_close

from ascend_ray.backends.operands import RowCache
from ascend_ray.backends.portable import PortableBackend
from tests.support.kernels import CLOSE, each_dtype, ints, make_batch, matrix, portable, stack

STEPS = [[(0, 1), (0, 24), (0, 53)], [(1, 18), (24, 1), (53, 20)], [(19, 1), (25, 1), (73, 1)]]


def poisoned_rows(backend, size):
    cache = RowCache(size)
    backend.allocate_pages([RowCache(3), cache], 15, 16)
    cache.rows.fill_(torch.nan)
    return cache


def fill_caches(backends, *sizes):
    """Yield each step's batch, and the caches with that step's rows in them."""
    table, caches = torch.randperm(15).int().view(3, 5), [poisoned_rows(backend, sum(sizes)) for backend in backends]
    for spans in STEPS:
        batch = make_batch(spans, table, 16)
        parts = torch.randn(len(batch.positions), sum(sizes)).split(sizes, dim=1)
        for backend, cache in zip(backends, caches, strict=True):
            backend.cache_rows(parts, cache, batch)
        yield batch, caches


@each_dtype
@pytest.mark.parametrize(("heads", "rank", "rotary"), [(1, 1, 2), (19, 37, 6), (16, 96, 32)])
@pytest.mark.parametrize("top_k", [None, 30])
def test_latent_attention(native, dtype, heads, rank, rotary, top_k):
    backends = native(dtype), PortableBackend(dtype)
    for batch, caches in fill_caches(backends, rank, rotary):
        query = torch.randn(len(batch.positions), heads, rank + rotary)
        selected = top_k and backends[1].select_tokens(query, query[:, :, 0], caches[1], batch, top_k)
        ours, theirs = (
            backend.latent_attention(*query.split([rank, rotary], dim=2), cache, batch, 0.2, selected)
            for backend, cache in zip(backends, caches, strict=True)
        )
        assert_close(ours, theirs, **CLOSE)


@each_dtype
@pytest.mark.parametrize(("heads", "size", "count"), [(1, 3, 1), (2, 5, 20), (35, 23, 25), (16, 32, 200)])
def test_select_tokens(native, dtype, heads, size, count):
    """With one or two heads, many scores tie at 0."""
    backends = native(dtype), PortableBackend(dtype)
    for batch, caches in fill_caches(backends, size):
        query, weights = torch.randn(len(batch.positions), heads, size), torch.randn(len(batch.positions), heads)
        ours, theirs = (b.select_tokens(query, weights, c, batch, count) for b, c in zip(backends, caches, strict=True))
        assert torch.equal(ours, theirs)


def test_a_selected_position_from_the_future_is_refused(native):
    backend, query = native(), torch.ones(1, 1, 2)
    with pytest.raises(ValueError, match="selected position"):
        batch = make_batch([(0, 1)], ints([[0]]), 16)
        backend.latent_attention(query, query, poisoned_rows(backend, 4), batch, 1.0, ints([[1]]))


@each_dtype
@pytest.mark.parametrize(("heads", "rows", "columns"), [(1, 1, 1), (5, 70, 13)])
def test_head_linear(native, dtype, heads, rows, columns):
    backend, weights = native(dtype), torch.randn(heads, rows, columns).to(dtype)
    for tokens in (1, 7, 100):
        x = torch.randn(tokens, heads, columns + 2)[..., 2:]
        expected = portable.head_linear(x, stack(portable, weights))
        assert_close(backend.head_linear(x, stack(backend, weights)), expected, **CLOSE)
        assert_close(expected[:, 0], portable.linear(x[:, 0], matrix(portable, weights[0]), None), **CLOSE)
