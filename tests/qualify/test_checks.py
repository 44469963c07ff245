"""Each check passes on a sound server, and fails when the replies are tampered with."""

import asyncio
import dataclasses
import itertools
import json
import re

import pytest

from ascend_ray.config.engine import EngineSettings
from ascend_ray.measure.client import Client, ServerError
from ascend_ray.qualify import consistency, parity
from ascend_ray.qualify.behaviours import BEHAVIOURS
from ascend_ray.qualify.endpoint import Scored, ServerClient
from ascend_ray.qualify.steps import StepFailedError, StepSkippedError
from tests.support.harness import reference_logprobs


def run(server, check, tamper=None):
    """`tamper` takes a request's body and its reply as text, or the error that it got."""

    class Tampered(Client):
        async def fetch(self, path, body=None):
            try:
                reply = json.dumps(await super().fetch(path, body))
            except ServerError:
                reply = "{}"
            return json.loads(tamper(body or {}, reply))

    async def main():
        async with Client(server.url, server.key) as honest, Tampered(server.url, server.key) as tampered:
            endpoint = await ServerClient.open(honest, [])
            return await check(dataclasses.replace(endpoint, client=tampered) if tamper else endpoint)

    return asyncio.run(main())


def replacing(pattern, text, when=lambda body: True):
    return lambda body, reply: re.sub(pattern, text, reply) if when(body) else reply


COUNT = itertools.count()
FAULTS = {
    "completion": replacing('"length"', '"stop"'),
    "streaming": replacing('"text": "', '"text": "x'),
    "chat": replacing('"content": "', '"content": "x'),
    "stop strings": replacing('"text": "', '"text": "x', lambda body: "stop" in body),
    "seeds and choices": replacing(r'"token_ids": \[', lambda found: f"{found[0]}{next(COUNT)}, "),
    "log-probabilities": replacing(r'"token_logprobs": \[-', '"token_logprobs": [-9'),
    "structured output": replacing("colour", "color"),
    "tool call": replacing("paint", "faint"),
    "responses": replacing('"text": "', '"text": "x', lambda body: not body),
    "bad requests": lambda body, reply: reply,
    "cancellation": replacing(r"\d+", lambda found: str(next(COUNT)), lambda body: not body),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_behaviour(server, name, monkeypatch):
    assert run(server, BEHAVIOURS[name])
    monkeypatch.setattr("ascend_ray.qualify.behaviours._CANCEL_PATIENCE_S", 0)
    with pytest.raises(StepFailedError):
        run(server, BEHAVIOURS[name], FAULTS[name])


def test_cancellation_leaves_room_for_a_prompt_of_many_tokens(server, monkeypatch):
    """A tokenizer of bytes makes 43 of the usual prompt."""
    monkeypatch.setattr("ascend_ray.qualify.behaviours._PROMPT", " apple" * 43)
    assert "is aborted" in run(server, BEHAVIOURS["cancellation"])


@pytest.mark.parametrize("path", [consistency.batched, consistency.cached])
def test_one_wrong_log_probability_on_a_path(server, path):
    async def check(endpoint, error=0.0):
        [first, *rest] = await path(endpoint)
        first.logprobs[-1] += error
        return await consistency.judge(endpoint, [first, *rest], await consistency.alone(endpoint))

    assert re.match(r"(\d) of \1 replies are identical", run(server, check))
    with pytest.raises(StepFailedError, match=r"the largest 0\.01"):
        run(server, lambda endpoint: check(endpoint, 0.01))


def test_a_cache_that_never_hits_is_not_a_pass(server):
    with pytest.raises(StepSkippedError, match="never"):
        run(server, consistency.cached, replacing(r'"cached_tokens": \d+', '"cached_tokens": 0'))


@pytest.mark.parametrize(("served_as", "error"), [("float32", 0.01), ("bfloat16", 0.5), ("float32, W8A8", 0.06)])
def test_parity(tiny, served_as, error):
    folder, tokens = tiny("chat"), [*range(100, 160)]
    exact = [row[token].item() for row, token in zip(reference_logprobs(folder, tokens), tokens[1:], strict=False)]
    settings = EngineSettings.from_flat(model=str(folder))
    assert parity.judge(settings, served_as, [Scored(tokens, exact)])
    with pytest.raises(StepFailedError):
        parity.judge(settings, served_as, [Scored(tokens, [each - error for each in exact])])


def test_parity_is_skipped_for_a_model_that_does_not_fit(tiny, monkeypatch):
    monkeypatch.setattr("ascend_ray.host.system.free_memory_bytes", lambda: 1000)
    with pytest.raises(StepSkippedError, match="1000 B is free"):
        parity.judge(EngineSettings.from_flat(model=str(tiny("chat"))), "float32", [])
