"""Matches the inputs and variables of two calls, and finds those that begin with other values.

A refactor renames them, reorders them, transposes them and joins several into one. So values say
more than names, and gradients tell apart those that began alike, as biases of 0 do.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import TensorView, distance, numbers, shape_of, window_at
from stepper.analysis.diff.match import Match
from stepper.analysis.diff.sides import Side, made_from, with_feeds
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.tolerance import Tolerance, compare, compare_arrays, scale_of
from stepper.closure import Closure, reach
from stepper.engine.backend import Backend
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.session import value_for
from stepper.graph import Node, Role, Tensor, Value
from stepper.sources import is_users
from stepper.training import Parameter, Training
from stepper.values.dtypes import Array, widened

#: The keys of a variable's own value and of its gradient, beside those of its optimizer's state.
OWN, GRADIENT = "", "grad"
# A view is computed after all the nodes of any graph.
_ranks = count(1 << 40)
# So many elements are compared first, which rules out most pairs at little cost.
_FIRST_ELEMENTS = 8
_TRANSPOSED = (1, 0)


@dataclass
class StateValues:
    """A value that outlives a call, such as a weight: its tensors before and after the call.

    `start` is None if the call creates it, and `end` is None if the call leaves it as it was.
    """

    name: str = ""
    start: Tensor | None = None
    end: Tensor | None = None


class RecordedSide(Side):
    """A recorded call or a training step, with its inputs, variables and results sorted out."""

    def __init__(self, call: Run) -> None:
        super().__init__(call, muted=True)
        self.graph = graph = call.closure.graph
        training = graph.training or Training()
        #: The scalars that a backward pass starts from, one for each micro-batch.
        self.losses = training.losses
        #: Each input and variable in the order of use, with what the call does to it.
        self.parameters = _parameters_of(self.closure, training)
        #: For each of those, its value, its gradient and each slot of its optimizer's state.
        self.kept = {tensor: _states_of(each) for tensor, each in self.parameters.items()}
        ends = {kept.end for kinds in self.kept.values() for kept in kinds.values()}
        #: The outputs, except the new values that a pure function returns in place of updating.
        self.outputs = [t for t in graph.outputs if graph.is_recording or t not in ends]
        named = {*outputs_of(call), *graph.output_aliases.values(), *ends}
        # What a loss scaler has scaled says nothing beside a run that has none.
        scaled = reach(filter(None, [training.loss_scale]), made_from)
        #: The losses, what the program's own code read, and the unnamed tensors that it wrote to.
        self.others = [
            tensor
            for tensor in graph.targets
            if isinstance(tensor, Tensor)
            and not (tensor in named or tensor in scaled or _is_read_only_by_a_library(tensor))
        ]

    def advance(self, watch: Stop | None) -> None:
        """Run to the end. The backward pass's values are freed as it goes, except for results."""

        def release(frame: Frame, node: Node) -> None:
            for tensor in self.backward.intersection(node.inputs):
                if self.closure.last_user.get(tensor) is node and tensor not in frame.given:
                    frame.handles.drop(tensor)

        self.run.advance(in_turn(release, watch))

    def with_values(self, values: Mapping[Tensor, Value]) -> RecordedSide:
        """The same call, run again with these stored values in place of its own."""
        other = RecordedSide(with_feeds(self.call, values))
        other.advance(None)
        return other

    def is_input(self, tensor: Tensor) -> bool:
        """Whether a starting value is data, as against a weight, a gradient or optimizer state."""
        parameter = self.parameters.get(tensor)
        if parameter is None or tensor.node.role is not Role.PLACEHOLDER:
            return False
        return self.graph.is_recording or parameter.new_value is None

    @cached_property
    def gradient_scales(self) -> dict[str, float]:
        """For each module, the size of its largest gradient."""
        scales: dict[str, float] = defaultdict(float)
        for owner, parameter in self.parameters.items():
            if (end := parameter.gradient) and (array := self.array(end)) is not None:
                scales[owner.node.module] = max(scales[owner.node.module], scale_of(array))
        return scales


