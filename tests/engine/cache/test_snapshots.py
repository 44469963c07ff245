"""Prefix caching for models with recurrent state, on a real hybrid model."""

import random

import pytest

from tests.support.harness import Harness, assert_parity

SCORED = {"max_tokens": 3, "temperature": 1.0, "logprobs": 2}


def words(seed, count):
    return random.Random(seed).choices(range(1000), k=count)


@pytest.fixture
def folder(tiny):
    return tiny("qwen3-next")


@pytest.mark.parametrize("respelt", [0, 3])
def test_a_second_turn_reuses_the_first_with_its_reply(folder, respelt):
    engine = Harness(folder)
    [first] = engine.generate([words(0, 101)], **SCORED | {"max_tokens": 77})
    history = (first.prompt + first.token_ids)[: 178 - respelt]
    [second] = engine.generate([history + words(1, 20)], **SCORED)
    assert second.cached_tokens == len(history) // 16 * 16
    assert_parity(folder, [second])


@pytest.mark.parametrize("length", [96, 99, 104, 111])
def test_a_second_turn_whose_template_drops_the_end_of_the_first_prompt(folder, length):
    engine = Harness(folder)
    engine.generate([words(0, length)], **SCORED | {"max_tokens": 40})
    [second] = engine.generate([words(0, length - 4) + words(1, 40)], **SCORED)
    assert second.cached_tokens > length - 24


@pytest.mark.parametrize("together", [False, True])
def test_a_system_prompt_is_reused_once_it_has_been_seen_twice(folder, together):
    engine, prompts = Harness(folder), [words(0, 300) + words(seed, 45) for seed in range(1, 6)]
    batches = [prompts] if together else [[prompt] for prompt in prompts]
    results = [result for batch in batches for result in engine.generate(batch, **SCORED)]
    assert [result.cached_tokens for result in results] == [0, 0, 288, 288, 288]
    assert_parity(folder, results)


def test_samples_of_one_prompt_share_its_prefill(folder):
    results = Harness(folder).generate([words(0, 90)] * 3, **SCORED)
    assert [result.cached_tokens for result in results] == [0, 80, 80]


def test_the_oldest_snapshot_makes_way_within_the_budget(folder):
    engine = Harness(folder, max_num_seqs=1)
    assert engine.info.limits.num_snapshots == 4
    engine.generate([words(seed, 40) for seed in range(5)], **SCORED)
    results = engine.generate([words(seed, 40) for seed in (4, 1, 0)], **SCORED)
    assert [result.cached_tokens for result in results] == [32, 32, 0]
    assert_parity(folder, results)


def test_without_room_for_a_snapshot_prefix_caching_is_off_with_a_notice(folder):
    engine = Harness(folder, state_snapshot_share=1e-9)
    assert "prefix caching is off" in engine.info.notices[0]
    assert [result.cached_tokens for result in engine.generate([words(0, 90)] * 2, **SCORED)] == [0, 0]
