"""Why a program's second run of a call did not give the bits of its first."""

from __future__ import annotations

from stepper.analysis.report import Report
from stepper.closure import reach
from stepper.graph import Role
from stepper.programs.diffing.causes import UNSEEDED_PYTHON, Causes, is_drawn_otherwise
from stepper.programs.diffing.outline import Outline, Row


class Repeat:
    """Two runs of one call. Their tensors have the same names, as long as they take one path."""

    def __init__(self, first: Outline, second: Outline) -> None:
        self._first, self._second = first, second
        self._causes = Causes(first, second, is_repeated=True)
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

    def _differs(self, row: Row) -> bool:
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

    def _explain(self, row: Row) -> Report:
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

    def _uninitialized_input(self, row: Row) -> Row | None:
        """Fresh memory that a node takes, directly or through views, and that held other bits."""
        rows = self._second.rows
        taken = reach(row.inputs, lambda n: rows[n].inputs if rows[n].checksum is None else ())
        blanks = (rows[name] for name in sorted(taken) if rows[name].is_uninitialized)
        return next((b for b in blanks if b.checksum != self._first.rows[b.name].checksum), None)
