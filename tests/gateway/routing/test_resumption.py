"""Streams that change replicas, on real engines."""

import threading

import pytest

from ascend_ray.protocol.requests import Sampling
from ascend_ray.rank.step.forward import Forward
from tests.parallel.test_layouts import PROMPTS, STREAM
from tests.support.fleet import Fleet, finished
from tests.support.harness import Harness, assert_parity
from tests.support.server import wait_until

FUSSY = {"max_tokens": 60, "temperature": 1.0, "seed": 3, "top_k": 30, "logprobs": 1, "prompt_logprobs": 1}
FUSSY |= {"frequency_penalty": 0.5, "repetition_penalty": 1.3, "min_tokens": 40, "stop_token_ids": frozenset(range(99))}


@pytest.mark.parametrize("last_step", [3, 20])  # in mid-prompt, and in mid-reply
@pytest.mark.parametrize("ending", ["dies", "is drained"])
def test_the_reply_is_that_of_an_undisturbed_run(tiny, monkeypatch, ending, last_step):
    expected = Harness(tiny("qwen3-next")).generate(PROMPTS, [Sampling(**FUSSY)] * len(PROMPTS))
    run, steps = Forward.run, []
    with Fleet(max_replicas=2) as fleet:
        first = fleet.add("both", tiny("qwen3-next"))

        def last(*args):
            if threading.current_thread() is first.threads[0] and (steps.append(1) or len(steps) == last_step):
                wait_until(lambda: fleet.results["0"].token_ids)
                first.__exit__() if ending == "dies" else first.server.drain(0)
            return run(*args)

        monkeypatch.setattr(Forward, "run", last)
        results = fleet.begin(PROMPTS, **FUSSY)
        wait_until(lambda: fleet.router.held == len(PROMPTS))
        assert 0 < len(results[0].token_ids) < last_step
        fleet.add("both", tiny("qwen3-next"))
        finished(results)
        assert fleet.metric("ascend_ray:replica_failures_total") == (ending == "dies")
    for result, undisturbed in zip(results, expected, strict=True):
        assert (result.token_ids, result.scores) == (undisturbed.token_ids, undisturbed.scores)
        assert result.prompt_scores == undisturbed.prompt_scores
    assert_parity(tiny("qwen3-next"), results)


def test_a_prompt_that_kills_two_replicas_is_failed_and_its_neighbours_are_not(tiny, monkeypatch):
    run, poison, pace = Forward.run, [999, 998, 997], threading.Semaphore(3)

    def poisoned(forward, batch):
        if any(forward._requests.token_ids[req_index, :3].tolist() == poison for req_index in batch.req_indices):
            raise RuntimeError("poisoned")
        if len(fleet.results) == 1:
            pace.acquire()
        return run(forward, batch)

    with Fleet(max_replicas=3) as fleet:
        fleet.add("both", tiny("qwen3"))
        monkeypatch.setattr(Forward, "run", poisoned)
        [neighbour] = fleet.begin([STREAM[:9]], max_tokens=300)
        wait_until(lambda: neighbour.token_ids)
        [culprit] = fleet.begin([poison], max_tokens=1)
        pace.release(1000)
        for held in (2, 1):
            wait_until(lambda held=held: fleet.router.held == held)
            fleet.add("both", tiny("qwen3"))
        assert len(finished([neighbour])[0].token_ids) == 300
    assert "not tried on a third" in culprit.finish_reason
    assert "poisoned" in culprit.finish_reason


@pytest.mark.parametrize("name", ["qwen3", "qwen3-next"])
@pytest.mark.parametrize(("routing", "hits"), [("soonest", 3), ("round-robin", 0)])
def test_a_conversation_returns_to_the_dp_rank_that_holds_it(tiny, name, routing, hits):
    with Fleet(routing=routing) as fleet:
        fleet.add("both", tiny(name), dp=2)
        first = [fleet.generate([STREAM[start : start + 60]], max_tokens=2)[0] for start in range(3)]
        second = [fleet.generate([each.prompt + each.token_ids + STREAM[:9]], max_tokens=2)[0] for each in first]
    assert sorted(result.cached_tokens for result in second) == [0] * (3 - hits) + [48] * hits
