"""Activations, dropout and losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepper.errors import InvalidArgumentError
from stepper.kernels import shapes
from stepper.kernels.arrays import EXPAND_DIMS, check_indices
from stepper.kernels.math import EXP, SIGMOID, SUM
from stepper.kernels.op import FLOATS, REALS, Forward, Op, Symbol, elementwise, no_gradient
from stepper.values.dtypes import Array, widened

RELU = Op("Relu", lambda x: np.maximum(x, 0), lambda n, g: [n.emit(RELU_GRAD, g, n.x)], takes=REALS)
RELU_GRAD: Op = elementwise(
    "ReluGrad",
    lambda g, x: np.where(x > 0, g, 0),
    lambda n, g: [n.emit(RELU_GRAD, g, n.y)],
    meaning="slope",
)
SOFTPLUS = Op(
    "Softplus", lambda x: np.logaddexp(x, 0), lambda n, g: [g * n.emit(SIGMOID, n.x)], takes=FLOATS
)


def _shifted(logits: Array, axis: int) -> Any:
    """Logits whose largest is 0, so that `exp` cannot overflow."""
    wide = widened(logits)
    return wide - np.max(wide, shapes.axes_of(axis, wide.ndim), keepdims=True, initial=-np.inf)


def _softmax(logits: Array, *, axis: int) -> Any:
    weights = np.exp(_shifted(logits, axis))
    return weights / weights.sum(axis, keepdims=True)


def _log_softmax(logits: Array, *, axis: int) -> Any:
    shifted = _shifted(logits, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _total(n: Forward, x: Symbol) -> Symbol:
    return n.emit(SUM, x, keepdims=True, **n.attrs)


SOFTMAX = Op("Softmax", _softmax, lambda n, g: [(g - _total(n, g * n.out)) * n.out], takes=FLOATS)
LOG_SOFTMAX = Op(
    "LogSoftmax", _log_softmax, lambda n, g: [g - _total(n, g) * n.emit(EXP, n.out)], takes=FLOATS
)


def _check_labels(logits: Array, labels: Array) -> None:
    if logits.shape != labels.shape:
        raise InvalidArgumentError(f"logits {logits.shape} and labels {labels.shape} differ")


def _cross_entropy(logits: Array, labels: Array, *, axis: int) -> Any:
    _check_labels(logits, labels)
    negative_log_probs = -_log_softmax(logits, axis=axis)
    # A class that is masked out and has no weight adds nothing, where 0 * inf would be NaN.
    return np.where(
        (labels == 0) & (negative_log_probs == np.inf), 0, labels * negative_log_probs
    ).sum(axis)


def _cross_entropy_gradient(n: Forward, g: Symbol) -> Sequence[Symbol]:
    g = n.emit(EXPAND_DIMS, g, **n.attrs)
    return (
        g * (n.emit(SOFTMAX, n.x, **n.attrs) * _total(n, n.y) - n.y),
        -(g * n.emit(LOG_SOFTMAX, n.x, **n.attrs)),
    )


def _dense_labels(logits: Array, labels: Array) -> Any:
    if not logits.ndim or labels.shape != logits.shape[:-1]:
        raise InvalidArgumentError(f"labels {labels.shape} do not index logits {logits.shape}")
    check_indices(labels, logits.shape[-1])
    return labels[..., None] == np.arange(logits.shape[-1])


def _sigmoid_cross_entropy(logits: Array, labels: Array) -> Any:
    _check_labels(logits, labels)
    return np.maximum(logits, 0) - logits * labels + np.log1p(np.exp(-np.abs(logits)))


SOFTMAX_CROSS_ENTROPY = Op(
    "SoftmaxCrossEntropyWithLogits",
    _cross_entropy,
    _cross_entropy_gradient,
    shape=shapes.reduced,
    takes=FLOATS,
)
DENSE_LABELS = Op("DenseLabels", _dense_labels, no_gradient, takes=FLOATS)
SIGMOID_CROSS_ENTROPY = Op(
    "SigmoidCrossEntropyWithLogits",
    _sigmoid_cross_entropy,
    lambda n, g: (g * (n.emit(SIGMOID, n.x) - n.y), -(g * n.x)),
    takes=FLOATS,
)


def _dropout(x: Array, noise: Array, rate: Array) -> Any:
    if rate.ndim or not 0 <= rate < 1:
        raise InvalidArgumentError(f"the dropout rate must be one number in [0, 1), not {rate}")
    return np.where(np.broadcast_to(noise, x.shape) >= rate, x / (1 - rate), 0)


DROPOUT: Op = Op(
    "Dropout",
    _dropout,
    lambda n, g: (n.emit(DROPOUT, g, *n.inputs[1:]), None, g * n.out / (1 - n.inputs[2])),
    takes=FLOATS,
    broadcasts=True,
)
