"""How the reply to a conversation is split into reasoning, text and tool calls."""

import re
import secrets
from dataclasses import dataclass
from typing import Any

from ascend_ray.errors import RequestError
from ascend_ray.gateway.grammars.builder import GrammarSpec, arguments_spec, calls_spec
from ascend_ray.gateway.parsing import FORCED_LIST, ReasoningFormat, ReplyParser, ToolFormat, forced_call
from ascend_ray.gateway.parsing.reasoning import State
from ascend_ray.gateway.requests.events import Arguments, Event, Reasoning, Text, ToolCall
from ascend_ray.gateway.requests.request import NamedTool, ToolChoice

MAX_TOOLS = 512
_CALL_NUMBER = re.compile(r":([0-9]{1,9})$")


@dataclass(frozen=True)
class ToolUse:
    """The calls that a reply may make, or must."""

    parameters: dict[str, Any]  # of each function, by its name
    format: ToolFormat | None = None
    grammar: GrammarSpec | None = None  # if a call is forced
    is_parallel: bool = True

    @classmethod
    def of(
        cls, tools: list[dict[str, Any]], choice: ToolChoice, is_parallel: bool, native: ToolFormat | None
    ) -> "ToolUse":
        if len(tools) > MAX_TOOLS:
            raise RequestError(f"there may be at most {MAX_TOOLS} tools", "tools")
        functions = (function_of(tool) or tool for tool in tools)
        parameters = {each["name"]: each.get("parameters") for each in functions if isinstance(each.get("name"), str)}
        if choice in ("auto", "none"):
            return cls(parameters, native if choice == "auto" and parameters else None, None, is_parallel)
        if not parameters:
            raise RequestError("tool_choice needs tools", "tool_choice")
        if not isinstance(choice, NamedTool):
            return cls(parameters, FORCED_LIST, calls_spec(parameters, parallel=is_parallel), is_parallel)
        if not isinstance(choice.name, str) or choice.name not in parameters:
            raise RequestError("tool_choice must be a function with the name of one of the tools", "tool_choice")
        return cls(parameters, forced_call(choice.name), arguments_spec(parameters[choice.name]), is_parallel)

    @property
    def markers(self) -> tuple[str, ...]:
        """With which the model may begin a call of its own accord."""
        return tuple(self.format.markers) if self.format and not self.grammar else ()


@dataclass(frozen=True)
class ReplyFormat:
    tools: ToolUse
    reasoning: ReasoningFormat | None
    reasoning_state: State  # in which the prompt leaves it
    include_reasoning: bool
    marker_ids: frozenset[int]  # special tokens that the parser must see in the text
    first_call_number: int | None = None  # for a model that numbers its calls


class EventParser:
    """One choice's. It leaves out what the request does not want to see."""

    def __init__(self, wanted: ReplyFormat) -> None:
        self._wanted, tools = wanted, wanted.tools
        self._parser = ReplyParser(
            reasoning=wanted.reasoning, state=wanted.reasoning_state, tool_format=tools.format, tools=tools.parameters
        )
        self.calls = 0

    def feed(self, text: str, is_last: bool) -> list[Event]:
        events: list[Event] = []
        for kind, piece in self._parser.feed(text) + (self._parser.finish() if is_last else []):
            self.calls += kind == "call"
            if kind == "content":
                events.append(Text(piece))
            elif kind == "reasoning":
                events += [Reasoning(piece)] * self._wanted.include_reasoning
            elif (index := self.calls - 1) == 0 or self._wanted.tools.is_parallel:
                events.append(
                    ToolCall(index, self._call_id(piece), piece) if kind == "call" else Arguments(index, piece)
                )
        return events

    def _call_id(self, name: str) -> str:
        first = self._wanted.first_call_number
        return f"call_{secrets.token_hex(12)}" if first is None else f"functions.{name}:{first + self.calls - 1}"


def function_of(entry: dict[str, Any]) -> dict[str, Any]:
    found = entry.get("function")
    return found if isinstance(found, dict) else {}


def next_call_number(messages: list[dict[str, Any]]) -> int:
    """Past those in use too, since a client may have dropped early turns."""
    calls = [call for message in messages for call in message.get("tool_calls") or () if isinstance(call, dict)]
    numbers = (_CALL_NUMBER.search(str(call.get("id"))) for call in calls)
    return max([len(calls), *(int(number[1]) + 1 for number in numbers if number)])
