"""Trace a DP group of two ranks with and without --enable-dbo, and write what they do as a file for Perfetto.

    python -m benchmarks.dbo_trace MODEL_FOLDER trace.json

The ranks talk through gloo on loopback. To make that link slow, run this in a network namespace of its own:

    unshare --net sh -c 'ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 128kb latency 1s && ...'
"""

import argparse
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

from ascend_ray.config.engine import EngineSettings
from benchmarks.local_group import local_group

PROMPT_TOKENS, ROUNDS = 500, 5
Event = dict[str, Any]


@contextmanager
def record(folder: str, rank: int) -> Iterator[None]:
    from ascend_ray.backends.cpu import CpuBackend
    from ascend_ray.parallel.gloo import GlooCommunicator

    events: list[Event] = []

    def traced(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **options: Any) -> Any:
            start, thread = time.perf_counter(), threading.current_thread().name
            result = function(*args, **options)
            span = {"ts": start * 1e6, "dur": (time.perf_counter() - start) * 1e6}
            events.append({"name": name, "ph": "X", "pid": rank, "tid": thread} | span)
            return result

        return run

    spans = [(GlooCommunicator, "_run", "transfer"), (Future, "result", "wait")]
    spans += [(CpuBackend, name, name) for name in ("experts", "linear", "attention", "delta_rule")]
    for owner, method, name in spans:
        setattr(owner, method, traced(name, getattr(owner, method)))
    yield
    Path(folder, f"{rank}.json").write_text(json.dumps(events))


def measure(model: str, dbo: bool) -> tuple[float, list[Event]]:
    """The median seconds for one prompt on each DP rank, and the events of the last round."""
    settings = EngineSettings.from_flat(
        model=model, data_parallel_size=2, enable_expert_parallel=True, enable_dbo=dbo, enable_prefix_caching=False
    )
    chance, seconds = Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        with local_group(settings, over_gloo=True, watcher=partial(record, folder)) as run:
            for _ in range(ROUNDS):
                start = time.perf_counter() * 1e6
                seconds.append(run([chance.choices(range(1000), k=PROMPT_TOKENS) for _ in range(2)], 1))
        events = [event for file in Path(folder).iterdir() for event in json.loads(file.read_text())]
    label = "with DBO" if dbo else "without DBO"
    kept = (event for event in events if event["ts"] >= start)
    return median(seconds), [
        event | {"ts": event["ts"] - start, "pid": f"{label}, rank {event['pid']}"} for event in kept
    ]


def overlap(events: list[Event]) -> float:
    """The share of the operators' time during which their rank also had a transfer under way."""
    transfers = [event for event in events if event["name"] == "transfer"]
    operators = [event for event in events if event["name"] not in ("transfer", "wait")]

    def is_covered(event: Event) -> bool:
        middle = event["ts"] + event["dur"] / 2
        return any(each["pid"] == event["pid"] and 0 <= middle - each["ts"] <= each["dur"] for each in transfers)

    return float(sum(event["dur"] for event in operators if is_covered(event)) / sum(each["dur"] for each in operators))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL_FOLDER")
    parser.add_argument("trace", type=Path)
    args, trace = parser.parse_args(), []
    for dbo in (False, True):
        seconds, events = measure(args.model, dbo)
        trace += events
        print(f"DBO {'on ' if dbo else 'off'}: {seconds:.2f} s; {overlap(events):.0%} of compute overlaps a transfer")
    args.trace.write_text(json.dumps({"traceEvents": trace}))


if __name__ == "__main__":
    main()
