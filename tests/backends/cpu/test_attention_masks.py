"""A token's result depends on the tokens that it sees, and on no other: not later ones, nor those behind its window."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from ascend_ray.backends.cpu import CpuBackend, available_isas
from ascend_ray.backends.operands import KeyValueCache, RowCache
from tests.support.kernels import CLOSE, make_batch, portable

SIZE, SCALE = 22, 0.3


def cpu(threads):
    return CpuBackend(torch.float32, threads, available_isas()[0])


def random_tokens(length, heads=3, kv_heads=1):
    return [torch.randn(length, count, SIZE).bfloat16().float() for count in (heads, kv_heads, kv_heads)]


def by_definition(query, key, value, window):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    scores = torch.einsum("qhd,khd->hqk", query, key) * SCALE
    weights = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(dim=-1)
    return torch.einsum("hqk,khd->qhd", weights, value)


def attend(backend, tokens, window, steps, page_size=16):
    """Each step has a (cached, new) span for each sequence, of the same `tokens`. All that it may not read is NaN."""
    width, outputs = -(-len(tokens[0]) // page_size), []
    for spans in steps:
        cache, unused_page = KeyValueCache(tokens[1].shape[1], SIZE, window), len(spans) * width
        backend.allocate_pages([cache], unused_page + 1, page_size)
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
        table = torch.randperm(unused_page).int().view(-1, width)
        oldest = [max(0, cached + 1 - window) if window else 0 for cached, _ in spans]
        kept = [(first, sum(span) - first) for first, span in zip(oldest, spans, strict=True)]
        stored = make_batch(kept, table, page_size)
        unturned = torch.tensor([[1.0, 0.0]]).repeat(len(tokens[0]), 1)
        backend.rotary_and_cache(*(x[stored.positions] for x in tokens), unturned, cache, stored)
        for row, first in enumerate(oldest):
            table[row, : first // page_size] = unused_page
        batch = make_batch(spans, table, page_size)
        outputs.append(backend.attention(tokens[0][batch.positions], cache, batch, SCALE).clone())
    return torch.cat(outputs)


def positions(steps):
    return [p for spans in steps for cached, new in spans for p in range(cached, cached + new)]


def chunks(*cuts):
    return [[(start, stop - start)] for start, stop in itertools.pairwise(cuts)]


LENGTH = 1100  # three of the kernel's segments
STEPS = [
    *chunks(0, 1, 2, 77, 128, 129, 505, 520, 541, 1023, 1024, 1025, 1099, LENGTH),
    [(0, 30), (530, 1), (1000, 70), (147, 3)],
    [(position, 1) for position in (0, 15, 16, 20, 21, 35, 36, 147, 148, 531, 532, 639, 1099)],
]
each_window = pytest.mark.parametrize("window", [1, 2, 16, 21, 128, 150, 530, 5000])


@each_window
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dtype"), [(2, 2, torch.float32), (3, 1, torch.bfloat16), (7, 1, torch.float16)], ids=str
)
def test_a_native_window_is_right_and_does_not_depend_on_the_batch(native, window, heads, kv_heads, dtype):
    tokens = random_tokens(LENGTH, heads, kv_heads)
    whole = attend(native(dtype), tokens, window, chunks(0, LENGTH))
    assert_close(whole, by_definition(*tokens, window), **CLOSE)
    assert torch.equal(attend(native(dtype), tokens, window, STEPS, page_size=48), whole[positions(STEPS)])


@each_window
def test_a_window_does_not_depend_on_the_threads(window):
    tokens = random_tokens(LENGTH)
    assert torch.equal(*(attend(cpu(threads), tokens, window, STEPS) for threads in (1, 4)))


@each_window
@pytest.mark.parametrize("page_size", [5, 16])
def test_a_portable_window_is_right(window, page_size):
    tokens = random_tokens(LENGTH, 4, 2)
    expected = by_definition(*tokens, window)[positions(STEPS)]
    assert_close(attend(portable, tokens, window, STEPS, page_size), expected, **CLOSE)


@pytest.mark.parametrize("new", [1, 9])
def test_the_portable_work_does_not_grow_with_the_context(monkeypatch, new):
    keys_read, original = [], torch.nn.functional.scaled_dot_product_attention

    def counting(query, keys, *args, **options):
        keys_read.append(keys.shape[2])
        return original(query, keys, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    attend(portable, random_tokens(LENGTH), 21, [[(1000, new)]])
    assert keys_read == [48 if new == 1 else 29]


def assert_only_those_that_see_it_fail(backend, window, part, poison):
    tokens, steps = random_tokens(200, 2, 2), [*chunks(0, 200), *chunks(90, 124, 125, 126, 145, 146, 147, 200)]
    clean, bad = attend(backend, tokens, window, steps), 125
    tokens[part][bad, 1, 3] = poison
    result = attend(backend, tokens, window, steps)
    sees_it = torch.tensor([bad <= position < bad + (window or 200) for position in positions(steps)])
    assert torch.equal(~result.isfinite().flatten(1).all(dim=1), sees_it)
    assert torch.equal(result[~sees_it], clean[~sees_it])


each_poison = pytest.mark.parametrize(("part", "poison"), [(1, torch.nan), (2, torch.nan), (2, torch.inf)])


@each_poison
@pytest.mark.parametrize("window", [None, 21])
def test_a_bad_token_reaches_only_the_native_rows_that_see_it(native, window, part, poison):
    assert_only_those_that_see_it_fail(native(), window, part, poison)


@each_poison
@pytest.mark.parametrize("window", [None, 21])
def test_a_bad_token_reaches_only_the_portable_rows_that_see_it(window, part, poison):
    assert_only_those_that_see_it_fail(portable, window, part, poison)


@pytest.mark.parametrize("is_native", [False, True])
def test_a_bad_latent_reaches_no_earlier_token(is_native):
    backend, cache, rows = cpu(1) if is_native else portable, RowCache(12, 4), torch.randn(30, 12)
    backend.allocate_pages([cache], 2, 16)
    batch = make_batch([(0, 30)], torch.tensor([[1, 0]]).int(), 16)
    rows[19, 2] = torch.nan
    backend.cache_rows(rows.split([8, 4], dim=1), cache, batch)
    result = backend.latent_attention(torch.randn(30, 3, 8), torch.randn(30, 3, 4), cache, batch, SCALE, None)
    assert result.isfinite().flatten(1).all(dim=1).tolist() == [True] * 19 + [False] * 11
