"""Cuts the quantised model into steps, each of which ends in a tensor that the reference has.

A tensor pairs with the reference's if rounding explains their difference. It then takes the
reference's value, so each step runs on the reference's own inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import layouts, with_masks_of
from stepper.analysis.diff.sides import Reference, Side, is_weight, made_from, stand_in
from stepper.analysis.diff.signatures import pair_inputs
from stepper.analysis.quantisation.codes import Codes
from stepper.analysis.quantisation.counterparts import (
    Counterpart,
    following,
    nodes_between,
    recomputed,
)
from stepper.analysis.quantisation.grids import Grid
from stepper.analysis.quantisation.noise import powers
from stepper.analysis.quantisation.nudging import NudgedRuns
from stepper.analysis.quantisation.step import Step
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import StepperError
from stepper.graph import Node, Tensor
from stepper.values.dtypes import Array, is_float

# A grid that starts at 0 does the work of these, which quantisers then leave out.
_CLAMPS = ("relu", "clip")
# Ops that no exporter splits into several.
_SINGLE_OPS = frozenset(("add", "conv", "matmul", "mul", "sigmoid", "sub", "tanh", *_CLAMPS))
_MOST_OPTIONS = 24
_LONGEST_STEP = 300
_SAMPLE = 2048
# With more noise than this, a tensor is known only by its name or its op.
_LEAST_DB = 6.0
# A few elements say little about the size of their noise, so they get this many times the room.
_FEW_ELEMENTS, _ROOM_FOR_FEW = 64, 9


class Option(NamedTuple):
    """A tensor of the reference that a step may end in."""

    counterpart: Counterpart
    #: Its value on the inputs that the step had, in the candidate's layout.
    expected: Array
    #: Whether a name or an op says so too.
    is_in_place: bool


class Guess(NamedTuple):
    """An option without its value, which would hold memory for the rest of the run."""

    counterpart: Counterpart
    is_in_place: bool


class Steps(Side):
    """The candidate's run on the reference's values, with the steps that it falls into."""

    def __init__(
        self,
        reference: Reference,
        candidate: Run,
        codes: Codes,
        outputs: Mapping[Tensor, Tensor],
        guesses: Mapping[Tensor, Counterpart],
        may_pair: Callable[[Tensor, Tensor], bool],
    ) -> None:
        """The `outputs`, and the tensors in `guesses`, pair whatever their values are.

        `may_pair` takes one of the candidate's tensors and one of the reference's.
        """
        super().__init__(candidate, muted=True)
        self.reference, self.codes, self.outputs, self.guesses = reference, codes, outputs, guesses
        self.may_pair = may_pair
        self.pairs: dict[Tensor, Counterpart] = {}
        #: The step that ends in each tensor that pairs, in order. An input has none.
        self.ending_in: dict[Tensor, Step] = {}
        #: For tensors that pair with nothing or not with their namesake: what they may be.
        self.doubtful: dict[Tensor, list[Guess]] = {}
        self._found: set[Tensor] = set()
        self._nudged = NudgedRuns(candidate, codes)
        # Tensors that lost values beyond their grid's range, which nudging does not measure.
        self._clipped: set[Tensor] = set()

    def advance(self, watch: Stop | None) -> Steps:
        """Run to the end, and pair each tensor as it comes."""
        graphs = self.reference.closure.graph, self.closure.graph
        for ours, theirs in pair_inputs(*graphs).items():
            is_used = ours in self.closure.tensors and theirs in self.reference.sizes
            if is_used and (array := self.array(ours)) is not None:
                self.pairs[ours] = Counterpart(theirs, array.shape, array.shape)
        # An injected tensor's node is skipped, so it would never come up.
        for tensor in self.in_order(self.run.root.overrides.keys() & self.closure.tensors):
            self._pair(tensor)
        self.run.advance(in_turn(self.precision.note, self._after, watch))
        del self._nudged
        return self

    def real(self, tensor: Tensor) -> Array:
        """The real values of a tensor that pairs."""
        return np.asarray(self.codes.real_value(self.run.root, tensor))

    def grid_of(self, tensor: Tensor) -> Grid | None:
        """The grid of a tensor that holds codes."""
        return self.codes.grid_of(self.run.root, tensor)

    def right_value(self, tensor: Tensor) -> Array:
        """The reference's value for a tensor that pairs, in the candidate's layout."""
        pair = self.pairs[tensor]
        return pair.as_ours(np.asarray(self.reference.value(pair.tensor)))

    def rounded_inputs(self, step: Step) -> dict[Tensor, Array]:
        """The real values of the inputs that a step has only on a grid."""
        inner = {op.rounds for node in step.nodes if (op := self.codes.ops.get(node))}
        coded = {t: self.real(t) for t in step.inputs if t in self.codes.written}
        floats = {t: self.real(t) for t in step.inputs if t in inner}
        return coded | {t: Grid.spanning(array).rounded(array) for t, array in floats.items()}

    def as_reference(self, counterpart: Counterpart, inputs: Mapping[Tensor, Array]) -> Array:
        """What the reference's nodes make of these values for some of the candidate's tensors."""
        values = {self.pairs[t].tensor: self.pairs[t].as_theirs(v) for t, v in inputs.items()}
        return counterpart.as_ours(recomputed(self.reference, counterpart.tensor, values))

    def their_nodes(self, step: Step, end: Tensor | None = None) -> list[Node]:
        """The reference's nodes that a step does the work of, if possible without the layouts."""
        starts = [self.pairs[tensor].tensor for tensor in step.inputs]
        end = end or self.pairs[step.end].tensor
        nodes = nodes_between(self.reference, starts, end) or [end.node]
        return [node for node in nodes if not traits_of(node).layout] or nodes

    def is_written_out(self, step: Step, end: Tensor | None = None) -> bool:
        """Whether a step may be the parts of an op that the reference has in one node."""
        first, *later = self.their_nodes(step, end)
        is_input = any(self.pairs[tensor].tensor.node is first for tensor in step.inputs)
        is_split = len(step.working) > 1 and first.word not in _SINGLE_OPS and not is_input
        return is_split and all(node.word in _CLAMPS for node in later)

    def _after(self, frame: Frame, node: Node) -> None:
        if not frame.path:
            self._nudged.advance(node)
            for tensor in node.outputs:
                self._pair(tensor)

    def _pair(self, ours: Tensor) -> None:
        codes, frame = self.codes, self.run.root
        is_output = ours in self.outputs
        is_passed_over = ours in codes.settled or ours in codes.unreadable
        if ours in self.pairs or (is_passed_over and not is_output):
            return
        actual, step = codes.real(frame, ours), self._step_to(ours)
        if actual is None or step is None or not (is_output or actual.size):
            return
        options = self._options(step, actual)
        if options and self._is_accepted(step, options[0], actual):
            self._take(step, options[0], actual)
            namesakes = [o for o in options if self._is_namesake(step, o.counterpart.tensor)]
            if namesakes and powers(namesakes[0].expected, actual).db < _LEAST_DB:
                self.doubtful[ours] = _as_guesses(o for o in namesakes if o is not options[0])
            return
        self.doubtful[ours] = _as_guesses(o for o in options if not self._lacks_bias(step, o))
        if (grid := self.grid_of(ours)) is not None and _reaches_bounds(grid, actual):
            self._clipped.add(ours)

    def _step_to(self, end: Tensor) -> Step | None:
        nodes, inputs = [end.node], dict[Tensor, None]()
        seen = set(nodes)
        for node in nodes:
            if len(nodes) > _LONGEST_STEP and end not in self.outputs:
                return None
            is_run = node in self.run.root.done
            for tensor in self.closure.inputs_of(node) if is_run else ():
                if tensor in self.pairs:
                    inputs[tensor] = None
                elif tensor not in self.codes.settled and tensor.node not in seen:
                    seen.add(tensor.node)
                    nodes.append(tensor.node)
        return Step(end, self.closure.sorted(nodes), self.in_order(inputs)[::-1], self.codes)

    # What a tensor may be

    def _options(self, step: Step, actual: Array) -> list[Option]:
        """The likeliest of the reference's tensors, the nearest in value first."""
        ranked = sorted(
            self._counterparts(step, actual), key=lambda each: self._doubt(step, each, actual)
        )
        if not (inputs := self.rounded_inputs(step)):
            return ranked
        likeliest = [*ranked[:2], *[each for each in ranked[2:] if each.is_in_place][:3]]
        redone = {option.counterpart: option for option in ranked}
        for option in likeliest:
            # A tensor that the step does not lead to may not take its inputs at all.
            with suppress(StepperError):
                expected = self.as_reference(option.counterpart, inputs)
                redone[option.counterpart] = option._replace(expected=expected)
        return sorted(redone.values(), key=lambda each: self._doubt(step, each, actual))

    def _counterparts(self, step: Step, actual: Array) -> Iterator[Option]:
        if (guess := self.guesses.get(step.end)) is not None:
            yield Option(guess, guess.as_ours(np.asarray(self.reference.value(guess.tensor))), True)
            return
        is_output = step.end in self.outputs
        for theirs in self._nearby(step, actual.size):
            array = self.reference.array(theirs)
            if array is None or not (is_output or is_float(array.dtype) == is_float(actual.dtype)):
                continue
            is_in_place = is_output or step.is_conversion or self._is_in_place(step, theirs)
            views = [array] if is_output else [*layouts(array, actual.shape)]
            is_passed_on = step.is_conversion and not is_output
            turn = self.pairs[step.inputs[0]].turn if is_passed_on else _best_turn(views, actual)
            shape = array.shape if is_output else actual.shape
            yield Option(Counterpart(theirs, array.shape, shape, turn), views[turn], is_in_place)

    def _nearby(self, step: Step, size: int) -> list[Tensor]:
        reference, starts = self.reference, [self.pairs[t].tensor for t in step.inputs]
        if step.end in self.outputs:
            return [self.outputs[step.end]]
        if step.is_conversion:
            clamps = (t for t in made_from(starts[0]) if t.node.word in _CLAMPS)
            is_coded = step.end in self.codes.written and len(starts[0].consumers) == 1
            return [starts[0], *(t for t in clamps if is_coded and t in reference.sizes)]
        graph = reference.closure.graph
        namesake = graph.nodes.get(self.codes.float_name(step.core))
        named = [graph.tensors.get(step.end.name), *(namesake.outputs if namesake else ())]
        nearby = [t for t in named if t is not None and reference.sizes.get(t) == size]
        nearby += following(reference, starts, size, _MOST_OPTIONS)
        if not any(is_float(self.real(tensor).dtype) for tensor in step.inputs):
            unfound = (t for t, n in reference.sizes.items() if n == size and t not in self._found)
            nearby += islice(unfound, _MOST_OPTIONS)
        return [t for t in dict.fromkeys(nearby) if self.may_pair(step.end, t)]

    def _is_namesake(self, step: Step, theirs: Tensor) -> bool:
        is_cores = theirs.node.name == self.codes.float_name(step.core)
        is_cores &= theirs.slot == step.end.slot
        return theirs.name == step.end.name or (is_cores and step.core is step.end.node)

    def _is_in_place(self, step: Step, theirs: Tensor) -> bool:
        """Whether a tensor has the step's name, or comes from the same op on the same inputs."""
        if self._is_namesake(step, theirs):
            return True
        is_first = step.core is step.working[0] and theirs not in self._found
        if not is_first or theirs.node.word != self.codes.word(step.core):
            return False
        equals = (self.reference.equals(self.pairs[tensor].tensor) for tensor in step.inputs)
        return all(any(t in theirs.node.inputs for t in each) for each in equals)

    def _doubt(self, step: Step, option: Option, actual: Array) -> tuple[float, bool, bool]:
        """Less for a likelier option. Between two that are about as near, the place decides."""
        if step.is_conversion:
            # However much is clipped at the top, the other end tells whether there was a ReLU.
            return powers(option.expected, actual).noise, False, False
        ratio = _sampled(option.expected, actual)
        is_reshaped = option.counterpart.their_shape != actual.shape
        return ratio * (0.9 if option.is_in_place else 1), not option.is_in_place, is_reshaped

    # Whether it is that

    def _is_accepted(self, step: Step, option: Option, actual: Array) -> bool:
        """Fills in whether rounding explains the step, and says whether it pairs."""
        ours, grid = step.end, self.grid_of(step.end)
        expected = option.expected
        measured = error = powers(expected, actual)
        allowed = self._nudged.spread(ours, actual) if step.rounds else 0.0
        allowed *= _ROOM_FOR_FEW if actual.size < _FEW_ELEMENTS else 1
        if grid is not None and expected.shape == actual.shape:
            # Clipped, a step's own input can look much like its result.
            is_input = any(self.pairs[t].tensor is option.counterpart.tensor for t in step.inputs)
            if option.is_in_place or not is_input:
                error = powers(grid.clipped(expected), actual)
            allowed += grid.step_power(actual)
        rtol, atol = max(self.reference.precision[option.counterpart.tensor], self.precision[ours])
        atol = self.reference.fitted(self.precision[ours], option.counterpart.tensor).atol
        allowed += rtol**2 * measured.signal + atol**2 * actual.size
        is_near = measured.db >= _LEAST_DB
        step.is_explained = error.noise <= allowed or (
            is_near and self._is_unmeasured(step, option)
        )

        if ours in self.outputs or ours in self.guesses or step.is_conversion:
            return True
        if self._lacks_bias(step, option):
            return False
        if step.is_explained:
            return is_near or option.is_in_place
        # Integer kernels overflow on some processors, in every layer alike.
        return is_near and step.takes_codes and bool(step.weights) and option.is_in_place

    def _is_unmeasured(self, step: Step, option: Option) -> bool:
        """Whether a step has noise that nudging does not show: in a body, or from clipping."""
        if not self.codes.rounding_within.isdisjoint(step.nodes):
            return True
        # Clipping is seen where it happens, unless that is within one op of the reference's.
        clips = any(not self._clipped.isdisjoint(node.outputs) for node in step.nodes)
        return clips and self.is_written_out(step, option.counterpart.tensor)

    def _lacks_bias(self, step: Step, option: Option) -> bool:
        """Whether the candidate has yet to add a bias that the reference's op includes."""
        return (
            step.rounds
            and option.counterpart.tensor.node.word in ("conv", "gemm", "linear", "batch_norm")
            and _is_biased_next(step.end, self.codes)
            and not any(
                node.word == "add" and any(map(is_weight, node.inputs))
                for node in option.counterpart.tensor.consumers
            )
        )

    def _take(self, step: Step, option: Option, actual: Array) -> None:
        ours, frame = step.end, self.run.root
        self.pairs[ours], self.ending_in[ours] = option.counterpart, step
        self._found.add(option.counterpart.tensor)
        right = self.right_value(ours)
        if right.shape == actual.shape and ours not in frame.given:
            grid = self.grid_of(ours)
            right = with_masks_of(actual, right) if grid is None else grid.encode(right)
            frame.substitute(ours.node, ours.slot, stand_in(frame, ours, right))
            self._nudged.share({ours: frame.value(ours)})


