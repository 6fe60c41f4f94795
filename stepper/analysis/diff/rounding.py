"""Tells elements that are wrong from those that rounding explains.

A tolerance that follows a tensor's scale is too loose for its small elements, and too strict where
a model magnifies rounding. So doubtful elements are put to the test: the models run again with a
little noise on every tensor, and an element may be off by as much as that moves it.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from stepper.analysis.diff.alignment import is_weight
from stepper.analysis.diff.layouts import numbers
from stepper.analysis.diff.sides import Side, on_outputs, own_tolerance, share_of_memory, stand_in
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
from stepper.errors import StepperError
from stepper.graph import Tensor, Value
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
        """An output's elements that are past the tolerance, unless it is too far off to excuse."""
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

    def are_mended_in(self, value: Array) -> bool:
        """Whether another value of the tensor has lost most of the error of nearly all of them."""
        left = np.abs(widened(value.flat[self.places]) - self.expected)
        return bool(np.mean(left <= np.maximum(self.allowed, self.errors / 4)) > 0.9)

    def difference(self, shape: tuple[int, ...]) -> Difference:
        """How many they are, and where the worst is in a tensor of this shape."""
        with np.errstate(all="ignore"):
            excess = self.errors / self.allowed
        where = np.unravel_index(self.places[excess.argmax()], shape)
        return Difference(float(excess.max()), tuple(map(int, where)), self.places.size)

    def excuse(self, moved: Array) -> int:
        """Drop the elements whose error is no more than they were moved by. Returns how many."""
        keep = ~(self.errors <= self.allowed + moved)
        self.places, self.expected = self.places[keep], self.expected[keep]
        self.errors, self.allowed = self.errors[keep], self.allowed[keep]
        return int(np.count_nonzero(~keep))


def beyond_rounding(
    outliers: Mapping[Tensor, Outliers], candidate: Side, reference: Side | None, watch: Stop | None
) -> dict[Tensor, Outliers]:
    """What is left of the candidate's outliers when each side's rounding has been allowed for."""
    watched = {candidate: dict(outliers)}
    if reference is not None:
        watched[reference] = {o.theirs: o for o in outliers.values() if o.theirs is not None}
    # The narrower side is the likelier to explain them.
    for side in sorted(watched, key=lambda s: max(s.precision.values()), reverse=True):
        tensors, seed, idle = watched[side], 0, 0
        while idle < _PATIENCE and (tensors := {t: o for t, o in tensors.items() if o.places.size}):
            up, down = (_with_noise(side, tensors, seed, sign, watch) for sign in (1, -1))
            with np.errstate(all="ignore"):
                excused = sum(tensors[t].excuse(np.abs(up[t] - down[t])) for t in up.keys() & down)
            seed, idle = seed + 1, 0 if excused else idle + 1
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
