"""Arithmetic, comparisons and reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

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


class _Unary(Protocol):
    """The signature of an elementwise op of one tensor, such as `exp`."""

    def __call__(self, x: Any, name: str | None = None) -> Tensor: ...


class _Binary(Protocol):
    """The signature of an elementwise op of two tensors, such as `add`."""

    def __call__(self, x: Any, y: Any, name: str | None = None) -> Tensor: ...


class _Reduction(Protocol):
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


_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def _documented(function: _Function, summary: str, example: str, result: str) -> _Function:
    """Give a factory's function a name and a docstring, in which `example` prints `result`."""
    function.__name__ = function.__qualname__ = example.partition("(")[0]
    function.__doc__ = f"{summary}\n\n>>> print(st.{example}.eval())\n{result}\n"
    return function


def _unary(op: Op, formula: str, example: str, result: str) -> _Unary:
    summary = f"{formula}, for each element of `x`. `name` names the node."
    return _documented(lambda x, name=None: apply(op, name, {"x": x}), summary, example, result)


def _binary(
    op: Op, formula: str, example: str, result: str, default_name: str | None = None
) -> _Binary:
    def function(x: Any, y: Any, name: str | None = None) -> Tensor:
        return apply(op, name or default_name, {"x": x, "y": y})

    summary = (
        f"{formula}, for each element of `x` and `y`, with broadcasting. `name` names the node."
    )
    return _documented(function, summary, example, result)


def _reduction(op: Op, what: str, example: str, result: str) -> _Reduction:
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

    summary = (
        f"{what} of `input_tensor` along `axis`, which is an axis, a list, or None for all.\n\n"
        "With `keepdims` the reduced axes stay, with size 1. `name` names the node.\n"
        "`reduction_indices` and `keep_dims` are older names for `axis` and `keepdims`."
    )
    return _documented(reduce, summary, example, result)


add = _binary(kernels.ADD, "`x + y`", "add([1, 2], 10)", "[11 12]")
subtract = _binary(kernels.SUB, "`x - y`", "subtract([5, 7], 2)", "[3 5]")
multiply = _binary(kernels.MUL, "`x * y`", "multiply([1, 2], 3)", "[3 6]")
floordiv = _binary(kernels.FLOOR_DIV, "`x // y`", "floordiv([7, -7], 2)", "[ 3 -4]", "floordiv")
mod = _binary(kernels.FLOOR_MOD, "`x % y`", "mod([7, -7], 3)", "[1 2]")
pow = _binary(kernels.POW, "`x ** y`", "pow([2, 3], 2)", "[4 9]")
maximum = _binary(kernels.MAXIMUM, "`max(x, y)`", "maximum([1, 5], 3)", "[3 5]")
minimum = _binary(kernels.MINIMUM, "`min(x, y)`", "minimum([1, 5], 3)", "[1 3]")

negative = _unary(kernels.NEG, "`-x`", "negative([1, -2])", "[-1  2]")
sign = _unary(kernels.SIGN, "The sign, as -1, 0 or 1", "sign([-5, 0, 3])", "[-1  0  1]")
floor = _unary(kernels.FLOOR, "The value rounded down", "floor([1.5, -1.5])", "[ 1. -2.]")
ceil = _unary(kernels.CEIL, "The value rounded up", "ceil([1.5, -1.5])", "[ 2. -1.]")
abs = _unary(kernels.ABS, "The absolute value", "abs([-1, 2])", "[1 2]")
square = _unary(kernels.SQUARE, "`x * x`", "square([-2, 3])", "[4 9]")
sqrt = _unary(kernels.SQRT, "The square root", "sqrt([4.0, 9.0])", "[2. 3.]")
rsqrt = _unary(kernels.RSQRT, "`1 / sqrt(x)`", "rsqrt(4.0)", "0.5")
exp = _unary(kernels.EXP, "`e ** x`", "exp([0.0, -np.inf])", "[1. 0.]")
log = _unary(kernels.LOG, "The natural logarithm", "log([1.0, 0.0, -1.0])", "[  0. -inf  nan]")
sin = _unary(kernels.SIN, "The sine of an angle in radians", "sin([0.0, np.pi / 2])", "[0. 1.]")
cos = _unary(kernels.COS, "The cosine of an angle in radians", "cos([0.0, np.pi])", "[ 1. -1.]")
tanh = _unary(kernels.TANH, "The hyperbolic tangent", "tanh([0.0, 99.0])", "[0. 1.]")
sigmoid = _unary(kernels.SIGMOID, "`1 / (1 + exp(-x))`", "sigmoid(0.0)", "0.5")

equal = _binary(kernels.EQUAL, "`x == y`", "equal([1, 2], 2)", "[False  True]")
not_equal = _binary(kernels.NOT_EQUAL, "`x != y`", "not_equal([1, 2], 2)", "[ True False]")
less = _binary(kernels.LESS, "`x < y`", "less([1, 2], 2)", "[ True False]")
less_equal = _binary(kernels.LESS_EQUAL, "`x <= y`", "less_equal([2, 3], 2)", "[ True False]")
greater = _binary(kernels.GREATER, "`x > y`", "greater([2, 3], 2)", "[False  True]")
greater_equal = _binary(kernels.GREATER_EQUAL, "`x >= y`", "greater_equal(2, 2)", "True")
logical_and = _binary(kernels.LOGICAL_AND, "`x and y`", "logical_and(True, False)", "False")
logical_or = _binary(kernels.LOGICAL_OR, "`x or y`", "logical_or(True, False)", "True")
logical_xor = _binary(kernels.LOGICAL_XOR, "Exclusive or", "logical_xor(True, True)", "False")
logical_not = _unary(kernels.LOGICAL_NOT, "`not x`", "logical_not(True)", "False")
is_nan = _unary(kernels.IS_NAN, "True if NaN", "is_nan([np.nan, np.inf])", "[ True False]")
is_inf = _unary(kernels.IS_INF, "True if infinite", "is_inf([np.nan, np.inf])", "[False  True]")
is_finite = _unary(kernels.IS_FINITE, "True unless NaN or infinite", "is_finite(np.inf)", "False")

