"""The findings in which no node is wrong: two calls were given other weights, data or draws."""

from __future__ import annotations

from dataclasses import dataclass

from stepper.analysis.report import Report
from stepper.graph import Role
from stepper.programs.diffing.outline import Outline, Row

UNSEEDED_PYTHON = "unseeded numpy or `random` calls, the clock, or the order of a set or of files"


@dataclass
class Causes:
    """Puts what two calls were given into words, with the line that it came from."""

    reference: Outline
    candidate: Outline
    #: Whether they are two runs of one program.
    is_repeated: bool

    def other_variable(self, ours: Row, theirs: Row) -> Report:
        """A weight, a buffer or some optimizer state differs."""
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

    def other_data(self, arguments: list[str], ours: Row, theirs: Row) -> Report:
        """These inputs differ. The rows are where that begins, for the first of them."""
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

    def other_draw(self, ours: Row) -> Report:
        """A random op gives other numbers."""
        summary = f"Node {ours.called} draws other random numbers."
        return ours.finding(summary, f"it draws from {self._generator}")

    def read_draw(self) -> Row | None:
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


def is_drawn_otherwise(ours: Row, theirs: Row) -> bool:
    """Whether both are, or follow from, the draws of generators that were in different states."""
    draws = ours.origin.draw, theirs.origin.draw
    return None not in draws and draws[0] != draws[1]
