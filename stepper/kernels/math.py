"""Comparisons, arithmetic, the matrix product and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from stepper.errors import InvalidArgumentError
from stepper.kernels import shapes
from stepper.kernels.op import (
    BOOLS,
    FLOATS,
    INEXACT,
    NUMBERS,
    REALS,
    TEXT,
    Forward,
    Op,
    Symbol,
    elementwise,
    linear,
    no_gradient,
)
from stepper.kernels.shapes import Axes, axes_of
from stepper.values.dtypes import Array, DType, widened

# Comparisons and selection

_BOOL = np.dtype(bool)

EQUAL = elementwise("Equal", np.equal, gives=_BOOL, meaning="eq")
NOT_EQUAL = elementwise("NotEqual", np.not_equal, gives=_BOOL, meaning="ne")
LESS = elementwise("Less", np.less, takes=REALS, gives=_BOOL, meaning="lt")
LESS_EQUAL = elementwise("LessEqual", np.less_equal, takes=REALS, gives=_BOOL, meaning="le")
GREATER = elementwise("Greater", np.greater, takes=REALS, gives=_BOOL, meaning="gt")
GREATER_EQUAL = elementwise(
    "GreaterEqual", np.greater_equal, takes=REALS, gives=_BOOL, meaning="ge"
)

LOGICAL_AND = elementwise("LogicalAnd", np.logical_and, takes=BOOLS)
LOGICAL_OR = elementwise("LogicalOr", np.logical_or, takes=BOOLS)
LOGICAL_XOR = elementwise("LogicalXor", np.logical_xor, takes=BOOLS)
LOGICAL_NOT = Op("LogicalNot", np.logical_not, takes=BOOLS)

IS_NAN = Op("IsNan", np.isnan, takes=FLOATS, gives=_BOOL)
IS_INF = Op("IsInf", np.isinf, takes=FLOATS, gives=_BOOL)
IS_FINITE = Op("IsFinite", np.isfinite, takes=FLOATS, gives=_BOOL)


def split_gradient(n: Forward, g: Symbol, mask: Symbol) -> Sequence[Symbol]:
    """The gradient `g` as two: the part where `mask` is true, and the rest."""
    return n.emit(SELECT, mask, g, 0), n.emit(SELECT, mask, 0, g)


def _picks_rows(condition: shapes.Sizes, values: shapes.Sizes) -> bool:
    """Whether the condition is a vector with one entry for each row, as TensorFlow 1 reads it."""
    return len(condition) == 1 and len(values) > 1 and condition[0] == values[0]


def _select(condition: Array, x: Array, y: Array) -> Array:
    if condition.ndim == 1:
        values = np.broadcast_shapes(x.shape, y.shape)
        if _picks_rows(condition.shape, values):
            condition = np.expand_dims(condition, tuple(range(1, len(values))))
    return np.where(condition, x, y)


@shapes.needs_ranks
def _selected(condition: shapes.Sizes, x: shapes.Sizes, y: shapes.Sizes) -> Any:
    values = shapes.broadcast(x, y)
    return values if _picks_rows(condition, values) else shapes.broadcast(condition, values)


SELECT: Op = Op(
    "Select",
    _select,
    lambda n, g: (None, *split_gradient(n, g, n.x)),
    shape=_selected,
    takes=BOOLS,
    gives=1,
    broadcasts=True,
    meaning="where",
)
WHERE = Op(
    "Where",
    np.argwhere,
    shape=lambda x: (None, None if x is None else len(x)),
    takes=BOOLS + REALS,
    gives=np.dtype(np.int64),
    meaning="nonzero",
)


# Arithmetic


def _with_zero_check(divide: np.ufunc) -> Callable[[Array, Array], Any]:
    def kernel(x: Array, y: Array) -> Any:
        if y.dtype.kind != "f" and not y.all():
            raise InvalidArgumentError("integer division by zero")
        return divide(x, y)

    return kernel


def _add_n(*terms: Array) -> Array:
    if len({term.shape for term in terms}) > 1:
        raise InvalidArgumentError("the terms must all have the same shape")
    return reduce(np.add, terms)


def _quotient_gradient(n: Forward, g: Symbol) -> Sequence[Symbol]:
    scaled = g / n.y
    return scaled, -(scaled * n.out)


def _clip_gradient(n: Forward, g: Symbol) -> Sequence[Symbol]:
    x, low, high = n.inputs
    below_high, to_low = split_gradient(n, g, n.emit(MINIMUM, x, high) >= low)
    to_x, to_high = split_gradient(n, below_high, x <= high)
    return to_x, to_low, to_high


ADD = elementwise("Add", np.add, lambda n, g: (g, g), takes=NUMBERS + TEXT)
SUB = elementwise("Sub", np.subtract, lambda n, g: (g, -g), takes=NUMBERS)
MUL = elementwise("Mul", np.multiply, lambda n, g: (g * n.y, g * n.x), takes=NUMBERS)
REAL_DIV = elementwise("RealDiv", np.divide, _quotient_gradient, takes=INEXACT, meaning="div")
FLOOR_DIV = elementwise(
    "FloorDiv", _with_zero_check(np.floor_divide), no_gradient, takes=REALS, meaning="div"
)
FLOOR_MOD = elementwise(
    "FloorMod",
    _with_zero_check(np.mod),
    lambda n, g: (g, -(g * (n.x // n.y))),
    takes=REALS,
    meaning="mod",
)
ADD_N = Op(
    "AddN",
    _add_n,
    lambda n, g: [g] * len(n.inputs),
    shape=shapes.same,
    takes=NUMBERS,
    meaning="add",
)
# At a tie, the first operand gets the whole gradient.
MAXIMUM = elementwise(
    "Maximum",
    np.maximum,
    lambda n, g: split_gradient(n, g, n.x >= n.y),
    takes=REALS,
    meaning="max",
)
MINIMUM = elementwise(
    "Minimum",
    np.minimum,
    lambda n, g: split_gradient(n, g, n.x <= n.y),
    takes=REALS,
    meaning="min",
)
CLIP = elementwise(
    "ClipByValue",
    lambda x, low, high: np.maximum(np.minimum(x, high), low),
    _clip_gradient,
    takes=REALS,
    meaning="clip",
)


def _log_of_base(n: Forward) -> Symbol:
    """`log(x)` for the gradient of `x ** y` by `y`. It is 0, and not NaN, where `x <= 0`."""
    return n.emit(LOG, n.emit(SELECT, n.x > 0, n.x, 1))


POW = elementwise(
    "Pow",
    np.power,
    lambda n, g: (g * n.emit(POW_SLOPE, n.x, n.y), g * n.out * _log_of_base(n)),
    takes=NUMBERS,
)
POW_SLOPE: Op = elementwise(
    "PowSlope",
    lambda x, y: np.where(y == 0, 0, y * np.power(x, y - 1)),
    lambda n, g: (
        g * n.y * n.emit(POW_SLOPE, n.x, n.y - 1),
        g * n.x ** (n.y - 1) * (1 + n.y * _log_of_base(n)),
    ),
)

NEG = Op("Neg", np.negative, lambda n, g: [-g], takes=NUMBERS)
SIGN = Op("Sign", np.sign, no_gradient, takes=REALS)
FLOOR = Op("Floor", np.floor, no_gradient, takes=FLOATS)
CEIL = Op("Ceil", np.ceil, no_gradient, takes=FLOATS)
ABS = Op("Abs", np.abs, lambda n, g: [g * n.emit(SIGN, n.x)], takes=REALS)
SQUARE = Op("Square", np.square, lambda n, g: [g * (2 * n.x)], takes=NUMBERS)
EXP = Op("Exp", np.exp, lambda n, g: [g * n.out], takes=INEXACT)
LOG = Op("Log", np.log, lambda n, g: [g / n.x], takes=INEXACT)
SIN: Op = Op("Sin", np.sin, lambda n, g: [g * n.emit(COS, n.x)], takes=INEXACT)
COS: Op = Op("Cos", np.cos, lambda n, g: [-(g * n.emit(SIN, n.x))], takes=INEXACT)


def _with_fused_gradient(
    type: str,
    kernel: Callable[[Array], Any],
    scale: Callable[[Array, Array], Any],
    curvature: Callable[[Symbol], Symbol],
    takes: str = INEXACT,
) -> Op:
    """An op whose gradient is one node, `scale(g, y)`, where `y` is the op's output.

    `curvature(y)` is the derivative of `scale(1, y)`.
    """
    slope: Op = elementwise(
        f"{type}Grad",
        scale,
        lambda n, g: (n.emit(slope, g, n.y), g * n.x * curvature(n.y)),
        meaning="slope",
    )
    return Op(type, kernel, lambda n, g: [n.emit(slope, g, n.out)], takes=takes)


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


SQRT = _with_fused_gradient("Sqrt", np.sqrt, lambda g, y: 0.5 * g / y, lambda y: -0.5 / (y * y))
RSQRT = _with_fused_gradient(
    "Rsqrt", lambda x: 1 / np.sqrt(x), lambda g, y: -0.5 * g * y * y * y, lambda y: -1.5 * y * y
)
TANH = _with_fused_gradient("Tanh", np.tanh, lambda g, y: g * (1 - y * y), lambda y: -2 * y)
SIGMOID = _with_fused_gradient(
    "Sigmoid", _sigmoid, lambda g, y: g * y * (1 - y), lambda y: 1 - 2 * y, takes=FLOATS
)


def _cast(x: Array, *, dtype: DType) -> Array:
    return (x if dtype.kind in "bc" else x.real).astype(dtype)


CAST: Op = Op("Cast", _cast, lambda n, g: [n.emit(CAST, g, dtype=n.x.dtype)], takes=BOOLS + NUMBERS)


def _matmul(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Any:
    if a.ndim < 2 or b.ndim < 2:
        raise InvalidArgumentError(f"matmul needs rank 2 or more, not {a.shape} and {b.shape}")
    a, b = a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b
    if a.shape[-1] != b.shape[-2]:
        raise InvalidArgumentError(
            f"cannot multiply {a.shape} by {b.shape}: "
            f"the inner sizes {a.shape[-1]} and {b.shape[-2]} differ"
        )
    return np.matmul(a, b)


def _matmul_gradient(n: Forward, g: Symbol) -> Sequence[Symbol]:
    def times(a: Symbol, flip_a: bool, b: Symbol, flip_b: bool) -> Symbol:
        return n.emit(MATMUL, a, b, transpose_a=flip_a, transpose_b=flip_b)

    flip_x, flip_y = n.attrs["transpose_a"], n.attrs["transpose_b"]
    return (
        times(n.y, flip_y, g, True) if flip_x else times(g, False, n.y, not flip_y),
        times(g, True, n.x, flip_x) if flip_y else times(n.x, not flip_x, g, False),
    )


MATMUL = Op(
    "MatMul", _matmul, _matmul_gradient, shape=shapes.product, takes=NUMBERS, broadcasts=True
)


# Reductions, and the ops that spread a gradient back over the reduced axes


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


SUM, SUM_GRAD = linear("Sum", _sum, _spread, shape=shapes.reduced, takes=NUMBERS)
MEAN, MEAN_GRAD = linear("Mean", _mean, _spread_evenly, shape=shapes.reduced, takes=NUMBERS)


def _extremum(type: str, pick: np.ufunc, identity: float) -> Op:
    """The op `Max` or `Min`. Over no elements it gives `identity`. Ties share the gradient."""

    def kernel(x: Array, *, axis: Axes, keepdims: bool) -> Any:
        initial = identity
        if x.dtype.kind != "f":
            initial = np.iinfo(x.dtype).min if identity < 0 else np.iinfo(x.dtype).max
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


def _logical_reduction(type: str, fold: np.ufunc) -> Op:
    def kernel(x: Array, *, axis: Axes, keepdims: bool) -> Any:
        return fold.reduce(x, axes_of(axis, x.ndim), keepdims=keepdims)

    return Op(type, kernel, shape=shapes.reduced, takes=BOOLS)


def _arg_extremum(type: str, find: Callable[[Array, int], Any]) -> Op:
    def kernel(x: Array, *, axis: int, dtype: object) -> Any:
        return find(x, *axes_of(axis, x.ndim))

    return Op(type, kernel, shape=shapes.reduced, takes=BOOLS + REALS)


MAX = _extremum("Max", np.maximum, -math.inf)
MIN = _extremum("Min", np.minimum, math.inf)
ALL = _logical_reduction("All", np.logical_and)
ANY = _logical_reduction("Any", np.logical_or)
ARG_MAX = _arg_extremum("ArgMax", np.argmax)
ARG_MIN = _arg_extremum("ArgMin", np.argmin)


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
