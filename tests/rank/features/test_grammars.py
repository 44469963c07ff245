"""Grammars in real engines: with drafts, in groups, and beside free replies."""

import asyncio
import json
import threading

import jsonschema
import pytest

from ascend_ray.engine.scheduling import grammars as bookkeeping
from ascend_ray.gateway.grammars.builder import GrammarBuilder, grammar_spec_of
from ascend_ray.gateway.requests.params import StructuredOutputsParams
from ascend_ray.gateway.text.tokenizer import Tokenizer
from ascend_ray.protocol.requests import Grammar
from ascend_ray.rank.features import grammars
from tests.parallel.test_layouts import STREAM
from tests.support.fleet import Fleet, finished

PERSON = {"name": {"type": "string", "maxLength": 9}, "age": {"type": "integer", "minimum": 0, "maximum": 99}}
PERSON = {"type": "object", "properties": PERSON, "required": ["name", "age"], "additionalProperties": False}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 2, "maxItems": 2}
PROMPTS = [STREAM[:5], STREAM[5:90], STREAM[90:110]]
SAMPLING = {"max_tokens": 130, "stop_token_ids": frozenset([2]), "frequency_penalty": -0.5, "temperature": 0.3}


@pytest.fixture(scope="module")
def tokenizer(smol):
    return Tokenizer.load(smol, trust_remote_code=False)


def prepare(fleet, tokenizer, *wishes):
    async def build():
        demands = (grammar_spec_of(StructuredOutputsParams(**each), "") for each in wishes or [{"json": PEOPLE}])
        return [await fleet.grammars.build(spec, None, "") for spec in demands]

    fleet.grammars = GrammarBuilder(tokenizer, 49152, frozenset([2]))
    return asyncio.run(build())


def run_beside_a_free_reply(fleet, tokenizer):
    [grammar] = prepare(fleet, tokenizer)
    results = fleet.begin(PROMPTS[:1], **SAMPLING | {"max_tokens": 30}) + fleet.begin(PROMPTS, grammar, **SAMPLING)
    return [result.token_ids for result in finished(results)]


@pytest.fixture(scope="module")
def expected(tiny, tokenizer):
    with Fleet() as fleet:
        fleet.add("both", tiny("hybrid-chat"))
        [alone] = fleet.generate(PROMPTS[:1], **SAMPLING | {"max_tokens": 30})
        free, *replies = run_beside_a_free_reply(fleet, tokenizer)
    assert free == alone.token_ids
    for reply in replies:
        jsonschema.validate(json.loads(tokenizer.decode(reply[:-1])), PEOPLE)
    return [free, *replies]


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 3},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}, "tp": 2},
    ],
    ids=str,
)
def test_the_reply_is_the_same_however_it_is_run(tiny, tokenizer, expected, layout):
    with Fleet() as fleet:
        fleet.add("both", tiny("hybrid-chat"), **layout)
        assert run_beside_a_free_reply(fleet, tokenizer) == expected
        assert "speculative_config" not in layout or fleet.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_drafts_in_a_grammar_that_cannot_roll_back(tiny, tokenizer):
    with Fleet() as fleet:
        fleet.add(
            "both", tiny("chat"), speculative_config={"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
        )
        [grammar] = prepare(fleet, tokenizer, {"grammar": "start: x\nx[max_tokens=30]: /(ab ){99}/"})
        [result] = finished(fleet.begin(PROMPTS[:1], grammar, **SAMPLING | {"max_tokens": 20}))
        assert tokenizer.decode(result.token_ids).startswith("ab ab ab ")
        assert fleet.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_a_slow_grammar_holds_up_nobody_and_idle_ones_are_forgotten(tiny, tokenizer, monkeypatch):
    compile_one, may_finish, ranks = grammars.GrammarMasks._compile, threading.Event(), set()

    def slow(self, transfer_id, text):
        ranks.add(self)
        assert "tortoise" not in text or may_finish.wait(120)
        return compile_one(self, transfer_id, text)

    monkeypatch.setattr(grammars.GrammarMasks, "_compile", slow)
    monkeypatch.setattr(bookkeeping, "_KEPT", 2)
    with Fleet() as fleet:
        fleet.add("both", tiny("chat"))
        words = ["tortoise", "hare", "fox", "hound", "deer", "hare"]
        first, *others = prepare(fleet, tokenizer, *({"choice": [word]} for word in words))
        results = fleet.begin(PROMPTS[:1], Grammar(first.text, is_quick=False), **SAMPLING)
        for grammar in others:
            results += finished(fleet.begin(PROMPTS[:1], grammar, **SAMPLING))
        assert not results[0].token_ids
        may_finish.set()
        assert [tokenizer.decode(each.token_ids[:-1]) for each in finished(results)] == words
    assert [len(rank._compiled) for rank in ranks] == [3]
