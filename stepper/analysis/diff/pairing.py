"""Finds a candidate's tensors among a reference's: by place if they are wired alike, or by value.

Converters rename everything, insert casts, change layouts and fuse nodes, so a name or an op alone
says little. A tensor that is found takes the reference's value, so rounding does not pile up.
"""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, permutations
from typing import NamedTuple, Self

import numpy as np

from stepper.analysis.diff.alignment import align, data_inputs, weight_behind
from stepper.analysis.tolerance import EXACT, Tolerance, compare_arrays, scale_of
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import OpError
from stepper.graph import Node, Tensor, Value
from stepper.values.dtypes import Array, is_float, is_text, widened

_MOST_COMPARISONS = 16
_MOST_LAYOUTS = 24


class Limits(NamedTuple):
    """Tolerances that the user chose over those of the dtypes."""

    rtol: float | None = None
    atol: float | None = None

    def over(self, tolerance: Tolerance) -> Tolerance:
        rtol, atol = self
        return Tolerance(
            tolerance.rtol if rtol is None else rtol, tolerance.atol if atol is None else atol
        )


def numbers(value: Value) -> Array | None:
    """A value as an array, if it is one that can be paired."""
    if isinstance(value, np.ndarray | np.generic) and not is_text(value.dtype):
        return np.asarray(value)
    return None


