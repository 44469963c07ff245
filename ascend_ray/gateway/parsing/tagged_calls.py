"""Calls whose name stands between tags, followed by JSON or by a tag for each parameter."""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ascend_ray.gateway.parsing.cursor import Cursor, Reader, discard
from ascend_ray.gateway.parsing.json_text import read_arguments
from ascend_ray.gateway.parsing.parameter_types import Schema, as_json
from ascend_ray.gateway.parsing.reply import ReplyPieces
from ascend_ray.gateway.parsing.tool_format import CallsAmidContent, Tools

_FENCE = "```"


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(CallsAmidContent):
    opening: str  # around all calls of a reply; "" if nothing is
    call_opening: str
    name_closing: str
    call_closing: str
    closing: str
    tokens: tuple[str, ...] = ()  # special tokens that are only part of a tag
    ends_thoughts: bool = False  # whether the model may begin a call without closing its thought

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.call_opening, self.call_closing, self.closing, *self.tokens)))

    @property
    def starts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.call_opening)))  # models sometimes leave out the outer tag

    @property
    def thought_endings(self) -> tuple[str, ...]:
        return self.starts[:1] if self.ends_thoughts else ()

    def read_name(self, cursor: Cursor) -> Reader[tuple[str, str]]:
        return read_label(cursor, self.name_closing, self.call_closing)

    @abstractmethod
    def read_body(self, cursor: Cursor, reply: ReplyPieces, schema: Any) -> Reader[None]: ...

    def read_calls(self, cursor: Cursor, reply: ReplyPieces, tools: Tools) -> Reader[None]:
        opened, called = (yield from cursor.take(self.opening)), False
        while (yield from cursor.token(self.call_opening)):
            name, stop = yield from self.read_name(cursor)
            if not (name and stop and (opened or name in tools)):
                return
            called = cursor.drops_cut_markers = True
            reply.begin_call(name)
            yield from cursor.take(self.name_closing)
            yield from self.read_body(cursor, reply, tools.get(name))
            if (yield from cursor.token(self.call_closing)) or (yield from cursor.peek()):
                reply.end_call()
            cursor.claim()
        if called and (yield from cursor.take(self.closing)):
            cursor.claim()


class TaggedJson(TaggedCalls):
    def read_body(self, cursor: Cursor, reply: ReplyPieces, schema: Any) -> Reader[None]:
        yield from cursor.token(_FENCE + "json", _FENCE)
        yield from read_arguments(cursor, reply.arguments, (_FENCE, self.call_closing, self.closing))
        yield from cursor.token(_FENCE)


class NumberedJson(TaggedJson):
    """A call is headed by its id, such as `functions.find:0`, and the template writes earlier calls' ids back."""

    numbers_calls = True

    def read_name(self, cursor: Cursor) -> Reader[tuple[str, str]]:
        yield from cursor.skip_spaces()
        parts: list[str] = []
        stop = yield from cursor.until((self.name_closing, self.call_closing, "<"), parts.append)
        return re.sub(r"^functions\.|:\d+$", "", "".join(parts).strip()), "" if stop == "<" else stop


@dataclass(frozen=True, kw_only=True, eq=False)
class TaggedParameters(TaggedCalls):
    key_opening: str
    key_closings: Mapping[str, set[str] | None]  # the types that each declares, or None to ask the schema
    value_opening: str = ""
    value_closing: str
    padding: str = ""  # written on both sides of a value
    unclosed_endings: tuple[str, ...] = ()  # end a value whose closing was forgotten

    def read_name(self, cursor: Cursor) -> Reader[tuple[str, str]]:
        return read_label(cursor, self.name_closing, self.call_closing, self.key_opening)

    def read_body(self, cursor: Cursor, reply: ReplyPieces, schema: Any) -> Reader[None]:
        stops = tuple(filter(None, (self.key_opening, self.call_closing, self.call_opening, self.closing)))
        endings = (self.padding + self.value_closing, self.value_closing, *self.unclosed_endings)
        parameters, separator = Schema.of(schema), "{"
        while (stop := (yield from cursor.until(stops, discard))) == self.key_opening:
            cursor.advance(len(stop))
            key, closing = yield from read_label(cursor, *self.key_closings)
            if closing:
                cursor.advance(len(closing))
                reply.arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
                separator = ", "
                yield from cursor.token(self.value_opening) if self.value_opening else cursor.take(self.padding)
                types = self.key_closings[closing] or parameters.member(key).types() or {"string"}
                yield from read_bare_value(cursor, reply, types, endings)
        if stop and separator != "{":  # a call that was cut off must not look whole
            reply.arguments("}")


def read_bare_value(
    cursor: Cursor, reply: ReplyPieces, types: set[str], endings: tuple[str, ...], start: str = ""
) -> Reader[None]:
    """Write `start` and the text up to an ending as JSON. What can only be a string is streamed."""
    if types == {"string"} or (types == {"string", "null"} and not (yield from cursor.at("null"))):
        reply.arguments(as_json(start, {"string"})[:-1])
        if (yield from cursor.until(endings, lambda text: reply.arguments(as_json(text, {"string"})[1:-1]))):
            reply.arguments('"')
    else:
        parts = [start]
        whole = yield from cursor.until(endings, parts.append)
        reply.arguments(as_json("".join(parts), types) if whole else "".join(parts))


def read_label(cursor: Cursor, *closings: str) -> Reader[tuple[str, str]]:
    """A name without its quotes, and the closing that comes next: "" if another tag or line comes first."""
    parts: list[str] = []
    stop = yield from cursor.until((*closings, "<", "\n"), parts.append)
    return "".join(parts).strip().strip("\"'"), stop if stop in closings else ""
