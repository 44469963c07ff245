"""A model that is built to recite one reply, whose markers are special tokens."""

import itertools

import pytest
import torch

from tests.support import checkpoints
from tests.support.bodies import CHAT
from tests.support.responses import checked_events
from tests.support.server import Server

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CALLS = [
    '{"name": "add", "argu',
    'ments": {"a": 1}}',
    '</tool_call>\n<tool_call>{"name": "add", "arguments": {"a": 2}}',
]
SCRIPT = ["?", "<think>", "Let", " me", "</think>", "Yes", "<tool_call>", *CALLS, "</tool_call>", "<|im_end|>"]
TEMPLATE = "{{ messages[-1].content }}?{% if enable_thinking is false %}<think></think>{% endif %}"
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": {"properties": {}, "additionalProperties": False}}}
]
ASK = {
    "model": "m",
    "messages": [{"role": "user", "content": "Add"}],
    "tools": TOOLS,
    "temperature": 0,
    "max_tokens": 40,
}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory, smol):
    from transformers import AddedToken, AutoTokenizer

    folder, tokenizer = tmp_path_factory.mktemp("reciter"), AutoTokenizer.from_pretrained(smol)
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in CALLS])
    tokenizer.save_pretrained(folder)
    model = checkpoints.random_model("llama", checkpoints.COMMON | {"vocab_size": len(tokenizer) + 5})
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for place, pair in enumerate(itertools.pairwise(SCRIPT)):
            [before], [after] = map(tokenizer.encode, pair)
            model.model.embed_tokens.weight[before, place] = model.lm_head.weight[after, place] = 9
    model.save_pretrained(folder)
    flags = "--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    with Server(folder, "--served-model-name", "m", "--chat-template", TEMPLATE, *flags) as server:
        yield server


def summary(choice):
    message = choice.message
    calls = [call.function.arguments for call in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or None, calls, choice.finish_reason


BOTH = ['{"a": 1}', '{"a": 2}']


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("Let me", "Yes", BOTH, "tool_calls")),
        ({"parallel_tool_calls": False}, ("Let me", "Yes", BOTH[:1], "tool_calls")),
        ({"include_reasoning": False}, (None, "Yes", BOTH, "tool_calls")),
        ({"chat_template_kwargs": {"enable_thinking": False}}, (None, "Yes", BOTH, "tool_calls")),
        ({"reasoning_effort": "none"}, (None, "Yes", BOTH, "tool_calls")),
        ({"max_tokens": 2}, ("Let", None, [], "length")),
        ({"tool_choice": "none", "guided_choice": ["Yes!"]}, ("Let me", "Yes!", [], "stop")),
        ({"tool_choice": "required", "parallel_tool_calls": False}, ("Let me", None, ["{}"], "tool_calls")),
    ],
    ids=str,
)
def test_whole_and_streamed(reciter, fields, expected):
    from openai.lib.streaming.chat import ChatCompletionStreamState

    create, state = reciter.client.chat.completions.create, ChatCompletionStreamState()
    for chunk in create(**ASK, extra_body=fields, stream=True):
        state.handle_chunk(chunk)
    assert summary(create(**ASK, extra_body=fields).choices[0]) == expected
    assert summary(state.current_completion_snapshot.choices[0]) == expected


def test_without_tools_a_call_is_text(reciter):
    message = reciter.post(CHAT, ASK | {"tools": None})["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Let me", "Yes" + "".join(CALLS))


def test_responses_have_an_item_for_each_part(reciter):
    body = {"input": "Add", "tools": [{"type": "function", "name": "add", "parameters": {}}], "temperature": 0}
    response = checked_events(reciter, body)[-1].response
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (response.output[0].content[0].text, response.usage.output_tokens_details.reasoning_tokens) == ("Let me", 4)
