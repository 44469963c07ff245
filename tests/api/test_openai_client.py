"""The official client, with its own validation of our replies turned on."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import AutoTokenizer

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=server.key, max_retries=0, _strict_response_validation=True
    )


def test_chat(client):
    reply = client.chat.completions.create(model="smol", messages=QUESTION, temperature=0)
    assert "Paris" in reply.choices[0].message.content
    assert "<|im_end|>" not in reply.choices[0].message.content
    assert (reply.choices[0].finish_reason, reply.model) == ("stop", "smol")


def test_a_streamed_chat_equals_the_whole_one(client):
    options = {"model": "alias", "messages": QUESTION, "seed": 3, "n": 2, "max_completion_tokens": 12}
    options |= {"logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
        assert ours.logprobs.content == theirs.logprobs.content
        assert all(len(entry.top_logprobs) == 3 for entry in ours.logprobs.content)
        spelt = bytes(byte for entry in ours.logprobs.content for byte in entry.bytes).decode()
        assert spelt.removesuffix("<|im_end|>") == ours.message.content


def test_a_batch_of_prompts_as_text_or_ids(client, smol):
    texts = ["One, two, three,", "The sky is"]
    ids = AutoTokenizer.from_pretrained(smol)(texts).input_ids
    options = {"model": "smol", "n": 2, "seed": 1, "max_tokens": 5, "extra_body": {"return_token_ids": True}}
    from_text, from_ids = (client.completions.create(prompt=prompt, **options) for prompt in (texts, ids))
    assert from_text.choices == from_ids.choices
    assert [choice.prompt_token_ids for choice in from_ids.choices] == [ids[0], ids[0], ids[1], ids[1]]
    assert from_ids.usage.prompt_tokens == sum(map(len, ids))
    assert from_ids.usage.completion_tokens == sum(len(choice.token_ids) for choice in from_ids.choices)


def test_a_seeded_reply_does_not_depend_on_its_neighbours(server):
    def complete(seed):
        return server.client.completions.create(model="smol", prompt="Once" * (seed + 1), seed=seed, logprobs=1).choices

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(complete, range(8))) == [complete(seed) for seed in range(8)]


def test_unseeded_replies_differ(client):
    assert (
        len({client.completions.create(model="smol", prompt="Once", temperature=2).choices[0].text for _ in "ab"}) == 2
    )


def test_usage_counts_cached_tokens(client):
    def cached(salt):
        options = {
            "model": "smol",
            "prompt": list(range(100, 140)),
            "max_tokens": 1,
            "extra_body": {"cache_salt": salt},
        }
        return client.completions.create(**options).usage.prompt_tokens_details.cached_tokens

    counts = [cached("a") for _ in range(3)]  # of three requests, two meet on one replica
    assert (counts[0], max(counts), cached("b")) == (0, 32, 0)


def test_models(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("smol", 8192), ("alias", 8192)]
    assert client.models.retrieve("alias").id == "alias"
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        client.chat.completions.create(model="gpt-4", messages=QUESTION)


def test_errors_become_the_clients_exceptions(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="smol", prompt="a", top_p=2)
    assert caught.value.param == "top_p"
