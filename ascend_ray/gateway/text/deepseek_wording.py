"""The sentences of DeepSeek's prompts. They differ between releases, so they come from the checkpoint's own encoder."""

import ast
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ascend_ray.errors import RequestError, UserError

_TOKENS = {"dsml_token": "｜DSML｜", "thinking_start_token": "<think>", "thinking_end_token": "</think>"}  # noqa: RUF001
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_MOST_BYTES = 1 << 20


class Wording:
    """The encoder is a Python file. Only its constants are read, and nothing in it is run."""

    def __init__(self, folder: Path, name: str) -> None:
        self._name = name
        self._constants = _read_constants(folder / name) if (folder / name).is_file() else {}

    @property
    def problem(self) -> str | None:
        return None if self._constants else self._lacks("the wording for tools and reasoning efforts")

    def tools(self, schemas: str) -> str:
        template = self._constants.get("TOOLS_TEMPLATE") or self._constants.get("TOOLS_SYSTEM_TEMPLATE")
        return self._fill(template, "tools", tool_schemas=schemas)

    def response_format(self, schema: str) -> str:
        return self._fill(self._constants.get("response_format_template"), "response_format", schema=schema)

    def effort(self, level: str | None) -> str:
        if level not in ("high", "xhigh", "max"):
            return ""
        if isinstance(prefaces := self._constants.get("REASONING_EFFORT_PROMPTS"), dict):
            return self._fill(prefaces.get(level.removeprefix("x")), "reasoning_effort")
        preface = self._fill(self._constants.get("REASONING_EFFORT_MAX"), "reasoning_effort")
        return preface if level == "max" else ""  # the preview has only that one

    def _fill(self, template: object, field: str, **values: str) -> str:
        if not isinstance(template, str):
            raise RequestError(self._lacks(f"the wording for {field}"), field)
        return _PLACEHOLDER.sub(lambda found: (_TOKENS | values).get(found[1], found[0]), template)

    def _lacks(self, what: str) -> str:
        return f"the checkpoint has no {self._name} with {what}; copy that file from DeepSeek's own release"


def _read_constants(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is larger than 1 MiB")
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(ValueError, TypeError):
                    constants[name] = ast.literal_eval(value)
    return constants
