"""The kernels that saved calls of all frameworks have.

Some ops cannot run from a folder, such as custom ops and callbacks. `ResultLog` notes what they
take and give as a call is saved, and `StoredResults` gives the same again once it is opened.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from stepper.errors import NotStoredError
from stepper.graph import Kernel, Node, Value
from stepper.patches import replaced
from stepper.saving.saver import Snapshot
from stepper.values.arrays import arrays_in, largest_difference, size_of
from stepper.values.dtypes import float_info, is_float, widened

#: The share of a tensor's largest element that another machine's rounding may account for, with
#: the same kind of device and with another.
TOLERANCE, CROSS_DEVICE_TOLERANCE = 1e-5, 2e-2
#: The bytes that are logged of an analysis's extra runs. The call's own results are always kept.
_MOST_FOR_TRIALS = 1 << 28

ToNumpy: TypeAlias = Callable[[Value], Value]


def returning(*results: Value) -> Kernel:
    """A kernel that gives these results, whatever it takes."""
    return lambda *values: results


@dataclass(eq=False, slots=True)
class ZeroedMemory:
    """Wraps the kernel of an op such as `empty`, and wipes each result with `blank`."""

    compute: Kernel
    blank: Callable[[Value], Value]

    def __call__(self, *values: Value) -> Sequence[Value]:
        return [*map(self.blank, self.compute(*values))]


class OpCall(NamedTuple):
    """The arguments and the results of one call of an op."""

    arguments: Sequence[Value]
    results: Sequence[Value]


@dataclass(eq=False, slots=True)
class StoredResults:
    """A kernel that looks up its results by its arguments, and fails for unknown ones."""

    calls: Sequence[OpCall]
    to_numpy: ToNumpy
    tolerance: float = TOLERANCE

    def find(self, values: Sequence[Value], tolerance: float) -> OpCall | None:
        """The first call with these arguments, up to `tolerance` times their largest element."""
        given = [*map(self.to_numpy, values)]
        for call in self.calls:
            known = map(self.to_numpy, call.arguments)
            if len(call.arguments) == len(given) and all(
                map(_is_near, known, given, [tolerance] * len(given))
            ):
                return call
        return None

    def __call__(self, *values: Value) -> Sequence[Value]:
        if (call := self.find(values, 0.0) or self.find(values, self.tolerance)) is None:
            raise not_stored()
        return call.results


def not_stored() -> NotStoredError:
    """The error for an op whose stored results are all for other inputs."""
    return NotStoredError(
        "it cannot run here, and its saved results are for other inputs. "
        "Inject its outputs to go on."
    )


def _is_near(known: Value, given: Value, tolerance: float) -> bool:
    if [a.dtype for a in arrays_in(known)] != [a.dtype for a in arrays_in(given)]:
        return False
    if not (gap := largest_difference(known, given)):
        return True
    if not (tolerance and isinstance(known, np.ndarray) and is_float(known.dtype)):
        return False
    numbers = widened(known)
    largest = float(np.abs(numbers).max(initial=0, where=np.isfinite(numbers)))
    return gap <= max(tolerance, 2 * float(float_info(known.dtype).eps)) * largest


class ResultLog:
    """Runs a snapshot and its analysis, and logs the calls and errors of some of its nodes.

    Nothing runs if there are no such nodes.
    """

    def __init__(self, snapshot: Snapshot, nodes: Sequence[Node]) -> None:
        self.calls: dict[Node, list[OpCall]] = {node: [] for node in nodes}
        self.errors: dict[Node, Exception] = {}
        self._to_numpy = snapshot.backend.to_numpy
        self._room = _MOST_FOR_TRIALS
        self._is_trial = False
        with ExitStack() as undo:
            for node in nodes:
                undo.enter_context(replaced(node, "compute", self._logging(node)))
            if nodes:
                snapshot.replay()
                self._is_trial = True
                snapshot.analyse()

    def _logging(self, node: Node) -> Kernel:
        compute, calls = node.compute, self.calls[node]
        assert compute is not None

        def log(*values: Value) -> Sequence[Value]:
            try:
                results = compute(*values)
            except Exception as error:
                self.errors.setdefault(node, error)
                raise
            if StoredResults(calls, self._to_numpy).find(values, 0.0) is None:
                self._room -= size_of([*values, *results]) if self._is_trial else 0
                if self._room >= 0:
                    calls.append(OpCall(values, [*results]))
            return results

        return log
