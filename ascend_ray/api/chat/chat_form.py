"""The form of a chat reply: its grammar, and how its text is split into reasoning, content and calls."""

from dataclasses import dataclass
from typing import Any

from ascend_ray.api import schemas
from ascend_ray.api.common.grammar_fields import read_grammar_spec
from ascend_ray.errors import RequestError
from ascend_ray.gateway.gateway import Extras, Gateway
from ascend_ray.gateway.grammars.builder import arguments_spec, calls_spec
from ascend_ray.gateway.parsing import FORCED_LIST, Piece, ReplyParser, ToolFormat, forced_call

MAX_TOOLS = 512


@dataclass
class ChoiceParser:
    """Leaves out what the request does not want to see."""

    parser: ReplyParser
    body: schemas.ChatRequest
    calls: int = 0

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        kept = []
        for piece in self.parser.feed(text) + (self.parser.finish() if is_last else []):
            self.calls += piece.kind == "call"
            if piece.kind == "reasoning":
                kept += [piece] * self.body.include_reasoning
            elif piece.kind == "content" or self.calls == 1 or self.body.parallel_tool_calls:
                kept.append(piece)
        return kept


class ChatForm:
    def __init__(self, gateway: Gateway, body: schemas.ChatRequest) -> None:
        self._gateway, self._body, self._spec = gateway, body, read_grammar_spec(body)
        self._tools, self._prompt = _read_tools(body), ""
        self._format: ToolFormat | None = None
        self._is_forced = body.tool_choice not in ("auto", "none")
        if self._is_forced and not self._tools:
            raise RequestError("tool_choice needs tools", "tool_choice")
        if isinstance(body.tool_choice, dict):
            if (name := _function_of(body.tool_choice).get("name")) not in [*self._tools]:
                raise RequestError("tool_choice must be a function with the name of one of the tools", "tool_choice")
            self._format, self._spec = forced_call(str(name)), arguments_spec(self._tools[str(name)])
        elif body.tool_choice == "required":
            self._format, self._spec = FORCED_LIST, calls_spec(self._tools, parallel=body.parallel_tool_calls)
        elif body.tool_choice == "auto" and self._tools:
            self._format = gateway.text.tool_format

    async def extras(self, prompt: str) -> Extras:
        text, self._prompt = self._gateway.text, prompt[-256:]
        calls = self._format.markers if self._format and not self._is_forced else ()
        markers = [*calls, *(text.reasoning.markers if text.reasoning else ())]
        shown = frozenset(text.tokenizer.added_ids[each] for each in markers if each in text.tokenizer.added_ids)
        grammar = await self._gateway.grammars.build(self._spec, text.reasoning, prompt, calls) if self._spec else None
        return Extras(grammar, shown)

    def new_parser(self) -> ChoiceParser | None:
        """None if the reply is all content."""
        reasoning = self._gateway.text.reasoning
        if not (reasoning or self._format):
            return None
        state = reasoning.state_after(self._prompt) if reasoning else "closed"
        parser = ReplyParser(reasoning=reasoning, state=state, tool_format=self._format, tools=self._tools)
        return ChoiceParser(parser, self._body)


def _read_tools(body: schemas.ChatRequest) -> dict[str, Any]:
    """Each function's parameters, by its name."""
    if len(body.tools or ()) > MAX_TOOLS:
        raise RequestError(f"there may be at most {MAX_TOOLS} tools", "tools")
    functions = (_function_of(tool) or tool for tool in body.tools or ())
    return {each["name"]: each.get("parameters") for each in functions if isinstance(each.get("name"), str)}


def _function_of(entry: dict[str, Any]) -> dict[str, Any]:
    found = entry.get("function")
    return found if isinstance(found, dict) else {}
