"""A gateway that reconnects resumes its sequences under the same ids."""

import random
from collections import Counter

import pytest

from ascend_ray.config.engine import EngineSettings
from ascend_ray.config.roles import TransferRules
from ascend_ray.messages import Launch, Limits, Recall, Sampling, SequenceRequest, Submit
from tests.support.fake_engine import FakeEngine, next_token

PROMPT = [1, 2, 3]


@pytest.fixture
def engine():
    launch = Launch(EngineSettings.from_flat(model=""), "", transfer=TransferRules("decode", 2, 600))
    return FakeEngine(Limits(16, 1, 16, 8, 4), launch, random.Random(0), Counter())


def submit(max_tokens=2, may_import=False):
    return Submit([SequenceRequest("a", PROMPT, Sampling(max_tokens=max_tokens), may_import=may_import)])


def resume(engine, order, leaves_first=False):
    """Returns the frames that the new connection gets."""
    leave, frames = engine.connect(), []
    if leaves_first:
        leave()
    engine.send(order)
    for _ in range(6):
        frames += engine.turn()
        engine.run_step()
    return frames


@pytest.mark.parametrize("leaves_first", [False, True])
def test_a_token_of_the_earlier_run_is_not_delivered_twice(engine, leaves_first):
    engine.send(submit())
    engine.turn()
    engine.run_step()
    frames = resume(engine, submit(), leaves_first)
    reply = [first := next_token(bytes([0, *PROMPT])), next_token(bytes([0, *PROMPT, first]))]
    assert [token for frame in frames for update in frame.updates for token in update.token_ids] == reply


def test_no_cache_is_asked_for_under_the_ticket_of_the_earlier_run(engine):
    engine.send(submit(may_import=True))
    engine.turn()
    engine.run_step()
    frames = resume(engine, submit(may_import=True))
    assert [frame.intakes["a"].ticket for frame in frames if frame.intakes] == list(engine.ranks[0].consignments)


def test_a_recall_of_the_earlier_run_does_not_disown_the_later(engine):
    engine.send(submit())
    engine.send(Recall(0, 1))
    frames = resume(engine, submit())
    assert not any(frame.returned for frame in frames)
    assert [update.finish_reason for frame in frames for update in frame.updates] == [None, "length"]
