"""Collects the pieces of one reply, without the whitespace that only sets markers apart."""

from typing import Literal, NamedTuple

Kind = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    """A "call" starts a tool call and holds its whole name; "arguments" continues the latest call's JSON text."""

    kind: Kind
    text: str


class ReplyPieces:
    def __init__(self) -> None:
        self._runs: list[tuple[Kind, list[str]]] = []
        self._spaces: list[str] = []  # dropped if a marker follows
        self._latest: Kind | None = None

    def drain(self) -> list[Piece]:
        runs, self._runs = self._runs, []
        return [Piece(kind, "".join(texts)) for kind, texts in runs]

    def emit(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind == "call" or not self._runs or self._runs[-1][0] != kind:
            self._runs.append((kind, []))
        self._runs[-1][1].append(text)
        self._latest = kind

    def prose(self, kind: Kind, text: str) -> None:
        """Like `emit`, but whitespace at the end waits to see what follows."""
        if words := text.rstrip():
            self.emit(kind, "".join(self._spaces) + words)
            self.drop_spaces()
        self._spaces.append(text[len(words) :])

    def drop_spaces(self) -> None:
        self._spaces.clear()

    def end_prose(self, kind: Kind) -> None:
        if self._latest not in ("call", "arguments"):
            self.emit(kind, "".join(self._spaces))
        self.drop_spaces()

    def content(self, text: str) -> None:
        self.prose("content", text)

    def begin_call(self, name: str) -> None:
        self.drop_spaces()
        self.emit("call", name)

    def arguments(self, text: str) -> None:
        self.emit("arguments", text)

    def end_call(self) -> None:
        if self._latest == "call":
            self.arguments("{}")
