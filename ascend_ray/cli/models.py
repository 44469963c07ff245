"""`ascend-ray models`: the architectures that can be served."""

import argparse
import json

from ascend_ray.cli.arguments import parse_arguments
from ascend_ray.models import list_architectures


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ascend-ray models", description="List the architectures that can be served, as config.json names them."
    )
    parser.add_argument("--json", action="store_true", help='print {"architectures": {NAME: {...}}}')
    as_json, listed = parse_arguments(parser, argv).json, list_architectures()
    if as_json:
        architectures = {name: each._asdict() for name, each in listed.items()}
        print(json.dumps({"format_version": 1, "architectures": architectures}, indent=2))
        return 0
    width = max(map(len, listed)) + 2
    print(f"{'Architecture':<{width}}{'Task':<12}Inputs")
    for name, each in listed.items():
        print(f"{name:<{width}}{each.task:<12}{', '.join(each.inputs)}")
    return 0
