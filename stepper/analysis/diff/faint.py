"""Finds a fault that the pairing took for rounding, though the outputs show it.

It may lie in small elements, be thinned by the next node, or be slight but grow on the way.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np

from stepper.analysis.diff.layouts import distance
from stepper.analysis.diff.pairing import Pairing
from stepper.analysis.diff.rounding import Outliers, beyond_rounding
from stepper.analysis.diff.search import Fault, FaultSearch, Guess
from stepper.analysis.diff.sides import stand_in
from stepper.analysis.diff.weights import changed_weight, is_same_node
from stepper.analysis.tolerance import Tolerance
from stepper.engine.frame import Stop
from stepper.graph import Tensor, Value
from stepper.values.arrays import largest_difference

#: For some tensors, a function that gives the stored value to put in their place.
Replacements: TypeAlias = Mapping[Tensor, Callable[[], Value]]

# Each guess takes a run of the whole candidate.
_MOST_RUNS = 6


def faint_fault(
    pairing: Pairing, is_mended_by: Callable[[Replacements], bool], watch: Stop | None
) -> Fault | None:
    """`is_mended_by` says whether the candidate's outputs are right with some values replaced."""
    return (
        faded_fault(pairing, is_mended_by, pairing.unpaired)
        or _at_a_weight(pairing, is_mended_by)
        or _at_a_tensor(pairing, is_mended_by, watch)
    )


def faded_fault(
    pairing: Pairing, is_mended_by: Callable[[Replacements], bool], among: Iterable[Tensor]
) -> Fault | None:
    """A node that is plainly wrong, though its error shrinks so far that later tensors pair."""
    search, reference, faults = FaultSearch(pairing, None), pairing.reference, []
    for ours in pairing.in_order(among):
        actual = pairing.array(ours) if pairing.unpaired.isdisjoint(ours.node.inputs) else None
        for theirs in () if actual is None else search.alike(ours)[:2]:
            expected = reference.array(theirs)
            if expected is not None and pairing.has_same_inputs(ours.node, theirs.node):
                gap = distance(expected, np.asarray(actual))
                faults.append((gap, Fault(ours, theirs, expected, [ours.node], [theirs.node])))
    # A converter's own changes, such as a scale that is applied earlier, are the larger ones.
    for _, fault in sorted(faults, key=lambda entry: entry[0])[:_MOST_RUNS]:
        value = partial(stand_in, pairing.run.root, fault.ours, fault.expected)
        if is_mended_by({fault.ours: value}):
            return fault
    return None


def _at_a_weight(pairing: Pairing, is_mended_by: Callable[[Replacements], bool]) -> Fault | None:
    """A node whose weight differs, if the reference's weight puts the outputs right."""
    pairs = ((ours, pairing.pairs[ours]) for ours in pairing.corrected)
    changes = (
        (ours, theirs, change)
        for ours, theirs in pairs
        if ours.node.word == theirs.node.word
        and (change := changed_weight(pairing, ours.node, theirs.node))
    )
    for ours, theirs, change in islice(changes, _MOST_RUNS):
        weight = change.ours.tensor
        assert weight is not None
        if is_mended_by({weight: partial(stand_in, pairing.run.root, weight, change.expected)}):
            expected, own = pairing.value(ours), _own_value(pairing, ours)
            _revoke(pairing, ours, own, largest_difference(expected, pairing.backend.to_numpy(own)))
            return Fault(ours, theirs, expected, [ours.node], [theirs.node])
    return None


def _at_a_tensor(
    pairing: Pairing, is_mended_by: Callable[[Replacements], bool], watch: Stop | None
) -> Fault | None:
    """The first tensor up to which taking the reference's values puts the outputs right."""

    def is_enough(last: int) -> bool:
        return is_mended_by({t: partial(pairing.stored, t) for t in pairing.corrected[: last + 1]})

    at = bisect_left(range(len(pairing.corrected)), True, key=is_enough)
    if at == len(pairing.corrected):
        return None
    ours = pairing.corrected[at]
    end, own = Guess(ours, pairing.pairs[ours], pairing.value(ours)), _own_value(pairing, ours)
    actual, theirs = pairing.backend.to_numpy(own), end.theirs
    tolerance, is_rearranged = pairing.tolerance(theirs, ours), ours in pairing.rearranged
    found = Outliers.of(None if is_rearranged else theirs, end.expected, actual, tolerance)
    wrong = beyond_rounding({ours: found}, pairing, pairing.reference, watch) if found else {}
    error = float(wrong[ours].errors.max()) if wrong else largest_difference(end.expected, actual)
    is_same = is_same_node(pairing, ours.node, theirs.node)
    _revoke(pairing, ours, own, error)
    fault = FaultSearch(pairing, watch).narrowed(end)
    # An error as small as rounding is a fault only if it comes from an earlier, larger one.
    return fault if error and not is_same and (wrong or fault.ours is not ours) else None


def _own_value(pairing: Pairing, ours: Tensor) -> Value:
    """What a tensor's node gave before the tensor took the reference's value."""
    run = pairing.replay([ours.node], {}, ours)
    run.advance()
    return run.root.value(ours)


def _revoke(pairing: Pairing, ours: Tensor, own: Value, error: float) -> None:
    # From here on, the tensor is right only if most of this error is gone.
    pairing.revoke(ours, own, Tolerance(0.0, error / 4))
