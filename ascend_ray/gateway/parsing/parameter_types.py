"""Turns a parameter's bare text into JSON, by the types that the tool's schema allows."""

import functools
import itertools
import json
from typing import Any

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_ALIASES = {"str": "string", "text": "string", "int": "integer", "float": "number", "bool": "boolean"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}  # templates write Python's too
_MOST_CHOICES = 64  # a schema comes from the client, and may be huge or refer to itself


class Schema:
    """All that a value may be: a tool's schema or a part of it, with references and alternatives followed."""

    def __init__(self, root: Any, choices: list[Any]) -> None:
        for choice in itertools.islice(choices, _MOST_CHOICES):
            choices += _listed(choice, "anyOf") + _listed(choice, "oneOf") + _listed(choice, "allOf")
            if isinstance(reference := _child(choice, "$ref"), str):
                choices.append(functools.reduce(_child, reference.split("/", _MOST_CHOICES)[1:], root))
        self._root, self._choices = root, choices[:_MOST_CHOICES]

    @classmethod
    def of(cls, parameters: Any) -> "Schema":
        return cls(parameters, [parameters])

    def member(self, key: str) -> "Schema":
        named = (_child(_child(c, "properties"), key) or _child(c, "additionalProperties") for c in self._choices)
        return Schema(self._root, [*filter(None, named)])

    def item(self) -> "Schema":
        return Schema(self._root, [item for choice in self._choices for item in _listed(choice, "items")])

    def types(self) -> set[str]:
        """Empty if nothing is known."""
        types: set[str] = set()
        for choice in self._choices:
            types.update(_ALIASES.get(name, name) for name in _listed(choice, "type") if isinstance(name, str))
            types.update(_TYPE_NAMES.get(type(value), "string") for value in _listed(choice, "enum"))
        return types


def as_json(text: str, types: set[str]) -> str:
    """Text that is not JSON, or that fits only as a string, becomes a string."""
    if types != {"string"}:
        literal = text.strip()
        literal = _CONSTANTS.get(literal.lower(), literal)
        written = _type_written(literal)
        fits = written in types or (written == "integer" and "number" in types)
        if written and ("string" not in types or (fits and written != "string")):
            return literal
    return json.dumps(text, ensure_ascii=False)


def _type_written(literal: str) -> str | None:
    try:
        return _TYPE_NAMES[type(json.loads(literal, parse_constant=int))]  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


def _listed(node: Any, key: str) -> list[Any]:
    value = _child(node, key)
    if isinstance(value, list):
        return value[:_MOST_CHOICES]
    return [] if value is None else [value]
