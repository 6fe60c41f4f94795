"""The injection search, which finds the fewest nodes that are wrong on the reference's inputs.

Past a fault nothing matches, and neither do the inner steps of an op that was split or fused. So
each early unmatched tensor is a suspect. A guess is a `Match` that does not hold yet, and the test
is to inject it: the wrong nodes end at the suspect if the reference's value, put in its place,
makes later tensors match again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from stepper.analysis.diff.layouts import TensorView, closest_layout, distance, numbers, views
from stepper.analysis.diff.match import Match, Matching
from stepper.analysis.diff.sides import (
    Side,
    ahead,
    behind,
    data_inputs,
    is_same_op,
    is_weight,
    made_from,
    on_outputs,
)
from stepper.analysis.report import Site
from stepper.engine.frame import Frame, in_turn
from stepper.engine.traits import traits_of
from stepper.errors import StepperError
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import Array, is_float

_MOST_SUSPECTS = 96
_MOST_TRIALS = 600
# How many of the reference's values are tried for each suspect: at first, and at most.
_FEW_GUESSES, _MOST_GUESSES = 4, 32
# How many tensors a trial computes while it waits for one to match.
_TRIAL_LENGTH = 64
_MOST_COPIES = 8
_MOST_EQUALS = 16
_FEW_ELEMENTS = 16


@dataclass
class Divergence:
    """Where the models part: a wrong tensor, and the nodes since the last tensors that match."""

    #: The matching that it was found in.
    matching: Matching
    #: The wrong tensor, and the reference's tensor whose value it should have.
    match: Match
    #: The candidate's nodes. A report calls them a stretch.
    nodes: list[Node]
    #: The reference's nodes. Empty if the candidate's are a step too many.
    counterparts: list[Node]
    #: The tensors just before and after that change nothing, and so may be part of the same step:
    #: a clip's result, put between the max and the min that stand for it, passes the min.
    before: Sequence[Tensor] = ()
    after: Sequence[Tensor] = ()

    @classmethod
    def at_node(cls, matching: Matching, match: Match) -> Divergence:
        """One that consists of a single node on each side."""
        return cls(matching, match, [match.ours.node], [match.theirs.node])

    @property
    def ours(self) -> Tensor:
        """The wrong tensor."""
        return self.match.ours

    @property
    def theirs(self) -> Tensor:
        """The reference's tensor that it should equal."""
        return self.match.theirs


