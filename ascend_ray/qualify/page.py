"""report.html: one file with no script, whose charts are inline SVG."""

import math
from pathlib import Path
from typing import NamedTuple, get_args

import jinja2

from ascend_ray.qualify.baseline import format_figure
from ascend_ray.qualify.report import Figure, Report, Section

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 300, 12, 170  # the plot within a chart's view box
_INSET = 14


class Point(NamedTuple):
    x: float
    y: float
    spread: float  # one standard error
    label: str


class Chart(NamedTuple):
    title: str
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[Point]]


def render(report: Report, baseline: Report | None) -> str:
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pages.filters["figure"] = lambda value: "-" if value is None else format_figure(value)
    template = pages.from_string(Path(__file__).with_name("page.html").read_text())
    plot = {"left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM}
    return template.render(report=report, sections=get_args(Section), charts=_charts(report, baseline), plot=plot)


def _charts(report: Report, baseline: Report | None) -> list[Chart]:
    own, earlier = _sweeps(report), _sweeps(baseline) if baseline else {}
    charts = []
    for title, figures in own.items():
        alike = {
            level: figure
            for level, figure in earlier.get(title, {}).items()
            if level in figures and figure.method == figures[level].method
        }
        charts.append(_chart(title, {"baseline": alike, "current": figures} if alike else {"current": figures}))
    return charts


def _sweeps(report: Report) -> dict[str, dict[int, Figure]]:
    """Each quantity, by concurrency."""
    found: dict[str, dict[int, Figure]] = {}
    for figure in report.figures:
        level, _, quantity = figure.name.partition(" at once: ")
        if quantity and level.isdecimal():
            found.setdefault(quantity, {})[int(level)] = figure
    return found


def _chart(title: str, lines: dict[str, dict[int, Figure]]) -> Chart:
    levels = [*lines["current"]]
    highest = max(each.value + each.standard_error for line in lines.values() for each in line.values()) or 1
    decade = 10 ** math.floor(math.log10(highest / 4))
    tick = next(decade * n for n in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if 4 * decade * n >= highest)
    scale = (_BOTTOM - _TOP) / (4 * tick)
    gap = (_RIGHT - _LEFT - 2 * _INSET) / max(1, len(levels) - 1)
    places = {level: _LEFT + _INSET + gap * number for number, level in enumerate(levels)}

    def point(level: int, figure: Figure) -> Point:
        height, spread = round(_BOTTOM - figure.value * scale, 1), round(figure.standard_error * scale, 1)
        return Point(round(places[level], 1), height, spread, format_figure(figure.value))

    return Chart(
        title[0].upper() + title[1:],
        [(places[level], level) for level in levels],
        [(_BOTTOM - n * tick * scale, f"{n * tick:,g}") for n in range(5)],
        {name: [point(*each) for each in line.items()] for name, line in lines.items()},
    )
