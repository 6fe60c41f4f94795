"""Ops that fold axes away, and those that spread a gradient back over them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stepper.errors import InvalidArgumentError
from stepper.kernels import shapes
from stepper.kernels.op import BOOLS, NUMBERS, REALS, Op, no_gradient
from stepper.kernels.shapes import Axes, axes_of
from stepper.values.dtypes import Array, widened


def _count(x: Array, axis: Axes) -> int:
    return math.prod(x.shape[each] for each in axes_of(axis, x.ndim))


def _sum(x: Array, *, axis: Axes, keepdims: bool) -> Any:
    wide = widened(x)
    return np.sum(wide, axes_of(axis, x.ndim), wide.dtype, keepdims=keepdims)


def _mean(x: Array, *, axis: Axes, keepdims: bool) -> Any:
    count = _count(x, axis)
    if x.dtype.kind in "fc":
        return _sum(x, axis=axis, keepdims=keepdims) / count
    if not count:
        raise InvalidArgumentError("the mean of no integers is a division by zero")
    total = np.sum(x, axes_of(axis, x.ndim), keepdims=keepdims)
    # Integers round toward zero.
    return (total - np.fmod(total, count)) // count


def _spread(g: Array, x: Array, *, axis: Axes, keepdims: bool) -> Array:
    return np.broadcast_to(g if keepdims else np.expand_dims(g, axes_of(axis, x.ndim)), x.shape)


def _spread_evenly(g: Array, x: Array, *, axis: Axes, keepdims: bool) -> Array:
    return _spread(widened(g) / _count(x, axis), x, axis=axis, keepdims=keepdims)


SUM: Op = Op(
    "Sum",
    _sum,
    lambda n, g: [n.emit(SUM_GRAD, g, n.x, **n.attrs)],
    shape=shapes.reduced,
    takes=NUMBERS,
)
SUM_GRAD: Op = Op(
    "SumGrad", _spread, lambda n, g: [n.emit(SUM, g, **n.attrs)], shape=shapes.of_second
)
MEAN: Op = Op(
    "Mean",
    _mean,
    lambda n, g: [n.emit(MEAN_GRAD, g, n.x, **n.attrs)],
    shape=shapes.reduced,
    takes=NUMBERS,
)
MEAN_GRAD: Op = Op(
    "MeanGrad", _spread_evenly, lambda n, g: [n.emit(MEAN, g, **n.attrs)], shape=shapes.of_second
)


def _extremum(type: str, pick: np.ufunc, worst: float) -> Op:
    """`worst` is the result over no elements. Ties share the gradient equally."""

    def kernel(x: Array, *, axis: Axes, keepdims: bool) -> Any:
        initial = worst
        if x.dtype.kind != "f":
            initial = np.iinfo(x.dtype).min if worst < 0 else np.iinfo(x.dtype).max
        return pick.reduce(x, axes_of(axis, x.ndim), keepdims=keepdims, initial=initial)

    def shares(x: Array, *, axis: Axes) -> Any:
        picked = x == kernel(x, axis=axis, keepdims=True)
        return picked / np.sum(picked, axis, keepdims=True)

    share = Op(f"{type}Share", shares, no_gradient)
    return Op(
        type,
        kernel,
        lambda n, g: [
            n.emit(SUM_GRAD, g, n.x, **n.attrs) * n.emit(share, n.x, axis=n.attrs["axis"])
        ],
        shape=shapes.reduced,
        takes=REALS,
    )


def _truth(type: str, fold: np.ufunc) -> Op:
    def kernel(x: Array, *, axis: Axes, keepdims: bool) -> Any:
        return fold.reduce(x, axes_of(axis, x.ndim), keepdims=keepdims)

    return Op(type, kernel, shape=shapes.reduced, takes=BOOLS)


def _position(type: str, find: Callable[[Array, int], Any]) -> Op:
    def kernel(x: Array, *, axis: int, dtype: object) -> Any:
        return find(x, *axes_of(axis, x.ndim))

    return Op(type, kernel, shape=shapes.reduced, takes=BOOLS + REALS)


MAX = _extremum("Max", np.maximum, -math.inf)
MIN = _extremum("Min", np.minimum, math.inf)
ALL = _truth("All", np.logical_and)
ANY = _truth("Any", np.logical_or)
ARG_MAX = _position("ArgMax", np.argmax)
ARG_MIN = _position("ArgMin", np.argmin)


def _sum_like(g: Array, x: Array) -> Any:
    if g.shape == x.shape:
        return g
    padded = (1,) * (g.ndim - x.ndim) + x.shape
    if g.ndim < x.ndim or any(size not in (1, g.shape[i]) for i, size in enumerate(padded)):
        raise InvalidArgumentError(f"a gradient of shape {g.shape} cannot be summed to {x.shape}")
    stretched = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return _sum(g, axis=stretched, keepdims=True).reshape(x.shape)


#: Undoes broadcasting, by the shapes that its inputs have when it runs.
SUM_LIKE: Op = Op(
    "SumLike",
    _sum_like,
    lambda n, g: [n.emit(BROADCAST_LIKE, g, n.x)],
    shape=shapes.of_second,
    meaning="sum",
)
BROADCAST_LIKE: Op = Op(
    "BroadcastLike",
    lambda x, like: np.broadcast_to(x, like.shape),
    lambda n, g: [n.emit(SUM_LIKE, g, n.x)],
    shape=shapes.of_second,
)
