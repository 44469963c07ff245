"""Streams JSON as the model wrote it, without checking it and without recursion."""

import json
import re
import string

from ascend_ray.gateway.parsing.cursor import Cursor, Reader, Sink

_HIGH_SURROGATE = re.compile(r"\\ud[89ab]..", re.IGNORECASE)


def read_value(cursor: Cursor, sink: Sink, closings: tuple[str, ...], depth: int = 0) -> Reader[None]:
    """Outside strings, any of `closings` ends the value, so that a missing bracket spoils only one call."""
    while stop := (yield from cursor.until((*closings, *'"{[]}', *(() if depth else ",")), sink)):
        if stop in closings or (not depth and stop in ",]}"):
            return
        sink(cursor.advance(1))
        if stop == '"':
            while (yield from cursor.until(('"', "\\"), sink)) == "\\":
                sink((yield from _read_escape(cursor)))
            sink(cursor.advance(1))
        else:
            depth += 1 if stop in "{[" else -1
        if not depth:
            return


def read_string(cursor: Cursor, sink: Sink) -> Reader[bool]:
    """Stream what the next string means, and say whether a whole string was there."""
    if not (yield from cursor.token('"')):
        return False
    while (yield from cursor.until(('"', "\\"), sink)) == "\\":
        escape = yield from _read_escape(cursor)
        if _HIGH_SURROGATE.match(escape) and (yield from cursor.at("\\u")):
            escape += yield from _read_escape(cursor)
        try:
            sink(json.loads(f'"{escape}"').encode(errors="replace").decode())  # half a pair cannot be sent on
        except ValueError:
            sink(escape)
    return bool(cursor.advance(1))


def read_arguments(cursor: Cursor, sink: Sink, closings: tuple[str, ...]) -> Reader[None]:
    yield from cursor.skip_spaces()
    if (yield from cursor.at('"')):
        yield from read_string(cursor, sink)
    elif not (yield from cursor.take("null")):
        yield from read_value(cursor, sink, closings)


def _read_escape(cursor: Cursor) -> Reader[str]:
    escape = cursor.advance(1)
    escape += cursor.advance(len((yield from cursor.peek())))
    for _ in range(4 if escape == "\\u" else 0):
        escape += yield from cursor.take(*string.hexdigits)
    return escape
