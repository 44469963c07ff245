"""Throughput and latency statistics of a run, under the names that `vllm bench serve` gives them."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median, pstdev, quantiles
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
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "Input and output tokens/s",
}
_LATENCIES = {
    "ttft": "Time to first token (TTFT)",
    "tpot": "Time per output token (TPOT)",
    "itl": "Inter-token latency (ITL)",
    "e2el": "End to end (E2EL)",
}


def summarize(traces: Sequence[Trace]) -> dict[str, Any]:
    """Failed requests count toward the duration and nothing else. A statistic without samples is None."""
    seconds: dict[str, list[float]] = {name: [] for name in _LATENCIES}
    for trace in traces:
        if trace.usage:
            first = trace.arrivals[0] if trace.arrivals else trace.ended
            seconds["ttft"].append(first - trace.sent)
            seconds["e2el"].append(trace.ended - trace.sent)
            seconds["itl"] += (later - earlier for earlier, later in pairwise(trace.arrivals))
            if trace.usage.completion_tokens > 1:
                seconds["tpot"].append((trace.ended - first) / (trace.usage.completion_tokens - 1))

    usages = [trace.usage for trace in traces if trace.usage]
    details = [usage.prompt_tokens_details for usage in usages if usage.prompt_tokens_details]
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
        "total_cached_tokens": sum(detail.cached_tokens or 0 for detail in details) if details else None,
        "total_output_tokens": output_tokens,
        "request_throughput": len(usages) / duration,
        "output_throughput": output_tokens / duration,
        "total_token_throughput": (input_tokens + output_tokens) / duration,
    } | {
        f"{statistic}_{name}_ms": 1000 * compute(samples) if samples else None
        for name, samples in seconds.items()
        for statistic, compute in (("mean", fmean), ("median", median), ("p99", _p99), ("std", pstdev))
    }


def format_table(summary: dict[str, Any]) -> str:
    def row(label: str, *cells: float | str | None) -> str:
        texts = ("-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else cell for cell in cells)
        return f"{label:<30}" + "".join(f"{text:>12}" for text in texts)

    rows = [row(label, summary[key]) for key, label in _TOTALS.items()]
    rows += ["", row("Latency (ms)", "mean", "median", "P99")]
    for name, label in _LATENCIES.items():
        rows.append(row(label, *(summary[f"{statistic}_{name}_ms"] for statistic in ("mean", "median", "p99"))))
    return "\n".join(rows)


def _p99(samples: list[float]) -> float:
    return quantiles(samples, n=100, method="inclusive")[-1] if len(samples) > 1 else samples[0]
