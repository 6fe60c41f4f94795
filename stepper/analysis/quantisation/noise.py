"""Measures noise: in one array, in a model's outputs, and how much of it rounding can explain."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import numbers, with_masks_of
from stepper.analysis.diff.sides import share_of_memory, stand_in
from stepper.analysis.quantisation.codes import Codes, nudged
from stepper.analysis.report.quantisation import EXACT_DB, OutputNoise
from stepper.analysis.tolerance import EXACT, Signal, compare, is_mask
from stepper.closure import upstream
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import Node, Tensor, Value
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import Array, is_float, widened

_CHUNK = 1 << 20
_COPIES = 4


class Powers(NamedTuple):
    """The sum of the squares of some values, and that of their errors."""

    signal: float
    noise: float

    @property
    def ratio(self) -> float:
        """The noise as a share of the signal."""
        if not self.noise:
            return 0.0
        return self.noise / self.signal if self.signal else math.inf

    @property
    def db(self) -> float:
        """The signal-to-noise ratio in decibels, which stays finite for exact values too."""
        limit = 10 ** (EXACT_DB / 10)
        return 0.0 - 10 * math.log10(min(max(self.ratio, 1 / limit), limit))


def is_signal(array: Array) -> Array:
    """Which elements are ordinary numbers, and not masks, NaNs or Infs."""
    return np.asarray(np.isfinite(array) & ~is_mask(array))


def powers(expected: Array, actual: Array) -> Powers:
    """The signal in `expected`, and the noise by which `actual` differs from it.

    Masks and NaNs that both arrays have count as neither. Unlike shapes are all noise.
    """
    if expected.shape != actual.shape:
        return Powers(0.0, math.inf)
    left, right = expected.reshape(-1), actual.reshape(-1)
    signal = noise = 0.0
    for start in range(0, left.size, _CHUNK):
        a, b = (widened(side[start : start + _CHUNK]).astype(np.float64) for side in (left, right))
        with np.errstate(all="ignore"):
            errors = a - b
            if not (ordinary := is_signal(a)).all():
                a = with_masks_of(b, a)
                errors = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, a - b)
                a = a[ordinary]
            signal, noise = signal + float(a @ a), noise + float(errors @ errors)
    return Powers(signal, math.inf if math.isnan(noise) else noise)


class ExpectedOutput:
    """One of the reference's outputs, against which other values of it are measured."""

    def __init__(self, signal: Signal) -> None:
        self._expected, self._floats = signal.expected, _floats_in(signal.expected)
        #: Whether it has no floats, but labels or indices, which are either right or wrong.
        self.is_labels = self._floats is None
        self._signal = signal if signal.floats is not None else Signal(self._floats, has_rows=False)

    def snr_db(self, actual: Value) -> float:
        """A value's signal-to-noise ratio, in the respect of `Signal` in which it is worst.

        For labels, one wrong in a hundred counts as 20 dB.
        """
        return min(figures["snr_db"] for figures in self._ratios("", actual))

    def has_nan_unlike(self, actual: Value) -> bool:
        """Whether the reference has a NaN that another value lacks, so that there is no ratio."""
        has_nan = self._floats is not None and bool(np.isnan(self._floats).any())
        return has_nan and self.snr_db(actual) <= -EXACT_DB

    def figures(self, name: str, actual: Value) -> OutputNoise:
        """All that a report says of the candidate's output of this name."""
        ratios = [*self._ratios(name, actual)]
        figures, whole_db = min(ratios, key=lambda each: each["snr_db"]), ratios[0]["snr_db"]
        expected, floats = self._floats, _floats_in(actual)
        if expected is None:
            return figures | {"top1": 1 - self._labels(actual).ratio} if whole_db >= 0 else figures
        if floats is None or floats.shape != expected.shape:
            return figures
        figures["whole_db"] = whole_db
        if (cosine := _cosine(expected, floats)) is not None:
            figures["cosine"] = cosine
        if expected.size and (axis := self._signal.class_axis) is not None:
            figures["top1"] = float(np.mean(expected.argmax(axis) == floats.argmax(axis)))
        return figures

    def _ratios(self, name: str, actual: Value) -> Iterator[OutputNoise]:
        """The ratio of the whole, and then the ratio in each other respect that its signal has."""
        signal, expected, floats = self._signal, self._floats, _floats_in(actual)
        if expected is None or floats is None:
            db = self._labels(actual).db if expected is None else -EXACT_DB
            yield OutputNoise(tensor=name, snr_db=db)
            return
        yield OutputNoise(tensor=name, snr_db=powers(expected, floats).db)
        if signal.like(floats) is None:
            return
        for small in signal.small_channels:
            db = powers(expected[small.key], floats[small.key]).db
            channels = small.indices.tolist()
            yield OutputNoise(tensor=name, snr_db=db, axis=small.axis, channels=channels)
        for axis in signal.offset_axes:
            db = powers(*(signal.without_offset(each, axis) for each in (expected, floats))).db
            yield OutputNoise(tensor=name, snr_db=db, measured_on="centred rows", axis=axis)
        if signal.class_axis is not None and (lost := signal.lost_choices(floats)) is not None:
            db = Powers(lost.size // lost.shape[signal.class_axis], int(lost.sum())).db
            yield OutputNoise(tensor=name, snr_db=db, measured_on="choices")

    def _labels(self, actual: Value) -> Powers:
        """The number of labels as the signal, and the number of wrong ones as the noise."""
        difference = compare(self._expected, actual, EXACT)
        if difference.excess and not difference.elements:
            return Powers(0, 1)
        return Powers(sum(array.size for array in arrays_in(self._expected)), difference.elements)


class ExpectedOutputs(dict[Tensor, ExpectedOutput]):
    """The reference's output for each of the candidate's."""

    def __init__(self, expected: Mapping[Tensor, ExpectedOutput], codes: Codes) -> None:
        super().__init__(expected)
        floats = [tensor for tensor, output in self.items() if not output.is_labels]
        unseen = (codes.ops.keys() | codes.rounding_within) - upstream(floats)
        #: A near tie flips a label, so where its scores are an output too, those are judged.
        self.judged = [
            tensor
            for tensor, output in self.items()
            if not output.is_labels
            or not floats
            or any(not codes.is_conversion(node) for node in unseen & upstream([tensor]))
        ]

    def snr_db(self, values: Mapping[Tensor, Value]) -> float:
        """The worst ratio among these outputs of a run. Any others are taken to be exact."""
        ratios = (self[t].snr_db(values[t]) for t in self.judged if t in values)
        return min(ratios, default=EXACT_DB)


def _floats_in(value: Value) -> Array | None:
    """An array of floats as it is, and the floats of a sequence or a map in a row."""
    if (array := numbers(value)) is not None:
        return widened(array) if is_float(array.dtype) else None
    arrays = [widened(array).ravel() for array in arrays_in(value) if is_float(array.dtype)]
    return np.concatenate(arrays) if arrays else None


def _cosine(expected: Array, actual: Array) -> float | None:
    a, b = (array[is_signal(expected)].astype(np.float64) for array in (expected, actual))
    with np.errstate(all="ignore"):
        cosine = a @ b / np.sqrt((a @ a) * (b @ b))
    return float(np.clip(cosine, -1, 1)) if np.isfinite(cosine) else None


class NudgedRuns:
    """Copies of a call that run beside it, with every code moved one step up or down at random.

    How far they stray bounds what rounding can explain. Rounding moves a value by 0.29 steps on
    average, so these are 11 dB noisier.
    """

    def __init__(self, call: Run, codes: Codes) -> None:
        self._codes = codes
        self._random = np.random.default_rng(0)
        limit = share_of_memory(call) // _COPIES
        self._runs = [call.trial(muted=True, memory_limit=limit) for _ in range(_COPIES)]
        self._latest: dict[Tensor, list[Array]] = {}

    def advance(self, node: Node) -> None:
        """Run, in each copy, the node that the call itself has just run."""
        self._latest = {tensor: [] for tensor in node.outputs}
        for run in list(self._runs):
            try:
                run.root.advance([node], self._nudge)
            except OpError:
                # Noise can change a decision, and so make a node fail.
                self._runs.remove(run)

    def spread(self, tensor: Tensor, actual: Array) -> float:
        """The mean noise of the copies' values for an output of the node that ran last."""
        draws = [powers(actual, draw).noise for draw in self._latest.get(tensor, ())]
        return sum(draws) / len(draws) if draws else 0.0

    def share(self, values: Mapping[Tensor, Value]) -> None:
        """Have each copy go on from these values of the latest node's outputs."""
        for run in self._runs:
            for tensor, value in values.items():
                if tensor in self._latest:
                    run.root.substitute(tensor.node, tensor.slot, value)

    def _nudge(self, frame: Frame, node: Node) -> None:
        codes = self._codes
        for tensor in () if frame.path else node.outputs:
            if tensor not in codes.static and (real := codes.real(frame, tensor)) is not None:
                self._latest[tensor].append(real)
            coded = codes.weights.get(tensor) or codes.written.get(tensor)
            if coded is not None:
                array = numbers(frame.context.backend.to_numpy(frame.value(tensor)))
                assert array is not None
                moved = nudged(array, coded.bits, self._random)
                frame.substitute(node, tensor.slot, stand_in(frame, tensor, moved))
