"""What became of an option, or of one key of it."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

# `unsupported` is for keys that would be refused, had a release not accepted their option whole.
Outcome = Literal["honoured", "ignored", "unsupported", "refused"]


class Verdict(NamedTuple):
    name: str
    outcome: Outcome
    detail: str = ""  # why it is not honoured; of a refusal, the whole message
    key: str = ""
    becomes: Mapping[str, Any] = {}  # our own options, as a user would give them

    def notice(self, label: str) -> str | None:
        if self.outcome == "unsupported":
            return f"{label}: {self.key} is not supported, and is ignored: {self.detail}"
        if self.outcome != "ignored":
            return None
        return (
            f"{label}: {self.key} is ignored, since {self.detail}" if self.key else f"{label} is ignored: {self.detail}"
        )
