"""Stage 1, match: finds each tensor of the candidate among those of the reference.

Converters rename everything, insert casts, change layouts and fuse nodes, so a name or an op alone
says little. `align` proposes matches where the graphs are wired alike, and elsewhere they are
proposed by value. A match holds if the values agree. The tensor then takes the reference's value,
so every node is judged on the reference's inputs, and rounding does not add up.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import TensorView, numbers, views, with_masks_of
from stepper.analysis.diff.sides import (
    Reference,
    Replacements,
    Side,
    data_inputs,
    is_data,
    on_outputs,
    run_with,
    stand_in,
)
from stepper.analysis.tolerance import Limits, Tolerance, compare, compare_arrays
from stepper.closure import Closure
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.dtypes import Array, is_float

# Aligning two sequences can take quadratic time.
_MOST_ALIGNED = 3000


class Match(NamedTuple):
    """That a tensor of the candidate holds, or should hold, the values of one of the reference's.

    The two have the same elements in the same places once each is put in its view.
    """

    ours: Tensor
    theirs: Tensor
    our_view: TensorView = TensorView()
    their_view: TensorView = TensorView()

    def swapped(self) -> Match:
        """The same match, with the two sides exchanged."""
        return Match(self.theirs, self.ours, self.their_view, self.our_view)

    def carried_to(self, ours: Tensor, theirs: Tensor) -> Match:
        """The match between the gradients, or the optimizer states, of two matched weights.

        It keeps the views, unless the tensors have other shapes, as a count of steps has.
        """
        is_alike = (ours.shape, theirs.shape) == (self.ours.shape, self.theirs.shape)
        return self._replace(ours=ours, theirs=theirs) if is_alike else Match(ours, theirs)


class Matching(Side):
    """The candidate's run on the reference's values, and the match of each tensor that has one.

    Making it runs the candidate to its end, or to a node that fails. After that it never changes:
    `continued_from` and `without` give new ones.
    """

    def __init__(
        self,
        reference: Reference,
        candidate: Run,
        outputs: Mapping[Tensor, Tensor],
        limits: Limits,
        watch: Stop | None,
        forced: Mapping[Tensor, Array] | None = None,
    ) -> None:
        """Each of the `outputs` can match only the tensor given. Those in `forced` take a value."""
        super().__init__(candidate, muted=True)
        self.reference, self.outputs, self.limits, self.watch = reference, outputs, limits, watch
        self.forced = forced or {}
        self.is_same_framework = type(self.backend) is type(reference.backend)
        #: The matches that hold, by the candidate's tensor and in the order that it computes them.
        self.matches: dict[Tensor, Match] = {}
        self.unmatched: set[Tensor] = set()
        #: The reference's tensor at the same place in the graph, whether or not the values agree.
        self.aligned: dict[Tensor, Tensor] = {}
        #: The tensors that matched within the tolerance but not exactly, and so were replaced.
        self.corrected: list[Tensor] = []
        #: The reference's tensors whose value the candidate has somewhere.
        self.found: set[Tensor] = set()
        #: The matches that `without` took out.
        self.rejected: dict[Tensor, _Rejected] = {}
        #: The error that ended the run early.
        self.error: OpError | None = None
        self._proposed = self._propose_by_wiring()
        # An injected tensor's node is skipped, so it would never come up.
        for tensor in self.in_order(self.run.root.overrides.keys() & self.closure.tensors):
            self._match(self.run.root, tensor)
        try:
            self.run.advance(
                in_turn(
                    on_outputs(self._force), self.precision.note, on_outputs(self._match), watch
                )
            )
        except OpError as error:
            self.error = error

    def continued_from(self, match: Match) -> Matching | None:
        """A new matching in which a wrong tensor has the right value, so later ones can match.

        None if that value is not an array.
        """
        array = numbers(self.expected(match))
        if array is None or self.array(match.ours) is None:
            return None
        forced = {**self.forced, match.ours: array}
        return Matching(self.reference, self.call, self.outputs, self.limits, self.watch, forced)

    def without(self, ours: Tensor, error: float) -> Matching:
        """A copy without one match, whose `error` turned out to be a fault and not rounding.

        The tensor has its own value again, and agrees only if most of that error is gone.
        """
        other, theirs = copy(self), self.matches[ours].theirs
        other.matches = {t: match for t, match in self.matches.items() if t is not ours}
        other.unmatched = self.unmatched | {ours}
        other.found = self.found.difference(self.reference.equals(theirs))
        rejected = _Rejected(theirs, self.uncorrected(ours), Tolerance(0.0, error / 4))
        other.rejected = self.rejected | {ours: rejected}
        return other

    def rerun(self, replaced: Replacements) -> Run:
        """Run the candidate on its own values, except for those `replaced`."""
        return run_with(self.call, self.outputs, replaced, self.watch)

    def stored(self, tensor: Tensor) -> Value:
        """A tensor's value as its framework holds it. If it matched, that is the reference's."""
        return self.rejected[tensor].own if tensor in self.rejected else super().stored(tensor)

    def uncorrected(self, ours: Tensor) -> Value:
        """What a tensor's node gave, in the framework's form, before the tensor was corrected."""
        run = self.replay([ours.node], {}, ours)
        run.advance()
        return run.root.value(ours)

    def counterpart(self, ours: Tensor) -> Tensor | None:
        """The reference's tensor that this one matches, if any."""
        return self.matches[ours].theirs if ours in self.matches else None

    def is_rearranged(self, ours: Tensor) -> bool:
        """Whether a tensor matches only in another layout: the converter's doing, or a fault."""
        return ours in self.matches and not self.matches[ours].their_view.is_identity

    def expected(self, match: Match) -> Value:
        """The value that the candidate's tensor should have, in its own layout."""
        if match.ours in self.rejected and match.theirs is self.rejected[match.ours].theirs:
            # The run still holds the reference's value, in the candidate's dtype.
            return self.backend.to_numpy(super().stored(match.ours))
        return match.their_view.of(self.reference.value(match.theirs))

    def tolerance(self, match: Match) -> Tolerance:
        """How far apart the two tensors may be."""
        if match.ours in self.rejected:
            return self.rejected[match.ours].tolerance
        narrower = max(self.reference.precision[match.theirs], self.precision[match.ours])
        return self.limits.over(self.reference.fitted(narrower, match.theirs))

    def agrees(self, match: Match, value: Value) -> bool:
        """Whether the match would hold if the candidate's tensor had this numpy value."""
        return compare(self.expected(match), value, self.tolerance(match)).excess <= 1

    def holds(self, match: Match) -> bool:
        """Whether the two tensors agree, as they are in this run."""
        return self.agrees(match, self.value(match.ours))

    def is_identical(self, theirs: Tensor, stored: Value) -> bool:
        """Whether a value is exactly the reference's, if that can be told on its own device."""
        return (
            self.is_same_framework
            and self.backend.shape_of(stored) is not None
            and self.backend.largest_difference(self.reference.stored(theirs), stored) == 0
        )

    def has_same_inputs(self, node: Node, other: Node) -> bool:
        """Whether a node's inputs, weights aside, match those of the reference's node `other`."""
        ours, theirs = data_inputs(node), data_inputs(other)
        return len(ours) == len(theirs) and all(
            self.counterpart(mine) in self.reference.equals(right) and not self.is_rearranged(mine)
            for mine, right in zip(ours, theirs, strict=True)
        )

    def matches_for(self, ours: Tensor, array: Array) -> Iterator[tuple[Match, float]]:
        """The matches that a tensor with this value has, in any layout, up to an exact one.

        Each comes with its error, as a multiple of the tolerance.
        """
        for theirs, size, gap in self.reference.near(array):
            tolerance = self.tolerance(Match(ours, theirs))
            scale = size + self.reference.scale(theirs)
            if gap > 2 * (tolerance.atol + (tolerance.rtol + 1e-6) * scale):
                continue
            value = np.asarray(self.reference.value(theirs))
            for view in views(value.shape, array.shape):
                expected = with_masks_of(array, view.of(value))
                if (excess := compare_arrays(expected, array, tolerance).excess) <= 1:
                    yield Match(ours, theirs, their_view=view), excess
                    if view.is_identity and not excess:
                        return
                    break

    # While the candidate runs

    def _propose_by_wiring(self) -> dict[Tensor, Tensor]:
        return align(self.reference.closure, self.closure)

    def _force(self, frame: Frame, ours: Tensor) -> None:
        if ours in self.forced:
            frame.substitute(ours.node, ours.slot, stand_in(frame, ours, self.forced[ours]))

    def _match(self, frame: Frame, ours: Tensor) -> None:
        """Find the match of a tensor that has just been computed, and give it that value."""
        is_seen = ours in self.matches or ours in self.unmatched
        if is_seen or not (is_data(ours) or ours in self.outputs):
            return
        place = self._place_of(ours)
        theirs = self.outputs.get(ours, place)
        if place is not None and place is theirs:
            self.aligned[ours] = place
        best = self._by_value(ours) if theirs is None else self._checked(Match(ours, theirs))
        if best is None:
            self.unmatched.add(ours)
            return
        match, excess = best
        self.matches[ours] = match
        self.found.add(match.theirs)
        array = numbers(self._with_own_masks(match)) if excess else None
        if array is not None and is_float(array.dtype):
            frame.substitute(ours.node, ours.slot, stand_in(frame, ours, array))
            self.corrected.append(ours)

    def _place_of(self, ours: Tensor) -> Tensor | None:
        """The tensor that the wiring proposes, if the matches of the inputs bear that out."""
        reference, theirs = self.reference, self._proposed.get(ours)
        if theirs is None or theirs not in reference.sizes:
            return None
        expected = set(theirs.node.inputs)
        for earlier in data_inputs(ours.node):
            other = self.aligned.get(earlier, self.counterpart(earlier))
            if other is None or self.is_rearranged(earlier):
                return None
            if other not in expected and expected.isdisjoint(reference.equals(other)):
                return None
        is_misplaced = ours not in self.outputs and self._is_of_another_branch(ours, theirs)
        return None if is_misplaced else theirs

    def _is_of_another_branch(self, ours: Tensor, place: Tensor) -> bool:
        """Whether a tensor has another shape than `place`, and a parallel branch has its value."""
        shape = self.backend.shape_of(self.stored(ours))
        expected = self.reference.backend.shape_of(self.reference.stored(place))
        if shape == expected or (array := self.array(ours)) is None:
            return False
        matches = self.matches_for(ours, array)
        others = (match.theirs.node for match, _ in matches if match.their_view.is_identity)
        return any(
            n.op_kind == ours.node.op_kind and self.has_same_inputs(ours.node, n) for n in others
        )

    def _checked(self, match: Match) -> tuple[Match, float] | None:
        """A proposed match and its error, if it holds."""
        if self.is_identical(match.theirs, self.stored(match.ours)):
            return match, 0.0
        expected, actual = self._with_own_masks(match), self.value(match.ours)
        excess = compare(expected, actual, self.tolerance(match)).excess
        return (match, excess) if excess <= 1 else None

    def _by_value(self, ours: Tensor) -> tuple[Match, float] | None:
        """The best match among all the reference's tensors, and its error."""

        def preference(option: tuple[Match, float]) -> tuple[bool, bool, float]:
            match, excess = option
            is_rearranged = not match.their_view.is_identity
            # A tensor in another layout is likelier one that was found than one that is missing.
            return is_rearranged, is_rearranged and match.theirs not in self.found, excess

        array = self.array(ours)
        options = [] if array is None else list(self.matches_for(ours, array))
        best = min(options, key=preference, default=None)
        self.found.update(match.theirs for match, _ in options if match.their_view.is_identity)
        return best

    def _with_own_masks(self, match: Match) -> Value:
        """The expected value, but masked with the candidate's own number, except in an output."""
        expected, actual = self.expected(match), self.value(match.ours)
        are_arrays = isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)
        is_inner = match.ours not in self.outputs
        return with_masks_of(actual, expected) if are_arrays and is_inner else expected


