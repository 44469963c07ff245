"""The checklist's load, and a sweep of concurrency."""

import math
import secrets
from collections.abc import Sequence
from random import Random
from statistics import fmean, stdev

from ascend_ray.console import progress
from ascend_ray.measure.load import Target, Trace, run_load
from ascend_ray.measure.summary import summarize
from ascend_ray.measure.workloads import Request, random_requests
from ascend_ray.qualify.endpoint import ServerClient
from ascend_ray.qualify.report import Figure, Load, Report
from ascend_ray.qualify.steps import StepSkippedError, require

_INPUT_TOKENS, _OUTPUT_TOKENS, _ROUNDS = 200, 128, 3
_FIGURES = {
    "output_throughput": "output tokens/s",
    "median_ttft_ms": "median TTFT (ms)",
    "median_tpot_ms": "median TPOT (ms)",
}


async def checklist_load(report: Report, server: ServerClient) -> str:
    count = 6 if report.quick else 200
    requests = _requests(server, count, _INPUT_TOKENS, _OUTPUT_TOKENS)
    with progress("Checklist load", count) as advance:
        traces = await run_load(_target(server), requests, rate=1, advance=advance)
    _require_whole(traces, _OUTPUT_TOKENS)
    method = f"{count} random prompts, {_INPUT_TOKENS} tokens in and {_OUTPUT_TOKENS} out, one a second"
    report.loads.append(Load(method, None, summary := summarize(traces)))
    thirds = [summarize(traces[count * n // _ROUNDS : count * (n + 1) // _ROUNDS]) for n in range(_ROUNDS)]
    for key in _FIGURES:
        error = 0.0 if key == "output_throughput" else _standard_error([each[key] for each in thirds])
        report.figures.append(_figure("checklist load", key, method, summary[key], error))
    return f"{method}: " + ", ".join(f"{label} {summary[key]:.1f}" for key, label in _FIGURES.items())


async def sweep(report: Report, server: ServerClient) -> str:
    """The rounds alternate between the levels, so that a slow moment shows as noise and not as one level's figure."""
    levels = (1, 4, 16) if report.quick else (1, 2, 4, 8, 16, 32, 64)
    lengths = (48, 32) if report.quick else (_INPUT_TOKENS, _OUTPUT_TOKENS)
    rounds: dict[int, list[list[Trace]]] = {level: [] for level in levels}
    with progress("Concurrency sweep", _ROUNDS * sum(max(2, level) for level in levels)) as advance:
        for level in levels * _ROUNDS:
            requests = _requests(server, max(2, level), *lengths)
            rounds[level].append(await run_load(_target(server), requests, concurrency=level, advance=advance))
            _require_whole(rounds[level][-1], lengths[1])
    method, rates = f"{_ROUNDS} rounds, {lengths[0]} tokens in and {lengths[1]} out", []
    for level in levels:
        summaries = sorted(map(summarize, rounds[level]), key=lambda each: each["output_throughput"])
        report.loads.append(Load(f"the middle of {method}", level, summaries[_ROUNDS // 2]))
        for key in _FIGURES:
            values = [each[key] for each in summaries]
            report.figures.append(_figure(f"{level} at once", key, method, fmean(values), _standard_error(values)))
        rates.append(f"{fmean(each['output_throughput'] for each in summaries):.0f} with {level}")
    return f"{method}; output tokens/s: {', '.join(rates)} at once"


def _requests(server: ServerClient, count: int, input_len: int, output_len: int) -> list[Request]:
    if (needed := input_len + output_len) > server.context:
        raise StepSkippedError(f"it needs a context of {needed} tokens, and the server has {server.context}")
    return random_requests(sorted(set(server.sample)), Random(0), count, input_len=input_len, output_len=output_len)


def _target(server: ServerClient) -> Target:
    """The prompts are the same in every run, so the salt keeps them from the prefix cache."""
    fields = {"model": server.model, "ignore_eos": True, "temperature": 0, "cache_salt": secrets.token_hex(8)}
    return Target(server.client, fields)


def _require_whole(traces: Sequence[Trace], tokens: int) -> None:
    broken = [each for each in traces if not each.usage or each.usage.completion_tokens != tokens]
    require(
        not broken, f"{len(broken)} of {len(traces)} requests failed: {broken and (broken[0].error or 'too short')}"
    )


def _standard_error(values: list[float]) -> float:
    return stdev(values) / math.sqrt(len(values))


def _figure(load: str, key: str, method: str, value: float, error: float) -> Figure:
    name, is_rate = f"{load}: {_FIGURES[key]}", key == "output_throughput"
    return Figure(
        section="performance", name=name, method=method, value=value, standard_error=error, higher_is_better=is_rate
    )
