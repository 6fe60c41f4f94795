"""Cuts the quantised model into segments, each of which ends in a tensor that the reference has.

A tensor matches one of the reference's if rounding explains their difference. It then takes the
reference's value, so each segment runs on the reference's own inputs. A faulty segment's result
matches nothing by value, so `with_faults_matched` guesses its match and tests the guess.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import TensorView, views, with_masks_of
from stepper.analysis.diff.match import Match
from stepper.analysis.diff.sides import Reference, Side, is_weight, made_from, stand_in
from stepper.analysis.diff.signatures import pair_inputs
from stepper.analysis.quantisation.codes import Codes, QuantGrid
from stepper.analysis.quantisation.noise import NudgedRuns, powers
from stepper.analysis.quantisation.segments import (
    Segment,
    as_ours,
    as_theirs,
    following,
    nodes_between,
    recomputed,
)
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import OpError, StepperError
from stepper.graph import Node, Tensor
from stepper.values.dtypes import Array, is_float

# A grid that starts at 0 does the work of these, which quantisers then leave out.
_CLAMPS = ("relu", "clip")
# Ops that no exporter splits into several.
_SINGLE_OPS = frozenset(("add", "conv", "matmul", "mul", "sigmoid", "sub", "tanh", *_CLAMPS))
_MOST_OPTIONS = 24
_LONGEST_SEGMENT = 300
_SAMPLE = 2048
# With more noise than this, a tensor is known only by its name or its op.
_LEAST_DB = 6.0
# A few elements say little about the size of their noise, so they get this many times the room.
_FEW_ELEMENTS, _ROOM_FOR_FEW = 64, 9
_MOST_TRIALS = 24
# How many guesses are tried that a name or an op suggests, and how many in one long segment.
_MOST_IN_PLACE, _MOST_IN_A_SEGMENT = 3, 6
_OPTIONS_EACH = 3


class ValuedMatch(NamedTuple):
    """A possible match for the end of a segment, with the value that the reference expects."""

    match: Match
    #: Its value on the inputs that the segment had, in the candidate's layout.
    expected: Array
    #: Whether the two have the same name, or come from the same op on the same inputs.
    is_in_place: bool
    is_reshaped: bool = False


class PossibleMatch(NamedTuple):
    """A `ValuedMatch` without its value, which would hold memory for the rest of the run."""

    match: Match
    is_in_place: bool


class Segments(Side):
    """The candidate's run on the reference's values, with the segments that it falls into."""

    def __init__(
        self,
        reference: Reference,
        candidate: Run,
        codes: Codes,
        outputs: Mapping[Tensor, Tensor],
        guesses: Mapping[Tensor, Match],
        may_match: Callable[[Tensor, Tensor], bool],
    ) -> None:
        """The `outputs`, and the tensors in `guesses`, are matched whatever their values are.

        `may_match` takes one of the candidate's tensors and one of the reference's.
        """
        super().__init__(candidate, muted=True)
        self.reference, self.codes, self.outputs, self.guesses = reference, codes, outputs, guesses
        self.may_match = may_match
        self.matches: dict[Tensor, Match] = {}
        #: The segment that ends in each matched tensor, in order. An input has none.
        self.ending_in: dict[Tensor, Segment] = {}
        #: The possible matches of a tensor that has none, or not the one of its own name.
        self.doubtful: dict[Tensor, list[PossibleMatch]] = {}
        self._found: set[Tensor] = set()
        self._nudged = NudgedRuns(candidate, codes)
        # Tensors that lost values beyond their grid's range, which nudging does not measure.
        self._clipped: set[Tensor] = set()

    def advance(self, watch: Stop | None) -> Segments:
        """Run to the end, and match each tensor as it is computed."""
        graphs = self.reference.closure.graph, self.closure.graph
        for ours, theirs in pair_inputs(*graphs).items():
            is_used = ours in self.closure.tensors and theirs in self.reference.sizes
            if is_used and self.array(ours) is not None:
                self.matches[ours] = Match(ours, theirs)
        # An injected tensor's node is skipped, so it would never come up.
        for tensor in self.in_order(self.run.root.overrides.keys() & self.closure.tensors):
            self._match(tensor)
        self.run.advance(in_turn(self.precision.note, self._after, watch))
        del self._nudged
        return self

    def with_guess(self, match: Match) -> Segments:
        """A new run, yet to begin, in which this match is taken whatever the values say."""
        guesses = {**self.guesses, match.ours: match}
        return Segments(
            self.reference, self.call, self.codes, self.outputs, guesses, self.may_match
        )

    def real(self, tensor: Tensor) -> Array:
        """The real values of a matched tensor, which are decoded if it holds codes."""
        return np.asarray(self.codes.real_value(self.run.root, tensor))

    def grid_of(self, tensor: Tensor) -> QuantGrid | None:
        """The grid of a tensor that holds codes."""
        return self.codes.grid_of(self.run.root, tensor)

    def reference_value(self, tensor: Tensor) -> Array:
        """The reference's value for a matched tensor, in the candidate's layout."""
        return self._value_of(self.matches[tensor])

    def rounded_inputs(self, segment: Segment) -> dict[Tensor, Array]:
        """The real values of those inputs of a segment that are quantised, before it or in it."""
        inner = {op.rounds for node in segment.nodes if (op := self.codes.ops.get(node))}
        coded = {t: self.real(t) for t in segment.inputs if t in self.codes.written}
        floats = {t: self.real(t) for t in segment.inputs if t in inner}
        return coded | {t: QuantGrid.spanning(array).rounded(array) for t, array in floats.items()}

    def as_reference(self, match: Match, inputs: Mapping[Tensor, Array]) -> Array:
        """The value of `match.theirs` if the reference had these values of matched tensors."""
        reference, matches = self.reference, self.matches
        values = {matches[t].theirs: as_theirs(reference, matches[t], v) for t, v in inputs.items()}
        return as_ours(reference, match, recomputed(reference, match.theirs, values))

    def their_nodes(self, segment: Segment, end: Tensor | None = None) -> list[Node]:
        """The reference's nodes that a segment stands for, if possible without the reshapes."""
        starts = [self.matches[tensor].theirs for tensor in segment.inputs]
        end = end or self.matches[segment.end].theirs
        nodes = nodes_between(self.reference, starts, end) or [end.node]
        return [node for node in nodes if not traits_of(node).layout] or nodes

    def is_decomposed(self, segment: Segment, end: Tensor | None = None) -> bool:
        """Whether a segment may be the parts of an op that the reference has in one node."""
        first, *later = self.their_nodes(segment, end)
        is_input = any(self.matches[tensor].theirs.node is first for tensor in segment.inputs)
        is_split = (
            len(segment.compute_nodes) > 1 and first.op_kind not in _SINGLE_OPS and not is_input
        )
        return is_split and all(node.op_kind in _CLAMPS for node in later)

    def _after(self, frame: Frame, node: Node) -> None:
        if not frame.path:
            self._nudged.advance(node)
            for tensor in node.outputs:
                self._match(tensor)

    def _match(self, ours: Tensor) -> None:
        codes, frame = self.codes, self.run.root
        is_output = ours in self.outputs
        is_passed_over = ours in codes.static or ours in codes.unreadable
        if ours in self.matches or (is_passed_over and not is_output):
            return
        actual, segment = codes.real(frame, ours), self._segment_to(ours)
        if actual is None or segment is None or not (is_output or actual.size):
            return
        options = self._options(segment, actual)
        if options and self._is_accepted(segment, options[0], actual):
            self._take(segment, options[0], actual)
            same_named = [o for o in options if self._has_same_name(segment, o.match.theirs)]
            if same_named and powers(same_named[0].expected, actual).db < _LEAST_DB:
                self.doubtful[ours] = _as_guesses(o for o in same_named if o is not options[0])
            return
        self.doubtful[ours] = _as_guesses(o for o in options if not self._lacks_bias(segment, o))
        if (grid := self.grid_of(ours)) is not None and _reaches_bounds(grid, actual):
            self._clipped.add(ours)

    def _segment_to(self, end: Tensor) -> Segment | None:
        """The nodes from the last matched tensors up to this one, unless they are too many."""
        nodes, inputs = [end.node], dict[Tensor, None]()
        seen = set(nodes)
        for node in nodes:
            if len(nodes) > _LONGEST_SEGMENT and end not in self.outputs:
                return None
            is_run = node in self.run.root.done
            for tensor in self.closure.inputs_of(node) if is_run else ():
                if tensor in self.matches:
                    inputs[tensor] = None
                elif tensor not in self.codes.static and tensor.node not in seen:
                    seen.add(tensor.node)
                    nodes.append(tensor.node)
        return Segment(end, self.closure.sorted(nodes), self.in_order(inputs)[::-1], self.codes)

    # Proposing matches

    def _options(self, segment: Segment, actual: Array) -> list[ValuedMatch]:
        """The reference's tensors that a segment may end in, the nearest in value first."""
        ranked = sorted(
            self._proposals(segment, actual), key=lambda each: self._doubt(segment, each, actual)
        )
        if not (inputs := self.rounded_inputs(segment)):
            return ranked
        likeliest = [*ranked[:2], *[each for each in ranked[2:] if each.is_in_place][:3]]
        redone = {option.match: option for option in ranked}
        for option in likeliest:
            # A tensor that the segment does not lead to may not take its inputs at all.
            with suppress(StepperError):
                expected = self.as_reference(option.match, inputs)
                redone[option.match] = option._replace(expected=expected)
        return sorted(redone.values(), key=lambda each: self._doubt(segment, each, actual))

    def _proposals(self, segment: Segment, actual: Array) -> Iterator[ValuedMatch]:
        """Each nearby tensor of the reference, in the layout that is nearest to `actual`."""
        ours = segment.end
        if (guess := self.guesses.get(ours)) is not None:
            yield ValuedMatch(guess, self._value_of(guess), True)
            return
        is_output = ours in self.outputs
        for theirs in self._nearby(segment, actual.size):
            array = self.reference.array(theirs)
            if array is None or not (is_output or is_float(array.dtype) == is_float(actual.dtype)):
                continue
            if is_output:
                view = TensorView()
            elif segment.is_conversion:
                # It has the layout of its input.
                view = self.matches[segment.inputs[0]].their_view
                view = view if view.axes else next(views(array.shape, actual.shape))
            else:
                view = _best_view(array, actual)
            is_in_place = is_output or segment.is_conversion or self._is_in_place(segment, theirs)
            match = Match(ours, theirs, their_view=view)
            yield ValuedMatch(match, view.of(array), is_in_place, array.shape != actual.shape)

    def _value_of(self, match: Match) -> Array:
        return np.asarray(match.their_view.of(np.asarray(self.reference.value(match.theirs))))

    def _nearby(self, segment: Segment, size: int) -> list[Tensor]:
        """The reference's tensors of this size with the segment's name, or after its inputs."""
        reference, starts = self.reference, [self.matches[t].theirs for t in segment.inputs]
        if segment.end in self.outputs:
            return [self.outputs[segment.end]]
        if segment.is_conversion:
            clamps = (t for t in made_from(starts[0]) if t.node.op_kind in _CLAMPS)
            is_coded = segment.end in self.codes.written and len(starts[0].consumers) == 1
            return [starts[0], *(t for t in clamps if is_coded and t in reference.sizes)]
        graph = reference.closure.graph
        same_name = graph.nodes.get(self.codes.float_name(segment.core))
        named = [graph.tensors.get(segment.end.name), *(same_name.outputs if same_name else ())]
        nearby = [t for t in named if t is not None and reference.sizes.get(t) == size]
        nearby += following(reference, starts, size, _MOST_OPTIONS)
        if not any(is_float(self.real(tensor).dtype) for tensor in segment.inputs):
            unfound = (t for t, n in reference.sizes.items() if n == size and t not in self._found)
            nearby += islice(unfound, _MOST_OPTIONS)
        return [t for t in dict.fromkeys(nearby) if self.may_match(segment.end, t)]

    def _has_same_name(self, segment: Segment, theirs: Tensor) -> bool:
        is_cores = theirs.node.name == self.codes.float_name(segment.core)
        is_cores &= theirs.slot == segment.end.slot
        return theirs.name == segment.end.name or (is_cores and segment.core is segment.end.node)

    def _is_in_place(self, segment: Segment, theirs: Tensor) -> bool:
        """Whether a tensor has the segment's name, or is of the same op on the same inputs."""
        if self._has_same_name(segment, theirs):
            return True
        is_first = segment.core is segment.compute_nodes[0] and theirs not in self._found
        if not is_first or theirs.node.op_kind != self.codes.op_kind(segment.core):
            return False
        equals = (self.reference.equals(self.matches[tensor].theirs) for tensor in segment.inputs)
        return all(any(t in theirs.node.inputs for t in each) for each in equals)

    def _doubt(
        self, segment: Segment, option: ValuedMatch, actual: Array
    ) -> tuple[float, bool, bool]:
        """A sort key that puts the nearest value first. A like name or op breaks a near tie."""
        if segment.is_conversion:
            # However much is clipped at the top, the other end tells whether there was a ReLU.
            return powers(option.expected, actual).noise, False, False
        ratio = _sampled(option.expected, actual)
        return (
            ratio * (0.9 if option.is_in_place else 1),
            not option.is_in_place,
            option.is_reshaped,
        )

    # Accepting one

    def _is_accepted(self, segment: Segment, option: ValuedMatch, actual: Array) -> bool:
        """Whether to take a match. It also sets whether rounding explains the segment's error."""
        ours, grid = segment.end, self.grid_of(segment.end)
        expected = option.expected
        measured = error = powers(expected, actual)
        allowed = self._nudged.spread(ours, actual) if segment.rounds else 0.0
        allowed *= _ROOM_FOR_FEW if actual.size < _FEW_ELEMENTS else 1
        if grid is not None and expected.shape == actual.shape:
            # Clipped, a segment's own input can look much like its result.
            is_input = any(self.matches[t].theirs is option.match.theirs for t in segment.inputs)
            if option.is_in_place or not is_input:
                error = powers(grid.clipped(expected), actual)
            allowed += grid.step_power(actual)
        rtol, atol = max(self.reference.precision[option.match.theirs], self.precision[ours])
        atol = self.reference.fitted(self.precision[ours], option.match.theirs).atol
        allowed += rtol**2 * measured.signal + atol**2 * actual.size
        is_near = measured.db >= _LEAST_DB
        segment.is_explained = error.noise <= allowed or (
            is_near and self._is_unmeasured(segment, option)
        )

        if ours in self.outputs or ours in self.guesses or segment.is_conversion:
            return True
        if self._lacks_bias(segment, option):
            return False
        if segment.is_explained:
            return is_near or option.is_in_place
        # Integer kernels overflow on some processors, in every layer alike.
        return is_near and segment.takes_codes and bool(segment.weights) and option.is_in_place

    def _is_unmeasured(self, segment: Segment, option: ValuedMatch) -> bool:
        """Whether a segment has noise that `NudgedRuns` misses: in a body, or from clipping."""
        if not self.codes.rounding_within.isdisjoint(segment.nodes):
            return True
        # Clipping is seen where it happens, unless that is within one op of the reference's.
        clips = any(not self._clipped.isdisjoint(node.outputs) for node in segment.nodes)
        return clips and self.is_decomposed(segment, option.match.theirs)

    def _lacks_bias(self, segment: Segment, option: ValuedMatch) -> bool:
        """Whether the candidate has yet to add a bias that the reference's op includes."""
        return (
            segment.rounds
            and option.match.theirs.node.op_kind in ("conv", "gemm", "linear", "batch_norm")
            and _is_biased_next(segment.end, self.codes)
            and not any(
                node.op_kind == "add" and any(map(is_weight, node.inputs))
                for node in option.match.theirs.consumers
            )
        )

    def _take(self, segment: Segment, option: ValuedMatch, actual: Array) -> None:
        """Record a match, and give the candidate's tensor the reference's value."""
        ours, frame = segment.end, self.run.root
        self.matches[ours], self.ending_in[ours] = option.match, segment
        self._found.add(option.match.theirs)
        right = self.reference_value(ours)
        if right.shape == actual.shape and ours not in frame.given:
            grid = self.grid_of(ours)
            right = with_masks_of(actual, right) if grid is None else grid.encode(right)
            frame.substitute(ours.node, ours.slot, stand_in(frame, ours, right))
            self._nudged.share({ours: frame.value(ours)})


