"""A training run's history, as sparklines or as a PNG file."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from stepper.analysis.training.growth import (
    Point,
    curves_of,
    drifting_weights,
    growth_lines,
    points_of,
    rises_in,
)
from stepper.analysis.training.history import QUANTITIES, Quantity, Trend
from stepper.prompt.render.pictures import figure_in
from stepper.prompt.render.tables import columns
from stepper.text import counted, one_line

_BARS = "▁▂▃▄▅▆▇█"
# A line's height stands for at least this ratio, so that what hardly changes looks flat.
_LEAST_RANGE: dict[Quantity, float] = {"loss": 10, "gradients": 10, "weights": 3}
_LONGEST_LABEL, _MOST_IN_LEGEND = 44, 8


class Series(NamedTuple):
    """One row of `trend`: a loss, or the norm of one module's weights or gradients, over time."""

    quantity: Quantity
    name: str
    points: list[Point]
    has_grown: bool


def rows_of(trend: Trend, picks: Callable[[str], object]) -> list[Series]:
    """The losses, and then the norms of the picked modules in the order in which they grew."""
    curves = curves_of(trend)
    rises = [rise for rise in rises_in(curves) if not rise.is_warm_up]
    drifting = drifting_weights(curves)
    most_grown = drifting and drifting.name
    ranks = {(rise.quantity, rise.name): rank for rank, rise in enumerate(rises)}
    names = dict.fromkeys([*trend["weights"], *trend["gradients"]])
    norms = [(q, n) for n in names if picks(n) for q in QUANTITIES[1:] if n in trend[q]]
    norms.sort(key=lambda key: ranks.get(key, len(ranks) + (key[1] != most_grown)))
    losses: list[tuple[Quantity, str]] = [("loss", name) for name in trend["loss"]]
    rows = (Series(*key, points_of(trend, *key), key in ranks) for key in losses + norms)
    return [row for row in rows if row.points]


