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

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing

    def state_after(self, prompt: str) -> State:
        """Only the end of the prompt counts: markers before it belong to earlier turns."""
        prompt = prompt.rstrip()
        if prompt.endswith(self.opening):
            return "open"
        return "closed" if prompt.endswith(self.closing) else "undecided"

    def read(self, cursor: Cursor, reply: ReplyPieces, state: State) -> Reader[None]:
        """Leaves unclaimed the whitespace that began a reply with no thought."""
        # A model may repeat the opening that its template has written.
        if state == "closed" or not ((yield from cursor.token(self.opening)) or state == "open"):
            return
        yield from cursor.skip_spaces()
        if (yield from cursor.until((self.closing,), partial(reply.prose, "reasoning"))):
            reply.drop_spaces()
            cursor.advance(len(self.closing))
            yield from cursor.skip_spaces()
        reply.end_prose("reasoning")
        cursor.claim()


_THINK = ReasoningFormat("<think>", "</think>")

REASONING_FORMATS = {
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "deepseek_v3": _THINK,
    "pangu": ReasoningFormat("[unused16]", "[unused17]"),
}
