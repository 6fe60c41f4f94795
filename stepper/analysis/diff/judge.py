"""Stage 3, judge: tells outputs that are wrong from those that rounding explains.

A tolerance that follows a tensor's scale is too loose for its small elements, and too strict where
a model magnifies rounding. So doubtful elements are measured: the models run again with a little
noise on every tensor, and an element may be off by as much as that moves it. Outputs that agree
count only if they could have shown a fault, which an empty or all-NaN one could not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import closest_layout, numbers, with_masks_of
from stepper.analysis.diff.match import Match, Matching
from stepper.analysis.diff.sides import (
    Side,
    is_weight,
    on_outputs,
    own_tolerance,
    share_of_memory,
    stand_in,
    with_feeds,
)
from stepper.analysis.report import Gap, Report
from stepper.analysis.tolerance import (
    EXACT,
    ROUNDING_SHARE,
    TAIL_SHARE,
    TAIL_SIZE,
    Difference,
    Limits,
    Signal,
    Tolerance,
    compare,
    scale_of,
)
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import OpError, StepperError
from stepper.graph import Node, Tensor, Value
from stepper.text import abridged, counted
from stepper.values.arrays import arrays_in, describe, size_of
from stepper.values.dtypes import Array, is_float, widened

# The noise as a share of `rtol`, which makes it several times a dtype's real rounding.
_NOISE = 0.25
# The test ends when this many draws in a row explain no further element.
_PATIENCE = 5
# In a single row, a small element may be a value near zero. This share of the scale is let pass.
_NEAR_ZERO = 2e-6
# Magnified rounding may take an output this many times past `rtol`, but not past this `rtol`.
_MOST_MAGNIFIED, _LOOSEST_RTOL = 100, 1e-2
_CHUNK = 1 << 20
_MOST_ELEMENTS = 1 << 16
# Of a large error, a cause must bring about at most this many times the tolerance.
_PLAINLY_WRONG = 100.0


# The outputs of two models


def compare_outputs(
    matching: Matching, run: Run
) -> tuple[dict[Tensor, Gap], dict[Tensor, Outliers]]:
    """Compare the outputs of a run of the candidate with the reference's.

    Returns those that are past the tolerance, and those in which only small elements may be wrong.
    """
    gaps, outliers, reference = {}, {}, matching.reference
    for ours, theirs in matching.outputs.items():
        if matching.is_identical(theirs, run.root.value(ours)):
            continue
        expected, actual = reference.value(theirs), value_in(run, ours)
        tolerance = matching.tolerance(Match(ours, theirs))
        difference = reference.signal(theirs).compare(actual, tolerance)
        if difference.excess > 1:
            gaps[ours] = gap_from(ours.name, expected, actual, difference)
        elif not reference.is_of_training(theirs):
            # By the output's own dtype: one narrow branch must not loosen the whole output.
            own = reference.fitted(Tolerance.of([expected, actual]), theirs)
            if found := Outliers.of(theirs, expected, actual, matching.limits.over(own)):
                outliers[ours] = found
    return gaps, outliers


def is_rounding(matching: Matching, run: Run, wrong: Collection[Tensor]) -> bool:
    """Whether rounding explains outputs of `run` that are past the tolerance with no wrong node."""
    return _crosses_a_kink(matching, wrong) or _is_within_noise(matching, run, wrong)


def _crosses_a_kink(matching: Matching, wrong: Collection[Tensor]) -> bool:
    """Whether gradients differ only because rounding took a ReLU's input across 0."""
    are_gradients = all(matching.reference.is_gradient(matching.outputs[ours]) for ours in wrong)
    if not are_gradients or matching.limits != Limits():
        return False
    forward = (tensor for tensor in matching.matches if tensor not in matching.backward)
    kinks = [t for t in forward if any(traits_of(node).jumps for node in t.consumers)]
    replaced = {tensor: partial(matching.stored, tensor) for tensor in kinks}
    return bool(kinks) and not compare_outputs(matching, matching.rerun(replaced))[0]


