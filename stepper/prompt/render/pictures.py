"""Histograms and heat maps, in characters or as PNG files, and the charts of `diff --plot`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepper.analysis.diff.judge import AccumulatedError
from stepper.analysis.report import Report
from stepper.analysis.report.quantisation import EXACT_DB, decibels, layer_name
from stepper.analysis.statistics import Statistics, histogram
from stepper.errors import StepperError, import_extra
from stepper.graph import Value
from stepper.prompt.render.tables import columns
from stepper.text import one_line
from stepper.values.dtypes import Array, is_text, widened
from stepper.values.files import replacing

_LAYERS_DRAWN, _LONGEST_LABEL = 25, 60
_SHADES = "·░▒▓█"


def _left_out(found: Statistics) -> str:
    return f"NaN: {found.nans}, Inf: {found.infs}"


def histogram_lines(value: Value, found: Statistics, bins: int, width: int) -> list[str]:
    """A histogram of a value's finite elements, drawn in characters."""
    if not found.finite:
        return ["  No finite numbers.", f"  {_left_out(found)}"]
    counts, edges = histogram(value, found, bins)
    longest = max(10, min(width - 40, 50))
    # Enough digits to tell the edges apart.
    digits = next(
        (d for d in range(4, 17) if len({f"{e:.{d}g}" for e in edges}) == len(set(edges))), 17
    )
    table = [
        [
            f"{low:.{digits}g}",
            "to",
            f"{high:.{digits}g}",
            str(count),
            "█" * int(np.ceil(longest * count / counts.max())),
        ]
        for low, high, count in zip(edges, edges[1:], counts, strict=False)
    ]
    return [*columns(table, right=(0, 2, 3), indent="  "), f"  {_left_out(found)}"]


class HeatCells(NamedTuple):
    """A matrix reduced to cells: each one's mean of finite elements, and whether it has others."""

    means: Array
    nans: Array
    infs: Array
    shape: tuple[int, ...]


def heat_cells(value: Value, height: int, width: int) -> HeatCells:
    """A tensor as a matrix, averaged down to at most `height` by `width` cells."""
    if not isinstance(value, np.ndarray | np.generic) or is_text(value.dtype) or not value.size:
        raise StepperError("A heat map needs a dense tensor with some numbers in it.")
    matrix = np.atleast_2d(np.squeeze(value))
    matrix = matrix.reshape(-1, matrix.shape[-1])
    tops, lefts = (
        np.linspace(0, size, min(size, most), endpoint=False).astype(int)
        for size, most in zip(matrix.shape, (height, width), strict=True)
    )
    bands = []
    for band in map(widened, np.split(matrix, tops[1:])):
        band = np.abs(band) if band.dtype.kind == "c" else band
        finite = np.isfinite(band)
        layers = (np.where(finite, band, 0), finite, np.isnan(band), np.isinf(band))
        with np.errstate(over="ignore"):
            bands.append([np.add.reduceat(x.sum(0, dtype=np.float64), lefts) for x in layers])
    sums, counts, nans, infs = np.moveaxis(np.array(bands), 1, 0)
    means = np.ma.masked_array(np.nan_to_num(sums) / np.maximum(counts, 1), counts == 0)
    return HeatCells(means, nans > 0, infs > 0, matrix.shape)


def heat_lines(cells: HeatCells) -> list[str]:
    """A heat map drawn in characters, with its scale."""
    means = np.ma.masked_array(cells.means)
    low, high = (float(means.min()), float(means.max())) if means.count() else (0.0, 0.0)
    shares = (means.filled(low) / 2 - low / 2) / ((high / 2 - low / 2) or 1)
    drawn = np.array(list(_SHADES))[np.minimum(shares * len(_SHADES), len(_SHADES) - 1).astype(int)]
    drawn[cells.infs], drawn[cells.nans] = "I", "N"
    repeat = 2 if drawn.shape[1] <= 32 else 1
    shrunk = (
        ""
        if drawn.shape == cells.shape
        else f", drawn as {drawn.shape[0]} x {drawn.shape[1]} means"
    )
    return [
        *("  " + "".join(cell * repeat for cell in row) for row in drawn),
        f"  {cells.shape[0]} x {cells.shape[1]}{shrunk}.",
        f"  {low:.4g} {_SHADES} {high:.4g}; N is NaN, I is Inf.",
    ]


@contextmanager
def figure_in(path: Path, inches: tuple[float, float]) -> Iterator[Any]:
    """A matplotlib figure, which is written as a PNG file at the end of a `with` block."""
    # A Figure of its own needs no display, and leaves the program's pyplot alone.
    figure = import_extra("matplotlib.figure", "plot").Figure(inches, dpi=120, layout="constrained")
    yield figure
    with replacing(path) as file:
        figure.savefig(file, format="png")


