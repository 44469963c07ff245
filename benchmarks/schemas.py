"""Seeded JSON schemas whose documents are short, so that even a random model finishes them."""

import random
from typing import Any

Schema = dict[str, Any]

LEAVES: list[Schema] = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -40, "maximum": 1200},
    {"type": "integer", "minimum": 1, "maximum": 90, "multipleOf": 7},
    {"type": "number", "minimum": 0, "maximum": 8, "multipleOf": 0.5, "enum": [0.5, 2, 7.5]},
    {"type": "string", "maxLength": 6},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
    {"type": "string", "format": "date"},
    {"type": ["string", "null"], "maxLength": 2},
    {"enum": ["red", "grün", "蓝", 'a "b"', 3, None]},
    {"const": {"a": [1]}},
    {"$ref": "#/$defs/point"},
]
POINT = {"type": "array", "prefixItems": [{"enum": [0, 1]}, {"type": "boolean"}], "items": False, "minItems": 2}
NAMES = ["id", "name", "größe", "a b", 'q"', "值", "items", "type"]


def schema(seed: int) -> Schema:
    generator = random.Random(seed)

    def record(depth: int) -> Schema:
        fields = {name: value(depth - 1) for name in generator.sample(NAMES, generator.randint(1, 3))}
        required = [name for name in fields if generator.random() < 0.7]
        return {"type": "object", "properties": fields, "required": required, "additionalProperties": False}

    def value(depth: int) -> Schema:
        match generator.randrange(7) if depth else None:
            case 0:
                return record(depth)
            case 1:
                return {"type": "array", "items": value(depth - 1), "minItems": generator.randrange(2), "maxItems": 2}
            case 2:
                return {"anyOf": [value(depth - 1), value(depth - 1)]}
        return generator.choice(LEAVES)

    return record(2) | {"$defs": {"point": POINT}}
