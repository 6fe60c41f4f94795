"""Stage 2, locate: finds the nodes that make the outputs wrong, and proves it by injection.

As a rule an output is unmatched, and `search` walks back from it. But a fault can be so slight that
every output matches on the reference's inputs, and still add up when the candidate runs on its own.
That is a wrong node whose error shrinks on the way, or else one that a bisection finds. Nothing
here changes the matching.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from stepper.analysis.diff.judge import Outliers, beyond_rounding
from stepper.analysis.diff.layouts import closest_layout, distance, layouts, with_masks_of
from stepper.analysis.diff.match import Match, Matching
from stepper.analysis.diff.search import Divergence, FaultSearch
from stepper.analysis.diff.sides import (
    Replacements,
    ahead,
    behind,
    is_weight,
    own_tolerance,
    stand_in,
)
from stepper.analysis.diff.weights import is_same_node
from stepper.analysis.tolerance import EXACT, compare_arrays
from stepper.engine.capabilities import FusedOps
from stepper.graph import Tensor
from stepper.values.arrays import largest_difference
from stepper.values.dtypes import Array

#: Runs the whole candidate with some values replaced, and says whether its outputs are then right.
FixTest: TypeAlias = Callable[[Replacements], bool]

# Each guess takes a run of the whole candidate.
_MOST_RUNS = 6


def locate(matching: Matching, is_fixed_by: FixTest) -> Divergence | None:
    """The first fault of a candidate whose outputs are wrong, or None if no node is wrong."""
    wrong = {ours: t for ours, t in matching.outputs.items() if ours in matching.unmatched}
    if not wrong:
        shrinking = _shrinking_error(matching, is_fixed_by, matching.unmatched)
        return shrinking or _slight_fault(matching, is_fixed_by)
    # Where the forward pass is wrong, the gradients have nothing to add.
    forward = {ours: t for ours, t in wrong.items() if not matching.is_backward(ours)}
    fault = FaultSearch(matching).behind_outputs(forward or wrong)
    position = matching.closure.position
    earlier = [t for t in matching.unmatched if position[t.node] < position[fault.ours.node]]
    return _shrinking_error(matching, is_fixed_by, earlier) or fault


def only_magnifies_rounding(fault: Divergence) -> bool:
    """Whether an output is unmatched just because a correct node magnifies its inputs' rounding.

    Such a node is the same on both sides, and does not overflow.
    """
    matching = fault.matching
    return (
        any(t in matching.unmatched and t not in matching.rejected for t in matching.outputs)
        and is_same_node(matching, fault.ours.node, fault.theirs.node)
        and matching.backend.all_finite(matching.stored(fault.ours))
    )


def _shrinking_error(
    matching: Matching, is_fixed_by: FixTest, among: Iterable[Tensor]
) -> Divergence | None:
    """A node that is plainly wrong, though its error shrinks so far that later tensors match."""
    search, guesses = FaultSearch(matching), []
    for ours in matching.in_order(among):
        actual = matching.array(ours) if matching.unmatched.isdisjoint(ours.node.inputs) else None
        for theirs in () if actual is None else search.alike(ours)[:2]:
            expected = matching.reference.array(theirs)
            if expected is not None and matching.has_same_inputs(ours.node, theirs.node):
                guesses.append((distance(expected, np.asarray(actual)), Match(ours, theirs)))
    # A converter's own changes, such as a scale that is applied earlier, are the larger ones.
    for _, guess in sorted(guesses, key=lambda entry: entry[0])[:_MOST_RUNS]:
        expected = np.asarray(matching.expected(guess))
        if is_fixed_by({guess.ours: partial(stand_in, matching.run.root, guess.ours, expected)}):
            return Divergence.at_node(matching, guess)
    return None


def _slight_fault(matching: Matching, is_fixed_by: FixTest) -> Divergence | None:
    """Bisect for the first tensor up to which the reference's values put the outputs right."""

    def is_enough(last: int) -> bool:
        return is_fixed_by({t: partial(matching.stored, t) for t in corrected[: last + 1]})

    corrected = matching.corrected
    at = bisect_left(range(len(corrected)), True, key=is_enough)
    if at == len(corrected):
        return None
    match = matching.matches[corrected[at]]
    ours, theirs = match.ours, match.theirs
    if is_same_node(matching, ours.node, theirs.node):
        return None
    expected, actual = matching.value(ours), matching.backend.to_numpy(matching.uncorrected(ours))
    same_layout = None if matching.is_rearranged(ours) else theirs
    found = Outliers.of(same_layout, expected, actual, matching.tolerance(match))
    outliers = {ours: found} if found else {}
    wrong = beyond_rounding(outliers, matching, matching.reference, matching.watch)
    error = float(wrong[ours].errors.max()) if wrong else largest_difference(expected, actual)
    if not error:
        return None
    fault = FaultSearch(matching.without(ours, error)).narrowed(match)
    # An error as small as rounding is a fault only if it comes from an earlier, larger one.
    return fault if wrong or fault.ours is not ours else None


