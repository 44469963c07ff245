"""Builds command-line flags from the declared settings, and reads `--config` files."""

import argparse
import contextlib
import json
import re
from pathlib import Path
from typing import Any, NoReturn

from msgspec import inspect

from ascend_ray.config import options
from ascend_ray.config.vllm_options import SHORT_FLAGS
from ascend_ray.errors import UserError

CONFIG_HELP = "A YAML file of these options, without their dashes in front. Flags win over it."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse_settings(settings_type: type[options.Resolved], argv: list[str], prog: str, summary: str) -> options.Resolved:
    parser = _Parser(prog=prog, usage="%(prog)s MODEL [options]", description=summary, allow_abbrev=False)
    parser.epilog = "vLLM's other options are accepted with a notice, or refused with the reason."
    parser.add_argument("--config", metavar="FILE.yaml", help=CONFIG_HELP)
    for option in options.describe(settings_type):
        _add_flag(parser, option)

    rest, dotted = _split_dotted(_normalise(argv), options.describe(settings_type))
    own, foreign = _split_foreign(rest, parser)
    namespace, extra = parser.parse_known_args(own)
    given = vars(namespace)
    positional = given.pop("MODEL")
    if extra:  # not quoted, because a stray word may be part of an API key
        raise UserError(f"{len(extra)} unexpected argument(s); the only one without a flag is MODEL")
    if positional and given["model"]:
        raise UserError("the model is named twice, as MODEL and with --model")
    given["model"] = positional or given["model"]
    from_file = read_config_file(Path(path)) if (path := given.pop("config")) else {}
    flags = {name: value for name, value in given.items() if value is not None}
    merged = from_file | flags | foreign
    for name, keys in dotted.items():
        merged[name] = _as_object(name, merged.get(name)) | keys
    return options.resolve(settings_type, merged, as_flags=True)


def _as_object(name: str, given: Any) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(given) if isinstance(given, str) else given or {}, dict):
            return value
    raise UserError(f"{options.spell(name)} must be a JSON object")


def describe_value(option: options.Option) -> str:
    kind = option.type
    if isinstance(kind, inspect.LiteralType):
        return "{" + ",".join(map(str, kind.values)) + "}"
    placeholders = {inspect.IntType: "N", inspect.FloatType: "X", inspect.DictType: "JSON", inspect.BoolType: ""}
    return placeholders.get(type(kind), "TEXT")


def read_config_file(path: Path) -> dict[str, Any]:
    import yaml

    try:
        # Values stay text until their option's type is known: YAML would read the key 0123 as the number 83.
        root = yaml.compose(path.expanduser().read_bytes(), yaml.SafeLoader)
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} must hold lines of the form `option: value`")
        values: dict[str, Any] = {}
        for key, node in root.value:
            name = options.name_of(key.value)
            value = _yaml_value(node)
            if name.startswith("no_") and isinstance(value, bool):
                name, value = name.removeprefix("no_"), not value
            if name in values:
                raise UserError(f"{path}, line {key.start_mark.line + 1}: {name!r} is set twice")
            values[name] = [] if name == "api_key" and value is None else value  # a blank key must not mean "no key"
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a key
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r"'.{3,}'", "a name", str(error.problem))
        raise UserError(f"{path}{line} is not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{path} is not YAML in UTF-8 or UTF-16") from None
    return values


def _yaml_value(node: Any) -> Any:
    import yaml

    if isinstance(node, yaml.SequenceNode):
        return [_yaml_value(item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith((":bool", ":null")):
        return node.value
    return yaml.SafeLoader("").construct_document(node)


def _add_flag(parser: argparse.ArgumentParser, option: options.Option) -> None:
    text = option.help if option.default in (None, False, "") else f"{option.help} Default: {option.default}."
    extras: dict[str, Any] = {"metavar": describe_value(option)}
    if option.name == "model":
        parser.add_argument("MODEL", nargs="?", help=text)
        text = "The same as MODEL."
    elif isinstance(option.type, inspect.BoolType):
        extras = {"action": argparse.BooleanOptionalAction}
    elif isinstance(option.type, inspect.ListType):
        extras |= {"nargs": "+", "action": "extend"}
    parser.add_argument(options.spell(option.name), *option.short_flags, help=text, **extras)


def _normalise(argv: list[str]) -> list[str]:
    """Like vLLM, take underscores in a flag for dashes."""
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]


def _split_dotted(argv: list[str], known: list[options.Option]) -> tuple[list[str], dict[str, dict[str, Any]]]:
    """Take out vLLM's way to give one key of a JSON option: `--limit-mm-per-prompt.image 2`."""
    objects = {options.spell(each.name): each.name for each in known if isinstance(each.type, inspect.DictType)}
    rest: list[str] = []
    dotted: dict[str, dict[str, Any]] = {}
    words = iter(argv)
    for word in words:
        flag, has_value, text = word.partition("=")
        option, _, path = flag.partition(".")
        if not path or option not in objects:
            rest.append(word)
            continue
        *outer, key = path.replace("-", "_").split(".")
        place = dotted.setdefault(objects[option], {})
        for step in outer:
            if not isinstance(place := place.setdefault(step, {}), dict):
                raise UserError(f"{flag} contradicts an earlier flag")
        place[key] = text if has_value else next(words, "")
        with contextlib.suppress(ValueError):
            place[key] = json.loads(place[key])
    return rest, dotted


def _split_foreign(argv: list[str], parser: argparse.ArgumentParser) -> tuple[list[str], dict[str, Any]]:
    """Take out the flags that are not ours, with their values, for `options.resolve` to judge."""
    own: list[str] = []
    foreign: dict[str, Any] = {}
    words = list(reversed(argv))
    while words:
        word = words.pop()
        flag, has_value, value = word.partition("=")
        if not re.match(r"--?[A-Za-z]", flag) or flag in parser._option_string_actions:
            own.append(word)
            continue
        name = options.name_of(flag.partition(".")[0])  # `--compilation-config.level 3`
        name = SHORT_FLAGS.get(re.sub(r"^O\d$", "O", name), name)
        if name.startswith("no_"):
            foreign[name.removeprefix("no_")] = False
        elif has_value:
            foreign[name] = value
        elif words and not words[-1].startswith("-") and not name.startswith(("enable_", "disable_", "async_")):
            foreign[name] = words.pop()
        else:
            foreign[name] = True
    return own, foreign
