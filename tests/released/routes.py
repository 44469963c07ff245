"""What a server takes and what it really answers, and its metrics."""

import io
import json
import os
import wave

import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.released import models
from tests.released.facts import offer, schema_facts, shape
from tests.support.server import Server

KEY = "released"
CONFIG = """\
served-model-name: [m, other]
max_model_len: 1K
max-num-seqs: 4
no-enable-log-requests: true
enable-auto-tool-choice: true
tool-call-parser: hermes
reasoning-parser: qwen3
speculative-config: {method: ngram, num_speculative_tokens: 2, adaptive: false}
override-generation-config:
  temperature: 0
swap-space: 4
kv-cache-dtype: auto
"""
_LITERAL = (
    "object",
    "type",
    "role",
    "status",
    "state",
    "finish_reason",
    "code",
    "param",
    "reason",
    "owned_by",
    "model",
)
# The prompt ends with the message, so the first rules reasoning out, and the second begins it.
_HELLO, _THINK = ([{"role": "user", "content": text}] for text in ("<think></think>", "<think>"))
_FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
_SHORT = {"max_tokens": 4, "ignore_eos": True}
_DETAILED = _SHORT | _USAGE | {"return_token_ids": True}
# The values at which fields that are not supported change nothing.
_HARMLESS = {"best_of": 1, "use_beam_search": False, "bad_words": [], "logits_processors": [], "suffix": ""}
_HARMLESS |= {"functions": [], "function_call": "none", "modalities": ["text"], "unknown_field": 1}
_YES = {"type": "json_schema", "name": "yes", "schema": {"const": "yes"}}
_STREAMED_TOO = {
    "/v1/completions": {
        "plain": {"prompt": "Hello"} | _SHORT | _HARMLESS,
        "detailed": {"prompt": ["Hello"], "logprobs": 2, "echo": True} | _DETAILED,
        "stopped": {"prompt": "Hello", "guided_choice": ["one two"], "stop": "tw"},
    },
    "/v1/chat/completions": {
        "plain": {"messages": _HELLO} | _SHORT | _HARMLESS,
        "detailed": {"messages": _HELLO, "logprobs": True, "top_logprobs": 2} | _DETAILED,
        "reasoning": {"messages": _THINK} | _SHORT,
        "tool": {"messages": _HELLO, "tools": [{"type": "function", "function": _FUNCTION}], "max_tokens": 200}
        | {"tool_choice": "required", "parallel_tool_calls": False},
    },
    "/v1/responses": {
        "text": {"input": _HELLO, "text": {"format": _YES}, "max_output_tokens": 200},
        "reasoning": {"input": _THINK, "max_output_tokens": 2},
        "tool": {"input": _HELLO, "tools": [{"type": "function"} | _FUNCTION], "max_output_tokens": 200}
        | {"tool_choice": "required", "parallel_tool_calls": False},
    },
}


def serve(release):
    """The release's own checkpoint and YAML file, with the key in the environment."""
    server = Server(release / "w8a8", "--config", release / "serve.yaml", env=os.environ | {"VLLM_API_KEY": KEY})
    server.key = KEY
    return server


class Replies:
    """Collects the media type, headers and shape of each reply."""

    def __init__(self, server):
        self.facts, self._url = {}, server.url

    def ask(self, method, path, case="", *, status=200, key=KEY, response_id="", **request):
        url, name = self._url + path.replace("ID", response_id), f"{method} {path} ({case})".removesuffix(" ()")
        headers = {"Authorization": f"Bearer {key}"}
        reply = requests.request(method, url, headers=headers, timeout=120, **request)
        assert reply.status_code == status, (name, reply.text)
        kind = reply.headers.get("content-type", "").partition(";")[0]
        self.facts[f"{name} answers"] = kind
        self.facts[f"{name} headers"] = [each for each in ("x-request-id", "www-authenticate") if each in reply.headers]
        if kind == "application/json":
            self.facts |= shape(reply.json(), f"{name} ", _LITERAL)
        elif kind == "text/event-stream":
            lines = reply.content.decode().split("\n")
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
            self.facts |= shape(events, f"{name} ", _LITERAL)
            self.facts[f"{name} lines"] = sorted({line for line in lines if line and not line.startswith("data: {")})
        return reply

    def post(self, path, case="", status=200, **body):
        return self.ask("POST", path, case, status=status, json=body)


def fields(server):
    facts, document = {}, server.post("/openapi.json", None)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            name, parameters = f"{method.upper()} {path}", operation.get("parameters", [])
            bodies = operation.get("requestBody", {}).get("content", {})
            facts[name] = list(bodies)
            facts[f"{name} required"] = [each["name"] for each in parameters if each.get("required")]
            for each in parameters:
                facts |= schema_facts(each["schema"], f"{name} {each['in']}.{each['name']}", document)
            for body in bodies.values():
                facts |= schema_facts(body["schema"], f"{name} body", document)
    return facts


