"""Reads text that is still arriving.

A reader is a generator that yields when it needs more text, so it cannot tell where the text was cut.
The cursor never moves back, which keeps the work linear.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], object]


def discard(text: str) -> None:
    """The sink for text that nobody needs."""


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._passed: list[str] = []
        self.ended = False
        self.drops_cut_markers = False  # whether half a marker at the very end is left out, or is ordinary text

    def extend(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def advance(self, count: int) -> str:
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        self._passed.append(text)
        return text

    def claim(self) -> str:
        """The text passed since the last claim."""
        text, self._passed = "".join(self._passed), []
        return text

    def peek(self) -> Reader[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def at(self, *markers: str) -> Reader[str]:
        """The first of `markers` that comes next, or ""."""
        for marker in markers:
            while marker.startswith(ahead := self._text[self._position : self._position + len(marker)]):
                if ahead == marker:
                    return marker
                if self.ended:
                    if self.drops_cut_markers and ahead not in markers:
                        self._position = len(self._text)
                    break
                yield
        return ""

    def take(self, *markers: str) -> Reader[str]:
        return self.advance(len((yield from self.at(*markers))))

    def skip_spaces(self) -> Reader[None]:
        while (yield from self.peek()).isspace():
            self.advance(1)

    def token(self, *markers: str) -> Reader[str]:
        """Like `take`, after any whitespace."""
        yield from self.skip_spaces()
        return (yield from self.take(*markers))

    def until(self, stops: tuple[str, ...], sink: Sink) -> Reader[str]:
        """Stream text to `sink`, and return the stop that then comes next, or "" at the end."""
        candidates = _first_characters(stops)
        while (yield from self.peek()):
            if candidates.match(self._text, self._position) and (stop := (yield from self.at(*stops))):
                return stop
            found = candidates.search(self._text, self._position + 1)
            sink(self.advance((found.start() if found else len(self._text)) - self._position))
        return ""


@functools.cache
def _first_characters(stops: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(stop[0]) for stop in stops) or r"\Z")
