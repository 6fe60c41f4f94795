"""Arithmetic, comparisons and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from stepper.build import dtypes
from stepper.build.nodes import emit
from stepper.build.operands import (
    aliased,
    apply,
    convert_to_tensor,
    integer,
    integers,
    unify,
    unify_list,
)
from stepper.build.scopes import op_scope
from stepper.build.tensor import Tensor
from stepper.kernels import math as kernels
from stepper.kernels.op import INTEGERS, Op
from stepper.values.dtypes import kind_of


class Unary(Protocol):
    """The signature of an elementwise op of one tensor, such as `exp`."""

    def __call__(self, x: Any, name: str | None = None) -> Tensor: ...


class Binary(Protocol):
    """The signature of an elementwise op of two tensors, such as `add`."""

    def __call__(self, x: Any, y: Any, name: str | None = None) -> Tensor: ...


class Reduction(Protocol):
    """The signature of an op such as `reduce_sum`, with TensorFlow's old argument names too."""

    def __call__(
        self,
        input_tensor: Any,
        axis: Any = None,
        keepdims: bool | None = None,
        name: str | None = None,
        reduction_indices: Any = None,
        keep_dims: bool | None = None,
    ) -> Tensor: ...


def _unary(op: Op) -> Unary:
    return lambda x, name=None: apply(op, name, {"x": x})


def _binary(op: Op, default_name: str | None = None) -> Binary:
    return lambda x, y, name=None: apply(op, name or default_name, {"x": x, "y": y})


def _reduction(op: Op) -> Reduction:
    def reduce(
        input_tensor: Any,
        axis: Any = None,
        keepdims: bool | None = None,
        name: str | None = None,
        reduction_indices: Any = None,
        keep_dims: bool | None = None,
    ) -> Tensor:
        axis = aliased(axis=axis, reduction_indices=reduction_indices)
        axes = None if axis is None else integers(axis, "axis")
        keep = bool(aliased(keepdims=keepdims, keep_dims=keep_dims))
        return apply(op, name, {"input": input_tensor}, axis=axes, keepdims=keep)

    return reduce


add = _binary(kernels.ADD)
subtract = _binary(kernels.SUB)
multiply = _binary(kernels.MUL)
floordiv = _binary(kernels.FLOOR_DIV, "floordiv")
mod = _binary(kernels.FLOOR_MOD)
pow = _binary(kernels.POW)
maximum = _binary(kernels.MAXIMUM)
minimum = _binary(kernels.MINIMUM)

negative = _unary(kernels.NEG)
sign = _unary(kernels.SIGN)
floor = _unary(kernels.FLOOR)
ceil = _unary(kernels.CEIL)
abs = _unary(kernels.ABS)
square = _unary(kernels.SQUARE)
sqrt = _unary(kernels.SQRT)
rsqrt = _unary(kernels.RSQRT)
exp = _unary(kernels.EXP)
log = _unary(kernels.LOG)
sin = _unary(kernels.SIN)
cos = _unary(kernels.COS)
tanh = _unary(kernels.TANH)
sigmoid = _unary(kernels.SIGMOID)

equal = _binary(kernels.EQUAL)
not_equal = _binary(kernels.NOT_EQUAL)
less = _binary(kernels.LESS)
less_equal = _binary(kernels.LESS_EQUAL)
greater = _binary(kernels.GREATER)
greater_equal = _binary(kernels.GREATER_EQUAL)
logical_and = _binary(kernels.LOGICAL_AND)
logical_or = _binary(kernels.LOGICAL_OR)
logical_xor = _binary(kernels.LOGICAL_XOR)
logical_not = _unary(kernels.LOGICAL_NOT)
is_nan = _unary(kernels.IS_NAN)
is_inf = _unary(kernels.IS_INF)
is_finite = _unary(kernels.IS_FINITE)

reduce_sum = _reduction(kernels.SUM)
reduce_mean = _reduction(kernels.MEAN)
reduce_max = _reduction(kernels.MAX)
reduce_min = _reduction(kernels.MIN)
reduce_all = _reduction(kernels.ALL)
reduce_any = _reduction(kernels.ANY)


def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """The tensor converted to another numeric or boolean dtype."""
    dtype = dtypes.as_dtype(dtype)
    if dtype == dtypes.string:
        raise dtypes.DTypeError("cast does not make strings. Use strings.format.")
    if isinstance(x, Tensor) and x.dtype == dtype and name is None:
        return x
    return apply(kernels.CAST, name, {"x": x}, dtype=dtype)


def divide(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Python's `/`: integers are first cast to floats that can hold them."""
    with op_scope(name, "truediv", [x, y]) as scope:
        x, y = unify(x=x, y=y)
        if kind_of(x.dtype) in INTEGERS:
            wide = dtypes.float32 if x.dtype.itemsize <= 2 else dtypes.float64
            x, y = cast(x, wide), cast(y, wide)
        return emit(kernels.REAL_DIV, x, y, name=scope)


def div(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`//` for integers, and `/` for the rest."""
    with op_scope(name, "div", [x, y]) as scope:
        x, y = unify(x=x, y=y)
        return (floordiv if kind_of(x.dtype) in INTEGERS else divide)(x, y, scope)


def add_n(inputs: Sequence[Any], name: str | None = None) -> Tensor:
    """The sum of a list of tensors."""
    with op_scope(name, "AddN", [inputs]) as scope:
        return emit(kernels.ADD_N, *unify_list(inputs), name=scope)


def clip_by_value(
    t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None
) -> Tensor:
    """The tensor with each element brought within the two bounds."""
    operands = {"t": t, "min": clip_value_min, "max": clip_value_max}
    return apply(kernels.CLIP, name or "clip_by_value", operands)


def matmul(
    a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, name: str | None = None
) -> Tensor:
    """The matrix product over the last two axes, with either side transposed first if asked."""
    flips = {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
    return apply(kernels.MATMUL, name, {"a": a, "b": b}, **flips)


def where(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
    """`x` where the condition holds and `y` elsewhere. Alone, the indices where it holds."""
    if x is None and y is None:
        return apply(kernels.WHERE, name, {"condition": condition})
    if x is None or y is None:
        raise dtypes.DTypeError("where takes both x and y, or neither.")
    with op_scope(name, "Select", [condition, x, y]) as scope:
        condition = convert_to_tensor(condition, name="condition")
        return emit(kernels.SELECT, condition, *unify(t=x, e=y), name=scope)


def _arg_extremum(op: Op, input: Any, axis: Any, name: str | None, output_type: Any) -> Tensor:
    axis = integer(0 if axis is None else axis, "axis")
    return apply(op, name, {"input": input}, axis=axis, dtype=dtypes.as_index_dtype(output_type))


def argmax(
    input: Any,
    axis: Any = None,
    name: str | None = None,
    dimension: Any = None,
    output_type: Any = dtypes.int64,
) -> Tensor:
    """The index of the largest element along an axis, by default the first."""
    axis = aliased(axis=axis, dimension=dimension)
    return _arg_extremum(kernels.ARG_MAX, input, axis, name, output_type)


def argmin(
    input: Any,
    axis: Any = None,
    name: str | None = None,
    dimension: Any = None,
    output_type: Any = dtypes.int64,
) -> Tensor:
    """The index of the smallest element along an axis, by default the first."""
    axis = aliased(axis=axis, dimension=dimension)
    return _arg_extremum(kernels.ARG_MIN, input, axis, name, output_type)
