"""Making, reshaping, joining and indexing tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepper.build import dtypes
from stepper.build.math import cast
from stepper.build.nodes import add_node, check_kind, emit
from stepper.build.operands import (
    aliased,
    apply,
    constant,
    convert_to_tensor,
    integer,
    integers,
    unify,
    unify_list,
)
from stepper.build.scopes import control_dependencies, graph_elements, op_scope
from stepper.build.tensor import Operand, Tensor
from stepper.errors import StepperError
from stepper.kernels import arrays
from stepper.kernels.op import INTEGERS, Op

#: In an index, adds an axis of size 1.
newaxis = None


def identity(input: Any, name: str | None = None) -> Tensor:
    """A node called `name` that passes `input` on unchanged.

    >>> st.identity([1, 2], name="logits").name
    'logits:0'
    """
    return apply(arrays.IDENTITY, name, {"input": input})


def with_dependencies(
    dependencies: Sequence[Any], output_tensor: Any, name: str | None = None
) -> Tensor:
    """The value of `output_tensor`, once all of `dependencies` have run. `name` names the node.

    >>> st.with_dependencies([st.print("first", output_stream=sys.stdout)], [1, 2]).eval()
    first
    array([1, 2], dtype=int32)
    """
    with (
        op_scope(name, "control_dependency", [dependencies, output_tensor]) as scope,
        control_dependencies(dependencies),
    ):
        return identity(output_tensor, scope)


def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    """The value of `input`, which gradients treat as a constant. `name` names the node.

    >>> x = st.constant(3.0)
    >>> print(st.gradients(x * st.stop_gradient(x), x)[0].eval())
    3.0
    """
    return apply(arrays.STOP_GRADIENT, name, {"input": input})


def shape(input: Any, name: str | None = None, out_type: Any = dtypes.int32) -> Tensor:
    """The shape of `input` at run time, as a vector of dtype `out_type`. `name` names the node.

    >>> print(st.shape(st.zeros([2, 3])).eval())
    [2 3]
    """
    return apply(arrays.SHAPE, name, {"input": input}, dtype=dtypes.as_index_dtype(out_type))


def size(input: Any, name: str | None = None, out_type: Any = dtypes.int32) -> Tensor:
    """The number of elements of `input` at run time, as an `out_type`. `name` names the node.

    >>> print(st.size(st.zeros([2, 3])).eval())
    6
    """
    return apply(arrays.SIZE, name, {"input": input}, dtype=dtypes.as_index_dtype(out_type))


def fill(dims: Any, value: Any, name: str | None = None) -> Tensor:
    """A tensor of shape `dims` whose every element is `value`. `name` names the node.

    >>> print(st.fill([3], 7).eval())
    [7 7 7]
    """
    return apply(arrays.FILL, name, {"value": value}, shape=integers(dims, "dims"))


def _filled(shape: Any, value: Any, dtype: Any, name: str) -> Tensor:
    if not [*graph_elements([shape])]:
        return constant(value, dtype, integers(shape, "shape"), name)
    with op_scope(name, values=[shape]) as scope:
        return fill(shape, constant(value, dtype), scope)


def zeros(shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> Tensor:
    """Zeros, or empty strings, of this `shape` and `dtype`. `name` names the node.

    >>> print(st.zeros([2]).eval())
    [0. 0.]
    """
    return _filled(shape, arrays.zero_of(dtypes.as_dtype(dtype)), dtype, name or "zeros")


def ones(shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> Tensor:
    """Ones of this `shape` and `dtype`. `name` names the node.

    >>> print(st.ones([2], st.int32).eval())
    [1 1]
    """
    return _filled(shape, 1, dtype, name or "ones")


def _like(op: Op, tensor: Any, dtype: Any, name: str) -> Tensor:
    with op_scope(name, values=[tensor]) as scope:
        tensor = convert_to_tensor(tensor, name="tensor")
        dtype = tensor.dtype if dtype is None else dtypes.as_dtype(dtype)
        if op is arrays.ONES_LIKE and dtype == dtypes.string:
            raise dtypes.DTypeError("ones_like does not make strings.")
        return emit(op, tensor, name=scope, dtype=dtype)


def zeros_like(tensor: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Zeros in the shape of `tensor`, and in its dtype or else `dtype`. `name` names the node.

    >>> print(st.zeros_like([5, 6]).eval())
    [0 0]
    """
    return _like(arrays.ZEROS_LIKE, tensor, dtype, name or "zeros_like")


