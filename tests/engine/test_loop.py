"""A gateway that reconnects resumes its sequences under the same ids."""

import random
from collections import Counter

import pytest

from ascend_ray.config.engine import EngineSettings
from ascend_ray.config.roles import TransferRules
from ascend_ray.protocol.commands import Recall, Submit
from ascend_ray.protocol.launch import Launch
from ascend_ray.protocol.limits import Limits
from ascend_ray.protocol.requests import Sampling, SequenceRequest
from tests.support.fake_engine import FakeEngine
from tests.support.fake_rank import next_token

PROMPT = [1, 2, 3]


@pytest.fixture
def engine():
    launch = Launch(EngineSettings.from_flat(model=""), "", transfer=TransferRules("decode", 2, 600))
    return FakeEngine(Limits(16, 1, 16, 8, 4), launch, random.Random(0), Counter())


def submit(max_tokens=2, may_import=False):
    return Submit([SequenceRequest("a", PROMPT, Sampling(max_tokens=max_tokens), may_import=may_import)])


def resume(engine, command, leaves_first=False):
    """Returns the outputs that the new connection gets."""
    leave, all_outputs = engine.connect(), []
    if leaves_first:
        leave()
    engine.send(command)
    for _ in range(6):
        all_outputs += engine.turn()
        engine.run_step()
    return all_outputs


@pytest.mark.parametrize("leaves_first", [False, True])
def test_a_token_of_the_earlier_run_is_not_delivered_twice(engine, leaves_first):
    engine.send(submit())
    engine.turn()
    engine.run_step()
    all_outputs = resume(engine, submit(), leaves_first)
    reply = [first := next_token(bytes([0, *PROMPT])), next_token(bytes([0, *PROMPT, first]))]
    assert [token for outputs in all_outputs for output in outputs.sequences for token in output.token_ids] == reply


def test_no_cache_is_asked_for_under_the_transfer_id_of_the_earlier_run(engine):
    engine.send(submit(may_import=True))
    engine.turn()
    engine.run_step()
    all_outputs = resume(engine, submit(may_import=True))
    assert [outputs.kv_loads["a"].transfer_id for outputs in all_outputs if outputs.kv_loads] == list(
        engine.ranks[0].transfers
    )


def test_a_recall_of_the_earlier_run_does_not_disown_the_later(engine):
    engine.send(submit())
    engine.send(Recall(0, 1))
    all_outputs = resume(engine, submit())
    assert not any(outputs.returned for outputs in all_outputs)
    assert [output.finish_reason for outputs in all_outputs for output in outputs.sequences] == [None, "length"]