def _is_within_noise(matching: Matching, run: Run, wrong: Collection[Tensor]) -> bool:
    """Whether the outputs are only a little past the tolerance, and noise moves them as far."""
    outliers, reference = {}, matching.reference
    for ours in wrong:
        theirs = matching.outputs[ours]
        tolerance = matching.tolerance(Match(ours, theirs))
        found = Outliers.near_misses(
            theirs, reference.signal(theirs), value_in(run, ours), tolerance, matching.limits
        )
        if found is None:
            return False
        outliers[ours] = found
    return not beyond_rounding(outliers, matching, reference, matching.watch)


def value_in(run: Run, tensor: Tensor) -> Value:
    """A tensor's value in a run, in numpy's form."""
    return run.backend.to_numpy(run.root.value(tensor))


def gap_of(name: str, expected: Value, actual: Value, tolerance: Tolerance) -> Gap:
    """How the tensor of this name differs from the value that it should have."""
    return gap_from(name, expected, actual, compare(expected, actual, tolerance))


def gap_from(name: str, expected: Value, actual: Value, difference: Difference) -> Gap:
    """As `gap_of`, where `compare` has already given the `difference`."""
    if (index := difference.where) is None:
        shapes = describe(expected), describe(actual)
        detail = " with other keys, indices or shapes" * (shapes[0] == shapes[1])
        return Gap(tensor=name, expected=shapes[0], actual=shapes[1] + detail)
    size = sum(array.size for array in arrays_in(expected))
    gap = Gap(tensor=name, elements=difference.elements, of=size)
    if all(isinstance(value, np.ndarray | np.generic) for value in (expected, actual)):
        gap |= Gap(
            index=[*index],
            expected=str(np.asarray(expected)[index]),
            actual=str(np.asarray(actual)[index]),
        )
    return gap


def agreement(subject: str, run: Run, outputs: Collection[Tensor]) -> Report:
    """The report for outputs that agree: clean, or "cannot tell" if one is empty or all NaN.

    `subject` names the two sides, and `run` has one side's values.
    """
    # An output that is declared to be empty has nothing to get wrong.
    expected = [tensor for tensor in outputs if 0 not in (tensor.shape or ())] or list(outputs)
    blank = {t.name: reason for t in expected if (reason := _why_blank(run, t))}
    if not blank:
        return Report(True, f"{subject} agree on {counted(len(outputs), 'output')}.")
    facts = abridged([f"{name} {reason}" for name, reason in blank.items()])
    report = Report.cannot_tell(
        f"on both sides {facts}, which proves nothing. Give inputs that lead to real values."
    )
    report.blank_outputs = [*blank]
    return report


def _why_blank(run: Run, tensor: Tensor) -> str | None:
    stored = run.root.value(tensor)
    if size_of(stored) and run.backend.all_finite(stored):
        return None
    return why_blank(run.backend.to_numpy(stored))


def why_blank(value: Value) -> str | None:
    """Why a value in numpy's form could not show a fault, if it could not."""
    arrays = [array for array in arrays_in(value) if array.size]
    if not arrays:
        return "is empty"
    if any(not is_float(a.dtype) or np.isfinite(widened(a)).any() for a in arrays):
        return None
    return "is all NaN or Inf"


# Samples, which can agree by chance


def _from_weights(weights: Array) -> Array:
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _from_logits(logits: Array) -> Array:
    return _from_weights(np.exp(logits - logits.max(axis=-1, keepdims=True)))


#: For each op that samples from a tensor, how to get the distribution from that tensor.
_SAMPLERS: dict[str, Callable[[Array], Array]] = {
    "multinomial": _from_weights,
    "categorical": _from_logits,
    "bernoulli": np.asarray,
    "poisson": np.asarray,
}