class FaultSearch:
    """Searches one `Matching` for the `Divergence` that makes some tensors wrong."""

    def __init__(self, matching: Matching) -> None:
        self.matching = matching
        self._reference = matching.reference
        self._trials_left = _MOST_TRIALS

    def behind_outputs(self, wrong: Mapping[Tensor, Tensor]) -> Divergence:
        """The first fault that leads to these outputs. `wrong` maps each to the reference's."""
        if fault := self._at_aligned_node(behind(wrong, self.matching.unmatched)):
            return fault
        suspects, missed = behind(wrong, self._doubtful), behind(wrong.values(), self._missing)
        ours = self.matching.in_order(wrong)[0]
        last_resort = Match(ours, wrong[ours])
        return self.narrowed(self._first_proved(suspects, missed, wrong) or last_resort)

    def behind_failure(self) -> Divergence | None:
        """The fault that made a later node fail, if that node's inputs are wrong."""
        error = self.matching.error
        assert error is not None
        inputs = Site(error.path, error.op).outermost.inputs
        suspects = behind(self._doubtful.intersection(inputs), self._doubtful)
        if fault := self._at_aligned_node(suspects):
            return fault
        guess = self._first_proved(suspects, self._missing, {})
        return guess and self.narrowed(guess)

    # What the matching says of each tensor

    @cached_property
    def _missing(self) -> set[Tensor]:
        """The reference's tensors that the candidate does not have."""
        first = self._reference.first_with_value
        found = set(map(first, self.matching.found))
        return {tensor for tensor in self._reference.sizes if first(tensor) not in found}

    @cached_property
    def _doubtful(self) -> set[Tensor]:
        """The unmatched tensors, and those that would match even if their node were wrong.

        A wrong transposition has all the right elements, and a step that wrongly changes nothing
        has the value of its input.
        """
        matching, reference = self.matching, self._reference
        doubtful, seen = set(matching.unmatched), set()
        repeats: set[Tensor] = set()
        for ours, theirs, *_ in matching.matches.values():
            node, first = ours.node, reference.first_with_value(theirs)
            if ours not in matching.aligned:
                # The reference's nodes that give this value.
                others = [t.node for t in reference.equals(theirs)[:_MOST_EQUALS]]
                is_layout = traits_of(node).layout
                # Adding 0 to a sum gives a sum, so only a no-op can stand for a no-op.
                if not is_layout and self._changes_nothing(ours):
                    equals = set(reference.equals(theirs))
                    others = [other for other in others if not equals.isdisjoint(other.inputs)]
                # Steps may be taken in another order, so the next one is in doubt as well. If that
                # only gives an earlier value again, the doubt goes on.
                is_next = not repeats.isdisjoint(node.inputs)
                is_unlike = not is_layout and all(node.op_kind != other.op_kind for other in others)
                if first in seen and (is_next or is_unlike):
                    repeats.add(ours)
                if ours in repeats or is_next:
                    doubtful.add(ours)
                # So is a tensor that has the right shape, but its elements in another order.
                if matching.is_rearranged(ours) and self._has_shape_of(ours, theirs):
                    doubtful.add(ours)
                if is_layout and not any(self._is_same_node(node, other) for other in others):
                    doubtful.add(ours)
            seen.add(first)
        return doubtful

    def _changes_nothing(self, ours: Tensor) -> bool:
        """Whether a matched tensor has the same value as one of its node's inputs."""
        equals = self._reference.equals(self.matching.matches[ours].theirs)
        return any(self.matching.counterpart(tensor) in equals for tensor in ours.node.inputs)

    def _has_shape_of(self, ours: Tensor, theirs: Tensor) -> bool:
        return np.shape(self.matching.value(ours)) == np.shape(self._reference.value(theirs))

    def _is_same_node(self, node: Node, other: Node) -> bool:
        return is_same_op(node, other) and self.matching.has_same_inputs(node, other)

    @cached_property
    def _inner_steps(self) -> set[Tensor]:
        """The unmatched tensors of either side that are harmless, since they lead to a match.

        They are the intermediate values of an op that one side splits and the other fuses.
        """
        matching, reference = self.matching, self._reference
        ours = (t for t in matching.matches.keys() - self._doubtful if matching.precision[t].rtol)
        theirs = (t for t in reference.sizes.keys() - self._missing if reference.precision[t].rtol)
        # A cast or a change of layout can be what makes a tensor match.
        ends = (t for t in matching.matches.keys() & self._doubtful if traits_of(t.node).layout)
        unmatched = matching.unmatched - matching.rejected.keys()
        missing = self._missing - {each.theirs for each in matching.rejected.values()}
        ours = (t for t in ours if _confirms_inputs(unmatched, t, matching))
        theirs = (t for t in theirs if _confirms_inputs(missing, t, reference))
        # A gradient that is only rounding matches whatever came before it.
        matches = map(matching.matches.__getitem__, (*ours, *ends))
        ours = (m.ours for m in matches if not reference.is_residual_gradient(m.theirs))
        theirs = (t for t in theirs if not reference.is_residual_gradient(t))
        return _leading_to(ours, unmatched, matching) | _leading_to(theirs, missing, reference)

    # The search

    def _at_aligned_node(self, suspects: set[Tensor]) -> Divergence | None:
        """The first unmatched suspect, if the wiring around it says which node it stands for."""
        matching = self.matching
        ours = next(iter(matching.in_order(suspects & matching.unmatched)), None)
        if ours is None or ours not in matching.aligned:
            return None
        theirs = matching.aligned[ours]
        later = [t for t in made_from(ours) if t in matching.matches or t in matching.unmatched]
        if not matching.aligned.keys() >= set(later):
            return None
        # If the two come together again further on, they may only take another way there.
        onward = (t for each in ahead([ours], matching.unmatched) for t in made_from(each))
        floats = (t for t in onward if t in matching.matches and matching.precision[t].rtol)
        if any(_confirms_inputs(matching.unmatched, tensor, matching) for tensor in floats):
            return None
        return Divergence.at_node(matching, Match(ours, theirs))

    def _first_proved(
        self, suspects: set[Tensor], missed: set[Tensor], outputs: Mapping[Tensor, Tensor]
    ) -> Match | None:
        """The first guess whose injection makes some later tensor match.

        It tries the values of the reference's `missed` tensors in place of the `suspects`.
        """

        def matches_again(guess: Match, ours: Tensor, value: Value) -> bool:
            if ours in outputs:
                return self.matching.agrees(Match(ours, outputs[ours]), value)
            array = numbers(value)
            if array is None or ours not in self.matching.unmatched:
                return False
            found = {match.theirs for match, _ in self.matching.matches_for(ours, array)} & missed
            equals = self._reference.equals(guess.theirs)
            return bool(found and found & ahead(equals, missed) - set(equals))

        def first_among(tensors: set[Tensor], start: int, stop: int) -> Match | None:
            for ours in self._suspects(tensors - self._inner_steps)[:_MOST_SUSPECTS]:
                later = self.matching.in_order(ahead([ours], suspects))[1 : _TRIAL_LENGTH + 1]
                for guess in islice(self._guesses(ours, pool), start, stop):
                    if self._proves(guess, later, matches_again, outputs):
                        return guess
            return None

        # A few guesses for each suspect bound the place, and then the rest are tried before it.
        pool = self._by_size(missed - self._inner_steps)
        bound = first_among(suspects, 0, _FEW_GUESSES)
        earlier = suspects if bound is None else behind([bound.ours], suspects) - {bound.ours}
        return first_among(earlier, _FEW_GUESSES, _MOST_GUESSES) or bound

    def narrowed(self, end: Match) -> Divergence:
        """Move a proved guess back to the earliest tensor whose right value makes it hold too."""

        def fixes(guess: Match, ours: Tensor, value: Value) -> bool:
            return ours is end.ours and self.matching.agrees(end, value)

        self._trials_left = _MOST_TRIALS
        end = self._before_copies(end)
        suspects = behind([end.ours], self._doubtful)
        missed = behind([end.theirs], self._missing)
        # The right value can be one that the candidate has, though not where it is needed.
        entries = (t for tensor in missed for t in tensor.node.inputs)
        pool = self._by_size(missed | set(map(self._reference.first_with_value, entries)))
        for ours in self._suspects(suspects - {end.ours})[-_MOST_SUSPECTS:]:
            later = self.matching.in_order(ahead([ours], suspects))[1:]
            for guess in islice(self._guesses(ours, pool), _MOST_GUESSES):
                if self._proves(guess, later, fixes, [end.ours]):
                    return self._fault_at(guess)
        return self._fault_at(end)

    def _before_copies(self, end: Match) -> Match:
        """Move a guess back over identities, and over nodes that are the same on both sides."""
        while True:
            node, other = end.ours.node, end.theirs.node
            inputs = map(Match, node.inputs, other.inputs)
            if node.op_kind == "identity" and data_inputs(node) and node.inputs[0].node.inputs:
                end = end._replace(ours=node.inputs[0])
                continue
            if not is_same_op(node, other):
                return end
            wrong = [match for match in inputs if not self.matching.holds(match)]
            if len(wrong) != 1:
                return end
            is_unmatched = wrong[0].ours in self.matching.unmatched - self._inner_steps
            is_misshapen = end.their_view.is_identity and self.matching.is_rearranged(wrong[0].ours)
            if not (is_unmatched or is_misshapen):
                return end
            end = wrong[0]

    def _fault_at(self, guess: Match) -> Divergence:
        """Collect each model's nodes from the last matched tensors up to a proved guess."""
        matching, ours, theirs = self.matching, guess.ours, guess.theirs
        stretch = behind([ours], matching.unmatched - self._inner_steps)
        nodes = _nodes_of(stretch, ours)
        their_stretch = behind([theirs], self._missing - self._inner_steps)
        is_extra = theirs in map(matching.counterpart, self._matched_inputs(ours))
        counterparts = set() if is_extra else _nodes_of(their_stretch, theirs)
        return Divergence(
            matching,
            guess,
            matching.closure.sorted(nodes),
            self._reference.closure.sorted(counterparts),
            matching.in_order(behind(stretch, self._doubtful - matching.unmatched) - stretch),
            self._copies_after(guess),
        )

    def _proves(
        self,
        guess: Match,
        later: Sequence[Tensor],
        is_right: Callable[[Match, Tensor, Value], bool],
        ends: Collection[Tensor],
    ) -> bool:
        """Whether one of the later tensors comes out right when the guess is injected."""
        copies, proved = {guess.ours}, False
        nodes = [*dict.fromkeys(t.node for t in later), *self._failing()]
        watched = {tensor for node in nodes for tensor in node.outputs}

        def judge(frame: Frame, tensor: Tensor) -> bool:
            nonlocal proved
            node = tensor.node
            if tensor not in watched or tensor is guess.ours:
                return False
            value = frame.context.backend.to_numpy(frame.value(tensor))
            if traits_of(node).layout and node.inputs[0] in copies:
                # The injected value in another layout proves nothing, unless it is the end.
                copies.add(tensor)
                if tensor not in ends:
                    return False
            proved = is_right(guess, tensor, value)
            return proved

        self._trials_left -= 1
        if self._trials_left >= 0 and nodes:
            # A wrong guess can well make a node fail.
            with suppress(StepperError):
                trial = self.matching.replay(nodes, {guess.ours: self.matching.expected(guess)})
                trial.advance(in_turn(on_outputs(judge), self.matching.watch))
        return proved

    def _failing(self) -> list[Node]:
        error = self.matching.error
        return [] if error is None else [Site(error.path, error.op).outermost]

    def _copies_after(self, guess: Match) -> list[Tensor]:
        """The doubtful tensors after a guess that only repeat its value when it is injected."""
        later = self.matching.in_order(ahead([guess.ours], self._doubtful))[1:_MOST_COPIES]
        found: list[Tensor] = []

        def note(frame: Frame, tensor: Tensor) -> None:
            is_next = tensor in later and not {guess.ours, *found}.isdisjoint(tensor.node.inputs)
            if is_next and self.matching.agrees(
                guess, frame.context.backend.to_numpy(frame.value(tensor))
            ):
                found.append(tensor)

        if later and numbers(self.matching.expected(guess)) is not None:
            with suppress(StepperError):
                nodes = [*dict.fromkeys(tensor.node for tensor in later)]
                self.matching.replay(nodes, {guess.ours: self.matching.expected(guess)}).advance(
                    on_outputs(note)
                )
        return found

    # What to try

    def _suspects(self, tensors: set[Tensor]) -> list[Tensor]:
        ordered = self.matching.in_order(tensors)
        return [t for t in ordered if t.node.role is Role.OP and t.node.op_kind != "identity"]

    def _by_size(self, theirs: set[Tensor]) -> dict[int, list[Tensor]]:
        pool: dict[int, list[Tensor]] = {}
        for tensor in self._reference.in_order(theirs & self._reference.sizes.keys()):
            if self._reference.first_with_value(tensor) is tensor:
                pool.setdefault(self._reference.sizes[tensor], []).append(tensor)
        return pool

    def _matched_inputs(self, ours: Tensor) -> list[Tensor]:
        """The nearest matched tensors that this one is computed from."""
        matching = self.matching
        inputs = {t for each in behind([ours], matching.unmatched) for t in each.node.inputs}
        return matching.in_order(inputs & matching.matches.keys())

    def alike(self, ours: Tensor) -> list[Tensor]:
        """The reference's tensors in the same place, or made by the same op of the same inputs."""
        matching, reference = self.matching, self._reference
        inputs = [matching.matches[t].theirs for t in ours.node.inputs if t in matching.matches]
        siblings = (
            sibling
            for theirs in inputs
            for equal in reference.equals(theirs)[:_MOST_EQUALS]
            for sibling in made_from(equal)
            if (sibling.node.op_kind, sibling.slot) == (ours.node.op_kind, ours.slot)
        )
        # A node that changes nothing, such as adding a zero bias, has no value of its own to miss.
        fitting = (
            t
            for t in siblings
            if t in self._missing or not set(reference.equals(t)).isdisjoint(t.node.inputs)
        )
        aligned = [matching.aligned[ours]] if ours in matching.aligned else []
        return [*dict.fromkeys([*aligned, *islice(fitting, _MOST_GUESSES)])]

    def _guesses(self, ours: Tensor, pool: Mapping[int, list[Tensor]]) -> Iterator[Match]:
        """The matches that a wrong tensor may have been meant to have, the likeliest first.

        `pool` holds the reference's tensors to choose from, by their number of elements.
        """
        matching, reference = self.matching, self._reference
        actual = matching.array(ours)
        if actual is None:
            return
        is_layout = traits_of(ours.node).layout
        others = pool.get(actual.size, [])[:_MOST_GUESSES]
        if ours in matching.matches and not is_layout:
            others = [
                matching.matches[ours].theirs,
                *(t for t in others if not traits_of(t.node).layout),
            ]
        elif ours in matching.matches:
            # It has the right elements, so only their order can be wrong.
            same = reference.equals(matching.matches[ours].theirs)
            moves = {t for tensors in pool.values() for t in tensors if traits_of(t.node).layout}
            others = [*reference.in_order(ahead(same, moves) & moves), same[0]]
        else:
            # The nodes may be too many, in which case their own input is the right value.
            others = [
                *(matching.matches[t].theirs for t in self._matched_inputs(ours)[-4:]),
                *others,
            ]
        alike = self._ranked(ours, actual, self.alike(ours))
        for theirs in dict.fromkeys([*alike, *self._ranked(ours, actual, others)]):
            if (value := reference.array(theirs)) is None or not _can_hold(actual, value):
                continue
            for view in _likely_views(Match(ours, theirs), value, actual):
                guess = Match(ours, theirs, their_view=view)
                if not matching.agrees(guess, actual):
                    yield guess

    def _ranked(self, ours: Tensor, actual: Array, others: list[Tensor]) -> list[Tensor]:
        """Order the reference's tensors by how likely each is what `ours` should be.

        First comes one of the same name, then the nearest in value, then the first missing one of
        the same op, then the first missing one, and then the rest.
        """
        gaps = {
            theirs: distance(closest_layout(value, actual), actual)
            for theirs in others
            if not is_weight(theirs) and (value := self._reference.array(theirs)) is not None
        }
        namesakes = [t for t in gaps if t.name == ours.name]
        same_op = [t for t in gaps if t.node.op_kind == ours.node.op_kind and t in self._missing]
        nearest = sorted(gaps, key=gaps.__getitem__)
        first = [t for t in gaps if t in self._missing]
        return [*dict.fromkeys([*namesakes, *nearest[:1], *same_op[:1], *first[:1], *others])]