def _parameters_of(closure: Closure, training: Training) -> dict[Tensor, Parameter]:
    """The call's parameters and, in the same form, its other inputs and variables."""
    known = {parameter.value: parameter for parameter in training.parameters}
    attached = {each.old_gradient for each in known.values()}
    attached |= {slot.value for each in known.values() for slot in each.state.values()}
    updates = (node for node in closure.stateful if node.updates_a_variable)
    new_values = {node.inputs[0]: node.inputs[1] for node in updates}
    starts = (n.outputs[0] for n in closure.order if n.role in (Role.PLACEHOLDER, Role.VARIABLE))
    return {t: known.get(t) or Parameter(t, new_values.get(t)) for t in starts if t not in attached}


def _states_of(parameter: Parameter) -> dict[str, StateValues]:
    name = parameter.value.name
    states = {OWN: StateValues(name, parameter.value, parameter.new_value)}
    if parameter.gradient or parameter.old_gradient:
        states[GRADIENT] = StateValues(f"{name}.grad", parameter.old_gradient, parameter.gradient)
    for key, slot in parameter.state.items():
        states[key] = StateValues(f"{name}.{key}", slot.value, slot.new_value)
    return states


def was_read(tensor: Tensor) -> bool:
    """Whether the program's Python code took a tensor's value, as `loss.item()` does."""
    return any(node.op_kind == "read" for node in tensor.consumers)


def _is_read_only_by_a_library(tensor: Tensor) -> bool:
    """Whether only a library read a result, as an optimizer does its count of steps."""
    lines = [node.trace[-1] for node in tensor.consumers if node.op_kind == "read" and node.trace]
    return bool(lines) and not any(is_users(line.file) for line in lines)


def view_as_tensor(view: TensorView, tensor: Tensor, backend: Backend) -> Tensor:
    """A new tensor that holds a view of another. No graph has it, but a run can fetch it."""

    def compute(value: Value) -> tuple[Value]:
        if view.is_identity:
            return (value,)
        return (backend.from_numpy(view.of(backend.to_numpy(value)), viewed, value),)

    name, op = view.label(tensor.name), "identity" if view.is_identity else "view"
    node, made = Node(name, op, [tensor], compute, rank=next(_ranks)), tensor.node
    node.trace, node.module, node.forward = made.trace, made.module, made.forward
    viewed = replace(tensor, name=name, node=node, slot=0, shape=None, consumers=[])
    node.outputs = [viewed]
    return viewed


class StatePair(NamedTuple):
    """The value, the gradient or one optimizer slot of two matched variables."""

    owners: Match
    kind: str
    ours: StateValues
    theirs: StateValues

    @property
    def ends(self) -> Match | None:
        """The new values, if both sides compute one."""
        ours, theirs = self.ours.end, self.theirs.end
        return None if ours is None or theirs is None else self.owners.carried_to(ours, theirs)