def _as_guesses(options: Iterable[Option]) -> list[Guess]:
    return [Guess(option.counterpart, option.is_in_place) for option in options]


def _sampled(expected: Array, actual: Array) -> float:
    """From 0 for equal arrays to 1 for unrelated ones, by a sample of their elements."""
    if expected.shape != actual.shape:
        return 1.0
    stride = actual.size // _SAMPLE | 1
    return min(powers(actual.flat[::stride], expected.flat[::stride]).ratio, 1.0)


def _best_turn(views: Sequence[Array], actual: Array) -> int:
    """The plainest layout, unless another is far nearer. Mere noise is as near to any."""
    if len(views) == 1:
        return 0
    distances = [_sampled(view, actual) for view in views]
    best = int(np.argmin(distances))
    return best if 2 * distances[best] < distances[0] else 0


def _reaches_bounds(grid: Grid, values: Array) -> bool:
    return any(((values == bound) & (values != 0)).any() for bound in grid.bounds)


def _is_biased_next(tensor: Tensor, codes: Codes) -> bool:
    """Whether a weight is added to a tensor next, conversions and layouts aside."""
    while len(tensor.consumers) == 1 and (node := tensor.consumers[0]).outputs:
        if not (codes.is_conversion(node) or traits_of(node).layout):
            others = (t for t in node.inputs if t is not tensor)
            return codes.word(node) == "add" and codes.settled.issuperset(others)
        tensor = node.outputs[0]
    return False
