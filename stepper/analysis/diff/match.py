"""Runs the candidate beside the reference, and finds each of its tensors among the reference's.

Converters rename everything, insert casts, change layouts and fuse nodes, so a name or an op alone
says little. Tensors pair by place where the graphs are wired alike, and elsewhere by value. A
tensor that pairs takes the reference's value, so every node is judged on the reference's inputs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import layouts, numbers, with_masks_of
from stepper.analysis.diff.sides import Reference, Side, data_inputs, is_data, on_outputs, stand_in
from stepper.analysis.tolerance import Limits, Tolerance, compare, compare_arrays
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import Node, Tensor, Value
from stepper.values.dtypes import Array, is_float


class _Found(NamedTuple):
    """A tensor of the reference that has a given value."""

    theirs: Tensor
    #: Its value in the candidate's layout.
    value: Value
    is_rearranged: bool
    #: The error as a multiple of the tolerance.
    excess: float


class Matching(Side):
    """The candidate's run, with what each of its tensors turned out to be."""

    def __init__(
        self,
        reference: Reference,
        candidate: Run,
        places: Mapping[Tensor, Tensor],
        outputs: Mapping[Tensor, Tensor],
        limits: Limits,
    ) -> None:
        """`places` is where the wiring puts each tensor. `outputs` may pair with nothing else."""
        super().__init__(candidate, muted=True)
        self.reference = reference
        self.outputs = outputs
        self.limits = limits
        self.is_same_framework = type(self.backend) is type(reference.backend)
        #: The reference's tensor for each of the candidate's that it has, in order.
        self.pairs: dict[Tensor, Tensor] = {}
        self.unpaired: set[Tensor] = set()
        #: The reference's tensor in the same place, whether or not the values agree.
        self.placed: dict[Tensor, Tensor] = {}
        #: Tensors that pair only in another layout, which may be the converter's or a fault.
        self.rearranged: set[Tensor] = set()
        #: Tensors that were not exactly the reference's, and took its value.
        self.corrected: list[Tensor] = []
        #: The reference's tensors that the candidate has.
        self.found: set[Tensor] = set()
        #: Pairs that were taken back, each with the tolerance that shows its error.
        self.revoked: dict[Tensor, tuple[Tensor, Tolerance]] = {}
        self.error: OpError | None = None
        self._places = places

    def advance(self, watch: Stop | None, forced: Mapping[Tensor, Array] | None = None) -> Matching:
        """Run to the end or to a failure. `forced` has values for some tensors to take."""

        def force(frame: Frame, tensor: Tensor) -> None:
            if forced and tensor in forced:
                frame.substitute(tensor.node, tensor.slot, stand_in(frame, tensor, forced[tensor]))

        # An injected tensor's node is skipped, so it would never come up.
        for tensor in self.in_order(self.run.root.overrides.keys() & self.closure.tensors):
            self._pair(self.run.root, tensor)
        try:
            self.run.advance(
                in_turn(on_outputs(force), self.precision.note, on_outputs(self._pair), watch)
            )
        except OpError as error:
            self.error = error
        return self

    def revoke(self, ours: Tensor, own: Value, tolerance: Tolerance) -> None:
        """Take back a pair whose error turned out to matter, and give the tensor its own value."""
        theirs = self.pairs.pop(ours)
        self.revoked[ours] = theirs, tolerance
        self.unpaired.add(ours)
        self.found.difference_update(self.reference.equals(theirs))
        self.run.root.substitute(ours.node, ours.slot, own)

    def tolerance(self, theirs: Tensor, ours: Tensor) -> Tolerance:
        """How far apart two tensors may be."""
        if ours in self.revoked:
            return self.revoked[ours][1]
        narrower = max(self.reference.precision[theirs], self.precision[ours])
        return self.limits.over(self.reference.fitted(narrower, theirs))

    def is_identical(self, theirs: Tensor, stored: Value) -> bool:
        """Whether a value is exactly the reference's, if that can be told on its own device."""
        return (
            self.is_same_framework
            and self.backend.shape_of(stored) is not None
            and self.backend.largest_difference(self.reference.stored(theirs), stored) == 0
        )

    def has_same_inputs(self, node: Node, other: Node) -> bool:
        """Whether a node takes just the values that one of the reference's takes, weights aside."""
        ours, theirs = data_inputs(node), data_inputs(other)
        return len(ours) == len(theirs) and all(
            mine in self.pairs
            and mine not in self.rearranged
            and self.pairs[mine] in self.reference.equals(right)
            for mine, right in zip(ours, theirs, strict=True)
        )

    def matches(self, ours: Tensor, array: Array) -> Iterator[_Found]:
        """The reference's tensors that have this value in any layout, up to an exact one."""
        for theirs, size, gap in self.reference.near(array):
            tolerance = self.tolerance(theirs, ours)
            scale = size + self.reference.scale(theirs)
            if gap > 2 * (tolerance.atol + (tolerance.rtol + 1e-6) * scale):
                continue
            value = np.asarray(self.reference.value(theirs))
            for turn, layout in enumerate(layouts(value, array.shape)):
                layout = with_masks_of(array, layout)
                if (excess := compare_arrays(layout, array, tolerance).excess) <= 1:
                    is_rearranged = bool(turn) or value.shape != array.shape
                    yield _Found(theirs, layout, is_rearranged, excess)
                    if not (excess or is_rearranged):
                        return
                    break

    def _pair(self, frame: Frame, ours: Tensor) -> None:
        is_seen = ours in self.pairs or ours in self.unpaired
        if is_seen or not (is_data(ours) or ours in self.outputs):
            return
        place = self._place_of(ours)
        if place is not None and ours not in self.outputs and self._belongs_elsewhere(ours, place):
            place = None
        theirs = self.outputs.get(ours, place)
        if place is not None and place is theirs:
            self.placed[ours] = place
        match = self._by_value(ours) if theirs is None else self._in_place(ours, theirs)
        if match is None:
            self.unpaired.add(ours)
            return
        self.pairs[ours] = match.theirs
        self.found.add(match.theirs)
        if match.is_rearranged:
            self.rearranged.add(ours)
        array = numbers(match.value)
        if match.excess and array is not None and is_float(array.dtype):
            frame.substitute(ours.node, ours.slot, stand_in(frame, ours, array))
            self.corrected.append(ours)

    def _place_of(self, ours: Tensor) -> Tensor | None:
        """The reference's tensor in the same place, if the values so far bear that out."""
        reference, theirs = self.reference, self._places.get(ours)
        if theirs is None or theirs not in reference.sizes:
            return None
        expected = set(theirs.node.inputs)
        for earlier in data_inputs(ours.node):
            pair = self.placed.get(earlier, self.pairs.get(earlier))
            if pair is None or earlier in self.rearranged:
                return None
            if pair not in expected and expected.isdisjoint(reference.equals(pair)):
                return None
        return theirs

    def _belongs_elsewhere(self, ours: Tensor, place: Tensor) -> bool:
        """Whether a tensor lacks its place's shape, and a parallel branch has its value."""
        shape = self.backend.shape_of(self.stored(ours))
        expected = self.reference.backend.shape_of(self.reference.stored(place))
        if shape == expected or (array := self.array(ours)) is None:
            return False
        others = (m.theirs.node for m in self.matches(ours, array) if not m.is_rearranged)
        return any(n.word == ours.node.word and self.has_same_inputs(ours.node, n) for n in others)

    def _in_place(self, ours: Tensor, theirs: Tensor) -> _Found | None:
        if self.is_identical(theirs, self.stored(ours)):
            return _Found(theirs, None, False, 0.0)
        expected, actual = self.reference.value(theirs), self.value(ours)
        arrays = isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)
        if arrays and ours not in self.outputs:
            expected = with_masks_of(actual, expected)
        excess = compare(expected, actual, self.tolerance(theirs, ours)).excess
        return _Found(theirs, expected, False, excess) if excess <= 1 else None

    def _by_value(self, ours: Tensor) -> _Found | None:
        def preference(match: _Found) -> tuple[bool, bool, float]:
            # A tensor in another layout is likelier one that was found than one that is missing.
            is_new = match.is_rearranged and match.theirs not in self.found
            return match.is_rearranged, is_new, match.excess

        array = self.array(ours)
        matches = [] if array is None else list(self.matches(ours, array))
        best = min(matches, key=preference, default=None)
        self.found.update(match.theirs for match in matches if not match.is_rearranged)
        return best
