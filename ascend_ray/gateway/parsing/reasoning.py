"""The thought with which a reply may begin."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from ascend_ray.gateway.parsing.cursor import Cursor, Reader
from ascend_ray.gateway.parsing.reply import ReplyPieces

State = Literal["open", "closed", "undecided"]


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    closes_unopened: bool = False  # whether a reply with no thought begins with the closing

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing

    def state_after(self, prompt: str) -> State:
        """Only the end of the prompt counts: markers before it belong to earlier turns."""
        prompt = prompt.rstrip()
        if prompt.endswith(self.opening):
            return "open"
        return "closed" if prompt.endswith(self.closing) else "undecided"

    def read(self, cursor: Cursor, reply: ReplyPieces, state: State, calls: tuple[str, ...]) -> Reader[None]:
        """Any of `calls` ends a thought too. Leaves unclaimed the whitespace that began a reply with no thought."""
        if state == "closed":
            return
        # A model may repeat the opening that its template has written.
        is_open = (yield from cursor.token(self.opening)) or state == "open"
        if not (is_open or (self.closes_unopened and (yield from cursor.at(self.closing)))):
            return
        yield from cursor.skip_spaces()
        if (yield from cursor.until((self.closing, *calls), partial(reply.prose, "reasoning"))):
            reply.drop_spaces()
            yield from cursor.take(self.closing)
            yield from cursor.skip_spaces()
        reply.end_prose("reasoning")
        cursor.claim()


class _KeptInContent(ReasoningFormat):
    """For clients that send back only content, to a model that needs its earlier thoughts."""

    def read(self, cursor: Cursor, reply: ReplyPieces, state: State, calls: tuple[str, ...]) -> Reader[None]:
        if state == "closed" or not ((yield from cursor.take(self.opening)) or state == "open"):
            return
        if (yield from cursor.peek()):
            reply.content(self.opening)
        yield from cursor.until((self.closing, *calls), reply.content)
        reply.content((yield from cursor.take(self.closing)))
        reply.end_prose("content")
        cursor.claim()


_THINK = ReasoningFormat("<think>", "</think>")

REASONING_FORMATS = {
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "deepseek_v3": _THINK,
    "deepseek_v4": _THINK,
    "glm45": _THINK,
    "glm47": _THINK,
    "hy_v3": _THINK,
    "kimi_k2": _THINK,
    "minimax_m2": _THINK,
    "minimax_m2_append_think": _KeptInContent("<think>", "</think>"),
    "minimax_m3": ReasoningFormat("<mm:think>", "</mm:think>", closes_unopened=True),
    "pangu": ReasoningFormat("[unused16]", "[unused17]"),
}
