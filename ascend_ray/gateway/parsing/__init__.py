"""Splits a reply's text into reasoning, content and tool calls, as it is written."""

from ascend_ray.gateway.parsing.formats import FORCED_LIST, TOOL_FORMATS, detect_tool_format
from ascend_ray.gateway.parsing.parser import ReplyParser
from ascend_ray.gateway.parsing.reasoning import REASONING_FORMATS, ReasoningFormat
from ascend_ray.gateway.parsing.reply import Piece
from ascend_ray.gateway.parsing.tool_format import ToolFormat, forced_call

__all__ = [
    "FORCED_LIST",
    "REASONING_FORMATS",
    "TOOL_FORMATS",
    "Piece",
    "ReasoningFormat",
    "ReplyParser",
    "ToolFormat",
    "detect_tool_format",
    "forced_call",
]