def _likely_views(match: Match, value: Array, actual: Array) -> list[TensorView]:
    """The layouts in which to try the reference's `value` in place of `actual`, the best first."""

    def gap(view: TensorView) -> float:
        return distance(view.of(value), actual)

    is_layout, as_it_is = traits_of(match.ours.node).layout, TensorView()
    options = sorted(views(value.shape, actual.shape), key=gap)
    if value.shape == actual.shape and not is_layout:
        # Another layout of the same shape has to be much nearer to be believed.
        return [options[0], as_it_is] if 2 * gap(options[0]) < gap(as_it_is) else [as_it_is]
    # Between two nodes of the same op, the shape itself may be the fault.
    is_misshapen = (
        value.shape != actual.shape and match.theirs.node.op_kind == match.ours.node.op_kind
    )
    return [as_it_is] * is_misshapen + options[: 6 if is_layout else 2]


def _leading_to(ends: Iterable[Tensor], unshared: set[Tensor], side: Side) -> set[Tensor]:
    """The `unshared` ancestors of `ends`. Those of a gradient stop at the forward pass."""
    ends = set(ends)
    gradients = behind(ends & side.backward, unshared & side.backward)
    return (behind(ends - side.backward, unshared) | gradients) & unshared


def _confirms_inputs(unshared: set[Tensor], tensor: Tensor, side: Side) -> bool:
    """Whether a tensor that both models have shows that its unshared inputs are right.

    A product with 0 does not, and a few means can agree by chance.
    """
    node = tensor.node
    inputs = [t for t in node.inputs if t in unshared]
    # A gradient may take no more than the sign of a forward value, and its sum may always be 0.
    is_gradient = tensor in side.backward
    if traits_of(node).fills or (is_gradient and not side.backward.issuperset(inputs)):
        return False
    if not inputs or (array := side.array(tensor)) is None:
        return bool(inputs)
    is_weak = array.size < _FEW_ELEMENTS or is_gradient
    arrays = arrays_in([side.value(t) for t in inputs]) if is_weak else ()
    if any(each.size > array.size for each in arrays):
        return False
    return array.size <= 1 or bool((array != array.flat[0]).any())


def _can_hold(actual: Array, value: Array) -> bool:
    """Whether the dtype of `actual` can hold `value`. A mask would turn any fraction into True."""
    with np.errstate(all="ignore"):
        return is_float(actual.dtype) or bool((value.astype(actual.dtype) == value).all())


def _nodes_of(stretch: set[Tensor], end: Tensor) -> set[Node]:
    return {t.node for t in stretch if t is end or t.node.role is not Role.PLACEHOLDER}
