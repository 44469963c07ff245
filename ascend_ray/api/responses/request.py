"""From a Responses request, and the items of earlier ones, to a request for the gateway."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ascend_ray.api import schemas
from ascend_ray.api.common.generation_fields import read_sampling
from ascend_ray.api.common.grammar_fields import GrammarFields, JsonSchemaFormat, StructuredOutputs, read_grammar_spec
from ascend_ray.api.common.kv_transfer import TransferBody
from ascend_ray.api.common.readers import RequestReader
from ascend_ray.api.http.errors import Json, parse_body
from ascend_ray.errors import RequestError
from ascend_ray.gateway.grammars.builder import GrammarSpec
from ascend_ray.gateway.requests.request import Conversation, GenerateRequest, NamedTool

_TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text", "text"), "text")
_TEXT_KEYS["refusal"] = "refusal"


class TextFormat(JsonSchemaFormat):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] | None = Field(None, alias="schema")  # type: ignore[assignment]


class TextOptions(schemas.Body):
    format: TextFormat = TextFormat.model_validate({})


class ReasoningOptions(schemas.Body):
    effort: str | None = None


class ResponsesRequest(TransferBody):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    previous_response_id: Annotated[str, Field(max_length=256)] | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[dict[str, Any]] = Field([])
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    stream: bool = False
    background: bool = False
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field([])
    top_logprobs: Literal[0] = 0
    conversation: None = Field(None, description="Not supported; use previous_response_id.")
    prompt: None = Field(None, description="Stored prompts are not supported.")
    metadata: dict[str, str] = Field({})
    user: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    # vLLM's additions
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None

    def translate(self, reader: RequestReader, history: list[Json]) -> GenerateRequest:
        if odd := [tool.get("type") for tool in self.tools if tool.get("type") != "function"]:
            raise RequestError(f"only tools of type function are supported, not {odd[0]!r:.40}", "tools")
        if "message.output_text.logprobs" in self.include:
            raise RequestError("log-probabilities are given only by /v1/chat/completions", "include")
        conversation = Conversation(
            [{"role": "system", "content": self.instructions}] * bool(self.instructions) + history,
            tools=[*map(_nested, self.tools)],
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        choice = self.tool_choice
        return GenerateRequest(
            conversation,
            read_sampling(reader.gateway, self, max_tokens=self.max_output_tokens),
            reader.options(self),
            self._grammar(),
            reserved_tokens=self.max_output_tokens or 1,
            mm_processor_kwargs=self.mm_processor_kwargs,
            tool_choice=NamedTool(choice.get("name")) if isinstance(choice, dict) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def _grammar(self) -> GrammarSpec | None:
        """`text.format` is `response_format` by another name."""
        wanted = self.text.format
        schema = {"schema": wanted.json_schema} if wanted.type == "json_schema" else None
        fields = {
            "response_format": {"type": wanted.type, "json_schema": schema},
            "structured_outputs": self.structured_outputs,
        }
        return read_grammar_spec(parse_body(GrammarFields, fields))


def as_messages(items: str | list[Json]) -> list[Json]:
    """The reasoning, text and calls of one turn become one assistant message."""
    messages: list[Json] = []

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                turn()["content"] += _text(content)
            case {"type": "message", "role": str(role), "content": content}:
                messages.append({"role": role, "content": _content(content)})
            case {"type": "reasoning"}:
                turn()["reasoning"] = _text(item.get("content") or item.get("summary") or "")
            case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                turn().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output)})
            case _:
                kinds = "message, reasoning, function_call or function_call_output"
                raise RequestError(f"an input item must be a whole {kinds}, unlike {item!r:.100}", "input")
    return messages


def _content(content: Any) -> str | list[Json]:
    """In chat's parts, if there are media."""
    parts: list[Json] = []
    for part in content if isinstance(content, list) else ():
        match part:
            case {"type": "input_image" | "input_video" as kind}:
                key = kind.removeprefix("input_") + "_url"
                parts.append({"type": key, key: part.get(key)})
            case {"type": "input_audio"}:
                parts.append(part)
            case _:
                parts.append({"type": "text", "text": _text([part])})
    return parts if any(part["type"] != "text" for part in parts) else _text(content)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [content]:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if kind not in _TEXT_KEYS or not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            raise RequestError(f"this model takes only text content, not a part of type {kind!r:.40}", "input")
        texts.append(text)
    return "\n".join(texts)


def _nested(function: Json) -> Json:
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}
