"""A heat map of where a tensor is not finite or differs, on a grid of bounded size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import numbers
from stepper.analysis.report import Compared, gap_text
from stepper.analysis.statistics import statistics
from stepper.graph import Value
from stepper.page.summaries import bad_counts, number
from stepper.text import counted
from stepper.values.arrays import describe
from stepper.values.dtypes import Array, is_float, widened

_MOST_ROWS, _MOST_COLUMNS = 32, 96
#: Up to this size each cell has its number in it.
_ROWS_WITH_NUMBERS, _COLUMNS_WITH_NUMBERS = 4, 8
_WIDTH, _HEIGHT = 768, 224


class Cell(NamedTuple):
    """A block of elements of which some are bad. Other blocks have no cell, and so show no data."""

    row: int
    column: int
    kind: str
    #: From 0 to 1.
    strength: float


@dataclass
class HeatMap:
    """A picture of a tensor, with its last axis across and all the others down."""

    tensor: str
    kind: str
    caption: str
    #: What a cell of each kind means.
    legend: dict[str, str]
    grid: HeatMapGrid
    cells: list[Cell]
    #: The element that the report names.
    index: list[int]
    #: For a small tensor, its rows as text.
    numbers: list[list[str]]


class HeatMapGrid:
    """Divides a shape into at most so many rows and columns of elements."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        #: The axis that runs across: the last that has more than one element.
        self.axis = max((axis for axis, size in enumerate(shape) if size > 1), default=0)
        self.down, self.across = math.prod(shape[: self.axis]), math.prod(shape[self.axis :])
        self.row_step = math.ceil(self.down / _MOST_ROWS)
        self.column_step = math.ceil(self.across / _MOST_COLUMNS)
        self.rows = math.ceil(self.down / self.row_step)
        self.columns = math.ceil(self.across / self.column_step)
        self.has_numbers = self.down <= _ROWS_WITH_NUMBERS and self.across <= _COLUMNS_WITH_NUMBERS
        self.cell_width = 88 if self.has_numbers else min(_WIDTH // self.columns, 32)
        self.cell_height = min(_HEIGHT // self.rows, 28)

    def cell_of(self, index: Sequence[int]) -> tuple[int, int]:
        """The row and the column that hold an element."""
        place = int(np.ravel_multi_index(tuple(index), self.shape)) if index else 0
        return place // self.across // self.row_step, place % self.across // self.column_step

    def label_of(self, row: int) -> str:
        """The index of a row's first elements, on the axes that run down."""
        index = np.unravel_index(row * self.row_step, self.shape[: self.axis])
        return ",".join(map(str, index))

    def reduced(self, how: np.ufunc, measure: Callable[..., Array], *arrays: Array) -> Array:
        """Measure each element, and reduce each cell's by `how`. It works a row at a time."""
        tables = [array.reshape(self.down, self.across) for array in arrays]
        starts = range(0, self.across, self.column_step)
        edges = pairwise([*range(0, self.down, self.row_step), self.down])
        bands = (measure(*(widened(table[a:b]) for table in tables)) for a, b in edges)
        return np.array([how.reduceat(how.reduce(band), starts) for band in bands])

    def texts(self, array: Array) -> list[list[str]]:
        """A small tensor's rows as text."""
        if not self.has_numbers or array.dtype.kind == "c":
            return []
        return [[*map(number, row)] for row in widened(array).reshape(self.down, self.across)]


def map_of_nonfinite(name: str, value: Value, index: list[int]) -> HeatMap | None:
    """A map of a tensor's NaNs and Infs, or None unless it has one at the reported index."""
    array = numbers(value)
    if array is None or not (_has(array, index) and is_float(array.dtype)):
        return None
    if np.isfinite(widened(np.asarray(array[tuple(index)]))):
        return None
    grid = HeatMapGrid(array.shape)
    nans, infs, sizes = (
        grid.reduced(np.add, test, array)
        for test in (np.isnan, np.isinf, lambda band: np.ones(band.shape, bool))
    )
    cells = [*_cells(np.where(nans, "nan", np.where(infs, "inf", "")), (nans + infs) / sizes)]
    caption = f"{bad_counts(statistics(array))} in {counted(array.size, 'element')}."
    legend = {"nan": "NaN", "inf": "Inf", "": "finite"}
    return HeatMap(name, describe(array), caption, legend, grid, cells, index, grid.texts(array))


def map_of_differences(compared: Compared, subject: str) -> HeatMap | None:
    """A map of each element's distance from the expected one, or None if the shapes differ."""
    gap, expected, actual = compared.gap, numbers(compared.expected), numbers(compared.actual)
    if expected is None or actual is None or expected.shape != actual.shape:
        return None
    if "index" not in gap or not _has(actual, gap["index"]):
        return None
    grid = HeatMapGrid(actual.shape)
    errors = grid.reduced(np.maximum, _error, expected, actual)
    largest = float(errors.max(initial=0, where=np.isfinite(errors)))
    strengths = np.minimum(errors / (largest or 1), 1)
    # What is this much smaller than the fault is rounding, and would only hide it.
    kinds = np.where(np.isinf(errors), "nan", np.where(strengths > 0.01, "off", ""))
    legend = {
        "off": f"off by up to {number(largest)}",
        "nan": "NaN or Inf on one side",
        "": "under 1% of that" if largest else "the same",
    }
    caption, cells = f"{subject} {gap_text(gap)}.", [*_cells(kinds, strengths)]
    texts = grid.texts(actual)
    return HeatMap(
        gap["tensor"], describe(actual), caption, legend, grid, cells, gap["index"], texts
    )


def _has(array: Array, index: list[int]) -> bool:
    return len(index) == array.ndim and all(map(int.__lt__, index, array.shape))


def _error(expected: Array, actual: Array) -> Array:
    """Absolute differences, in which a NaN equals a NaN and is infinitely far from all else."""
    wide = np.result_type(expected, actual, np.float64)
    with np.errstate(all="ignore"):
        error = np.abs(expected.astype(wide) - actual)
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return np.where(same, 0, np.where(np.isnan(error), np.inf, error))


def _cells(kinds: Array, strengths: Array) -> Iterator[Cell]:
    for row, column in np.argwhere(kinds != "").tolist():
        yield Cell(row, column, str(kinds[row, column]), float(strengths[row, column]))
