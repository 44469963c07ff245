"""The kernels behind groups. One caller plays every rank in turn, so they also run on Arm and under the sanitizers."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.kernels import ints, matrix, portable, sampling_batch

PATIENCE = 0.0, 5.0


def test_post_and_collect_through_the_wrap_of_the_counter(native):
    stream, slots, flags = native().stream, torch.zeros(3, 2, 5 * 37), torch.zeros(3, 32, dtype=torch.int32)
    flags[:, 0] = -2
    for _ in range(4):
        parts = torch.randn(3, 5, 39)[..., 2:]
        for rank in range(3):
            stream.post(parts[rank], slots, flags, rank)
        stream.collect_sum(summed := torch.empty(2, 37), slots, flags, 1, 3 * 37, *PATIENCE)
        stream.collect_each(gathered := torch.empty(3, 5, 37), slots, flags, 2, *PATIENCE)
        assert torch.equal(summed, (parts[0] + parts[1] + parts[2])[3:])
        assert torch.equal(gathered, parts)
    with pytest.raises(ValueError, match="larger than the channel"):
        stream.post(torch.ones(6, 37), slots, flags, 0)


def test_pack_tokens(native):
    args = torch.randn(3, 19), ints([[0, 5], [-1, -1], [511, 2]]), torch.rand(3, 2), 5
    assert torch.equal(native()._pack_tokens(*args).view(torch.int32), portable._pack_tokens(*args).view(torch.int32))


def test_embed_a_part_of_the_vocabulary(native):
    backend, table, ids = native(), torch.randn(7, 5), ints([0, 9, 10, 16, 17, 80])
    expected = torch.cat([torch.zeros(2, 5), table[[0, 6]], torch.zeros(2, 5)])
    for each in (backend, portable):
        assert_close(each.embed(ids, matrix(each, table), 10), expected, atol=0, rtol=0)


def test_a_draw_follows_the_token_and_not_its_column(native):
    logits, params, order = torch.randn(40, 77), sampling_batch([(1, 1, 0, 0)] * 40), torch.randperm(77)
    for backend in (native(), portable):
        shuffled = backend.sample(logits[:, order], params, (order + 500).float().repeat(40, 1))
        assert order[shuffled].tolist() == portable.sample(logits, params, 500).tolist()
        assert torch.equal(backend.sample(logits, params, 500), portable.sample(logits, params, 500))
