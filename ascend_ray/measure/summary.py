"""Throughput and latency statistics of a run, under the names that `vllm bench serve` gives them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean, pstdev
from typing import Any

from ascend_ray.measure.load import Trace

FORMAT_VERSION = 1

_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_cached_tokens": "  from the prefix cache",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests/s",
    "request_goodput": "  within the objectives",
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "Input and output tokens/s",
}
_LATENCIES = {
    "ttft": "Time to first token (TTFT)",
    "tpot": "Time per output token (TPOT)",
    "itl": "Inter-token latency (ITL)",
    "e2el": "End to end (E2EL)",
}


def summarize(
    traces: Sequence[Trace], percentiles: Sequence[float] = (), objectives: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """Failed requests count toward the duration and nothing else. A statistic without samples is None.

    `objectives` are the most milliseconds of a request that counts toward goodput.
    """
    latencies = [_latencies(trace) for trace in traces if trace.usage]
    good = sum(
        all(1000 * seconds <= most for name, most in (objectives or {}).items() for seconds in each[name])
        for each in latencies
    )
    usages = [trace.usage for trace in traces if trace.usage]
    cached = [usage.prompt_tokens_details for usage in usages if usage.prompt_tokens_details]
    failures = [trace for trace in traces if trace.error]
    duration = max(trace.ended for trace in traces) - min(trace.sent for trace in traces)
    input_tokens = sum(usage.prompt_tokens for usage in usages)
    output_tokens = sum(usage.completion_tokens for usage in usages)
    return {
        "format_version": FORMAT_VERSION,
        "completed": len(usages),
        "failed": len(failures),
        "first_error": min(failures, key=lambda trace: trace.ended).error if failures else None,
        "duration": duration,
        "total_input_tokens": input_tokens,
        "total_cached_tokens": sum(detail.cached_tokens or 0 for detail in cached) if cached else None,
        "total_output_tokens": output_tokens,
        "request_throughput": len(usages) / duration,
        "output_throughput": output_tokens / duration,
        "total_token_throughput": (input_tokens + output_tokens) / duration,
        "request_goodput": good / duration if objectives else None,
    } | {
        f"{statistic}_{name}_ms": value
        for name in _LATENCIES
        for statistic, value in _statistics([1000 * x for each in latencies for x in each[name]], percentiles).items()
    }


def details(traces: Sequence[Trace]) -> dict[str, list[Any]]:
    """An entry for each request, in order. Times are in seconds."""
    latencies, start = [*map(_latencies, traces)], min(trace.sent for trace in traces)
    return {
        "input_lens": [trace.usage.prompt_tokens if trace.usage else 0 for trace in traces],
        "output_lens": [trace.usage.completion_tokens if trace.usage else 0 for trace in traces],
        "start_times": [trace.sent - start for trace in traces],
        "ttfts": [each["ttft"][0] for each in latencies],
        "itls": [each["itl"] for each in latencies],
        "generated_texts": [trace.text for trace in traces],
        "errors": [trace.error or "" for trace in traces],
    }


def format_table(
    summary: dict[str, Any], latencies: Sequence[str] | None = None, percentiles: Sequence[float] = (99,)
) -> str:
    def row(label: str, *cells: float | str | None) -> str:
        texts = ("-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else cell for cell in cells)
        return f"{label:<30}" + "".join(f"{text:>12}" for text in texts)

    shown = (key for key in _TOTALS if key != "request_goodput" or summary.get(key) is not None)
    rows, columns = [row(_TOTALS[key], summary[key]) for key in shown], [f"p{each:g}" for each in percentiles]
    rows += ["", row("Latency (ms)", "mean", "median", *map(str.upper, columns))]
    for name in latencies or _LATENCIES:
        rows.append(row(_LATENCIES[name], *(summary[f"{each}_{name}_ms"] for each in ("mean", "median", *columns))))
    return "\n".join(rows)


def _latencies(trace: Trace) -> dict[str, list[float]]:
    """The request's samples of each, in seconds."""
    first = trace.arrivals[0] if trace.arrivals else trace.ended
    later_tokens = trace.usage.completion_tokens - 1 if trace.usage else 0
    return {
        "ttft": [first - trace.sent],
        "tpot": [(trace.ended - first) / later_tokens] if later_tokens > 0 else [],
        "itl": [later - earlier for earlier, later in pairwise(trace.arrivals)],
        "e2el": [trace.ended - trace.sent],
    }


def _statistics(samples: list[float], percentiles: Sequence[float]) -> dict[str, float | None]:
    wanted = {"median": 50, "p99": 99} | {f"p{each:g}": each for each in percentiles}
    if not samples:
        return dict.fromkeys(("mean", *wanted, "std"))
    ordered = sorted(samples)
    return {
        "mean": fmean(samples),
        **{name: _percentile(ordered, each) for name, each in wanted.items()},
        "std": pstdev(samples),
    }


def _percentile(ordered: list[float], percent: float) -> float:
    below, share = divmod((len(ordered) - 1) * percent / 100, 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + (high - low) * share
