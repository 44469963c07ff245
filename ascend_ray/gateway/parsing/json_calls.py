"""Calls written as JSON objects with a name and arguments: alone, in a row or in a list."""

from dataclasses import dataclass

from ascend_ray.gateway.parsing.cursor import Cursor, Reader, discard
from ascend_ray.gateway.parsing.json_text import read_arguments, read_string, read_value
from ascend_ray.gateway.parsing.reply import ReplyPieces
from ascend_ray.gateway.parsing.tool_format import CallsAmidContent, Tools


@dataclass(frozen=True)
class JsonCalls(CallsAmidContent):
    openings: tuple[str, ...] = ()
    closings: tuple[str, ...] = ()
    bare: tuple[str, ...] = ()  # brackets that begin calls with no opening, if those name known tools

    @property
    def markers(self) -> tuple[str, ...]:
        return self.openings + self.closings

    @property
    def starts(self) -> tuple[str, ...]:
        return self.openings + self.bare

    def read_calls(self, cursor: Cursor, reply: ReplyPieces, tools: Tools) -> Reader[None]:
        known = None if (yield from cursor.take(*self.openings)) else tools
        yield from cursor.token("[")
        if not (yield from self._read_call(cursor, reply, known)):
            return
        while (yield from cursor.token(",", ";")):
            cursor.claim()
            yield from cursor.skip_spaces()
            if (yield from cursor.at("{")) and not (yield from self._read_call(cursor, reply, known)):
                return
        while closing := (yield from cursor.token(*self.closings, "]", "}")):  # models miscount their braces
            cursor.claim()
            if closing in self.closings:
                return

    def _read_call(self, cursor: Cursor, reply: ReplyPieces, known: Tools | None) -> Reader[bool]:
        if not (yield from cursor.token("{")):
            return False
        named = has_arguments = False
        early_arguments: list[str] = []
        while (key := (yield from _read_whole_string(cursor))) is not None and (yield from cursor.token(":")):
            if key == "name" and not named:
                name = yield from _read_whole_string(cursor)
                if not name or (known is not None and name not in known):
                    return (yield from self._pass_as_content(cursor, reply))
                named = cursor.drops_cut_markers = True
                reply.begin_call(name)
                reply.arguments("".join(early_arguments))
            elif key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                yield from read_arguments(cursor, reply.arguments if named else early_arguments.append, self.closings)
            elif named or known is None or key in ("type", "id"):
                yield from read_value(cursor, discard, self.closings)
            else:
                return (yield from self._pass_as_content(cursor, reply))
            yield from cursor.token(",")
        if (yield from cursor.token("}")) or (yield from cursor.peek()):
            reply.end_call()
        if named:
            cursor.claim()
        return named

    def _pass_as_content(self, cursor: Cursor, reply: ReplyPieces) -> Reader[bool]:
        """Stream the rest of an object that is no call, lest one inside it be taken for a call."""
        reply.content(cursor.claim())
        cursor.drops_cut_markers = False
        yield from read_value(cursor, reply.content, self.markers, depth=1)
        cursor.claim()
        return False


def _read_whole_string(cursor: Cursor) -> Reader[str | None]:
    parts: list[str] = []
    return "".join(parts) if (yield from read_string(cursor, parts.append)) else None
