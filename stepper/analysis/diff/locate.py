"""Finds a fault that the pairing took for rounding, though the outputs show it.

It may lie in small elements, be thinned by the next node, or be slight but grow on the way.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from stepper.analysis.diff.judge import Outliers, beyond_rounding
from stepper.analysis.diff.layouts import closest_layout, distance, layouts, with_masks_of
from stepper.analysis.diff.match import Matching
from stepper.analysis.diff.search import Divergence, FaultSearch, Guess
from stepper.analysis.diff.sides import ahead, behind, is_weight, own_tolerance, stand_in
from stepper.analysis.diff.weights import changed_weight, is_same_node
from stepper.analysis.report import Report
from stepper.analysis.tolerance import EXACT, Tolerance, compare_arrays
from stepper.engine.capabilities import FusedOps
from stepper.engine.frame import Stop
from stepper.graph import Tensor, Value
from stepper.values.arrays import largest_difference
from stepper.values.dtypes import Array

#: For some tensors, a function that gives the stored value to put in their place.
Replacements: TypeAlias = Mapping[Tensor, Callable[[], Value]]

# Each guess takes a run of the whole candidate.
_MOST_RUNS = 6


def faint_fault(
    matching: Matching, is_mended_by: Callable[[Replacements], bool], watch: Stop | None
) -> Divergence | None:
    """`is_mended_by` says whether the candidate's outputs are right with some values replaced."""
    return (
        faded_fault(matching, is_mended_by, matching.unpaired)
        or _at_a_weight(matching, is_mended_by)
        or _at_a_tensor(matching, is_mended_by, watch)
    )


def faded_fault(
    matching: Matching, is_mended_by: Callable[[Replacements], bool], among: Iterable[Tensor]
) -> Divergence | None:
    """A node that is plainly wrong, though its error shrinks so far that later tensors pair."""
    search, reference, faults = FaultSearch(matching, None), matching.reference, []
    for ours in matching.in_order(among):
        actual = matching.array(ours) if matching.unpaired.isdisjoint(ours.node.inputs) else None
        for theirs in () if actual is None else search.alike(ours)[:2]:
            expected = reference.array(theirs)
            if expected is not None and matching.has_same_inputs(ours.node, theirs.node):
                gap = distance(expected, np.asarray(actual))
                faults.append((gap, Divergence(ours, theirs, expected, [ours.node], [theirs.node])))
    # A converter's own changes, such as a scale that is applied earlier, are the larger ones.
    for _, fault in sorted(faults, key=lambda entry: entry[0])[:_MOST_RUNS]:
        value = partial(stand_in, matching.run.root, fault.ours, fault.expected)
        if is_mended_by({fault.ours: value}):
            return fault
    return None


def _at_a_weight(
    matching: Matching, is_mended_by: Callable[[Replacements], bool]
) -> Divergence | None:
    """A node whose weight differs, if the reference's weight puts the outputs right."""
    pairs = ((ours, matching.pairs[ours]) for ours in matching.corrected)
    changes = (
        (ours, theirs, change)
        for ours, theirs in pairs
        if ours.node.word == theirs.node.word
        and (change := changed_weight(matching, ours.node, theirs.node))
    )
    for ours, theirs, change in islice(changes, _MOST_RUNS):
        weight = change.ours.tensor
        assert weight is not None
        if is_mended_by({weight: partial(stand_in, matching.run.root, weight, change.expected)}):
            expected, own = matching.value(ours), _own_value(matching, ours)
            _revoke(
                matching, ours, own, largest_difference(expected, matching.backend.to_numpy(own))
            )
            return Divergence(ours, theirs, expected, [ours.node], [theirs.node])
    return None


