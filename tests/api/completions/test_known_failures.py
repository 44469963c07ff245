"""Kinds of request that have broken other servers. `logit_bias` forces the output."""

import math

import pytest

from tests.support.bodies import APPLES, CHAT, COMPLETIONS, HELLO, KETTLE
from tests.support.server import wait_until


def whole_and_streamed(server, body):
    chunks = [chunk["choices"][0] for chunk in server.stream(COMPLETIONS, body)]
    whole = server.post(COMPLETIONS, body)["choices"][0]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [whole["finish_reason"]]
    return whole


@pytest.mark.parametrize("max_tokens", [11, 12])
def test_characters_that_span_tokens(server, max_tokens):
    body = {"prompt": "猫" * 10, "temperature": 0, "logit_bias": {"178": 100, "230": 100, "121": 100}}
    text = whole_and_streamed(server, body | {"max_tokens": max_tokens})["text"]
    assert "猫" in text
    assert "\ufffd" not in text


def test_a_stop_string_across_tokens(server):
    body = KETTLE | APPLES | {"max_tokens": 10, "stop": ["le apple app"]}
    choice = whole_and_streamed(server, body)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (" app", "stop", "le apple app")
    assert server.post(COMPLETIONS, body)["usage"]["completion_tokens"] == 3
    assert whole_and_streamed(server, body | {"max_tokens": 2})["text"] == " apple apple"


def test_three_choices(server):
    reply = server.post(
        COMPLETIONS, KETTLE | {"n": 3, "max_tokens": 12, "temperature": 1.0, "seed": 11, "logit_bias": {"2": -100}}
    )
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert len({choice["text"] for choice in reply["choices"]}) > 1
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 36)


def test_scoring_without_generating(server):
    reply = server.post(COMPLETIONS, KETTLE | {"max_tokens": 0, "echo": True, "logprobs": 1})
    choice = reply["choices"][0]
    first, *rest = choice["logprobs"]["token_logprobs"]
    assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == KETTLE["prompt"]
    assert reply["usage"]["completion_tokens"] == 0
    assert first is None
    assert [math.isfinite(value) and value <= 0 for value in rest] == [True] * 3


@pytest.mark.parametrize("prompt", ["", [], [""], [[]], ["fine", ""]])
def test_an_empty_prompt(server, prompt):
    assert "empty" in server.refused(COMPLETIONS, {"prompt": prompt, "max_tokens": 4})


def test_token_ids_out_of_range(server):
    for prompt in ([504, -3, 314], [504, 49152], [2**63]):
        assert "token id" in server.refused(COMPLETIONS, {"prompt": prompt, "max_tokens": 4})
    server.post(COMPLETIONS, {"prompt": [504, 49151], "max_tokens": 4})


def test_null_means_the_default(server):
    names = ["temperature", "top_p", "n", "stop", "stream", "stream_options", "logit_bias", "logprobs"]
    nulls = dict.fromkeys([*names, "presence_penalty", "frequency_penalty", "response_format", "tools"])
    body = HELLO | {"max_tokens": 6, "seed": 5}
    assert server.post(CHAT, body | nulls)["choices"] == server.post(CHAT, body)["choices"]


def test_content_as_parts(server):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a fruit."}]
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in plain]
    first, second = (server.post(CHAT, {"messages": m, "max_tokens": 8, "temperature": 0}) for m in (plain, parts))
    assert first["choices"] == second["choices"]
    assert first["usage"]["prompt_tokens"] == second["usage"]["prompt_tokens"]


def test_usage_in_a_stream(server):
    *chunks, last = server.stream(CHAT, HELLO | APPLES | {"max_tokens": 5, "stream_options": {"include_usage": True}})
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] == 5
    assert last["usage"]["total_tokens"] == last["usage"]["prompt_tokens"] + 5
    assert all(chunk["usage"] is None for chunk in chunks)
    assert sum(chunk["choices"][0]["finish_reason"] is not None for chunk in chunks) == 1


def test_overflow_in_a_stream(server):
    message = server.refused(COMPLETIONS, {"prompt": " apple" * 9000, "max_tokens": 4, "stream": True})
    assert "9000" in message
    assert "8192" in message


@pytest.mark.parametrize("stream", [True, False])
def test_the_client_leaves(server, stream):
    finished = server.metric("vllm:request_success_total", finished_reason="length")
    generated = server.metric("vllm:generation_tokens_total")
    with server.send_raw(COMPLETIONS, KETTLE | APPLES | {"max_tokens": 6000, "stream": stream}):
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > generated)
        assert server.post("/load", None) == {"server_load": 1}
        steps = server.metric("vllm:iteration_tokens_total_count")
    wait_until(lambda: server.metric("vllm:num_requests_running") == server.metric("vllm:kv_cache_usage_perc") == 0)
    assert server.metric("vllm:iteration_tokens_total_count") - steps < 3000
    assert server.metric("vllm:request_success_total", finished_reason="length") == finished
    assert server.post("/load", None) == {"server_load": 0}