def _as_guesses(options: Iterable[ValuedMatch]) -> list[PossibleMatch]:
    return [PossibleMatch(option.match, option.is_in_place) for option in options]


def _sampled(expected: Array, actual: Array) -> float:
    """From 0 for equal arrays to 1 for unrelated ones, by a sample of their elements."""
    if expected.shape != actual.shape:
        return 1.0
    stride = actual.size // _SAMPLE | 1
    return min(powers(actual.flat[::stride], expected.flat[::stride]).ratio, 1.0)


def _best_view(array: Array, actual: Array) -> TensorView:
    """The plainest layout, unless another is far nearer. Mere noise is as near to any."""
    options = [*views(array.shape, actual.shape)]
    if len(options) == 1:
        return options[0]
    distances = [_sampled(view.of(array), actual) for view in options]
    best = int(np.argmin(distances))
    return options[best if 2 * distances[best] < distances[0] else 0]


def _reaches_bounds(grid: QuantGrid, values: Array) -> bool:
    return any(((values == bound) & (values != 0)).any() for bound in grid.bounds)


def _is_biased_next(tensor: Tensor, codes: Codes) -> bool:
    """Whether a weight is added to a tensor next, conversions and layouts aside."""
    while len(tensor.consumers) == 1 and (node := tensor.consumers[0]).outputs:
        if not (codes.is_conversion(node) or traits_of(node).layout):
            others = (t for t in node.inputs if t is not tensor)
            return codes.op_kind(node) == "add" and codes.static.issuperset(others)
        tensor = node.outputs[0]
    return False


