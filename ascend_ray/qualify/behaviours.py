"""What clients rely on in the API. Each check returns what it saw, and none depends on the model being clever."""

import asyncio
import contextlib
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from ascend_ray.measure.client import Client, ServerError
from ascend_ray.qualify.endpoint import Json, ServerClient
from ascend_ray.qualify.steps import StepFailedError, StepSkippedError, require

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_PROMPT = "The lighthouse keeper climbed the stairs and"
_NEUTRAL = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0, "top_p": 1}
_GREEDY: Json = {"temperature": 0, "max_tokens": 16, "ignore_eos": True} | _NEUTRAL
_MESSAGES = [{"role": "user", "content": "Name a colour."}]
_COLOURS = ["red", "green", "blue"]
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": _COLOURS}},
    "required": ["colour"],
    "additionalProperties": False,
}
_NO_THINKING = {"enable_thinking": False}
_CANCEL_PATIENCE_S = 30


async def _complete(server: ServerClient, **changes: Any) -> Json:
    return await server.post(_COMPLETIONS, **{"prompt": _PROMPT} | _GREEDY | changes)


async def _chat(server: ServerClient, path: str = _CHAT, **body: Any) -> Json:
    try:
        return await server.post(path, chat_template_kwargs=_NO_THINKING, **body)
    except ServerError as error:
        if "no chat template" in str(error):
            raise StepSkippedError("the model has no chat template") from None
        raise


async def _streamed_text(server: ServerClient, body: Json) -> str:
    chunks = [chunk async for chunk in server.client.stream({"model": server.model} | body)]
    return "".join(choice.reasoning + choice.answer for chunk in chunks for choice in chunk.choices or ())


async def _require_status(status: int, what: str, request: Awaitable[Any]) -> None:
    try:
        await request
    except ServerError as error:
        require(error.status == status, f"{what} must get {status}, but: {error}")
    else:
        raise StepFailedError(f"{what} must get {status}, but was answered")


async def completion(server: ServerClient) -> str:
    reply = await _complete(server)
    tokens = (await server.post("/tokenize", prompt=_PROMPT))["tokens"]
    counted = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]
    require(counted == (expected := (len(tokens), 16, "length")), f"usage and ending are {counted}, not {expected}")
    return f"it went on with {reply['choices'][0]['text']!r}"


async def streaming(server: ServerClient) -> str:
    whole = (await _complete(server))["choices"][0]["text"]
    streamed = await _streamed_text(server, {"prompt": _PROMPT} | _GREEDY)
    require(streamed == whole, f"the stream gave {streamed!r}, and the whole reply {whole!r}")
    return "a stream has the text of the whole reply"


async def chat(server: ServerClient) -> str:
    message = (await _chat(server, messages=_MESSAGES, **_GREEDY))["choices"][0]["message"]
    whole = (message.get("reasoning") or "") + (message["content"] or "")
    streamed = await _streamed_text(server, {"messages": _MESSAGES, "chat_template_kwargs": _NO_THINKING} | _GREEDY)
    require((message["role"], whole) == ("assistant", streamed), f"the stream gave {streamed!r}, against {message}")
    return f"streamed and whole, it said {whole!r}"


