"""The native recurrent kernels against the portable operators, which use the chunked form for a prefill."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from ascend_ray.backends.operands import DeltaGates, StateCache
from tests.support.kernels import CLOSE, make_batch, portable

TABLE = torch.zeros(3, 20, dtype=torch.int32)
# (cached, new) for three sequences. The second starts again in a slot that has been used.
STEPS = [
    [(0, 1), (0, 2), (0, 140)],
    [(1, 70), (2, 1), (140, 3)],
    [(71, 1), (0, 1), (143, 1)],
    [(72, 1), (1, 1), (144, 1)],
]


def poisoned_state(backend, *shape):
    cache = StateCache(shape)
    backend.allocate_states([StateCache((3,)), cache], 4)[0].fill_(torch.nan)
    return cache


@pytest.mark.parametrize(("channels", "taps"), [(1, 2), (37, 4), (160, 5)])
def test_causal_conv(native, channels, taps):
    backends, weight = (native(), portable), torch.randn(taps, channels)
    caches = [poisoned_state(backend, taps - 1, channels) for backend in backends]
    for spans in STEPS:
        batch = make_batch(spans, TABLE, 16)
        x = torch.randn(len(batch.positions), channels + 3)[:, 3:]
        ours, theirs = (b.causal_conv(x, weight, cache, batch) for b, cache in zip(backends, caches, strict=True))
        assert_close(ours, theirs, **CLOSE)


def random_inputs(tokens, key_heads, key_size, heads, size):
    query, key = torch.randn(tokens, 2 * key_heads, key_size).chunk(2, dim=1)
    return query, key, torch.randn(tokens, heads, size), *(3 * torch.randn(tokens, 2 * heads)).chunk(2, dim=1)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 11, 6, 35), (1, 128, 2, 128)])
@pytest.mark.parametrize("fastest_decay", [0.02, 30])
def test_delta_rule(native, sizes, fastest_decay):
    (_, key_size, heads, size), backends = sizes, (native(), portable)
    caches = [poisoned_state(backend, heads, key_size, size) for backend in backends]
    constants = torch.randn(heads), torch.rand(heads) * fastest_decay
    for spans in STEPS:
        batch = make_batch(spans, TABLE, 16)
        *qkv, strength, time_step = random_inputs(len(batch.positions), *sizes)
        gates = DeltaGates(strength, time_step, *constants)
        ours, theirs = (b.delta_rule(*qkv, gates, cache, batch) for b, cache in zip(backends, caches, strict=True))
        assert_close(ours, theirs, **CLOSE)


def test_the_delta_rule_does_not_depend_on_chunking(native):
    backend, inputs, constants = native(), random_inputs(90, 1, 12, 2, 40), (torch.randn(2), torch.rand(2) / 50)

    def run(cuts):
        cache, outputs = poisoned_state(backend, 2, 12, 40), []
        for start, stop in itertools.pairwise([0, *cuts, 90]):
            *qkv, strength, time_step = (part[start:stop] for part in inputs)
            batch = make_batch([(start, stop - start)], TABLE[:1], 16)
            outputs.append(backend.delta_rule(*qkv, DeltaGates(strength, time_step, *constants), cache, batch))
        return torch.cat(outputs)

    assert torch.equal(run([]), run([1, 2, 64, 89]))


def test_a_slot_outside_the_pool_is_refused(native):
    backend, batch = native(), make_batch([(0, 1)] * 4, TABLE.repeat(2, 1)[:4], 16)
    with pytest.raises(ValueError, match="slot out of range"):
        backend.causal_conv(torch.ones(4, 2), torch.ones(2, 2), poisoned_state(backend, 1, 2), batch)


def test_each_row_of_a_draft_leaves_the_state_that_single_steps_would(native):
    inputs, constants = random_inputs(6, 1, 12, 2, 40), (torch.randn(2), torch.rand(2) / 50)
    x, weight, slots = torch.randn(6, 37), torch.randn(4, 37), [1, 3, 4, 2, 5, 6]

    def run(backend, steps):
        caches, outputs, states = [StateCache((3, 37)), StateCache((2, 12, 40))], [], []
        for pool in backend.allocate_states(caches, 7):
            pool.zero_()
        for rows, own, query_len in [(slice(4, 6), [1, 2], 1), *steps]:
            batch = replace(make_batch([(9, 1)] * len(own), TABLE.repeat(2, 1)[: len(own)], 16), query_len=query_len)
            batch.state_slots[:] = torch.tensor(own)
            *qkv, strength, time_step = (part[rows] for part in inputs)
            mixed = backend.delta_rule(*qkv, DeltaGates(strength, time_step, *constants), caches[1], batch)
            outputs.append(torch.cat([backend.causal_conv(x[rows], weight, caches[0], batch), mixed.flatten(1)], 1))
            states.append(torch.cat([cache.slots[own].flatten(1) for cache in caches], 1))
        return torch.cat(outputs), torch.cat(states)

    single_steps = [(slice(row, row + 1), [1 + row // 3], 1) for row in range(6)]
    for backend in (native(), portable):
        assert_close(run(backend, [(slice(6), slots, 3)]), run(backend, single_steps), **CLOSE)