reduce_sum = _reduction(kernels.SUM, "The sum", "reduce_sum([[1, 2], [3, 4]], axis=0)", "[4 6]")
reduce_mean = _reduction(kernels.MEAN, "The mean", "reduce_mean([1.0, 2.0])", "1.5")
reduce_max = _reduction(kernels.MAX, "The maximum", "reduce_max([[1, 2], [3, 4]], 1)", "[2 4]")
reduce_min = _reduction(kernels.MIN, "The minimum", "reduce_min([[1, 2], [3, 4]], 1)", "[1 3]")
reduce_all = _reduction(kernels.ALL, "The logical and", "reduce_all([True, False])", "False")
reduce_any = _reduction(kernels.ANY, "The logical or", "reduce_any([True, False])", "True")


def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """`x` converted to another numeric or boolean `dtype`. `name` names the node.

    >>> print(st.cast([1.7, -1.7], st.int32).eval())
    [ 1 -1]
    """
    dtype = dtypes.as_dtype(dtype)
    if dtype == dtypes.string:
        raise dtypes.DTypeError("cast does not make strings. Use strings.format.")
    if isinstance(x, Tensor) and x.dtype == dtype and name is None:
        return x
    return apply(kernels.CAST, name, {"x": x}, dtype=dtype)


def divide(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x / y`, as in Python: integers are first cast to floats. `name` names the node.

    `x` and `y` are broadcast against each other.

    >>> print(st.divide(7, 2).eval())
    3.5
    """
    with op_scope(name, "truediv", [x, y]) as scope:
        x, y = unify(x=x, y=y)
        if kind_of(x.dtype) in INTEGERS:
            wide = dtypes.float32 if x.dtype.itemsize <= 2 else dtypes.float64
            x, y = cast(x, wide), cast(y, wide)
        return emit(kernels.REAL_DIV, x, y, name=scope)


def div(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x // y` if `x` and `y` are integers, and otherwise `x / y`. `name` names the node.

    >>> print(st.div(7, 2).eval(), st.div(7.0, 2.0).eval())
    3 3.5
    """
    with op_scope(name, "div", [x, y]) as scope:
        x, y = unify(x=x, y=y)
        return (floordiv if kind_of(x.dtype) in INTEGERS else divide)(x, y, scope)


def add_n(inputs: Sequence[Any], name: str | None = None) -> Tensor:
    """The sum of `inputs`, a list of tensors of one shape. `name` names the node.

    >>> print(st.add_n([[1, 2], [10, 20], [100, 200]]).eval())
    [111 222]
    """
    with op_scope(name, "AddN", [inputs]) as scope:
        return emit(kernels.ADD_N, *unify_list(inputs), name=scope)


def clip_by_value(
    t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None
) -> Tensor:
    """`t` clipped to the range from `clip_value_min` to `clip_value_max`. `name` names the node.

    >>> print(st.clip_by_value([-5, 1, 9], 0, 2).eval())
    [0 1 2]
    """
    operands = {"t": t, "min": clip_value_min, "max": clip_value_max}
    return apply(kernels.CLIP, name or "clip_by_value", operands)


def matmul(
    a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, name: str | None = None
) -> Tensor:
    """The matrix product of `a` and `b` over their last two axes. `name` names the node.

    `transpose_a` and `transpose_b` swap the last two axes of that operand first.

    >>> print(st.matmul([[1, 2]], [[3, 4]], transpose_b=True).eval())
    [[11]]
    """
    flips = {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
    return apply(kernels.MATMUL, name, {"a": a, "b": b}, **flips)


def where(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
    """`x` where `condition` is true, and `y` elsewhere. `name` names the node.

    Without `x` and `y`, the result has a row with the index of each true element.

    >>> print(st.where([True, False], [1, 2], 0).eval())
    [1 0]
    >>> print(st.where([False, True]).eval())
    [[1]]
    """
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
    """The index of the largest element of `input` along `axis`, by default axis 0.

    `output_type` is int32 or int64, `dimension` is an older name for `axis`, and `name` names the
    node.

    >>> print(st.argmax([3, 9, 1]).eval())
    1
    """
    axis = aliased(axis=axis, dimension=dimension)
    return _arg_extremum(kernels.ARG_MAX, input, axis, name, output_type)


def argmin(
    input: Any,
    axis: Any = None,
    name: str | None = None,
    dimension: Any = None,
    output_type: Any = dtypes.int64,
) -> Tensor:
    """The index of the smallest element of `input` along `axis`, by default axis 0.

    `output_type` is int32 or int64, `dimension` is an older name for `axis`, and `name` names the
    node.

    >>> print(st.argmin([3, 9, 1]).eval())
    2
    """
    axis = aliased(axis=axis, dimension=dimension)
    return _arg_extremum(kernels.ARG_MIN, input, axis, name, output_type)
