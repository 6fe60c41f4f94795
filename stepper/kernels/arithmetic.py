"""Arithmetic on elements, and the matrix product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from stepper.errors import InvalidArgumentError
from stepper.kernels import shapes
from stepper.kernels.logic import SELECT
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
    no_gradient,
)
from stepper.values.dtypes import Array, DType


def _refusing_zero(divide: np.ufunc) -> Callable[[Array, Array], Any]:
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


def _routed(n: Forward, g: Symbol, to_first: Symbol) -> Sequence[Symbol]:
    return n.emit(SELECT, to_first, g, 0), n.emit(SELECT, to_first, 0, g)


def _clip_gradient(n: Forward, g: Symbol) -> Sequence[Symbol]:
    x, low, high = n.inputs
    below_high, to_low = _routed(n, g, n.emit(MINIMUM, x, high) >= low)
    to_x, to_high = _routed(n, below_high, x <= high)
    return to_x, to_low, to_high


ADD = elementwise("Add", np.add, lambda n, g: (g, g), takes=NUMBERS + TEXT)
SUB = elementwise("Sub", np.subtract, lambda n, g: (g, -g), takes=NUMBERS)
MUL = elementwise("Mul", np.multiply, lambda n, g: (g * n.y, g * n.x), takes=NUMBERS)
REAL_DIV = elementwise("RealDiv", np.divide, _quotient_gradient, takes=INEXACT, meaning="div")
FLOOR_DIV = elementwise(
    "FloorDiv", _refusing_zero(np.floor_divide), no_gradient, takes=REALS, meaning="div"
)
FLOOR_MOD = elementwise(
    "FloorMod",
    _refusing_zero(np.mod),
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
    "Maximum", np.maximum, lambda n, g: _routed(n, g, n.x >= n.y), takes=REALS, meaning="max"
)
MINIMUM = elementwise(
    "Minimum", np.minimum, lambda n, g: _routed(n, g, n.x <= n.y), takes=REALS, meaning="min"
)
CLIP = elementwise(
    "ClipByValue",
    lambda x, low, high: np.maximum(np.minimum(x, high), low),
    _clip_gradient,
    takes=REALS,
    meaning="clip",
)


def _log_of_base(n: Forward) -> Symbol:
    """A base that is not positive gives its exponent no gradient, rather than a NaN."""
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


def _with_slope(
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


SQRT = _with_slope("Sqrt", np.sqrt, lambda g, y: 0.5 * g / y, lambda y: -0.5 / (y * y))
RSQRT = _with_slope(
    "Rsqrt", lambda x: 1 / np.sqrt(x), lambda g, y: -0.5 * g * y * y * y, lambda y: -1.5 * y * y
)
TANH = _with_slope("Tanh", np.tanh, lambda g, y: g * (1 - y * y), lambda y: -2 * y)
SIGMOID = _with_slope(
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