class _Rejected(NamedTuple):
    theirs: Tensor
    #: The candidate's own value, in the framework's form.
    own: Value
    tolerance: Tolerance


def align(reference: Closure, candidate: Closure) -> dict[Tensor, Tensor]:
    """The reference's tensor for each of the candidate's that has the same neighbours.

    Names are one guess at what is what, and the order of the ops is another. A guess counts only
    where a tensor's inputs and consumers are matched too, so a name that has come to mean
    something else is passed over.
    """
    theirs, ours = _nodes(reference), _nodes(candidate)
    named = {tensor.name: tensor for node in theirs for tensor in node.outputs}
    by_name = {t: named[t.name] for node in ours for t in node.outputs if t.name in named}
    guesses = (_by_order(theirs, ours), by_name)
    confirmed = [_confirmed(guess, reference, candidate) for guess in guesses]
    # Where the two disagree, names win unless they fit fewer tensors.
    weaker, stronger = sorted(confirmed, key=len)
    return weaker | stronger


def _nodes(closure: Closure) -> list[Node]:
    return [n for n in closure.order if n.outputs and is_data(n.outputs[0])]


def _by_order(theirs: Sequence[Node], ours: Sequence[Node]) -> dict[Tensor, Tensor]:
    """Pair off the nodes by position, within the runs of equal length that a text diff gives."""
    stretches = [(theirs, ours)]
    if len(theirs) != len(ours) and max(len(theirs), len(ours)) <= _MOST_ALIGNED:
        words = ([node.op_kind for node in nodes] for nodes in (theirs, ours))
        blocks = SequenceMatcher(None, next(words), next(words), autojunk=False).get_opcodes()
        stretches = [(theirs[a:b], ours[c:d]) for _, a, b, c, d in blocks]
    pairs = (
        p
        for left, right in stretches
        if len(left) == len(right)
        for p in zip(left, right, strict=True)
    )
    return {o: t for their, our in pairs for t, o in zip(their.outputs, our.outputs, strict=False)}


def _confirmed(
    guess: Mapping[Tensor, Tensor], reference: Closure, candidate: Closure
) -> dict[Tensor, Tensor]:
    """The guessed pairs whose inputs and consumers are paired with each other too."""

    def made_from(closure: Closure, tensor: Tensor) -> list[Tensor]:
        return [t for node in tensor.consumers if node in closure.position for t in node.outputs]

    def have_same_ops(tensors: Iterable[Tensor]) -> bool:
        return all(tensor.node.op_kind == guess[tensor].node.op_kind for tensor in tensors)

    def fits(ours: Tensor, theirs: Tensor) -> bool:
        inputs, later = data_inputs(ours.node), made_from(candidate, ours)
        if {*map(guess.get, inputs)} != {*data_inputs(theirs.node)}:
            return False
        if {*map(guess.get, later)} != {*made_from(reference, theirs)}:
            return False
        # Any two chains are wired alike, also where one has split an op in two.
        computed = (tensor for tensor in inputs if tensor.node.role is Role.OP)
        return ours.node.role is Role.PLACEHOLDER or (
            have_same_ops(later) and (have_same_ops([ours]) or have_same_ops(computed))
        )

    return {ours: theirs for ours, theirs in guess.items() if fits(ours, theirs)}
