"""Finds the smallest stretch of the candidate that is wrong on the reference's own inputs.

Past a fault nothing pairs, and neither do the inner steps of an op that was split or fused. So
each early unpaired tensor is a suspect, and the test is injection: a wrong stretch ends at the
suspect if one of the reference's values, put in its place, makes later tensors pair again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import closest_layout, distance, layouts, numbers
from stepper.analysis.diff.match import Matching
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
from stepper.analysis.tolerance import compare
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.traits import traits_of
from stepper.errors import StepperError
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import Array, is_float

_MOST_SUSPECTS = 96
_MOST_TRIALS = 600
# How many of the reference's values are tried for each suspect: at first, and at most.
_FEW_GUESSES, _MOST_GUESSES = 4, 32
# How many tensors a trial computes while it waits for one to pair.
_TRIAL_LENGTH = 64
_HANDED_ON = 8
_MOST_EQUALS = 16
_FEW_ELEMENTS = 16


class Guess(NamedTuple):
    """That a tensor of the candidate should have the value of one of the reference's."""

    ours: Tensor
    theirs: Tensor
    #: The reference's value, in the candidate's layout where it has one.
    expected: Value


@dataclass
class Divergence:
    """A wrong tensor, and each model's nodes between it and the last tensors that both have."""

    ours: Tensor
    theirs: Tensor
    expected: Value
    nodes: list[Node]
    #: Empty if the candidate's nodes are a step too many.
    counterparts: list[Node]
    #: The tensors just before and after that change nothing, and so may be part of the same step:
    #: a clip's result, put between the max and the min that stand for it, passes the min.
    before: Sequence[Tensor] = ()
    after: Sequence[Tensor] = ()


