"""How near a run's outputs are to the reference's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from stepper.analysis.diff.layouts import numbers
from stepper.analysis.quantisation.codes import Codes
from stepper.analysis.quantisation.noise import Powers, is_signal, powers
from stepper.analysis.report.quantisation import EXACT_DB, OutputNoise
from stepper.analysis.tolerance import EXACT, Signal, compare
from stepper.closure import upstream
from stepper.graph import Tensor, Value
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import Array, is_float, widened


class Output:
    """One of the reference's outputs, to hold others against."""

    def __init__(self, signal: Signal) -> None:
        self._expected, self._floats = signal.expected, _floats_in(signal.expected)
        #: Whether it has no floats, but labels or indices, which are either right or wrong.
        self.is_labels = self._floats is None
        self._signal = signal if signal.floats is not None else Signal(self._floats, has_rows=False)

    def snr_db(self, actual: Value) -> float:
        """The worst ratio in any respect. For labels, one wrong in a hundred counts as 20 dB."""
        return min(figures["snr_db"] for figures in self._ratios("", actual))

    def has_nan_unlike(self, actual: Value) -> bool:
        """Whether the reference has a NaN, and so cannot say what another value should be."""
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
        difference = compare(self._expected, actual, EXACT)
        if difference.excess and not difference.elements:
            return Powers(0, 1)
        return Powers(sum(array.size for array in arrays_in(self._expected)), difference.elements)


class Outputs(dict[Tensor, Output]):
    """The reference's output for each of the candidate's."""

    def __init__(self, expected: Mapping[Tensor, Output], codes: Codes) -> None:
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