async def stop_strings(server: ServerClient) -> str:
    whole = (await _complete(server))["choices"][0]["text"]
    if len(whole) < 4:
        raise StepSkippedError(f"the reply {whole!r} is too short to stop in")
    stop = whole[len(whole) // 2 :][:3]
    choice, expected = (await _complete(server, stop=[stop]))["choices"][0], whole.partition(stop)[0]
    require((choice["text"], choice["finish_reason"]) == (expected, "stop"), f"{stop!r} in {whole!r} gave {choice}")
    return f"the reply ends just before {stop!r}"


async def seeds(server: ServerClient) -> str:
    async def sample(seed: int) -> list[list[int]]:
        reply = await _complete(server, temperature=2, top_k=50, seed=seed, n=2, return_token_ids=True)
        return [choice["token_ids"] for choice in reply["choices"]]

    first, again, other = [await sample(seed) for seed in (1, 1, 2)]
    require(first == again, "one seed gave two different replies")
    require(len(first) == 2 and first[0] != first[1] and first != other, "choices or seeds gave the same reply")
    return "a seed repeats its choices, and another gives others"


async def logprobs(server: ServerClient) -> str:
    found = (await _complete(server, logprobs=1))["choices"][0]["logprobs"]
    pairs = [*zip(found["token_logprobs"], found["top_logprobs"], strict=True)]
    require(len(pairs) == 16, f"16 tokens have {len(pairs)} log-probabilities")
    require(all(0 >= own == max(top.values()) for own, top in pairs), f"a greedy token is not the likeliest: {pairs}")
    return "each greedy token is the likeliest"


async def structured_output(server: ServerClient) -> str:
    form = {"type": "json_schema", "json_schema": {"name": "colour", "schema": _SCHEMA}}
    reply = await server.post(_COMPLETIONS, prompt=_PROMPT, response_format=form, max_tokens=64, temperature=0)
    return _require_colour(reply["choices"][0]["text"])


async def tool_call(server: ServerClient) -> str:
    tools = [{"type": "function", "function": {"name": "paint", "parameters": _SCHEMA}}]
    named = {"type": "function", "function": {"name": "paint"}}
    reply = await _chat(server, messages=_MESSAGES, tools=tools, tool_choice=named, temperature=0, max_tokens=128)
    if reply["choices"][0]["finish_reason"] == "length" and reply["choices"][0]["message"].get("reasoning"):
        raise StepSkippedError("the model was still reasoning after 128 tokens")
    [call] = reply["choices"][0]["message"]["tool_calls"]
    require(call["function"]["name"] == "paint", f"it made the call {call}")
    return _require_colour(call["function"]["arguments"])


def _require_colour(text: str) -> str:
    with contextlib.suppress(ValueError):
        if json.loads(text) in [{"colour": colour} for colour in _COLOURS]:
            return f"{text} matches the schema"
    raise StepFailedError(f"{text!r} does not match the schema")


async def responses(server: ServerClient) -> str:
    made = await _chat(server, "/v1/responses", input="Name a colour.", max_output_tokens=8, temperature=0)
    require(made["status"] in ("completed", "incomplete"), f"the response is {made['status']}")
    stored = await server.client.fetch(f"/v1/responses/{made['id']}")
    require(stored["output"] == made["output"], "the stored response is not the one that was returned")
    return "a response is made, and read back"


async def refusals(server: ServerClient) -> str:
    await _require_status(400, "a reply longer than the context", _complete(server, max_tokens=server.context))
    await _require_status(400, "a negative temperature", _complete(server, temperature=-1))
    await _require_status(404, "an unknown model", _complete(server, model=f"not {server.model}"))
    return "an overflow and a bad field get 400, and an unknown model 404"


async def api_key(server: ServerClient) -> str:
    if not server.client.api_key:
        raise StepSkippedError("no key was given")
    async with Client(server.client.url, "") as stranger:
        await _require_status(401, "a request without the key", stranger.fetch("/v1/models"))
    return "a request without it gets 401"


async def cancellation(server: ServerClient) -> str:
    before, aborted = (await server.client.fetch("/load"))["server_load"], await _aborted(server)
    room = server.context - len((await server.post("/tokenize", prompt=_PROMPT))["tokens"])
    body = {"model": server.model, "prompt": _PROMPT} | _GREEDY | {"max_tokens": room}
    async with contextlib.aclosing(server.client.stream(body)) as stream:
        await anext(stream)
    deadline = time.monotonic() + _CANCEL_PATIENCE_S
    while (await server.client.fetch("/load"))["server_load"] > before:
        require(time.monotonic() < deadline, f"it still runs {_CANCEL_PATIENCE_S} s after its client has left")
        await asyncio.sleep(0.1)
    if await _aborted(server) <= aborted:
        raise StepSkippedError("the reply ran to its end, perhaps before its client had left")
    return "a request is aborted once its client has left"


async def _aborted(server: ServerClient) -> float:
    samples = (
        each for family in text_string_to_metric_families(await server.client.metrics()) for each in family.samples
    )
    ended = (each for each in samples if each.name == "vllm:request_success_total")
    return sum(each.value for each in ended if each.labels.get("finished_reason") == "abort")


BEHAVIOURS: dict[str, Callable[[ServerClient], Awaitable[str]]] = {
    "completion": completion,
    "streaming": streaming,
    "chat": chat,
    "stop strings": stop_strings,
    "seeds and choices": seeds,
    "log-probabilities": logprobs,
    "structured output": structured_output,
    "tool call": tool_call,
    "responses": responses,
    "bad requests": refusals,
    "API key": api_key,
    "cancellation": cancellation,
}
