"""Lets a program's later calls show whether it matters that a returned object differs.

Two caches may differ at padded positions, or in their layout, and lead to the same results.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stepper.analysis.diff.results import attributes_of
from stepper.analysis.diff.variables import RecordedSide
from stepper.engine.run import Run
from stepper.graph import Role
from stepper.patches import replaced
from stepper.programs.diffing.outline import Outline
from stepper.values.checksums import checksum


class DifferingObjects:
    """Follows the tensors of returned objects that differ into the calls that take them."""

    def __init__(self) -> None:
        #: Whether a call has taken such tensors, each side its own, and has agreed.
        self.are_harmless = False
        self._checksums: set[int] = set()

    def note(self, *calls: Run) -> None:
        """Remember the tensors in the objects that these calls return."""
        self._checksums = set()
        for side in map(RecordedSide, calls):
            side.advance(None)
            values = map(side.value, attributes_of(side.graph).values())
            self._checksums.update(map(checksum, values))

    def taken_by(self, outline: Outline) -> set[str]:
        """The names of a call's inputs that are such tensors."""
        inputs = (row for row in outline.rows.values() if row.role is Role.PLACEHOLDER)
        return {r.name for r in inputs if r.origin.is_carried and r.checksum in self._checksums}


@contextmanager
def without_objects(*calls: Run) -> Iterator[None]:
    """Have the tensors in returned objects count as no results, for the length of a block."""
    with ExitStack() as stack:
        for graph in (call.closure.graph for call in calls):
            inside = set(attributes_of(graph).values())
            aliases = {key: t for key, t in graph.output_aliases.items() if t not in inside}
            stack.enter_context(replaced(graph, "output_aliases", aliases))
            targets = [target for target in graph.targets if target not in inside]
            stack.enter_context(replaced(graph, "targets", targets))
        yield
