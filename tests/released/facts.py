"""A surface as a flat dict of facts, and which of a release's facts no longer hold.

A list holds things that are offered, so it may grow. A key that ends in a LIMIT says what is demanded of the user, so
it may loosen or go, but not appear on something released. Any other value must stay as it is.
"""

import json
import operator
from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/facts"))

# Whether today's limit allows all that the released one did.
LIMITS = {
    "required": lambda now, then: set(now) <= set(then),
    "enum": lambda now, then: set(now) >= set(then),
    "pattern": operator.eq,
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), operator.le),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), operator.ge),
}
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def broken(then, now):
    problems = []
    for key, value in then.items():
        if key.rpartition(" ")[2] in LIMITS:
            continue
        if key not in now:
            problems.append(f"{key} is gone")
        elif not (set(value) <= set(now[key]) if isinstance(value, list) else value == now[key]):
            problems.append(f"{key} was {value}, and is {now[key]}")
    for key, value in now.items():
        owner, _, limit = key.rpartition(" ")
        if limit in LIMITS and owner in then and not (key in then and LIMITS[limit](value, then[key])):
            problems.append(f"{key} was {then.get(key)}, and is {value}")
    return problems


def assert_kept(then, now):
    assert then, "nothing was recorded"
    problems = broken(then, now)
    assert not problems, "\n".join(problems)


def read(release, name):
    return json.loads((release / "facts" / f"{name}.json").read_text())


def write(release, name, facts):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(facts.items()))
    (release / "facts" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def shape(value, root, literal=(), maps=("top_logprobs[]", "prompt_logprobs[]")):
    """The types at each path of a JSON value, and the values of the keys in `literal`. A null need only be present.

    `maps` are the ends of paths whose keys are data, such as tokens.
    """
    facts = {}

    def visit(value, path):
        is_literal = isinstance(value, str) and path.rpartition(".")[2] in literal
        offer(facts, path, [] if value is None else [repr(value) if is_literal else JSON_TYPES[type(value)]])
        if isinstance(value, dict):
            for key, inner in value.items():
                visit(inner, f"{path}.{'*' if path.endswith(maps) else key}")
        elif isinstance(value, list):
            for inner in value:
                # Only a call's first piece has a type, and how many pieces there are depends on timing.
                has_kinds = isinstance(inner, dict) and not path.endswith("tool_calls")
                visit(inner, f"{path}[{inner.get('type', '') if has_kinds else ''}]")

    visit(value, root)
    return facts


def schema_facts(schema, root, document):
    """What a JSON schema accepts at each path. The names of its definitions are left out, since no user sends them."""
    facts = {}

    def visit(schema, path):
        if "default" in schema:
            facts[f"{path} default"] = json.dumps(schema["default"])
        if reference := schema.get("$ref"):
            target = document
            for step in reference.split("/")[1:]:
                target = target[step]
            visit(target, path)
        for branch in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
            visit(branch, path)
        kinds = schema.get("type", [])
        offer(facts, path, [kinds] if isinstance(kinds, str) else kinds)
        for limit, value in (schema | ({"enum": [schema["const"]]} if "const" in schema else {})).items():
            if limit in ("enum", "required"):
                offer(facts, f"{path} {limit}", map(str, value))
            elif limit in LIMITS:
                facts[f"{path} {limit}"] = value
        for key, inner in schema.get("properties", {}).items():
            visit(inner, f"{path}.{key}")
        for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(schema.get(keyword), dict):
                visit(schema[keyword], path + suffix)

    visit(schema, root)
    return facts


def offer(facts, key, values):
    facts[key] = sorted({*facts.get(key, ()), *values})
