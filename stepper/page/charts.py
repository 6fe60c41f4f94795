"""A training run's history, as a chart for each quantity."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from stepper.analysis.training.growth import Point, curves_of, points_of, rises_in
from stepper.analysis.training.history import QUANTITIES, Quantity, Trend
from stepper.page.summaries import number

CHART_WIDTH, CHART_HEIGHT = 216, 104
#: How many series get a colour and a name, and how many are drawn at all.
_NAMED, _MOST_SERIES = 3, 40
_TITLES: dict[Quantity, str] = {
    "loss": "Loss",
    "gradients": "Gradient norms",
    "weights": "Weight norms",
}


class Line(NamedTuple):
    """One series, as the data of an SVG path."""

    name: str
    path: str


class Chart(NamedTuple):
    """The series of one quantity, those that grew first or highest coming first."""

    title: str
    is_logarithmic: bool
    named: list[Line]
    others: list[Line]
    undrawn: int
    #: The labels of the axes, by their coordinates.
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    #: The x of each point at which some series is not finite.
    overflows: list[float]


def charts_of(trend: Trend) -> list[Chart]:
    """A chart for each quantity that has a finite value, or none if there was only one step."""
    if len(trend["spans"]) < 2:
        return []
    curves = curves_of(trend)
    # One order for all the charts, so that a module has the same colour in each.
    by_peak = sorted(
        curves, key=lambda c: (c.quantity, -max((p.size for p in c.points), default=0))
    )
    order = [rise.name for rise in rises_in(curves)] + [curve.name for curve in by_peak]
    charts = (_chart(trend, quantity, order) for quantity in QUANTITIES)
    return [chart for chart in charts if chart is not None]


def _chart(trend: Trend, quantity: Quantity, order: list[str]) -> Chart | None:
    series = {name: points_of(trend, quantity, name) for name in trend[quantity]}
    finite = {name: [p.value for p in points if _is_finite(p)] for name, points in series.items()}
    names = [name for name in dict.fromkeys(order) if finite.get(name)]
    values = [value for name in names[:_MOST_SERIES] for value in finite[name]]
    if not values:
        return None
    low, high = min(values), max(values)
    # A norm of 0, as a dead layer has, lies on the floor of a logarithmic chart.
    least = min((value for value in values if value > 0), default=high)
    is_logarithmic = low >= 0 and high > 30 * least
    low = least if is_logarithmic else low
    scale: Callable[[float], float] = (lambda v: math.log(max(v, low))) if is_logarithmic else float
    # Each span gets the same room, so that a long run does not squeeze out its last calls.
    calls = [last for _, last in trend["spans"]]
    places = {call: place for place, call in enumerate(calls)}

    def x(call: int) -> float:
        return round(CHART_WIDTH * _share(places[call], 0, len(calls) - 1), 1)

    def y(value: float) -> float:
        return round(CHART_HEIGHT * (1 - _share(scale(value), scale(low), scale(high))), 1)

    def line(name: str) -> Line:
        stretches = (points for is_kept, points in groupby(series[name], _is_finite) if is_kept)
        texts = (" ".join(f"{x(p.last)},{y(p.value)}" for p in points) for points in stretches)
        # The empty stroke at the end gives a lone point a dot.
        return Line(name, "".join(f"M{text}h0" for text in texts))

    lines = [*map(line, names[:_MOST_SERIES])]
    floor = "≤" * (min(values) < low) + number(low)
    return Chart(
        _TITLES[quantity],
        is_logarithmic,
        lines[:_NAMED],
        lines[_NAMED:],
        len(names) - len(lines),
        {x(call): f"#{call}" for call in (calls[0], calls[len(calls) // 2], calls[-1])},
        {y(low): floor, y(high): number(high)},
        sorted({x(p.last) for points in series.values() for p in points if not _is_finite(p)}),
    )


def _is_finite(point: Point) -> bool:
    return math.isfinite(point.value)


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5
