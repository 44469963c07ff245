"""Calls whose arguments are nested elements, each named after its key, with `item` for those of a list."""

import json
from dataclasses import dataclass
from typing import Any

from ascend_ray.gateway.parsing.cursor import Cursor, Reader, discard
from ascend_ray.gateway.parsing.parameter_types import Schema
from ascend_ray.gateway.parsing.reply import ReplyPieces
from ascend_ray.gateway.parsing.tagged_calls import TaggedCalls, read_bare_value, read_label

_DEEPEST = 64  # readers recurse; a deeper element is read as text
_EMPTY = {"array": "[]", "object": "{}", "null": "null"}


@dataclass(frozen=True, kw_only=True)
class TaggedElements(TaggedCalls):
    tag: str  # how every tag begins

    def read_body(self, cursor: Cursor, reply: ReplyPieces, schema: Any) -> Reader[None]:
        yield from self._read_children(cursor, reply, Schema.of(schema), 0)

    def _read_children(self, cursor: Cursor, reply: ReplyPieces, schema: Schema, depth: int) -> Reader[None]:
        # Between parameters, a closing tag that matches nothing is passed over.
        stops = (self.call_closing, self.call_opening, self.closing, *[self.tag + "/"] * bool(depth), self.tag)
        bracket = ""
        while (stop := (yield from cursor.until(stops, discard))) == self.tag:
            cursor.advance(len(stop))
            key, closing = yield from read_label(cursor, ">")
            if not closing or key.startswith("/"):
                continue
            cursor.advance(len(closing))
            if bracket:
                reply.arguments(", ")
            else:
                opening, bracket = "[]" if depth and _is_list(schema, key) else "{}"
                reply.arguments(opening)
            if bracket == "}":
                reply.arguments(f"{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._read_value(cursor, reply, schema.member(key) if bracket == "}" else schema.item(), depth)
            yield from cursor.take(f"{self.tag}/{key}>")
        if stop and (bracket or depth):  # a call that was cut off must not look whole
            reply.arguments(bracket or "{}")

    def _read_value(self, cursor: Cursor, reply: ReplyPieces, schema: Schema, depth: int) -> Reader[None]:
        spaces, types = [], schema.types()
        while (yield from cursor.peek()).isspace():
            spaces.append(cursor.advance(1))
        ahead = yield from cursor.at(self.tag + "/", self.tag)
        if ahead == self.tag and depth < _DEEPEST:
            yield from self._read_children(cursor, reply, schema, depth + 1)
        elif ahead and types and "string" not in types:
            reply.arguments(next((text for name, text in _EMPTY.items() if name in types), '""'))
        else:
            yield from read_bare_value(cursor, reply, types or {"string"}, (self.tag,), "".join(spaces))


def _is_list(schema: Schema, first_key: str) -> bool:
    kinds = schema.types() & {"array", "object"}
    return kinds == {"array"} or (kinds != {"object"} and first_key == "item")
