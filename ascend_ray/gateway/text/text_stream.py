"""One reply's text, token by token: whole characters only, and never the start of a stop string."""

import codecs

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Characters:
    """Decodes bytes as they come. An unfinished character waits, and is dropped if the reply ends first."""

    def __init__(self) -> None:
        self._decoder = _Utf8Decoder(errors="replace")

    def feed(self, data: bytes) -> str:
        return self._decoder.decode(data)


class StopScanner:
    def __init__(self, stops: list[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self.held = ""  # may yet turn out to begin a stop string

    def feed(self, piece: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Return the text that is now certain, and the stop string if one ends within `piece`."""
        text, seen = self.held + piece, len(self.held)
        if may_stop:
            starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
            # The first to end wins, so that the outcome does not depend on where tokens happen to be cut.
            if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
                end, start, stop = min(found)
                self.held = ""
                return text[: end if self._include_stop else start], stop
        certain = min((_unfinished_match(text, stop) for stop in self._stops), default=len(text))
        self.held = text[certain:]
        return text[:certain], None


def _unfinished_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
