"""Builds a response from the events of a reply, and gives its own events, which tell a client the same."""

import copy
import secrets
import time
from collections.abc import Iterator
from typing import Any

from ascend_ray.api.http.errors import Json
from ascend_ray.api.responses.request import ResponsesRequest
from ascend_ray.gateway.requests.events import Arguments, Reasoning, Text, ToolCall
from ascend_ray.gateway.requests.generation import Choice

_ECHOED = {
    *("instructions", "previous_response_id", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("background", "store", "truncation", "metadata", "user", "reasoning"),
}
_ITEM_TYPES = {Reasoning: "reasoning", Text: "message", ToolCall: "function_call", Arguments: "function_call"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


class ResponseBuilder:
    def __init__(self, body: ResponsesRequest, model: str, choice: Choice) -> None:
        self._choice, self._events = choice, 0
        self._item: Json | None = None  # that is being written
        self.reasoning_tokens = 0
        self.response: Json = body.model_dump(include=_ECHOED) | {
            "id": f"resp_{secrets.token_hex(24)}",  # whoever knows it can read the response
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "queued" if body.background else "in_progress",
            "text": {"format": {"type": "text"}} | body.text.model_dump(by_alias=True, exclude_unset=True),
            "temperature": choice.params.temperature,
            "top_p": choice.params.top_p,
            "output": [],
            **dict.fromkeys(("usage", "error", "incomplete_details")),
        }

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.response)
        self.response["status"] = "in_progress"
        yield self._event("in_progress", response=self.response)

    def add(self, event: Text | Reasoning | ToolCall | Arguments) -> Iterator[Json]:
        kind, call = _ITEM_TYPES[type(event)], event if isinstance(event, ToolCall) else None
        if call or not self._item or self._item["type"] != kind:
            yield from self._close("completed")
            yield from self._open(kind, call)
        if self._item and not isinstance(event, ToolCall):
            holder, key = _text_holder(self._item)
            holder[key] += event.text
            yield self._text_event("delta", delta=event.text)

    def end(self, status: str, problem: str | None = None) -> Iterator[Json]:
        yield from self._close("completed" if status == "completed" else "incomplete")
        prompt, written = len(self._choice.request.prompt), len(self._choice.token_ids)
        self.response |= {
            "status": status,
            "error": problem and {"code": "server_error", "message": problem},
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": self._choice.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": prompt + written,
            },
        }
        yield self._event("incomplete" if status == "cancelled" else status, response=self.response)

    def _open(self, kind: str, call: ToolCall | None) -> Iterator[Json]:
        own: dict[str, Json] = {
            "reasoning": {"summary": [], "content": []},
            "message": {"role": "assistant", "content": []},
            "function_call": {"call_id": call and call.id, "name": call and call.name, "arguments": ""},
        }
        prefix = {"reasoning": "rs", "message": "msg", "function_call": "fc"}[kind]
        item: Json = {"id": f"{prefix}_{secrets.token_hex(16)}", "type": kind, "status": "in_progress", **own[kind]}
        self._item = item
        self.response["output"].append(item)
        yield self._item_event("output_item.added", item=item)
        if kind != "function_call":
            lists: Json = {"annotations": [], "logprobs": []} if kind == "message" else {}
            item["content"].append(part := {"type": _TEXT_TYPES[kind], "text": "", **lists})
            yield self._item_event("content_part.added", item_id=item["id"], content_index=0, part=part)

    def _close(self, status: str) -> Iterator[Json]:
        if not (item := self._item):
            return
        holder, key = _text_holder(item)
        yield self._text_event("done", **{key: holder[key]}, **({"name": item["name"]} if holder is item else {}))
        if holder is not item:
            yield self._item_event("content_part.done", item_id=item["id"], content_index=0, part=holder)
        item["status"], self._item = status, None
        yield self._item_event("output_item.done", item=item)

    def _text_event(self, stage: str, **fields: Any) -> Json:
        assert self._item
        kind = self._item["type"]
        if kind != "function_call":
            fields["content_index"] = 0
        if kind == "message":
            fields["logprobs"] = []
        return self._item_event(f"{_TEXT_TYPES[kind]}.{stage}", item_id=self._item["id"], **fields)

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, output_index=len(self.response["output"]) - 1, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        self._events += 1
        return {"type": f"response.{name}", "sequence_number": self._events - 1, **copy.deepcopy(fields)}


def _text_holder(item: Json) -> tuple[Json, str]:
    return (item, "arguments") if item["type"] == "function_call" else (item["content"][0], "text")
