"""How near a run's outputs are to the reference's."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from stepper.analysis.diff.alignment import is_weight
from stepper.analysis.diff.layouts import numbers
from stepper.analysis.noise_figures import EXACT_DB, OutputNoise
from stepper.analysis.quantisation.channels import Channels, small_channels
from stepper.analysis.quantisation.codes import Codes
from stepper.analysis.quantisation.noise import Powers, is_signal, powers
from stepper.analysis.tolerance import EXACT, compare
from stepper.closure import upstream
from stepper.engine.traits import settings_of, traits_of
from stepper.graph import Node, Tensor, Value
from stepper.values.arrays import arrays_in
from stepper.values.dtypes import Array, is_float, widened

_LINEAR = ("gemm", "linear", "matmul")


class Output:
    """One of the reference's outputs, to hold others against."""

    def __init__(self, theirs: Tensor, expected: Value) -> None:
        self._theirs, self._expected = theirs, expected
        self._floats = _floats_in(expected)
        #: Whether it has no floats, but labels or indices, which are either right or wrong.
        self.is_labels = self._floats is None
        self._small = [] if self._floats is None else [*small_channels(self._floats)]

    def snr_db(self, actual: Value) -> float:
        """The worst ratio of any part. For labels, one wrong in a hundred counts as 20 dB."""
        return min(self._parts(actual).values())

    def has_nan_unlike(self, actual: Value) -> bool:
        """Whether the reference has a NaN, and so cannot say what another value should be."""
        has_nan = self._floats is not None and bool(np.isnan(self._floats).any())
        return has_nan and self.snr_db(actual) <= -EXACT_DB

    def figures(self, name: str, actual: Value) -> OutputNoise:
        """All that a report says of the candidate's output of this name."""
        parts = self._parts(actual)
        worst = min(parts, key=parts.__getitem__)
        figures = OutputNoise(tensor=name, snr_db=parts[worst])
        expected, floats = self._floats, _floats_in(actual)
        if expected is None:
            return figures | {"top1": 1 - self._labels(actual).ratio} if parts[0] >= 0 else figures
        if floats is None or floats.shape != expected.shape:
            return figures
        figures["whole_db"] = parts[0]
        if (cosine := _cosine(expected, floats)) is not None:
            figures["cosine"] = cosine
        if expected.size and (axis := _class_axis(self._theirs.node, expected)) is not None:
            figures["top1"] = float(np.mean(expected.argmax(axis) == floats.argmax(axis)))
        if worst:
            small: Channels = self._small[worst - 1]
            figures["axis"], figures["channels"] = small.axis, small.indices.tolist()
        return figures

    def _parts(self, actual: Value) -> dict[int, float]:
        """The ratio of the whole, numbered 0, and of each group of small channels."""
        if self._floats is None:
            return {0: self._labels(actual).db}
        floats = _floats_in(actual)
        if floats is None or floats.shape != self._floats.shape:
            return {0: -EXACT_DB}
        small = (powers(part.of(self._floats), part.of(floats)) for part in self._small)
        return {at: each.db for at, each in enumerate((powers(self._floats, floats), *small))}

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


def _class_axis(node: Node, scores: Array) -> int | None:
    """The axis of the classes, if the output of this node looks like scores for some."""
    while traits_of(node).layout and node.word != "transpose" and node.inputs:
        node = node.inputs[0].node
    is_bias = node.word == "add" and any(map(is_weight, node.inputs))
    words = [t.node.word for t in node.inputs] if is_bias else [node.word]
    if node.word in ("softmax", "logsoftmax"):
        axis = int(settings_of(node).get("axis", -1))
    elif scores.ndim == 2 or (scores.ndim in (1, 3) and any(word in _LINEAR for word in words)):
        axis = -1
    else:
        return None
    return axis if -scores.ndim <= axis < scores.ndim and scores.shape[axis] > 1 else None
