"""Compares a report with an earlier one."""

import math
from collections.abc import Mapping

from ascend_ray.qualify.report import Change, Comparison, Difference, Figure, Report

STANDARD_ERRORS = 2
# Timings also drift from one run to the next, which the rounds of one run cannot show. By whether a run is quick:
LEAST_TIMING_NOISE = {False: 0.10, True: 0.25}


def compare(baseline: Report, current: Report) -> Comparison:
    changes, not_compared = [], []
    figures = {figure.name: figure for figure in current.figures}
    for before in baseline.figures:
        if not (now := figures.get(before.name)):
            not_compared.append(f"{before.name}: not measured in this run")
        elif now.method != before.method:
            not_compared.append(f"{before.name}: measured with {now.method}, but the baseline with {before.method}")
        else:
            changes.append(_change(before, now, current.quick))
    regressions = [
        f"{each.name}: {format_figure(each.current)}, from {format_figure(each.baseline)} "
        f"(noise {format_figure(each.noise)})"
        for each in changes
        if each.verdict == "regressed"
    ]
    passed = {check.name for check in baseline.checks if check.status == "passed"}
    for check in current.checks:
        if check.name in passed and check.status != "passed":
            listed = regressions if check.status == "failed" else not_compared
            listed.append(f"{check.name}: {check.status}, but passed in the baseline")
    return Comparison(
        versions=_differences(baseline.versions, current.versions),
        settings=_differences(baseline.settings, current.settings),
        regressions=regressions,
        changes=changes,
        not_compared=not_compared,
        baseline_created=baseline.created,
    )


def format_figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _change(before: Figure, now: Figure, is_quick: bool) -> Change:
    noise = STANDARD_ERRORS * math.hypot(before.standard_error, now.standard_error)
    if now.section == "performance":
        noise = max(noise, LEAST_TIMING_NOISE[is_quick] * max(before.value, now.value))
    gain = now.value - before.value if now.higher_is_better else before.value - now.value
    if abs(gain) <= noise:
        return Change(now.name, before.value, now.value, noise, "within noise")
    return Change(now.name, before.value, now.value, noise, "improved" if gain > 0 else "regressed")


def _differences(before: Mapping[str, str | None], now: Mapping[str, str | None]) -> list[Difference]:
    names = (name for name in {**now, **before} if before.get(name) != now.get(name))
    return [Difference(name, before.get(name), now.get(name)) for name in names]