def layouts(array: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The ways in which an array's elements may lie in another shape, the plainest first."""
    if array.size != math.prod(shape):
        return
    yield array.reshape(shape)
    core, sizes = array.squeeze(), tuple(size for size in shape if size != 1)
    if core.ndim == len(sizes) <= 5:
        orders = islice(permutations(range(core.ndim)), 1, None)
        turned = (core.transpose(order) for order in orders)
        fitting = (other.reshape(shape) for other in turned if other.shape == sizes)
        yield from islice(fitting, _MOST_LAYOUTS)


def _magnitude(array: Array) -> float:
    """A number that is close for close arrays, in any layout, and that masks do not swamp."""
    sizes = np.abs(widened(array)).astype(np.float32, copy=False)
    return float(np.fmin(sizes, 1e4).mean(dtype=np.float64)) if array.size else 0.0


class Precision(dict[Tensor, Tolerance]):
    """Each tensor's tolerance: that of the narrowest dtype that went into it."""

    def note(self, frame: Frame, node: Node) -> None:
        before = max((self.get(tensor, EXACT) for tensor in node.inputs), default=EXACT)
        for body in node.bodies:
            before = max([before, *(self.get(tensor, EXACT) for tensor in body.outputs)])
        for tensor in node.outputs:
            own = Tolerance.of([frame.context.backend.to_numpy(frame.value(tensor))])
            # Integers are exact, so a shape does not carry its tensor's precision on.
            self[tensor] = own if own == EXACT else max(before, own)


@dataclass(eq=False)
class Known:
    """One value that the reference has, and the tensors that have it."""

    tensors: list[Tensor]
    shape: tuple[int, ...]
    magnitude: float


class Reference:
    """The reference's run, with its tensors indexed by size and magnitude."""

    def __init__(self, run: Run, candidate: Run, watch: Stop | None) -> None:
        self.places = align(run.closure, candidate.closure)
        self._scales: dict[Tensor, float] = {}
        self._noise: set[Tensor] = set()
        self.precision = Precision()
        #: Its tensors in order, weights aside.
        self.known: dict[Tensor, Known] = {}
        self._by_digest: dict[object, Known] = {}
        self.run = _kept(run)
        self.run.advance(in_turn(self._note, watch))
        self._by_size: dict[int, list[Known]] = {}
        for known in sorted(self._by_digest.values(), key=lambda known: known.magnitude):
            self._by_size.setdefault(math.prod(known.shape), []).append(known)

    def _note(self, frame: Frame, node: Node) -> None:
        self.precision.note(frame, node)
        for tensor in () if frame.path else node.outputs:
            if weight_behind(tensor) is not None:
                continue
            array = numbers(value_of(self.run, tensor))
            if array is not None:
                self._note_scale(tensor, scale_of(array))
                data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                digest = array.shape, array.dtype, hashlib.sha1(data.data).digest()
                if digest not in self._by_digest:
                    self._by_digest[digest] = Known([], array.shape, _magnitude(array))
                self.known[tensor] = self._by_digest[digest]
                self.known[tensor].tensors.append(tensor)

    def _note_scale(self, tensor: Tensor, scale: float) -> None:
        self._scales[tensor], inputs = scale, tensor.node.inputs
        cancels = traits_of(tensor.node).adds and any(
            self._scales.get(t, 0) > 100 * scale for t in inputs
        )
        if cancels or (scale < 1e-3 and not self._noise.isdisjoint(inputs)):
            self._noise.add(tensor)

    def scaled(self, tolerance: Tolerance, tensor: Tensor) -> Tolerance:
        """The absolute tolerance must not swallow a tensor that is small all over."""
        scale = 0.0 if tensor in self._noise else self._scales.get(tensor, 0.0)
        return Tolerance(tolerance.rtol, min(tolerance.atol, 0.02 * scale or math.inf))

    def near(self, array: Array) -> Iterator[tuple[Known, float]]:
        """The values of this size that are nearest in magnitude, with the gap to each."""
        same_size, magnitude = self._by_size.get(array.size, []), _magnitude(array)
        middle = bisect_left(same_size, magnitude, key=lambda known: known.magnitude)
        window = same_size[max(0, middle - _MOST_COMPARISONS) : middle + _MOST_COMPARISONS]
        gaps = [(known, abs(known.magnitude - magnitude)) for known in window]
        return iter(sorted(gaps, key=lambda pair: pair[1])[:_MOST_COMPARISONS])


class Match(NamedTuple):
    known: Known
    #: The reference's value in the candidate's layout.
    value: Array
    same_layout: bool
    excess: float


class Pairing:
    """One run of the candidate beside the reference."""

    def __init__(
        self,
        reference: Reference,
        candidate: Run,
        limits: Limits,
        forced: Mapping[Tensor, Value] | None = None,
    ) -> None:
        """Forced tensors take the values given."""
        self.reference = reference
        self.candidate = candidate
        self.limits = limits
        self.precision = Precision()
        self.pairs: dict[Tensor, Known] = {}
        #: The candidate's tensors that the reference does not have.
        self.unpaired: set[Tensor] = set()
        #: Unpaired tensors whose place is known, each with the reference's tensor there.
        self.mismatched: dict[Tensor, Tensor] = {}
        #: Paired tensors that only repeat an earlier one, and so vouch for nothing.
        self.repeats: set[Tensor] = set()
        #: Tensors that pair only in another layout, which may be the converter's or a fault.
        self.rearranged: set[Tensor] = set()
        #: The reference's values that the candidate has.
        self.found: set[Known] = set()
        self.error: OpError | None = None
        self._forced = forced or {}
        self.run = _kept(candidate, muted=True)
        # An injected tensor's node is skipped, so it would never come up.
        for tensor, value in self.run.root.overrides.items():
            array = numbers(candidate.backend.to_numpy(value))
            self.precision[tensor] = Tolerance.of([array])
            if array is None or self._pair(tensor, array) is None:
                self.unpaired.add(tensor)

    def advance(self, stop: Stop | None) -> Self:
        try:
            self.run.advance(in_turn(self._pair_outputs, stop))
        except OpError as error:
            self.error = error
        return self

    def _pair_outputs(self, frame: Frame, node: Node) -> None:
        for tensor in () if frame.path else filter(self._forced.__contains__, node.outputs):
            frame.substitute(node, tensor.slot, self._forced[tensor])
        self.precision.note(frame, node)
        for tensor in () if frame.path else node.outputs:
            if weight_behind(tensor) is not None:
                continue
            array = numbers(value_of(self.run, tensor))
            match = None if array is None else self._pair(tensor, array)
            if array is None or match is None:
                self.unpaired.add(tensor)
            elif match.excess and is_float(array.dtype):
                theirs, like = match.value.astype(array.dtype), frame.value(tensor)
                frame.substitute(
                    node, tensor.slot, self.run.backend.from_numpy(theirs, tensor, like)
                )

    def tolerance(self, theirs: Tensor, ours: Tensor) -> Tolerance:
        narrower = max(self.reference.precision.get(theirs, EXACT), self.precision.get(ours, EXACT))
        return self.limits.over(self.reference.scaled(narrower, theirs))

    def _pair(self, tensor: Tensor, array: Array) -> Match | None:
        if (theirs := self._place_of(tensor)) is not None:
            return self._pair_in_place(tensor, theirs, array)
        matches = list(self._matches(tensor, array))
        if not matches:
            return None
        best = min(
            matches,
            key=lambda m: (
                (0, m.excess) if m.same_layout else (1 + (m.known not in self.found), m.excess)
            ),
        )
        if best.known in self.found:
            self.repeats.add(tensor)
        if not best.same_layout:
            self.rearranged.add(tensor)
        self.pairs[tensor] = best.known
        self.found.update(m.known for m in matches if m.same_layout or m is best)
        return best

    def _place_of(self, tensor: Tensor) -> Tensor | None:
        """The reference's tensor in the same place, if the values so far bear that out."""
        known, theirs = self.reference.known, self.reference.places.get(tensor)
        if theirs is None or theirs not in known:
            return None
        expected = [known[t] for t in theirs.node.inputs if t in known]
        for earlier in data_inputs(tensor.node):
            in_place = earlier not in self.rearranged and self.pairs.get(earlier) in expected
            if not in_place and earlier not in self.mismatched:
                return None
        return theirs

    def _pair_in_place(self, tensor: Tensor, theirs: Tensor, array: Array) -> Match | None:
        expected = np.asarray(value_of(self.reference.run, theirs))
        excess = compare_arrays(expected, array, self.tolerance(theirs, tensor)).excess
        if excess > 1:
            self.mismatched[tensor] = theirs
            return None
        known = self.pairs[tensor] = self.reference.known[theirs]
        self.found.add(known)
        return Match(known, expected, True, excess)

    def _matches(self, tensor: Tensor, array: Array) -> Iterator[Match]:
        scale = None
        for known, gap in self.reference.near(array):
            tolerance = self.tolerance(known.tensors[0], tensor)
            scale = scale_of(array) if scale is None else scale
            if gap > 2 * (tolerance.atol + (tolerance.rtol + 1e-6) * (known.magnitude + scale)):
                continue
            theirs = np.asarray(value_of(self.reference.run, known.tensors[0]))
            for turn, layout in enumerate(layouts(theirs, array.shape)):
                excess = compare_arrays(layout, array, tolerance).excess
                if excess <= 1:
                    yield Match(known, layout, not turn and known.shape == array.shape, excess)
                    break


def _kept(run: Run, **changes: bool) -> Run:
    """A trial that keeps its values. Three of them can be alive at once, beside a plain one."""
    return run.trial(None, keep=True, memory_limit=run.context.memory_limit // 4, **changes)


def value_of(run: Run, tensor: Tensor) -> Value:
    with np.errstate(all="ignore"):
        return run.backend.to_numpy(run.root.value(tensor))
