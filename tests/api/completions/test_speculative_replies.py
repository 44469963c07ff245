"""A step that yields several tokens, as a client sees it."""

import pytest

from tests.support.server import Server

TEXT = "The lighthouse keeper wrote in the log every night: the wind, the ships that passed, and how much oil was left."
QUESTION = [{"role": "user", "content": f"Repeat this text exactly.\n\n{TEXT} {TEXT}"}]
CONFIG = '{"method": "ngram", "num_speculative_tokens": 7, "adaptive": false}'


@pytest.fixture(scope="module")
def speculative(smol):
    with Server(smol, "--served-model-name", "smol", "--speculative-config", CONFIG) as running:
        yield running


@pytest.mark.parametrize(
    "options",
    [{"max_tokens": 19}, {"stop": "ips that p"}, {"temperature": 0.7, "seed": 1, "n": 2, "frequency_penalty": 0.2}],
    ids=str,
)
def test_replies_are_those_of_a_plain_server(server, speculative, options):
    options = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 30, "logprobs": True} | options
    before = speculative.metric("vllm:spec_decode_num_accepted_tokens_total")
    plain, fast = (each.client.chat.completions.create(**options) for each in (server, speculative))
    assert speculative.metric("vllm:spec_decode_num_accepted_tokens_total") > before + 5
    assert (fast.choices, fast.usage.completion_tokens) == (plain.choices, plain.usage.completion_tokens)
    chunks = [chunk.choices[0] for chunk in speculative.client.chat.completions.create(**options, stream=True)]
    assert "".join(chunk.delta.content for chunk in chunks if chunk.index == 0) == plain.choices[0].message.content