def trend_lines(trend: Trend, rows: Sequence[Series], width: int, height: int | None) -> list[str]:
    """A table of sparklines that fits a screen. With no `height`, it has every row."""
    spans = [(first, last) for first, last in trend["spans"]]
    notes = [part for line in growth_lines(trend) for part in textwrap.wrap(line, width - 1)]
    notes += ["Each cell is a peak, on a log scale. * grew, ! NaN or Inf, x skipped."]
    has_skips = any(trend["skipped"])
    # The heading, the count of rows left out, the prompt and its toolbar take a line each.
    room = len(rows) if height is None else max(height - len(notes) - has_skips - 4, 3)
    shown = rows if len(rows) <= room + 1 else rows[:room]

    longest = min(max(width - 48, 16), _LONGEST_LABEL)
    labels = [_label(row, longest) for row in shown]
    cells = max(width - max(map(len, ["skipped steps" * has_skips, *labels])) - 25, 12)
    axes = [spans] if len(spans) <= cells else [_whole(spans, cells // 2), spans[-(cells // 2) :]]
    table = [["", "first", *(_heading(axis) for axis in axes), "last"]]
    for label, row in zip(labels, shown, strict=True):
        first, last = (f"{row.points[end].value:.3g}" for end in (0, -1))
        table.append([label, first, *_sparklines(row, axes), last])
    if has_skips:
        skips = [Point(*span, n) for span, n in zip(spans, trend["skipped"], strict=True) if n]
        marks = ["".join("x" if _within(skips, cell) else "·" for cell in axis) for axis in axes]
        table.append(["skipped steps", "", *marks, f"{sum(trend['skipped']):,}"])
    lines = columns(table, right=(1, len(axes) + 2))
    if left_out := len(rows) - len(shown):
        lines.append(f"({counted(left_out, 'more row')}: give a pattern, or -a for all)")
    return [*lines, *notes]


def _label(row: Series, longest: int) -> str:
    """A row's label. To fit, a module path's first components shrink to their initials."""
    parts, end = one_line(row.name).split("."), f" {row.quantity}{' *' * row.has_grown}"
    room = longest - len(end)
    for position, part in enumerate(parts[:-1]):
        if len(".".join(parts)) > room and not part.isdecimal():
            parts[position] = part[:1]
    name = ".".join(parts)
    return (f"{name[: room - 1]}…{end}" if len(name) > room else name + end).lstrip()


def _whole(spans: Sequence[tuple[int, int]], cells: int) -> list[tuple[int, int]]:
    """Divide all the calls into ranges of equal length, one for each character of a sparkline."""
    first, count = spans[0][0], spans[-1][1] - spans[0][0] + 1
    edges = [first + count * cell // cells for cell in range(cells + 1)]
    return [(edges[cell], edges[cell + 1] - 1) for cell in range(cells)]


def _heading(axis: Sequence[tuple[int, int]]) -> str:
    first, last = f"#{axis[0][0]}", f"#{axis[-1][1]}"
    if first == last or len(first + last) >= len(axis) > 8:
        return f"to {last}"
    return f"{first} {last.rjust(len(axis) - len(first) - 1)}"


def _within(points: Sequence[Point], cell: tuple[int, int]) -> list[float]:
    return [point.value for point in points if point.first <= cell[1] and cell[0] <= point.last]


def _sparklines(row: Series, axes: Sequence[Sequence[tuple[int, int]]]) -> list[str]:
    """A row's sparkline for each time axis, all on one log scale."""
    cells = [[_within(row.points, cell) for cell in axis] for axis in axes]
    peaks = [max(map(abs, cell)) for axis in cells for cell in axis if cell]
    logs = [math.log(peak) for peak in peaks if 0 < peak < math.inf]
    low = min(logs, default=0)
    extent = max(max(logs, default=0) - low, math.log(_LEAST_RANGE[row.quantity]))

    def bar(values: list[float]) -> str:
        if not (values and all(map(math.isfinite, values))):
            return "!" if values else " "
        peak = max(map(abs, values))
        return _BARS[round((math.log(peak) - low) / extent * (len(_BARS) - 1)) if peak else 0]

    return ["".join(map(bar, axis)) for axis in cells]


def save_trend(path: Path, trend: Trend, rows: Sequence[Series]) -> None:
    """Draw the loss and the norms, one above the other. The first rows are in the legends."""
    with figure_in(path, (9, 8)) as figure:
        panels = figure.subplots(len(QUANTITIES), sharex=True)
        title = textwrap.fill(one_line(" ".join(growth_lines(trend))), 110)
        figure.suptitle(title, fontsize="medium", parse_math=False)
        for axes, quantity in zip(panels, QUANTITIES, strict=True):
            own = [row for row in rows if row.quantity == quantity]
            for rank, row in enumerate(own):
                calls = [(point.first + point.last) / 2 for point in row.points]
                # A space in front keeps matplotlib from hiding a name that starts with `_`.
                label = " " + one_line(row.name).replace("$", r"\$")
                named = {"label": label, "zorder": 3 - rank / len(own)}
                style = named if rank < _MOST_IN_LEGEND else {"color": "lightgrey", "zorder": 1}
                axes.plot(calls, [p.value for p in row.points], ".-", ms=2, lw=1, **style)
            values = [p.value for row in own for p in row.points if math.isfinite(p.value)]
            if max(values, default=0) > 0 or min(values, default=0) < 0:
                axes.set_yscale("symlog" if min(values) < 0 else "log")
            axes.set_ylabel("loss" if quantity == "loss" else f"norm of {quantity}")
            axes.axvline(trend["call"], color="red", linestyle="--", linewidth=1)
            if any(row.name for row in own):
                axes.legend(fontsize="small", loc="upper left", ncols=2)
        skipped = [sum(s) / 2 for s, n in zip(trend["spans"], trend["skipped"], strict=True) if n]
        if skipped:
            floor, top = panels[0].get_xaxis_transform(), panels[0]
            top.plot(skipped, [0.03] * len(skipped), "kx", transform=floor, label="skipped step")
            top.legend(fontsize="small", loc="upper left")
        panels[-1].set_xlabel("call")
        panels[-1].locator_params(axis="x", integer=True)