def samplers_of(side: Side) -> dict[Node, Tensor]:
    """The nodes that draw whole numbers from a computed distribution, each with that tensor."""
    nodes = (n for n in side.closure.order if n.op_kind in _SAMPLERS and n not in side.closure.cut)
    # With the attribute `p`, Bernoulli takes no more of its input than the shape.
    return {n: n.inputs[-(n.op_kind == "bernoulli")] for n in nodes if "p" not in n.attrs}


def sample_alike(matching: Matching, ours: Node, theirs: Node, inputs: Match) -> bool:
    """Whether two samplers, which take these inputs, draw from the same distribution."""
    expected, actual = matching.expected(inputs), matching.value(inputs.ours)
    with np.errstate(all="ignore"):
        expected = _SAMPLERS[theirs.op_kind](np.asarray(expected, float))
        actual = _SAMPLERS[ours.op_kind](np.asarray(actual, float))
    return compare(expected, actual, matching.tolerance(inputs)).excess <= 1


# Measured noise


@dataclass
class Outliers:
    """The elements of a tensor that are further off than their own size allows."""

    #: The reference's tensor, if it has the same layout.
    theirs: Tensor | None
    #: Their places in the flattened tensor.
    places: Array
    expected: Array
    errors: Array
    allowed: Array

    @classmethod
    def of(
        cls, theirs: Tensor | None, expected: Value, actual: Value, tolerance: Tolerance
    ) -> Outliers | None:
        """The outliers of an array of floats, if it has any. Of very many, the furthest off."""
        left, right = numbers(expected), numbers(actual)
        if left is None or right is None or left.shape != right.shape:
            return None
        if not (is_float(left.dtype) and is_float(right.dtype) and left.size):
            return None
        is_one_row = left.size == max(left.shape, default=1)
        floor = max(tolerance.atol, _NEAR_ZERO * scale_of(left) * is_one_row)
        left, right, found = left.reshape(-1), right.reshape(-1), []
        for start in range(0, left.size, _CHUNK):
            a, b = (widened(side[start : start + _CHUNK]) for side in (left, right))
            with np.errstate(all="ignore"):
                errors, allowed = np.abs(a - b), floor + tolerance.rtol * np.abs(a)
                at = np.flatnonzero(errors > allowed)
                at = at[np.argsort(allowed[at] / errors[at])[:_MOST_ELEMENTS]]
            found.append((start + at, a[at], errors[at], allowed[at]))
        outliers = cls(theirs, *map(np.concatenate, zip(*found, strict=True)))
        return outliers if outliers.places.size else None

    @classmethod
    def near_misses(
        cls,
        theirs: Tensor | None,
        signal: Signal,
        actual: Value,
        tolerance: Tolerance,
        limits: Limits,
    ) -> Outliers | None:
        """An output's elements that are past the tolerance. None if too far off to be rounding."""
        floats, is_default = signal.like(actual), limits == Limits()
        if floats is None or signal.floats is None:
            return None
        rtol = min(_MOST_MAGNIFIED * tolerance.rtol, _LOOSEST_RTOL) * is_default
        whole = compare(signal.expected, actual, max(tolerance, tolerance._replace(rtol=rtol)))
        is_tail = whole.excess <= TAIL_SIZE and whole.elements <= TAIL_SHARE * floats.size
        if whole.excess > 1 and not (is_default and is_tail):
            return None
        errors = signal.errors(floats, tolerance, offset_share=ROUNDING_SHARE)
        excess = errors.excess.reshape(-1)
        places = np.flatnonzero(excess > 1)
        places = places[np.argsort(-excess[places])[:_MOST_ELEMENTS]]
        return cls(theirs, places, *(each.flat[places] for each in (signal.floats, *errors)))

    def are_fixed_in(self, value: Array) -> bool:
        """Whether most of the error is gone from nearly all these elements in another `value`."""
        left = np.abs(widened(value.flat[self.places]) - self.expected)
        return bool(np.mean(left <= np.maximum(self.allowed, self.errors / 4)) > 0.9)

    def difference(self, shape: tuple[int, ...]) -> Difference:
        """How many they are, and where the worst is in a tensor of this shape."""
        with np.errstate(all="ignore"):
            excess = self.errors / self.allowed
        where = np.unravel_index(self.places[excess.argmax()], shape)
        return Difference(float(excess.max()), tuple(map(int, where)), self.places.size)

    def drop_within(self, moved: Array) -> int:
        """Drop each element whose error is no more than noise `moved` it. Returns how many."""
        keep = ~(self.errors <= self.allowed + moved)
        self.places, self.expected = self.places[keep], self.expected[keep]
        self.errors, self.allowed = self.errors[keep], self.allowed[keep]
        return int(np.count_nonzero(~keep))


