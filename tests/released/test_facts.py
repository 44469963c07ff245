"""The comparison lets a surface grow, and nothing else."""

import pytest

from tests.released.facts import broken, schema_facts, shape

SIZE = {"type": "integer", "minimum": 1, "maximum": 8, "default": 2}
KIND = {"enum": ["a", "b"]}


def accepted(required=("size",), **properties):
    schema = {"type": "object", "properties": {"size": SIZE, "kind": KIND} | properties, "required": required}
    return schema_facts(schema, "body", schema)


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        (accepted(), True),
        (accepted(more=SIZE), True),
        (accepted(required=()), True),
        (accepted(size={"anyOf": [SIZE | {"maximum": 9}, {"type": "string"}]}), True),
        (accepted(kind={"enum": ["a", "b", "c"]}), True),
        (accepted(kind={"enum": ["a"]}), False),
        (accepted(kind=KIND | {"maxLength": 0}), False),
        (accepted(size=SIZE | {"minimum": 2}), False),
        (accepted(size=SIZE | {"default": 3}), False),
        (accepted(size=SIZE | {"type": "string"}), False),
        (accepted(required=("size", "more"), more=SIZE), False),
    ],
)
def test_requests(now, holds):
    assert bool(broken(accepted(), now)) != holds


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        ({"data": [{"n": 2, "more": 1}], "note": "now set"}, True),
        ({"data": [{"n": "1"}], "note": None}, False),
        ({"data": [{"n": None}], "note": None}, False),
        ({"data": [], "note": None}, False),
        ({"data": [{"n": 1}]}, False),
    ],
)
def test_replies(now, holds):
    assert bool(broken(shape({"data": [{"n": 1}], "note": None}, ""), shape(now, ""))) != holds
