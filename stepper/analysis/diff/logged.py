"""Keeps the rounding of numbers that pass through Python out of a comparison.

After `history[step] = loss.item()`, `history` holds the loss's rounding, but no op links the two.
"""

from __future__ import annotations

from collections.abc import Iterable

from stepper.analysis.diff.results import was_read
from stepper.analysis.diff.returned import narrowest_tolerance
from stepper.analysis.diff.sides import made_from
from stepper.analysis.diff.starts import Link, Starts
from stepper.analysis.tolerance import Tolerance, compare
from stepper.closure import reach
from stepper.graph import Role

# What Python computes from the numbers that it read may widen their gap by this factor.
_WIDENING = 2


class LoggedNumbers:
    """Knows how far apart the numbers are that two runs have handed to Python so far."""

    def __init__(self) -> None:
        #: The share by which a logged number may differ. It is 0 until Python has read one.
        self._allowed = 0.0

    def rounded(self, starts: Starts, results: list[Link], drifted: Iterable[Link]) -> list[Link]:
        """The results that come from no variable, and differ no more than what Python has read.

        The `drifted` inputs were computed from variables in earlier calls.
        """
        variables = (t for t in starts.candidate.kept if t.node.role is Role.VARIABLE)
        inputs = [*drifted]
        computed = reach([*variables, *(link.ours for link in inputs)], made_from)
        if any(map(was_read, computed)):
            rtol = narrowest_tolerance(starts.reference.graph, starts.candidate.graph).rtol
            # Programs that have drifted apart read numbers that are further apart than that.
            read = (link for link in (*inputs, *results) if was_read(link.ours))
            gaps = (starts.gap(link) for link in read if link.ours in computed)
            shares = (_WIDENING * gap / norm for gap, norm in gaps if gap < norm)
            self._allowed = max(self._allowed, rtol, *shares)
        logged = (link for link in results if self._allowed and link.ours not in computed)
        tolerance = Tolerance(self._allowed, 0.0)
        return [link for link in logged if 0 < compare(*starts.values(link), tolerance).excess <= 1]