def beyond_rounding(
    outliers: Mapping[Tensor, Outliers], candidate: Side, reference: Side | None, watch: Stop | None
) -> dict[Tensor, Outliers]:
    """The outliers whose error is larger than noise on either side can make it."""
    watched = {candidate: dict(outliers)}
    if reference is not None:
        watched[reference] = {o.theirs: o for o in outliers.values() if o.theirs is not None}
    # The narrower side is the likelier to explain them.
    for side in sorted(watched, key=lambda s: max(s.precision.values()), reverse=True):
        tensors, seed, idle = watched[side], 0, 0
        while idle < _PATIENCE and (tensors := {t: o for t, o in tensors.items() if o.places.size}):
            up, down = (_with_noise(side, tensors, seed, sign, watch) for sign in (1, -1))
            with np.errstate(all="ignore"):
                dropped = sum(
                    tensors[t].drop_within(np.abs(up[t] - down[t])) for t in up.keys() & down
                )
            seed, idle = seed + 1, 0 if dropped else idle + 1
    return {tensor: each for tensor, each in outliers.items() if each.places.size}


def _with_noise(
    side: Side, watched: Mapping[Tensor, Outliers], seed: int, sign: int, watch: Stop | None
) -> dict[Tensor, Array]:
    """The watched elements, from a run in which every float is moved a little."""
    random, found = np.random.default_rng(seed), {}

    def disturb(frame: Frame, tensor: Tensor) -> bool:
        # Weights are left as they are, so their rounding is added to what they are used with.
        weights = (t for node in tensor.consumers for t in node.inputs if is_weight(t))
        own = own_tolerance(frame, tensor)
        if own != EXACT and not is_weight(tensor):
            array = numbers(side.backend.to_numpy(frame.value(tensor)))
            size = _NOISE * max([own, *map(side.precision.__getitem__, weights)]).rtol
            if array is not None:
                noisy = _moved(widened(array), random, sign * size)
                frame.substitute(tensor.node, tensor.slot, stand_in(frame, tensor, noisy))
                if tensor in watched and noisy.size > watched[tensor].places.max():
                    found[tensor] = noisy.flat[watched[tensor].places]
        return len(found) == len(watched)

    # Noise can change a decision, and so make a node fail. That explains nothing.
    with suppress(StepperError):
        trial = side.call.trial(muted=True, memory_limit=share_of_memory(side.call))
        trial.advance(in_turn(on_outputs(disturb), watch))
    return found


def _moved(array: Array, random: np.random.Generator, size: float) -> Array:
    factors = np.asarray(random.random(array.shape, np.float32), array.real.dtype)
    # Whole numbers, such as masks and sizes, are not the result of rounding.
    if array.dtype.kind == "f" and (array == np.rint(array)).all():
        return array
    return np.asarray(array * (1 + size * (2 * factors - 1)))


# One model's outputs, against values that were computed elsewhere