def ones_like(tensor: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Ones in the shape of `tensor`, and in its dtype or else `dtype`. `name` names the node.

    >>> print(st.ones_like([5, 6], st.float32).eval())
    [1. 1.]
    """
    return _like(arrays.ONES_LIKE, tensor, dtype, name or "ones_like")


def range(
    start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: str | None = None
) -> Tensor:
    """The numbers from `start` up to but not including `limit`, in steps of `delta`.

    As in Python, a single argument is the limit. `dtype` is by default that of the arguments.
    `name` names the node.

    >>> print(st.range(3).eval(), st.range(1, 8, 3).eval())
    [0 1 2] [1 4 7]
    """
    if limit is None:
        start, limit = 0, start
    bounds = {"start": start, "limit": limit, "delta": delta}
    with op_scope(name, "range", bounds) as scope:
        if dtype is not None:
            for key, bound in bounds.items():
                is_tensor = isinstance(bound, Operand)
                bounds[key] = cast(bound, dtype) if is_tensor else constant(bound, dtype, name=key)
        return apply(arrays.RANGE, scope, bounds)


def one_hot(
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: Any = None,
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    """A vector of length `depth` for each of `indices`, along a new `axis`, by default the last.

    It holds `on_value` (1) at the index and `off_value` (0) elsewhere, so an index out of range
    gives only `off_value`. `dtype` is by default that of those values, or float32. `name` names the
    node.

    >>> st.one_hot([0, 2], 3).eval().tolist()
    [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    """
    with op_scope(name, "one_hot", [indices, depth, on_value, off_value, axis]) as scope:
        indices = convert_to_tensor(indices, name="indices")
        if dtype is None and on_value is None and off_value is None:
            dtype = dtypes.float32
        on, off = 1 if on_value is None else on_value, 0 if off_value is None else off_value
        values = {"on_value": on, "off_value": off}
        if dtype is not None:
            values = {key: convert_to_tensor(value, dtype, key) for key, value in values.items()}
        depth, axis = integer(depth, "depth"), integer(-1 if axis is None else axis, "axis")
        return emit(arrays.ONE_HOT, indices, *unify(**values), name=scope, depth=depth, axis=axis)


def reshape(tensor: Any, shape: Any, name: str | None = None) -> Tensor:
    """The elements of `tensor` in another `shape`, where one size may be -1. `name` names the node.

    >>> st.reshape([1, 2, 3, 4], [2, -1]).eval().tolist()
    [[1, 2], [3, 4]]
    """
    return apply(arrays.RESHAPE, name, {"tensor": tensor}, shape=integers(shape, "shape"))


def transpose(a: Any, perm: Any = None, name: str | None = None) -> Tensor:
    """The tensor `a` with its axes in the order `perm`, or else reversed. `name` names the node.

    >>> st.transpose([[1, 2], [3, 4]]).eval().tolist()
    [[1, 3], [2, 4]]
    """
    perm = None if perm is None else integers(perm, "perm")
    return apply(arrays.TRANSPOSE, name or "transpose", {"a": a}, perm=perm)


def expand_dims(input: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
    """`input` with a new `axis` of size 1. `dim` is its older name, and `name` names the node.

    >>> st.expand_dims([1, 2], axis=1).eval().tolist()
    [[1], [2]]
    """
    axis = integer(aliased(axis=axis, dim=dim), "axis")
    return apply(arrays.EXPAND_DIMS, name, {"input": input}, axis=axis)


def squeeze(
    input: Any, axis: Any = None, name: str | None = None, squeeze_dims: Any = None
) -> Tensor:
    """`input` without its axes of size 1, or only without those in `axis`.

    `squeeze_dims` is an older name for `axis`, and `name` names the node.

    >>> st.squeeze(st.zeros([1, 3, 1]), axis=0).shape
    (3, 1)
    """
    axis = aliased(axis=axis, squeeze_dims=squeeze_dims)
    axes = None if axis is None else integers(axis, "axis")
    return apply(arrays.SQUEEZE, name, {"input": input}, axis=None if axes == () else axes)


def _join(op: Op, values: Sequence[Any], axis: Any, name: str) -> Tensor:
    with op_scope(name, values=[values, axis]) as scope:
        return emit(op, *unify_list(values), name=scope, axis=integer(axis, "axis"))


def concat(values: Sequence[Any], axis: Any, name: str | None = None) -> Tensor:
    """The list `values` joined along an existing `axis`. `name` names the node.

    >>> print(st.concat([[1, 2], [3]], axis=0).eval())
    [1 2 3]
    """
    return _join(arrays.CONCAT, values, axis, name or "concat")


def stack(values: Sequence[Any], axis: Any = 0, name: str | None = None) -> Tensor:
    """The list `values` joined along a new `axis`. `name` names the node.

    >>> st.stack([[1, 2], [3, 4]], axis=1).eval().tolist()
    [[1, 3], [2, 4]]
    """
    return _join(arrays.PACK, values, axis, name or "stack")


def _parts(op: Op, value: Tensor, num: Any, name: str, **attrs: Any) -> list[Tensor]:
    if not isinstance(num, int | np.integer) or num < 1:
        raise StepperError(f"Give num, 1 or more: the number of parts of {value.name} is {num}.")
    return list(add_node(op, [value], {**attrs, "num": int(num)}, name).outputs)


def split(
    value: Any, num_or_size_splits: Any, axis: Any = 0, num: Any = None, name: str | None = None
) -> list[Tensor]:
    """`value` split along `axis` into a list of tensors. `name` names the node.

    `num_or_size_splits` is a number of equal parts, or their sizes, of which one may be -1. `num`
    is the number of parts, if the sizes are a tensor of unknown length.

    >>> [part.eval().tolist() for part in st.split([1, 2, 3], [1, -1])]
    [[1], [2, 3]]
    """
    with op_scope(name, "split", [value, num_or_size_splits, axis]) as scope:
        value, axis = convert_to_tensor(value, name="value"), integer(axis, "axis")
        if isinstance(num_or_size_splits, int | np.integer):
            return _parts(arrays.SPLIT, value, num_or_size_splits, scope, axis=axis)
        sizes = integers(num_or_size_splits, "num_or_size_splits")
        if isinstance(sizes, tuple):
            num = len(sizes)
        elif num is None and sizes.shape:
            num = sizes.shape[0]
        return _parts(arrays.SPLIT_V, value, num, scope, axis=axis, sizes=sizes)


def unstack(value: Any, num: Any = None, axis: int = 0, name: str | None = None) -> list[Tensor]:
    """The slices of `value` along `axis`, each without that axis. `name` names the node.

    `num` is the size of the axis, and is needed only if the static shape does not give it.

    >>> [column.eval().tolist() for column in st.unstack([[1, 2], [3, 4]], axis=1)]
    [[1, 3], [2, 4]]
    """
    with op_scope(name, "unstack", [value]) as scope:
        value, axis = convert_to_tensor(value, name="value"), integer(axis, "axis")
        if num is None and value.shape and -len(value.shape) <= axis < len(value.shape):
            num = value.shape[axis]
        return _parts(arrays.UNPACK, value, num, scope, axis=axis)


def gather(params: Any, indices: Any, *, axis: Any = 0, name: str | None = None) -> Tensor:
    """The slices of `params` at `indices` along `axis`. `name` names the node.

    >>> print(st.gather([10, 20, 30], [2, 0]).eval())
    [30 10]
    """
    with op_scope(name, "GatherV2", [params, indices, axis]) as scope:
        params = convert_to_tensor(params, name="params")
        indices = convert_to_tensor(indices, name="indices")
        check_kind("indices", indices, INTEGERS)
        return emit(arrays.GATHER, params, indices, name=scope, axis=integer(axis, "axis"))


def subscript(tensor: Operand, index: Any) -> Tensor:
    """`tensor[index]`, with integers, scalar tensors, slices, `...` and None."""

    def bound(value: Any) -> Any:
        return value if value is None or value is ... else integer(value, "An index")

    parts = tuple(
        arrays.Span(*map(bound, (part.start, part.stop, part.step)))
        if isinstance(part, slice)
        else bound(part)
        for part in (index if isinstance(index, tuple) else (index,))
    )
    return apply(arrays.STRIDED_SLICE, "strided_slice", {"input": tensor}, index=parts)
