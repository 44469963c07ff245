"""How many of a file's `vllm serve` commands pass `ascend-ray serve --dry-run`, and what stops the others.

    python -m benchmarks.serve_commands COMMANDS.json [--without REGEX]

The file is a list of objects, each with an `argv`, the words after `vllm serve`, and maybe an `architecture`.
Only options are judged, so the figure is the same on every host.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from ascend_ray.cli.flags import read_options
from ascend_ray.config.options import spell
from ascend_ray.config.server import ServerSettings
from ascend_ray.errors import UserError
from ascend_ray.launch.dry_run import DryRun, check_options
from ascend_ray.models import list_architectures


def check(argv: list[str], without: re.Pattern[str] | None) -> DryRun:
    try:
        given = read_options(ServerSettings, argv, "serve", "")
    except UserError as error:
        return DryRun({}, [], [str(error)])
    kept = {name: value for name, value in given.items() if not (without and without.search(f"{spell(name)} {value}"))}
    return check_options(kept)


def report(commands: list[dict[str, Any]], without: re.Pattern[str] | None) -> str:
    results = [check(command["argv"], without) for command in commands]
    passed = [result for result in results if not result.problems]
    lacking = [{each.key for each in result.verdicts if each.outcome == "unsupported"} for result in passed]
    known = list_architectures()
    counts = {
        "pass": len(passed),
        "pass, and lack nothing that they ask for": lacking.count(set()),
        "name an architecture that is listed": sum(command.get("architecture") in known for command in commands),
    }
    lines = [f"{count:>5} of {len(commands)} ({count / len(commands):6.1%}) {label}" for label, count in counts.items()]
    causes = {
        "Refused": Counter(problem.partition("; ")[0] for result in results for problem in result.problems),
        "Started without": Counter(key for keys in lacking for key in keys),
    }
    for title, counter in causes.items():
        lines += ["", f"{title}:", *(f"{count:>5} {cause}" for cause, count in counter.most_common())]
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", type=Path)
    parser.add_argument("--without", type=re.compile, metavar="REGEX", help="drop options whose `--flag value` matches")
    args = parser.parse_args()
    print(report(json.loads(args.commands.read_bytes()), args.without))