class VariableMatches:
    """The matches between two calls' inputs and variables, and which of them differ."""

    def __init__(
        self, reference: RecordedSide, candidate: RecordedSide, known: Iterable[Match] = ()
    ) -> None:
        """The `known` matches are taken as they are."""
        self.reference, self.candidate = reference, candidate
        self.matches = [*known]
        self._weights = {t for s in (reference, candidate) for t in s.kept if not s.is_input(t)}
        self._ours, self._theirs = dict.fromkeys(candidate.kept), dict.fromkeys(reference.kept)
        for match in self.matches:
            self._ours.pop(match.ours, None)
            self._theirs.pop(match.theirs, None)
        self._match_all()
        #: The starting values that differ, and those that are equal but for rounding.
        self.differing: list[Match] = []
        self.rounded: list[Match] = []
        #: Gradients and optimizer state that only one side began with.
        self.one_sided: list[Tensor] = []
        for match, _, ours, theirs in self.kept():
            if ours.start and theirs.start:
                self._compare_start(match.carried_to(ours.start, theirs.start))
            elif (ours.end and theirs.end) and (start := ours.start or theirs.start):
                array = (candidate if ours.start else reference).array(start)
                self.one_sided += [start] if array is None or array.astype(bool).any() else []

    def kept(self) -> Iterator[StatePair]:
        """For each two matched variables, their value, gradient and optimizer slots."""
        for match in self.matches:
            ours, theirs = self.candidate.kept[match.ours], self.reference.kept[match.theirs]
            for kind in theirs | ours:
                yield StatePair(
                    match, kind, ours.get(kind, StateValues()), theirs.get(kind, StateValues())
                )

    def unmatched_results(self) -> list[str]:
        """The names of the gradients and updates of variables that only one side has."""
        sides = (self.reference, self._theirs), (self.candidate, self._ours)
        kept = (k for side, owners in sides for owner in owners for k in side.kept[owner].values())
        return [each.name for each in kept if each.end]

    def feeds(self, matches: Iterable[Match]) -> dict[Tensor, Value]:
        """Feeds that give the candidate the reference's values for these matches."""
        arrays: dict[Tensor, Array] = {}
        for match in matches:
            own, value = self.candidate.array(match.ours), self.reference.array(match.theirs)
            if own is not None and value is not None:
                part = match.our_view.of(arrays.setdefault(match.ours, own.copy()))
                if part.shape == (value := match.their_view.of(value)).shape:
                    part[...] = value
        backend, stored = self.candidate.backend, self.candidate.stored
        return {t: value_for(backend, "feed", array, t, stored(t)) for t, array in arrays.items()}

    def values(self, match: Match) -> tuple[Value, Value]:
        """The reference's value and the candidate's, in the match's views."""
        theirs, ours = self.reference.value(match.theirs), self.candidate.value(match.ours)
        return match.their_view.of(theirs), match.our_view.of(ours)

    def gap(self, match: Match) -> tuple[float, float]:
        """The norm of the difference between two values, and that of the reference's."""
        theirs, ours = map(numbers, self.values(match))
        if theirs is None or ours is None or theirs.shape != ours.shape:
            return math.inf, 0.0
        with np.errstate(all="ignore"):
            theirs, ours = (np.nan_to_num(widened(each)) * 1.0 for each in (theirs, ours))
            return float(np.linalg.norm(ours - theirs)), float(np.linalg.norm(theirs))

    def _compare_start(self, match: Match) -> None:
        values = self.values(match)
        excess = compare(*values, _storage_tolerance(values)).excess
        if excess > 1:
            self.differing.append(match)
        elif excess:
            self.rounded.append(match)

    # Matching

    def _match_all(self) -> None:
        def weights(tensors: Iterable[Tensor]) -> dict[str, object]:
            return {t.name: t.shape for t in tensors if t in self._weights}

        if weights(self._ours) == weights(self._theirs):
            self._match_by_name(weights(self._ours))
        self._match_by_value()
        self.matches += self._match_joined(self._ours, self._theirs, swapped=False)
        self.matches += self._match_joined(self._theirs, self._ours, swapped=True)
        self._match_by_name([tensor.name for tensor in self._ours])
        for are_weights in (False, True):
            ours, theirs = (
                [t for t in s if (t in self._weights) == are_weights]
                for s in (self._ours, self._theirs)
            )
            if [*map(_shape_and_kind, ours)] == [*map(_shape_and_kind, theirs)]:
                for match in map(Match, ours, theirs):
                    self._add(match)
        position = self.candidate.closure.position
        self.matches.sort(key=lambda match: position[match.ours.node])

    def _add(self, match: Match) -> None:
        self.matches.append(match)
        del self._ours[match.ours], self._theirs[match.theirs]

    def _match_by_name(self, names: Iterable[str]) -> None:
        ours, theirs = ({t.name: t for t in side} for side in (self._ours, self._theirs))
        for name in names:
            if name in theirs and ours[name].shape == theirs[name].shape:
                self._add(Match(ours[name], theirs[name]))
            elif name in theirs and self._weights.isdisjoint([ours[name], theirs[name]]):
                # An input in another shape is no match for any other input either.
                del self._ours[ours[name]], self._theirs[theirs[name]]

    def _match_by_value(self) -> None:
        by_size: dict[int, list[Tensor]] = {}
        for tensor in self._theirs:
            by_size.setdefault(math.prod(shape_of(tensor)), []).append(tensor)
        matches: list[Match] = []
        for ours in self._ours:
            for theirs in by_size.get(math.prod(shape := shape_of(ours)), ()):
                other = shape_of(theirs)
                views = (
                    [TensorView()]
                    if other == shape
                    else [TensorView(shape=shape)] * (ours in self._weights)
                )
                views += [TensorView(axes=_TRANSPOSED)] * (len(shape) == 2 and other == shape[::-1])
                options = (Match(ours, theirs, their_view=view) for view in views)
                matches += [*filter(self._are_equal, options)][:1]
        for match in self._likeliest_first(matches):
            if match.ours in self._ours and match.theirs in self._theirs:
                self._add(match)

    def _match_joined(
        self, wholes: dict[Tensor, None], parts: dict[Tensor, None], *, swapped: bool
    ) -> list[Match]:
        """Matches for the variables that are several of the other side's, joined along one axis."""
        options = (
            Match(whole, part, view)
            for whole in filter(self._weights.__contains__, wholes)
            for part in filter(self._weights.__contains__, parts)
            for view in _blocks(shape_of(whole), shape_of(part))
        )
        matches = [*filter(self._are_equal, (o.swapped() if swapped else o for o in options))]
        found: dict[Tensor, dict[str, Match]] = {}
        taken = set()
        for match in self._likeliest_first(matches):
            whole, part, view, _ = match.swapped() if swapped else match
            if part not in taken and view.label("") not in found.setdefault(whole, {}):
                found[whole][view.label("")] = match
                taken.add(part)
        complete: list[Match] = []
        for whole, blocks in found.items():
            pieces = [match.ours if swapped else match.theirs for match in blocks.values()]
            if sum(math.prod(shape_of(piece)) for piece in pieces) == math.prod(shape_of(whole)):
                complete += blocks.values()
                del wholes[whole]
                for piece in pieces:
                    del parts[piece]
        return complete

    def _are_equal(self, match: Match) -> bool:
        expected, actual = values = self.values(match)
        if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
            return False
        tolerance = _storage_tolerance(values)
        heads = expected.flat[:_FIRST_ELEMENTS], actual.flat[:_FIRST_ELEMENTS]
        return all(compare_arrays(a, b, tolerance).excess <= 1 for a, b in (heads, values))

    def _likeliest_first(self, matches: list[Match]) -> list[Match]:
        def doubt(match: Match) -> tuple[float, bool]:
            ours = self.candidate.parameters[match.ours].gradient
            theirs = self.reference.parameters[match.theirs].gradient
            is_renamed = match.ours.name != match.theirs.name
            if ours is None or theirs is None:
                return float(ours is not theirs), is_renamed
            expected, actual = self.values(match.carried_to(ours, theirs))
            gap = distance(expected, actual) if isinstance(expected, np.ndarray) else 1.0
            # Gradients that are far apart say nothing, and the order of use is the better guide.
            return (round(gap, 2) if gap < 0.25 else 1.0), is_renamed

        return sorted(matches, key=doubt)