@contextmanager
def _figure(path: Path, title: str, inches: tuple[float, float] = (8, 5)) -> Iterator[Any]:
    with figure_in(path, inches) as figure:
        axes = figure.subplots()
        axes.set_title(one_line(title), parse_math=False)
        yield axes


def save_histogram(path: Path, title: str, value: Value, found: Statistics, bins: int) -> None:
    """Write a histogram of a value's finite elements as a PNG file."""
    with _figure(path, title) as axes:
        if found.finite:
            counts, edges = histogram(value, found, bins)
            axes.bar(
                edges[:-1],
                counts,
                np.diff(edges) if bins > 1 and len(counts) > 1 else 0.5,
                align="edge",
            )
        axes.set(xlabel=f"value ({_left_out(found)}, not drawn)", ylabel="elements")


def save_heat(path: Path, title: str, cells: HeatCells) -> None:
    """Write a heat map as a PNG file, with a marker on each NaN and Inf."""
    with _figure(path, title) as axes:
        height, width = cells.shape
        extent = (-0.5, width - 0.5, height - 0.5, -0.5)
        image = axes.imshow(cells.means, aspect="auto", extent=extent, interpolation="nearest")
        axes.figure.colorbar(image)
        axes.locator_params(integer=True)
        # Markers, since one bad cell among a million would be too small to see.
        for bad, label, colour, marker in (
            (cells.infs, "Inf", "orange", "^"),
            (cells.nans, "NaN", "red", "X"),
        ):
            down, across = np.nonzero(bad)
            if down.size:
                x = (across + 0.5) * width / bad.shape[1] - 0.5
                y = (down + 0.5) * height / bad.shape[0] - 0.5
                axes.scatter(x, y, c=colour, marker=marker, label=label)
                axes.legend(loc="upper right")


def save_drift(path: Path, drifts: Sequence[AccumulatedError], blamed: str | None) -> None:
    """Draw each paired tensor's error, with a line at the node that is blamed."""
    with _figure(path, "The candidate's error, tensor by tensor") as axes:
        axes.semilogy(np.clip([drift.after for drift in drifts], 1e-4, 1e8), ".-", linewidth=0.5)
        axes.axhline(1, color="grey", linestyle="--", label="tolerance")
        for position, drift in enumerate(drifts):
            if drift.tensor.node.name == blamed:
                axes.axvline(
                    position, color="red", label=" " + one_line(blamed).replace("$", r"\$")
                )
                break
        axes.set(xlabel="paired tensors, in order", ylabel="error / tolerance")
        axes.legend(loc="upper left")


def save_ranking(path: Path, report: Report) -> None:
    """Draw the signal-to-noise ratios of a quantised model's worst layers, or else its outputs'."""
    rows = report.ranking[:_LAYERS_DRAWN]
    bars = [(layer_name(row), row["output_db"]) for row in rows]
    bars = bars or [(output["tensor"], output["snr_db"]) for output in report.outputs]
    names, ratios = zip(*bars[:_LAYERS_DRAWN], strict=True)
    count = f"{len(rows)} costliest of {len(report.ranking)} " * (rows != report.ranking)
    title = f"The {count}quantised layers" if rows else "The outputs"

    def drawn(values: Sequence[float]) -> Array:
        # An exact value would squeeze all the others into a corner.
        return np.where(np.abs(values) < EXACT_DB, values, np.nan)

    with _figure(path, title, (10, 2.4 + 0.26 * len(names))) as axes:
        places = np.arange(len(names))
        label = "the outputs, with only this layer quantised" if rows else "each output"
        axes.barh(places, drawn(ratios), color="lightsteelblue", label=label)
        if rows:
            local, total = [row["local_db"] for row in rows], [row["total_db"] for row in rows]
            axes.plot(drawn(local), places, "o", color="navy", label="local: its own result")
            axes.plot(drawn(total), places, "x", color="black", label="total: with all before it")
            right = axes.secondary_yaxis("right")
            right.set_ticks(places, [f"{row['weight_share']:.0%}" for row in rows])
            right.set_ylabel("weights' share of the local noise")
        axes.axvline(report.min_snr, color="red", linestyle="--", label="the least that is asked")
        labels = (re.sub(f".+(.{{{_LONGEST_LABEL}}})", r"…\1", one_line(name)) for name in names)
        ticks = [f"{name}  {decibels(db):>5}" for name, db in zip(labels, ratios, strict=True)]
        axes.set_yticks(places, ticks, parse_math=False)
        axes.set(xlabel="signal-to-noise ratio in dB; less is worse", ylim=(len(names) - 0.4, -0.6))
        axes.figure.legend(loc="outside lower center", ncols=2)
