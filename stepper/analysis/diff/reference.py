"""The reference's run, in which a tensor can be looked up by its value."""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.alignment import is_data
from stepper.analysis.diff.layouts import magnitude
from stepper.analysis.diff.sides import Side, on_outputs
from stepper.analysis.tolerance import SHARE_OF_SCALE, Tolerance, scale_of
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.graph import Tensor
from stepper.values.dtypes import Array, float_info, is_float, widened

_MOST_COMPARISONS = 16
# How far back to look for terms that cancel.
_CANCELLING_STEPS = 8
# A gradient may have this share of the error of the largest in its module.
_SHARE_OF_PEER = 0.05
# The units in the last place that storing an updated variable may cost.
_LAST_PLACES = 2


class _Entry(NamedTuple):
    magnitude: float
    tensor: Tensor


class Scales(NamedTuple):
    """What some results of a training step are judged against, besides their own size."""

    #: For each new value of a variable, the value that it began with, if any.
    bases: dict[Tensor, Tensor | None]
    #: For each gradient, the size of the largest in its module.
    peers: dict[Tensor, float]


class Reference(Side):
    """The reference, run to its end. No value leaves its device until it is asked about."""

    def __init__(self, call: Run, watch: Stop | None, scales: Scales | None = None) -> None:
        super().__init__(call, muted=call.context.muted)
        self._bases, self._peers = scales or Scales({}, {})
        self._steps: dict[Tensor, tuple[float, float]] = {}
        #: Each tensor's number of elements, in order and without the weights. -1 for no array.
        self.sizes: dict[Tensor, int] = {}
        self._unindexed: dict[int, list[Tensor]] = {}
        self._index: dict[int, list[_Entry]] = {}
        self._equals: dict[Tensor, list[Tensor]] = {}
        self._scales: dict[Tensor, float] = {}
        self._residues: dict[Tensor, bool] = {}
        # An injected tensor's node is skipped, so it would never come up.
        for tensor in self.run.root.overrides:
            self._note_size(self.run.root, tensor)
        self.run.advance(in_turn(self.precision.note, on_outputs(self._note_size), watch))

    def _note_size(self, frame: Frame, tensor: Tensor) -> None:
        if tensor not in self.sizes and is_data(tensor):
            shape = self.backend.shape_of(frame.value(tensor))
            self.sizes[tensor] = size = -1 if shape is None else math.prod(shape)
            self._unindexed.setdefault(size, []).append(tensor)

    def _entries(self, size: int) -> list[_Entry]:
        """One tensor for each distinct value of this size, sorted by magnitude."""
        if size not in self._index:
            groups: dict[object, list[Tensor]] = {}
            entries = []
            for tensor in self._unindexed.pop(size, ()):
                if (array := self.array(tensor)) is not None:
                    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                    key = array.shape, array.dtype, hashlib.sha1(data.data).digest()
                    if key not in groups:
                        entries.append(_Entry(magnitude(array), tensor))
                    self._equals[tensor] = groups.setdefault(key, [])
                    groups[key].append(tensor)
            self._index[size] = sorted(entries, key=lambda entry: entry.magnitude)
        return self._index[size]

    def equals(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that have exactly this one's value, in order and with itself among them."""
        self._entries(self.sizes.get(tensor, -1))
        return self._equals.get(tensor, [tensor])

    def first_with_value(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for all those that are equal to this one."""
        return self.equals(tensor)[0]

    def near(self, array: Array) -> Iterator[tuple[Tensor, float, float]]:
        """The tensors of this size that are nearest in magnitude, with theirs and the gap to it."""
        entries, own = self._entries(array.size), magnitude(array)
        middle = bisect_left(entries, own, key=lambda entry: entry.magnitude)
        window = entries[max(0, middle - _MOST_COMPARISONS) : middle + _MOST_COMPARISONS]
        window.sort(key=lambda entry: abs(entry.magnitude - own))
        return ((e.tensor, e.magnitude, abs(e.magnitude - own)) for e in window[:_MOST_COMPARISONS])

    def scale(self, tensor: Tensor) -> float:
        """The size of a tensor's larger elements, or 0 if it is no array."""
        if tensor not in self._scales:
            array = self.array(tensor) if tensor in self.sizes else None
            self._scales[tensor] = 0.0 if array is None else scale_of(array)
        return self._scales[tensor]

    def fitted(self, tolerance: Tolerance, tensor: Tensor) -> Tolerance:
        """A tolerance whose `atol` does not swallow a tensor that is small all over."""
        if tensor in self._bases and tolerance.rtol:
            return self._for_update(tolerance, tensor)
        if tensor in self._peers or (self.closure.graph.is_recording and tensor in self.backward):
            return self._for_gradient(tolerance, tensor)
        most = SHARE_OF_SCALE * self.scale(tensor)
        if 0 < most < tolerance.atol and not self._is_residue(tensor, _CANCELLING_STEPS):
            return Tolerance(tolerance.rtol, most)
        return tolerance

    def is_gradient(self, tensor: Tensor) -> bool:
        """Whether a result is the gradient of an input or a variable."""
        return tensor in self._peers

    def is_of_training(self, tensor: Tensor) -> bool:
        """Whether a result is a gradient or an update, whose small elements are no channels."""
        return tensor in self._peers or tensor in self._bases

    def is_residual_gradient(self, tensor: Tensor) -> bool:
        """Whether a gradient is 0 but for rounding, as that of a bias before a softmax is."""
        peer = self._peers.get(tensor)
        return peer is not None and self.scale(tensor) < self.precision[tensor].rtol * peer

    def _for_gradient(self, tolerance: Tolerance, tensor: Tensor) -> Tolerance:
        """Its size is as arbitrary as the loss's, so no error is small in itself."""
        rtol, peer = tolerance.rtol, self._peers.get(tensor) or self.scale(tensor)
        share = 1.0 if self.is_residual_gradient(tensor) else _SHARE_OF_PEER
        return Tolerance(rtol, share * rtol * peer) if peer else tolerance

    def _for_update(self, tolerance: Tolerance, tensor: Tensor) -> Tolerance:
        """A step is far smaller than its variable, so it is judged at its own size."""
        base, new = self._bases[tensor], self.array(tensor)
        if base is None or new is None or not is_float(new.dtype):
            return Tolerance(tolerance.rtol, 0.0)
        if tensor not in self._steps:
            with np.errstate(all="ignore"):
                step = np.abs(widened(new) - widened(self.value(base)))
            largest = float(np.max(step, initial=0, where=np.isfinite(step)))
            self._steps[tensor] = _LAST_PLACES * float(float_info(new.dtype).eps), largest
        storage, largest = self._steps[tensor]
        return Tolerance(storage, tolerance.rtol * largest)

    def _is_residue(self, tensor: Tensor, steps: int) -> bool:
        """Whether a tensor is only the rounding that is left of terms that cancel."""
        if tensor not in self._residues:
            scale = self.scale(tensor)
            inputs = [t for t in tensor.node.inputs if steps and t in self.sizes]
            cancels = traits_of(tensor.node).adds and any(
                self.scale(t) > 100 * scale for t in inputs
            )
            self._residues[tensor] = cancels or (
                scale < 1e-3 and any(self._is_residue(t, steps - 1) for t in inputs)
            )
        return self._residues[tensor]