# Guessing the matches of faulty segments


def with_faults_matched(segments: Segments, watch: Stop | None) -> Segments:
    """The run again, with the end of each faulty segment matched too.

    Such a match is a guess. It is kept if rounding then explains more of the later segments.
    """
    tried: set[Match] = set()
    while len(tried) < _MOST_TRIALS:
        option = next((each for each in _suspects(segments) if each.match not in tried), None)
        if option is None:
            break
        tried.add(option.match)
        theirs = option.match.theirs
        with suppress(OpError):
            trial = segments.with_guess(option.match)
            before, after = (
                _explained(each) - {theirs} for each in (segments, trial.advance(watch))
            )
            if len(after) > len(before) or (option.is_in_place and after >= before):
                segments = trial
    return segments


def _explained(segments: Segments) -> set[Tensor]:
    """The reference's tensors that the candidate has, but for rounding."""
    return {
        segments.matches[end].theirs
        for end, segment in segments.ending_in.items()
        if segment.is_explained
    }


def _suspects(segments: Segments) -> Iterator[PossibleMatch]:
    """The matches to guess: those of tensors at which a fault may start."""
    doubtful = {tensor: options for tensor, options in segments.doubtful.items() if options}
    in_place = (o for options in doubtful.values() for o in options if o.is_in_place)
    yield from islice(in_place, _MOST_IN_PLACE)
    for segment in segments.ending_in.values():
        # A long segment has room for much rounding, in which a fault can hide.
        has_room = len(segment.compute_nodes) > 1 and len(segments.their_nodes(segment)) > 1
        if not segment.is_explained or (has_room and not segments.is_decomposed(segment)):
            inside = (t for node in segment.nodes for t in node.outputs if t in doubtful)
            for tensor in islice(inside, _MOST_IN_A_SEGMENT):
                yield from _likeliest(segments, doubtful[tensor])


def _likeliest(segments: Segments, options: list[PossibleMatch]) -> list[PossibleMatch]:
    """The best guesses, by name, op and position, since a faulty tensor's value says little."""
    found = {match.theirs for match in segments.matches.values()}
    position = segments.reference.closure.position
    fresh = [option for option in options if option.match.theirs not in found]
    earliest = sorted(fresh, key=lambda option: position[option.match.theirs.node])
    return [*(o for o in fresh if o.is_in_place), *earliest[:_OPTIONS_EACH], *fresh[:1]]