def generation(server):
    replies = Replies(server)
    ask, post = replies.ask, replies.post
    for path, cases in _STREAMED_TOO.items():
        for case, body in cases.items():
            post(path, case, **{key: value for key, value in body.items() if key not in _USAGE})
            post(path, f"{case}, streamed", **body, stream=True)
    post("/v1/completions", "prompt_logprobs", prompt="Hello", prompt_logprobs=1, **_SHORT)
    post("/v1/chat/completions", "prompt_logprobs", messages=_HELLO, prompt_logprobs=1, **_SHORT)
    post("/invocations", "completion", prompt="Hello", **_SHORT)
    post("/invocations", "chat", messages=_HELLO, **_SHORT)

    text = _STREAMED_TOO["/v1/responses"]["text"]
    streamed = post("/v1/responses", "background", **text, background=True, stream=True).text
    stored = json.loads(streamed.splitlines()[1].removeprefix("data: "))["response"]["id"]
    post("/v1/responses", "continued", **text, previous_response_id=stored)
    ask("GET", "/v1/responses/ID", response_id=stored)
    ask("GET", "/v1/responses/ID?stream=true&starting_after=1", response_id=stored)
    ask("POST", "/v1/responses/ID/cancel", response_id=stored)
    ask("DELETE", "/v1/responses/ID", response_id=stored)
    ask("GET", "/v1/responses/ID", "deleted", status=404, response_id=stored)

    post("/tokenize", prompt="Hello", return_token_strs=True)
    post("/tokenize", "messages", messages=_HELLO)
    post("/detokenize", tokens=[40, 41])
    for path in ("/v1/models", "/v1/models/other", "/status", "/load", "/version", "/is_scaling_elastic_ep", "/docs"):
        ask("GET", path)
    post("/is_scaling_elastic_ep")
    for method, path in (("GET", "/health"), ("GET", "/ping"), ("POST", "/ping"), ("GET", "/metrics")):
        ask(method, path, "without the key", key="wrong")

    ask("GET", "/v1/models", "without the key", status=401, key="wrong")
    ask("GET", "/no-such-path", status=404)
    ask("GET", "/v1/completions", status=405)
    ask("POST", "/v1/completions", "not JSON", status=400, data="{")
    post("/v1/completions", "unknown model", 404, prompt="Hello", model="unknown")
    post("/v1/completions", "bad value", 400, prompt="Hello", temperature=-1)
    post("/v1/completions", "bad type", 400, prompt="Hello", n="many")
    too_long = post("/v1/completions", "too long", 400, prompt="a" * 1500).json()["error"]["message"]
    post("/v1/embeddings", "wrong kind of model", 400, input="Hello")
    post("/scale_elastic_ep", "no expert parallelism", 400, new_data_parallel_size=2)
    return replies.facts | {"the opening that clients look for": too_long.partition(",")[0]}


def metrics(server):
    server.post("/v1/completions", {"prompt": [40] * 8, "logit_bias": {40: 100}, "max_tokens": 8})  # accepts drafts
    facts = {}
    with server.open("/metrics") as response:
        for family in text_string_to_metric_families(response.read().decode()):
            if not family.name.endswith("_created"):
                facts[f"{family.name} type"] = family.type
            for sample in family.samples:
                closed = sample.labels.keys() & {"finished_reason", "transport", "role", "model_name", "engine"}
                offer(facts, sample.name, [*sample.labels, *(f"{name}={sample.labels[name]}" for name in closed)])
    return facts


def embedding(release):
    pooler = '{"pooling_type": "MEAN", "use_activation": true, "normalize": true}'
    with Server(
        release / "w8a8", "--served-model-name", "m", "--convert", "embed", "--pooler-config", pooler
    ) as server:
        post = (replies := Replies(server)).post
        post("/v1/embeddings", input=["Hello"])
        post("/v1/embeddings", "base64", messages=_HELLO, encoding_format="base64")
        post("/pooling", input="Hello")
        post("/pooling", "token_embed", input="Hello", task="token_embed")
        post("/invocations", "embedding", input="Hello")
        for name in ("use_activation", "normalize", "activation"):
            vector = server.post("/v1/embeddings", {"input": "Hello", name: False})["data"][0]["embedding"]
            replies.facts[f"{name}=false gives a unit vector"] = abs(sum(each**2 for each in vector) - 1) < 0.01
    return replies.facts


def classification(folder):
    with Server(models.classifier(folder), "--served-model-name", "m") as server:
        post = (replies := Replies(server)).post
        post("/classify", input="Hello")
        post("/v1/score", queries="a", documents=["b"])
        for query, document in (("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items")):
            post("/score", document, **{query: "a", document: ["b"]})
        for path in ("/rerank", "/v1/rerank", "/v2/rerank", "/invocations"):
            post(path, query="a", documents=["b", {"text": "c"}])
    return replies.facts


def speech(folder):
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(range(256)) * 125)
    cases = {kind: {"response_format": kind} for kind in ("json", "text", "srt", "vtt", "verbose_json")}
    with Server(models.transcriber(folder), "--served-model-name", "m") as server:
        replies, files = Replies(server), {"file": ("speech.wav", sound.getvalue())}
        for case, form in (cases | {"streamed": {"stream": "true"}}).items():
            replies.ask("POST", "/v1/audio/transcriptions", case, data=form, files=files)
        replies.ask("POST", "/v1/audio/translations", files=files)
    return replies.facts
