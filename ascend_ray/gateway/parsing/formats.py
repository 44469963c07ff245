"""How each family of models writes tool calls, under vLLM's names."""

# ruff: noqa: RUF001
# DeepSeek's markers have full-width bars.

from dataclasses import replace

from ascend_ray.gateway.parsing.json_calls import JsonCalls
from ascend_ray.gateway.parsing.tagged_calls import TaggedJson, TaggedParameters
from ascend_ray.gateway.parsing.tool_format import ToolFormat

_HERMES = JsonCalls(("<tool_call>",), ("</tool_call>",))
_QWEN_XML = TaggedParameters(
    opening="<tool_call>",
    call_opening="<function=",
    name_closing=">",
    key_opening="<parameter=",
    key_closings={">": None},
    padding="\n",
    value_closing="</parameter>",
    unclosed_endings=("\n<parameter=", "\n</function>\n</tool_call>"),
    call_closing="</function>",
    closing="</tool_call>",
)
_DEEPSEEK_V31 = TaggedJson(
    opening="<｜tool▁calls▁begin｜>",
    call_opening="<｜tool▁call▁begin｜>",
    name_closing="<｜tool▁sep｜>",
    call_closing="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
    tokens=("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"),
)
_DEEPSEEK_V3 = replace(_DEEPSEEK_V31, call_opening="<｜tool▁call▁begin｜>function<｜tool▁sep｜>", name_closing="\n")
_DEEPSEEK_V32 = TaggedParameters(
    opening="<｜DSML｜function_calls>",
    call_opening='<｜DSML｜invoke name="',
    name_closing='">',
    key_opening='<｜DSML｜parameter name="',
    key_closings={
        '" string="true">': {"string"},
        '" string="false">': {"null", "boolean", "number", "array", "object"},
        '">': None,
    },
    value_closing="</｜DSML｜parameter>",
    call_closing="</｜DSML｜invoke>",
    closing="</｜DSML｜function_calls>",
    tokens=("｜DSML｜",),
)

TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": _HERMES,
    "qwen3_xml": _QWEN_XML,
    "qwen3_coder": _QWEN_XML,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v31": _DEEPSEEK_V31,
    "deepseek_v32": _DEEPSEEK_V32,
    "llama3_json": JsonCalls(("<|python_tag|>",), bare=("{",)),
    "granite": JsonCalls(("<|tool_call|>", "<tool_call>"), bare=("[",)),
    "granite4": _HERMES,
    "pangu": JsonCalls(("[unused11]",), ("[unused12]",)),
}
FORCED_LIST: ToolFormat = JsonCalls(bare=("[",))

# The first format whose signs are all in a template is the template's.
_SIGNS = {
    "deepseek_v32": ("｜DSML｜", "function_calls>"),
    "deepseek_v3": ("<｜tool▁sep｜>", "```json"),
    "deepseek_v31": ("<｜tool▁sep｜>",),
    "qwen3_xml": ("<tool_call>", "<function=", "<parameter="),
    "granite": ("<|start_of_role|>", "<|tool_call|>"),
    "granite4": ("<|start_of_role|>", "<tool_call>"),
    "hermes": ("<tool_call>", '"name":'),
    "llama3_json": ("<|start_header_id|>", '"parameters":'),
    "pangu": ("[unused11]", "[unused12]"),
}


def detect_tool_format(chat_template: str) -> str | None:
    source = chat_template.replace('\\"', '"')
    return next((name for name, signs in _SIGNS.items() if all(sign in source for sign in signs)), None)
