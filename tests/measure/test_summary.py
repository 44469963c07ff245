import numpy as np
import pytest

from ascend_ray.measure.client import PromptDetails, Usage
from ascend_ray.measure.load import Trace
from ascend_ray.measure.summary import format_table, summarize


def test_a_worked_example():
    summary = summarize(
        [
            Trace(10.0, [10.5, 10.6, 10.9], 10.9, Usage(100, 5, PromptDetails(64))),  # five tokens in three chunks
            Trace(11.0, [], 11.1, Usage(20, 1)),  # its only token had no text
            Trace(10.2, [10.3, 13.0], 14.0, error="late"),
            Trace(10.4, [], 10.5, error="early"),
        ]
    )
    expected = {
        "completed": 2,
        "failed": 2,
        "first_error": "early",
        "duration": 4,
        "total_input_tokens": 120,
        "total_cached_tokens": 64,
        "total_output_tokens": 6,
        "request_throughput": 0.5,
        "output_throughput": 1.5,
        "total_token_throughput": 31.5,
        "mean_ttft_ms": 300,
        "p99_tpot_ms": 100,
        "mean_itl_ms": 200,
        "mean_e2el_ms": 500,
    }
    assert {key: summary[key] for key in expected} == pytest.approx(expected)
    assert "(TTFT) 300.00 300.00 496.00" in " ".join(format_table(summary).split())


@pytest.mark.parametrize("count", [1, 2, 3, 100, 257])
def test_statistics_agree_with_numpy(count):
    times = np.random.default_rng(count).exponential(size=(count, 6)).cumsum(axis=1)
    summary = summarize([Trace(row[0], row[1:], row[-1], Usage(1, 9)) for row in times.tolist()])
    for name, seconds in {
        "ttft": times[:, 1] - times[:, 0],
        "tpot": (times[:, -1] - times[:, 1]) / 8,
        "itl": np.diff(times[:, 1:]),
        "e2el": times[:, -1] - times[:, 0],
    }.items():
        ours = [summary[f"{statistic}_{name}_ms"] / 1000 for statistic in ("mean", "median", "p99", "std")]
        assert ours == pytest.approx([seconds.mean(), np.median(seconds), np.percentile(seconds, 99), seconds.std()])


def test_no_samples_is_not_zero_latency():
    summary = summarize([Trace(0.0, [], 1.0, error="refused")])
    assert summary["mean_ttft_ms"] is summary["total_cached_tokens"] is None
    assert "(TTFT) - - -" in " ".join(format_table(summary).split())


@pytest.mark.parametrize("count", [1, 2, 50])
def test_any_percentile_agrees_with_numpy(count):
    seconds, wanted = np.random.default_rng(count).exponential(size=count), [0, 12.5, 95, 100]
    summary = summarize([Trace(0.0, [each], each, Usage(1, 1)) for each in seconds.tolist()], wanted)
    assert [summary[f"p{each}_ttft_ms"] for each in wanted] == pytest.approx(np.percentile(1000 * seconds, wanted))


def test_goodput_counts_the_requests_that_meet_every_objective():
    traces = [
        Trace(0.0, [0.1, 0.2], 0.2, Usage(1, 2)),
        Trace(0.0, [0.1], 0.1, Usage(1, 1)),  # one token has no time for each
        Trace(0.0, [0.4, 0.5], 0.5, Usage(1, 2)),
        Trace(0.0, [0.1, 2.0], 2.0, Usage(1, 2)),
        Trace(0.0, [], 0.1, error="refused"),
    ]
    assert summarize(traces, objectives={"ttft": 300, "tpot": 300})["request_goodput"] == 2 / 2.0
    assert summarize(traces)["request_goodput"] is None