class FaultSearch:
    """The search behind the tensors that came out wrong."""

    def __init__(self, matching: Matching, watch: Stop | None) -> None:
        self.matching = matching
        self._reference = matching.reference
        self._watch = watch
        self._trials_left = _MOST_TRIALS

    def behind_outputs(self, wrong: Mapping[Tensor, Tensor]) -> Divergence:
        """The first fault behind these tensors, each of which should be the reference's given."""
        if fault := self._in_place(behind(wrong, self.matching.unpaired)):
            return fault
        lost, their_lost = behind(wrong, self._doubtful), behind(wrong.values(), self._missing)
        ours = self.matching.in_order(wrong)[0]
        last_resort = Guess(ours, wrong[ours], self._reference.value(wrong[ours]))
        return self.narrowed(self._first_proved(lost, their_lost, wrong) or last_resort)

    def behind_failure(self) -> Divergence | None:
        """The fault that made a later node fail, if that node's inputs are wrong."""
        error = self.matching.error
        assert error is not None
        inputs = Site(error.path, error.op).outermost.inputs
        lost = behind(self._doubtful.intersection(inputs), self._doubtful)
        if fault := self._in_place(lost):
            return fault
        guess = self._first_proved(lost, self._missing, {})
        return guess and self.narrowed(guess)

    # What the pairing says of each tensor

    @cached_property
    def _missing(self) -> set[Tensor]:
        """The reference's tensors that the candidate does not have."""
        first = self._reference.first_with_value
        found = set(map(first, self.matching.found))
        return {tensor for tensor in self._reference.sizes if first(tensor) not in found}

    @cached_property
    def _doubtful(self) -> set[Tensor]:
        """The unpaired tensors, and those that would pair even if their node were wrong.

        A wrong transposition has all the right elements, and a step that wrongly changes nothing
        has the value of its input.
        """
        matching, reference = self.matching, self._reference
        doubtful, seen = set(matching.unpaired), set()
        repeats: set[Tensor] = set()
        for ours, theirs in matching.pairs.items():
            node, first = ours.node, reference.first_with_value(theirs)
            if ours not in matching.placed:
                # The reference's nodes that give this value.
                others = [t.node for t in reference.equals(theirs)[:_MOST_EQUALS]]
                is_layout = traits_of(node).layout
                # Adding 0 to a sum gives a sum, so it takes an idle step to stand for an idle one.
                if not is_layout and self._is_idle(ours):
                    equals = set(reference.equals(theirs))
                    others = [other for other in others if not equals.isdisjoint(other.inputs)]
                # Steps may be taken in another order, so the next one is in doubt as well. If that
                # only gives an earlier value again, the doubt goes on.
                is_next = not repeats.isdisjoint(node.inputs)
                is_unlike = not is_layout and all(node.word != other.word for other in others)
                if first in seen and (is_next or is_unlike):
                    repeats.add(ours)
                if ours in repeats or is_next:
                    doubtful.add(ours)
                # So is a tensor that has the right shape, but its elements in another order.
                if ours in matching.rearranged and self._has_shape_of(ours, theirs):
                    doubtful.add(ours)
                if is_layout and not any(self._is_same_node(node, other) for other in others):
                    doubtful.add(ours)
            seen.add(first)
        return doubtful

    def _is_idle(self, ours: Tensor) -> bool:
        """Whether a paired tensor has the value of one of its node's inputs."""
        pairs = self.matching.pairs
        return any(pairs.get(t) in self._reference.equals(pairs[ours]) for t in ours.node.inputs)

    def _has_shape_of(self, ours: Tensor, theirs: Tensor) -> bool:
        return np.shape(self.matching.value(ours)) == np.shape(self._reference.value(theirs))

    def _is_same_node(self, node: Node, other: Node) -> bool:
        return is_same_op(node, other) and self.matching.has_same_inputs(node, other)

    @cached_property
    def _inner_steps(self) -> set[Tensor]:
        """Each side's unshared tensors that only lead up to a float that both have."""
        matching, reference = self.matching, self._reference
        ours = (t for t in matching.pairs.keys() - self._doubtful if matching.precision[t].rtol)
        theirs = (t for t in reference.sizes.keys() - self._missing if reference.precision[t].rtol)
        # A cast or a change of layout can be what makes a tensor pair.
        ends = (t for t in matching.pairs.keys() & self._doubtful if traits_of(t.node).layout)
        unpaired = matching.unpaired - matching.revoked.keys()
        missing = self._missing - {tensor for tensor, _ in matching.revoked.values()}
        ours = (t for t in ours if _confirms_inputs(unpaired, t, matching))
        theirs = (t for t in theirs if _confirms_inputs(missing, t, reference))
        # A gradient that is only rounding pairs whatever came before it.
        ours = (t for t in (*ours, *ends) if not reference.is_residual_gradient(matching.pairs[t]))
        theirs = (t for t in theirs if not reference.is_residual_gradient(t))
        return _leading_to(ours, unpaired, matching) | _leading_to(theirs, missing, reference)

    # The search

    def _in_place(self, lost: set[Tensor]) -> Divergence | None:
        """The first wrong tensor, where the graphs are wired alike around it."""
        matching = self.matching
        ours = next(iter(matching.in_order(lost & matching.unpaired)), None)
        if ours is None or ours not in matching.placed:
            return None
        theirs = matching.placed[ours]
        later = [t for t in made_from(ours) if t in matching.pairs or t in matching.unpaired]
        if not matching.placed.keys() >= set(later):
            return None
        # If the two come together again further on, they may only take another way there.
        onward = (t for each in ahead([ours], matching.unpaired) for t in made_from(each))
        floats = (t for t in onward if t in matching.pairs and matching.precision[t].rtol)
        if any(_confirms_inputs(matching.unpaired, tensor, matching) for tensor in floats):
            return None
        return Divergence(ours, theirs, self._reference.value(theirs), [ours.node], [theirs.node])

    def _first_proved(
        self, lost: set[Tensor], their_lost: set[Tensor], outputs: Mapping[Tensor, Tensor]
    ) -> Guess | None:
        """The first guess that makes some later tensor pair."""

        def pairs_again(guess: Guess, ours: Tensor, value: Value) -> bool:
            if ours in outputs:
                theirs = outputs[ours]
                return self._agrees(Guess(ours, theirs, self._reference.value(theirs)), value)
            array = numbers(value)
            if array is None or ours not in self.matching.unpaired:
                return False
            found = {match.theirs for match in self.matching.matches(ours, array)} & their_lost
            equals = self._reference.equals(guess.theirs)
            return bool(found and found & ahead(equals, their_lost) - set(equals))

        def first_among(tensors: set[Tensor], start: int, stop: int) -> Guess | None:
            for ours in self._suspects(tensors - self._inner_steps)[:_MOST_SUSPECTS]:
                later = self.matching.in_order(ahead([ours], lost))[1 : _TRIAL_LENGTH + 1]
                for guess in islice(self._guesses(ours, pool), start, stop):
                    if self._proves(guess, later, pairs_again, outputs):
                        return guess
            return None

        # A few guesses for each suspect bound the place, and then the rest are tried before it.
        pool = self._by_size(their_lost - self._inner_steps)
        bound = first_among(lost, 0, _FEW_GUESSES)
        earlier = lost if bound is None else behind([bound.ours], lost) - {bound.ours}
        return first_among(earlier, _FEW_GUESSES, _MOST_GUESSES) or bound

    def narrowed(self, end: Guess) -> Divergence:
        """The fault that ends at the first tensor whose right value puts `end` right too."""

        def mends(guess: Guess, ours: Tensor, value: Value) -> bool:
            return ours is end.ours and self._agrees(end, value)

        self._trials_left = _MOST_TRIALS
        end = self._before_copies(end)
        lost = behind([end.ours], self._doubtful)
        their_lost = behind([end.theirs], self._missing)
        # The right value can be one that the candidate has, though not where it is needed.
        entries = (t for tensor in their_lost for t in tensor.node.inputs)
        pool = self._by_size(their_lost | set(map(self._reference.first_with_value, entries)))
        for ours in self._suspects(lost - {end.ours})[-_MOST_SUSPECTS:]:
            later = self.matching.in_order(ahead([ours], lost))[1:]
            for guess in islice(self._guesses(ours, pool), _MOST_GUESSES):
                if self._proves(guess, later, mends, [end.ours]):
                    return self._fault_at(guess)
        return self._fault_at(end)

    def _before_copies(self, end: Guess) -> Guess:
        """Steps back over an identity, and over a node that is the same on both sides."""
        while True:
            node, other = end.ours.node, end.theirs.node
            inputs = list(zip(node.inputs, other.inputs, strict=False))
            if node.word == "identity" and data_inputs(node) and node.inputs[0].node.inputs:
                end = end._replace(ours=node.inputs[0])
                continue
            if not is_same_op(node, other):
                return end
            guesses = (Guess(a, b, self._reference.value(b)) for a, b in inputs)
            wrong = [g for g in guesses if not self._agrees(g, self.matching.value(g.ours))]
            if len(wrong) != 1 or wrong[0].ours not in self.matching.unpaired - self._inner_steps:
                return end
            end = wrong[0]

    def _fault_at(self, guess: Guess) -> Divergence:
        """The stretch of each model that ends at a guess that has been proved."""
        matching, (ours, theirs, expected) = self.matching, guess
        stretch = behind([ours], matching.unpaired - self._inner_steps)
        nodes = _nodes_of(stretch, ours)
        their_stretch = behind([theirs], self._missing - self._inner_steps)
        is_extra = theirs in map(matching.pairs.get, self._entries(ours))
        counterparts = set() if is_extra else _nodes_of(their_stretch, theirs)
        return Divergence(
            ours,
            theirs,
            expected,
            matching.closure.sorted(nodes),
            self._reference.closure.sorted(counterparts),
            matching.in_order(behind(stretch, self._doubtful - matching.unpaired) - stretch),
            self._handed_on(guess),
        )

    def _agrees(self, guess: Guess, value: Value) -> bool:
        """Whether a value is the one that a guess expects."""
        tolerance = self.matching.tolerance(guess.theirs, guess.ours)
        return compare(guess.expected, value, tolerance).excess <= 1

    def _proves(
        self,
        guess: Guess,
        later: Sequence[Tensor],
        is_right: Callable[[Guess, Tensor, Value], bool],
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
                trial = self.matching.replay(nodes, {guess.ours: guess.expected})
                trial.advance(in_turn(on_outputs(judge), self._watch))
        return proved

    def _failing(self) -> list[Node]:
        error = self.matching.error
        return [] if error is None else [Site(error.path, error.op).outermost]

    def _handed_on(self, guess: Guess) -> list[Tensor]:
        """The doubtful tensors after a guess that are just the injected value again."""
        later = self.matching.in_order(ahead([guess.ours], self._doubtful))[1:_HANDED_ON]
        found: list[Tensor] = []

        def note(frame: Frame, tensor: Tensor) -> None:
            is_next = tensor in later and not {guess.ours, *found}.isdisjoint(tensor.node.inputs)
            if is_next and self._agrees(guess, frame.context.backend.to_numpy(frame.value(tensor))):
                found.append(tensor)

        if later and numbers(guess.expected) is not None:
            with suppress(StepperError):
                nodes = [*dict.fromkeys(tensor.node for tensor in later)]
                self.matching.replay(nodes, {guess.ours: guess.expected}).advance(on_outputs(note))
        return found

    # What to try

    def _suspects(self, tensors: set[Tensor]) -> list[Tensor]:
        ordered = self.matching.in_order(tensors)
        return [t for t in ordered if t.node.role is Role.OP and t.node.word != "identity"]

    def _by_size(self, theirs: set[Tensor]) -> dict[int, list[Tensor]]:
        pool: dict[int, list[Tensor]] = {}
        for tensor in self._reference.in_order(theirs & self._reference.sizes.keys()):
            if self._reference.first_with_value(tensor) is tensor:
                pool.setdefault(self._reference.sizes[tensor], []).append(tensor)
        return pool

    def _entries(self, ours: Tensor) -> list[Tensor]:
        """The paired tensors from which this one is computed."""
        matching = self.matching
        inputs = {t for each in behind([ours], matching.unpaired) for t in each.node.inputs}
        return matching.in_order(inputs & matching.pairs.keys())

    def alike(self, ours: Tensor) -> list[Tensor]:
        """The reference's tensors in the same place, or made by the same op of the same inputs."""
        matching, reference = self.matching, self._reference
        inputs = [matching.pairs[t] for t in ours.node.inputs if t in matching.pairs]
        siblings = (
            sibling
            for theirs in inputs
            for equal in reference.equals(theirs)[:_MOST_EQUALS]
            for sibling in made_from(equal)
            if (sibling.node.word, sibling.slot) == (ours.node.word, ours.slot)
        )
        # A node that changes nothing, such as adding a zero bias, has no value of its own to miss.
        fitting = (
            t
            for t in siblings
            if t in self._missing or not set(reference.equals(t)).isdisjoint(t.node.inputs)
        )
        placed = [matching.placed[ours]] if ours in matching.placed else []
        return [*dict.fromkeys([*placed, *islice(fitting, _MOST_GUESSES)])]

    def _guesses(self, ours: Tensor, pool: Mapping[int, list[Tensor]]) -> Iterator[Guess]:
        """The reference's values that a tensor might be meant to have, the likeliest first."""
        matching, reference = self.matching, self._reference
        actual = matching.array(ours)
        if actual is None:
            return
        is_layout = traits_of(ours.node).layout
        others = pool.get(actual.size, [])[:_MOST_GUESSES]
        if ours in matching.pairs and not is_layout:
            others = [matching.pairs[ours], *(t for t in others if not traits_of(t.node).layout)]
        elif ours in matching.pairs:
            # It has the right elements, so only their order can be wrong.
            same = reference.equals(matching.pairs[ours])
            moves = {t for tensors in pool.values() for t in tensors if traits_of(t.node).layout}
            others = [*reference.in_order(ahead(same, moves) & moves), same[0]]
        else:
            # The nodes may be too many, in which case their own input is the right value.
            others = [*(matching.pairs[t] for t in self._entries(ours)[-4:]), *others]
        alike = self._ranked(ours, actual, self.alike(ours))
        for theirs in dict.fromkeys([*alike, *self._ranked(ours, actual, others)]):
            if (value := reference.array(theirs)) is None or not _can_hold(actual, value):
                continue
            options = sorted(layouts(value, actual.shape), key=lambda o: distance(o, actual))
            if value.shape == actual.shape and not is_layout:
                # Another layout of the same shape has to be much nearer to be believed.
                is_turned = 2 * distance(options[0], actual) < distance(value, actual)
                options = [options[0], value] if is_turned else [value]
            options = options[: 6 if is_layout else 2]
            if value.shape != actual.shape and theirs.node.word == ours.node.word:
                # The shape may be the fault.
                options.insert(0, value)
            guesses = (Guess(ours, theirs, option) for option in options)
            yield from (guess for guess in guesses if not self._agrees(guess, actual))

    def _ranked(self, ours: Tensor, actual: Array, others: list[Tensor]) -> list[Tensor]:
        """First a namesake, the nearest in value, the first with the same op, and the first."""
        gaps = {
            theirs: distance(closest_layout(value, actual), actual)
            for theirs in others
            if not is_weight(theirs) and (value := self._reference.array(theirs)) is not None
        }
        namesakes = [t for t in gaps if t.name == ours.name]
        same_op = [t for t in gaps if t.node.word == ours.node.word and t in self._missing]
        nearest = sorted(gaps, key=gaps.__getitem__)
        first = [t for t in gaps if t in self._missing]
        return [*dict.fromkeys([*namesakes, *nearest[:1], *same_op[:1], *first[:1], *others])]


def _leading_to(ends: Iterable[Tensor], unshared: set[Tensor], side: Side) -> set[Tensor]:
    """The unshared tensors behind these. A gradient speaks only for the backward pass."""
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
    """Whether a tensor could have this value. Fractions put in a mask would all just be true."""
    with np.errstate(all="ignore"):
        return is_float(actual.dtype) or bool((value.astype(actual.dtype) == value).all())


def _nodes_of(stretch: set[Tensor], end: Tensor) -> set[Node]:
    return {t.node for t in stretch if t is end or t.node.role is not Role.PLACEHOLDER}