def _at_a_tensor(
    matching: Matching, is_mended_by: Callable[[Replacements], bool], watch: Stop | None
) -> Divergence | None:
    """The first tensor up to which taking the reference's values puts the outputs right."""

    def is_enough(last: int) -> bool:
        return is_mended_by(
            {t: partial(matching.stored, t) for t in matching.corrected[: last + 1]}
        )

    at = bisect_left(range(len(matching.corrected)), True, key=is_enough)
    if at == len(matching.corrected):
        return None
    ours = matching.corrected[at]
    end, own = Guess(ours, matching.pairs[ours], matching.value(ours)), _own_value(matching, ours)
    actual, theirs = matching.backend.to_numpy(own), end.theirs
    tolerance, is_rearranged = matching.tolerance(theirs, ours), ours in matching.rearranged
    found = Outliers.of(None if is_rearranged else theirs, end.expected, actual, tolerance)
    wrong = beyond_rounding({ours: found}, matching, matching.reference, watch) if found else {}
    error = float(wrong[ours].errors.max()) if wrong else largest_difference(end.expected, actual)
    is_same = is_same_node(matching, ours.node, theirs.node)
    _revoke(matching, ours, own, error)
    fault = FaultSearch(matching, watch).narrowed(end)
    # An error as small as rounding is a fault only if it comes from an earlier, larger one.
    return fault if error and not is_same and (wrong or fault.ours is not ours) else None


def _own_value(matching: Matching, ours: Tensor) -> Value:
    """What a tensor's node gave before the tensor took the reference's value."""
    run = matching.replay([ours.node], {}, ours)
    run.advance()
    return run.root.value(ours)


def _revoke(matching: Matching, ours: Tensor, own: Value, error: float) -> None:
    # From here on, the tensor is right only if most of this error is gone.
    matching.revoke(ours, own, Tolerance(0.0, error / 4))


def wrong_part(matching: Matching, fault: Divergence) -> Divergence | None:
    """The first tensor of the stretch that is unlike its step inside the reference's fused node."""
    reference, fused = matching.reference, fault.theirs.node
    if len(fault.nodes) < 2 or not fault.counterparts or fault.theirs in reference.run.root.given:
        return None
    if not isinstance(reference.backend, FusedOps):
        return None
    parts = reference.backend.inner_values(fused, reference.run.root.arguments(fused))
    tensors = (tensor for node in fault.nodes for tensor in node.outputs if parts)
    arrays = {t: array for t in tensors if (array := matching.array(t)) is not None}
    tolerance = matching.tolerance(fault.theirs, fault.ours)

    def is_inside(array: Array) -> bool:
        options = (option for _, part in parts for option in layouts(part, array.shape))
        unmasked = (with_masks_of(array, option) for option in options)
        return any(compare_arrays(option, array, tolerance).excess <= 1 for option in unmasked)

    right = {tensor for tensor, array in arrays.items() if is_inside(array)}
    for tensor in matching.in_order(behind([fault.ours], arrays.keys() - right) & arrays.keys()):
        array = arrays[tensor]
        alike = [p for word, p in parts if word.endswith(tensor.node.word) and p.size == array.size]
        if alike and right.intersection(tensor.node.inputs):
            expected = closest_layout(alike[-1], array)
            return Divergence(tensor, fault.theirs, expected, [tensor.node], [fused])
    return None


class NarrowTable(NamedTuple):
    """The finding, and whether nothing else can be the fault before it."""

    report: Report
    is_certain: bool


def narrow_table(matching: Matching, wrong: Collection[Tensor]) -> NarrowTable | None:
    """The first rounded table behind these outputs that is narrower than any of the reference's."""
    reference, root = matching.reference, matching.run.root
    theirs = max((reference.precision[t] for t in reference.tables), default=EXACT)
    narrow = {t for t in matching.tables if root.has_value(t) and own_tolerance(root, t) > theirs}
    behind_outputs = behind(wrong, matching.closure.tensors) if narrow else set()
    rounded = next((t for t in matching.corrected if t in narrow and t in behind_outputs), None)
    if rounded is None:
        return None
    lost = behind(matching.unpaired.intersection(wrong), matching.unpaired)
    is_magnified = not lost.isdisjoint(ahead([rounded], matching.tables))
    if not is_magnified and all(
        matching.precision[t] >= matching.precision[rounded] for t in wrong
    ):
        return None
    first = next(
        t for t in matching.in_order(behind([rounded], narrow)) if t is rounded or not is_weight(t)
    )
    right = matching.pairs[rounded]
    cause = f"it is computed in {rounded.dtype}, where the reference keeps {right.dtype}"
    report = Report.parting(first.node, matching.pairs.get(first, right).node, cause, first)
    return NarrowTable(report, is_magnified or not lost)