@dataclass
class WrongOutput:
    """An output whose value, computed node by node, is not the one from another runtime."""

    side: Side
    tensor: Tensor
    #: The value from elsewhere, in numpy's form, and how the stepped one differs from it.
    other: Value
    difference: Difference
    tolerance: Tolerance
    #: The small elements, if only they are wrong.
    small: Outliers | None = None
    #: The elements that are past the tolerance, if they are near enough to be rounding.
    near_misses: Outliers | None = None

    def only_rounds(self, watch: Stop | None) -> bool:
        """Whether the model magnifies rounding enough to explain it."""
        if self.near_misses is None:
            return False
        return not beyond_rounding({self.tensor: self.near_misses}, self.side, None, watch)

    @cached_property
    def _stepped(self) -> Signal:
        return Signal.of(self.tensor, self.side.value)

    def is_caused_by(self, values: Mapping[Tensor, Value], watch: Stop | None) -> bool:
        """Whether injecting these values, in the framework's form, reproduces the error."""
        call = with_feeds(self.side.call, values, [self.tensor])
        trial = call.trial(muted=True, memory_limit=share_of_memory(call))
        try:
            trial.advance(watch)
        except OpError:
            return True
        result = value_in(trial, self.tensor)
        excess = self._stepped.compare(result, self.tolerance).excess
        if self.small is None or excess > 1:
            # Beside a large error, one that is just past the tolerance is not the cause.
            return excess > min(math.sqrt(max(self.difference.excess, 1)), _PLAINLY_WRONG)
        as_stepped = replace(self.small, expected=self._stepped.expected.flat[self.small.places])
        return not as_stepped.are_fixed_in(result)


def wrong_outputs(
    side: Side, others: Mapping[Tensor, Value], limits: Limits, watch: Stop | None
) -> Iterator[WrongOutput]:
    """The outputs that differ from their values in `others`, as a whole or in small elements."""
    for tensor, other in others.items():
        tolerance = limits.over(max(side.precision[tensor], Tolerance.of([other])))
        stepped = side.value(tensor)
        signal = Signal.of(tensor, side.value, other)
        difference = signal.compare(stepped, tolerance)
        if difference.excess > 1:
            misses = Outliers.near_misses(None, signal, stepped, tolerance, limits)
            yield WrongOutput(side, tensor, other, difference, tolerance, near_misses=misses)
            continue
        small = Outliers.of(None, other, stepped, tolerance)
        if small is not None and beyond_rounding({tensor: small}, side, None, watch):
            difference = small.difference(np.shape(other))
            yield WrongOutput(side, tensor, other, difference, tolerance, small)


# How the error builds up


class AccumulatedError(NamedTuple):
    """A tensor's error when the candidate runs on its own, as a multiple of the tolerance."""

    tensor: Tensor
    theirs: Tensor
    #: The largest error among the node's inputs, and the tensor's own.
    before: float
    after: float


def accumulated_errors(matching: Matching) -> list[AccumulatedError]:
    """The error of each matched tensor, in order, up to any node that fails."""
    errors: dict[Tensor, float] = {}
    rows = []

    def measure(frame: Frame, ours: Tensor) -> None:
        before = errors[ours] = max((errors.get(t, 0.0) for t in ours.node.inputs), default=0.0)
        if (theirs := matching.outputs.get(ours, matching.counterpart(ours))) is not None:
            expected = matching.reference.value(theirs)
            actual = matching.backend.to_numpy(frame.value(ours))
            if (left := numbers(expected)) is not None and (right := numbers(actual)) is not None:
                expected = with_masks_of(right, closest_layout(left, right))
            errors[ours] = compare(expected, actual, matching.tolerance(Match(ours, theirs))).excess
            rows.append(AccumulatedError(ours, theirs, before, errors[ours]))

    with suppress(OpError):
        trial = matching.call.trial(muted=True, memory_limit=share_of_memory(matching.call))
        trial.advance(in_turn(on_outputs(measure), matching.watch))
    return rows
