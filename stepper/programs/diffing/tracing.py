"""Traces what two programs' recordings differ in back to what the programs gave those calls."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.report import Report
from stepper.analysis.tolerance import Tolerance, compare
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import Role, Value
from stepper.programs.diffing.causes import Causes, is_drawn_otherwise


class Tracer:
    """A recording does not say where its weights, its data and its generators came from."""

    def __init__(self, causes: Causes, reference: Run, candidate: Run) -> None:
        self._causes, self._runs = causes, (reference, candidate)
        self._theirs, self._ours = causes.reference, causes.candidate

    def improve(self, report: Report) -> Report:
        """The report on the recordings or, if they only began otherwise, one that says why."""
        if report.kind != "mismatch":
            return report
        for trace in (self._weight, self._data, self._draw):
            if (found := trace(report)) is not None:
                found.differing_weights = report.differing_weights
                found.output_gap = report.output_gap
                return found
        return report

    def _weight(self, report: Report) -> Report | None:
        row = self._ours.rows.get(report.weight or "")
        if row is None or report.weight not in report.differing_weights:
            return None
        found = self._causes.other_variable(row, self._theirs.rows.get(row.name, row))
        found.cause = "; ".join(filter(None, [found.cause, report.cause]))
        return found

    def _data(self, report: Report) -> Report | None:
        ours, theirs = self._ours.data(), self._theirs.data()
        # Two programs' nameless inputs need not correspond, and the comparison has paired those.
        made = [name for name in ours if name in theirs and {ours[name], theirs[name]} != {name}]
        names = [name for name in made if self._differ(theirs[name], ours[name])]
        report.differing_inputs = [*dict.fromkeys([*names, *report.differing_inputs])]
        blamed = self._ours.rows.get(report.tensor or "")
        is_given = blamed is not None and blamed.role is Role.PLACEHOLDER
        if not is_given and not (names and self._causes.read_draw()):
            # A node that prepares the data may be wrong, and then that says more.
            return None
        first = report.differing_inputs[0] if report.differing_inputs else report.tensor or ""
        row = self._ours.rows[ours.get(first, first)]
        other = self._theirs.rows.get(theirs.get(first, first), row)
        found = self._causes.other_data(report.differing_inputs or [first], row, other)
        found.cause = found.cause or report.cause
        return found

    def _draw(self, report: Report) -> Report | None:
        row = self._ours.rows.get(report.tensor or "")
        counterpart = (report.reference or {}).get("node")
        other = next(
            (r for r in self._theirs.rows.values() if r.place["node"] == counterpart), None
        )
        if not (row and other and row.is_random and is_drawn_otherwise(row, other)):
            return None
        if report.differing_inputs:
            return self._causes.other_data(report.differing_inputs, row, other)
        return replace(self._causes.other_draw(row), reference=report.reference)

    def _differ(self, theirs: str, ours: str) -> bool:
        """Whether two tensors of the same shape differ by more than rounding."""
        with suppress(OpError):
            expected, actual = map(_value, self._runs, (theirs, ours))
            if np.shape(expected) == np.shape(actual):
                return compare(expected, actual, Tolerance.of([expected, actual])).excess > 1
        return False


def _value(run: Run, name: str) -> Value:
    tensor = run.closure.graph.tensors[name]
    part = with_feeds(run, {}, [tensor]).trial(muted=True)
    part.advance()
    return run.backend.to_numpy(part.root.value(tensor))