def _storage_tolerance(values: tuple[Value, Value]) -> Tolerance:
    """What storing a value in the narrower of two dtypes can change."""
    rtol, atol = Tolerance.of(values)
    return Tolerance(rtol / 10, atol / 10 if rtol > 1e-3 else 0.0)


def _shape_and_kind(tensor: Tensor) -> tuple[object, bool]:
    return tensor.shape, tensor.dtype is not None and tensor.dtype.kind in "iub"


def _blocks(whole: tuple[int, ...], part: tuple[int, ...]) -> Iterator[TensorView]:
    """The places where a part can lie in a whole that is joined from it and others."""
    for is_transposed in (False, True)[: 1 + (len(part) == 2)]:
        shape = part[::-1] if is_transposed else part
        axes = [axis for axis, (a, b) in enumerate(zip(shape, whole, strict=False)) if a != b]
        if len(shape) == len(whole) and len(axes) == 1 and shape[axes[0]]:
            size, total = shape[axes[0]], whole[axes[0]]
            # Keys and values may be narrower than the queries before them.
            offsets = {*range(0, total - size + 1, size), *range(total - size, -1, -size)}
            for offset in sorted(offsets) if len(offsets) <= 64 else ():
                corner = [offset * (axis == axes[0]) for axis in range(len(whole))]
                yield TensorView(window_at(corner, shape), _TRANSPOSED if is_transposed else None)
