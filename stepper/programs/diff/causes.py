"""The findings in which no node is wrong: the calls got other weights, data or random numbers."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.report import Report
from stepper.analysis.tolerance import Tolerance, compare
from stepper.closure import reach
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import Role, Value
from stepper.programs.diff.messages import Outline, OutlineRow

UNSEEDED_PYTHON = "unseeded numpy or `random` calls, the clock, or the order of a set or of files"


@dataclass
class InputCauses:
    """Writes the reports on an input that differs, with the line that made that input."""

    reference: Outline
    candidate: Outline
    #: Whether they are two runs of one program.
    is_repeated: bool

    def other_variable(self, ours: OutlineRow, theirs: OutlineRow) -> Report:
        """The report for a weight, a buffer or some optimizer state that differs at the start."""
        report = ours.finding(f"{ours.name} differs as the call begins.")
        report.weight, report.source = ours.name, ours.origin.source or None
        if is_drawn_otherwise(ours, theirs):
            report.cause = f"{ours.origin.op} drew it from {self._generator}"
        elif ours.origin.op:
            report.cause = f"{ours.origin.op} gave it its values, before this call"
        elif ours.origin.is_carried and theirs is not ours:
            report.cause = "it was changed between two calls"
        elif ours.origin.source and not ours.origin.is_carried:
            report.cause = "no PyTorch op made it, so it came from a file or from numpy"
        return report

    def other_data(self, arguments: list[str], ours: OutlineRow, theirs: OutlineRow) -> Report:
        """The report for `arguments` that differ. The rows are where the first begins to."""
        report = ours.finding(f'The data differed, first in "{arguments[0]}".')
        report.differing_inputs = arguments
        report.source = report.source or ours.origin.source or None
        if is_drawn_otherwise(ours, theirs):
            report.cause = f"{ours.origin.op} drew it from {self._generator}"
            report.source = ours.origin.source
        elif (drawn := self.read_draw()) is not None:
            report.source = drawn.origin.source
            report.cause = (
                f"before it, Python read numbers that {drawn.origin.op} drew from "
                f"{self._generator}, as it does to shuffle or to seed a loader's workers"
            )
            if ours.role is Role.PLACEHOLDER:
                report.cause += ". numpy and `random` need seeds of their own"
        elif self.is_repeated:
            report.cause = f"no PyTorch op made the difference, so look for {UNSEEDED_PYTHON}"
        return report

    def other_draw(self, ours: OutlineRow) -> Report:
        """The report for a random op that gives other numbers."""
        summary = f"Node {ours.called} draws other random numbers."
        return ours.finding(summary, f"it draws from {self._generator}")

    def read_draw(self) -> OutlineRow | None:
        """The last draw that Python read, of those whose generator was in another state."""
        ours, theirs = (
            [row for row in side.rows.values() if row.is_random and row.name in side.other_results]
            for side in (self.candidate, self.reference)
        )
        pairs = [*zip(ours, theirs, strict=False)]
        return next((row for row, other in reversed(pairs) if is_drawn_otherwise(row, other)), None)

    @property
    def _generator(self) -> str:
        if self.is_repeated:
            return "a generator that is not seeded"
        return "a generator in another state (unseeded, with another seed, or after other draws)"


def is_drawn_otherwise(ours: OutlineRow, theirs: OutlineRow) -> bool:
    """Whether both are, or follow from, the draws of generators that were in different states."""
    draws = ours.origin.draw, theirs.origin.draw
    return None not in draws and draws[0] != draws[1]


class RepeatedCall:
    """Finds why a program's second run of a call did not give the bits of its first.

    The two runs' tensors have the same names, as long as they take the same path.
    """

    def __init__(self, first: Outline, second: Outline) -> None:
        self._first, self._second = first, second
        self._causes = InputCauses(first, second, is_repeated=True)
        self._differing: set[str] = set()
        for row in second.rows.values():
            if self._differs(row):
                self._differing.add(row.name)

    def first_cause(self) -> Report:
        """The finding at the earliest tensor that differs, of those that a result differs by."""
        rows, differing = self._second.rows, self._differing
        for results in (self._second.outputs, self._second.other_results):
            starts = differing.intersection(results)
            if causes := reach(starts, lambda name: differing.intersection(rows[name].inputs)):
                return self._explain(next(row for row in rows.values() if row.name in causes))
        for row in rows.values():
            # A session shows no value between its feeds and its results.
            if row.is_random and row.checksum is None:
                return self._causes.other_draw(row)
        return Report(False, "The results differ, but no input or op was seen to.", "mismatch")

    def _differs(self, row: OutlineRow) -> bool:
        other = self._first.rows.get(row.name)
        if other is None or other.op != row.op:
            return True
        if row.is_uninitialized:
            # As a rule it is written over before it is read.
            return False
        if row.checksum is not None:
            return row.checksum != other.checksum
        is_alike = (row.attrs, row.inputs) == (other.attrs, other.inputs)
        return not (is_alike and self._differing.isdisjoint(row.inputs))

    def _explain(self, row: OutlineRow) -> Report:
        """The finding at a tensor that differs, although its inputs do not."""
        other = self._first.rows.get(row.name, row)
        if row.role is Role.VARIABLE:
            return self._causes.other_variable(row, other)
        is_same_op = other is not row and (row.op, row.inputs) == (other.op, other.inputs)
        settings = [name for name, value in row.attrs.items() if other.attrs.get(name) != value]
        is_drawn = row.is_random and is_drawn_otherwise(row, other)
        if row.role is Role.PLACEHOLDER or is_drawn or settings or not is_same_op:
            second = self._second
            data = [name for name, tensor in second.data().items() if tensor in self._differing]
            fed = [name for name in data if row.name in second.behind([second.arguments[name]])]
            if fed or row.role is Role.PLACEHOLDER:
                # An input that only goes into another is not worth a mention.
                inner = second.behind(
                    n for d in data for n in second.rows[second.arguments[d]].inputs
                )
                rest = [name for name in data if second.arguments[name] not in inner]
                arguments = [*dict.fromkeys([*fed[:1], *rest])] or [row.name]
                return self._causes.other_data(arguments, row, other)
        if not is_same_op:
            summary = f"The second run takes another path, at node {row.called}."
            return row.finding(summary, f"Python chose other ops. Look for {UNSEEDED_PYTHON}")
        if settings:
            name = settings[0]
            change = f"its argument {name} is {row.attrs[name]}, not {other.attrs.get(name)}"
            summary = f"Python gives node {row.called} another number."
            return row.finding(summary, f"{change}. Look for {UNSEEDED_PYTHON}")
        if is_drawn:
            return self._causes.other_draw(row)
        if (blank := self._uninitialized_input(row)) is not None:
            summary = f"Node {row.called} reads memory that is not initialized."
            return row.finding(summary, f"{blank.called} made it, at {blank.place['source']}")
        summary = f"Node {row.called} is not deterministic."
        return row.finding(summary, "it gave other values for the same inputs")

    def _uninitialized_input(self, row: OutlineRow) -> OutlineRow | None:
        """Fresh memory that a node takes, directly or through views, and that held other bits."""
        rows = self._second.rows
        taken = reach(row.inputs, lambda n: rows[n].inputs if rows[n].checksum is None else ())
        blanks = (rows[name] for name in sorted(taken) if rows[name].is_uninitialized)
        return next((b for b in blanks if b.checksum != self._first.rows[b.name].checksum), None)


class CauseFinder:
    """Traces a mismatch of two recordings back to the line that made a weight, data or a draw.

    A recording itself does not say where those came from, but the call's `Outline` does.
    """

    def __init__(self, causes: InputCauses, reference: Run, candidate: Run) -> None:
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
