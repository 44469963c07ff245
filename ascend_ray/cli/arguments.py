"""What the commands' parsers share."""

import argparse
import re

from ascend_ray.errors import UserError


def parse_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # only flags are quoted, since the value of a misspelt --api-key is a secret
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        raise UserError(f"unrecognised arguments {' '.join(flags)}".strip() + f"; see `{parser.prog} --help`")
    return args


def normalise_flags(argv: list[str]) -> list[str]:
    """Like vLLM, take underscores in a flag for dashes."""
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