def wrong_step_of_fused_node(fault: Divergence) -> tuple[Tensor, Array] | None:
    """Narrow a fault down where one node of the reference stands for many of the candidate's.

    Returns the first tensor that is unlike the same step inside that node, and the step's value.
    """
    matching, reference, fused = fault.matching, fault.matching.reference, fault.theirs.node
    if len(fault.nodes) < 2 or not fault.counterparts or fault.theirs in reference.run.root.given:
        return None
    if not isinstance(reference.backend, FusedOps):
        return None
    steps = reference.backend.inner_values(fused, reference.run.root.arguments(fused))
    tensors = (tensor for node in fault.nodes for tensor in node.outputs if steps)
    arrays = {t: array for t in tensors if (array := matching.array(t)) is not None}
    tolerance = matching.tolerance(fault.match)

    def is_inside(array: Array) -> bool:
        options = (option for _, step in steps for option in layouts(step, array.shape))
        unmasked = (with_masks_of(array, option) for option in options)
        return any(compare_arrays(option, array, tolerance).excess <= 1 for option in unmasked)

    right = {tensor for tensor, array in arrays.items() if is_inside(array)}
    for tensor in matching.in_order(behind([fault.ours], arrays.keys() - right) & arrays.keys()):
        array = arrays[tensor]
        alike = [
            s for word, s in steps if word.endswith(tensor.node.op_kind) and s.size == array.size
        ]
        if alike and right.intersection(tensor.node.inputs):
            return tensor, closest_layout(alike[-1], array)
    return None


class NarrowPositions(NamedTuple):
    """Positions, such as rotary angles, that the candidate computes in too narrow a dtype.

    Each of their nodes is right within that dtype's rounding, so the search would pass them all.
    """

    #: The first tensor in that dtype.
    first: Tensor
    #: The first that the dtype has rounded, with the reference's.
    rounded: Match
    #: Whether no other fault can come before it.
    is_certain: bool


def narrow_positions(matching: Matching, wrong: Collection[Tensor]) -> NarrowPositions | None:
    """The first positions behind the `wrong` outputs that are narrower than the reference's."""
    reference, root, positions = matching.reference, matching.run.root, matching.masks_and_positions
    theirs = max((reference.precision[t] for t in reference.masks_and_positions), default=EXACT)
    narrow = {t for t in positions if root.has_value(t) and own_tolerance(root, t) > theirs}
    behind_outputs = behind(wrong, matching.closure.tensors) if narrow else set()
    rounded = next((t for t in matching.corrected if t in narrow and t in behind_outputs), None)
    if rounded is None:
        return None
    unmatched = behind(matching.unmatched.intersection(wrong), matching.unmatched)
    is_magnified = not unmatched.isdisjoint(ahead([rounded], positions))
    precision = matching.precision
    if not is_magnified and all(precision[output] >= precision[rounded] for output in wrong):
        return None
    first = next(
        t for t in matching.in_order(behind([rounded], narrow)) if t is rounded or not is_weight(t)
    )
    return NarrowPositions(first, matching.matches[rounded], is_magnified or not unmatched)
