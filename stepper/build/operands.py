"""Constants and placeholders, and the conversion of an op's arguments to tensors and attributes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepper.build.dtypes import DTypeError, as_dtype, natural_dtype
from stepper.build.nodes import add_output, check_kind, emit, new_node
from stepper.build.scopes import builder_for, graph_elements, op_scope
from stepper.build.tensor import Operand, Operation, Tensor
from stepper.errors import StepperError
from stepper.graph import Form, Role, Value
from stepper.kernels.arrays import PACK
from stepper.kernels.op import INTEGERS, Op
from stepper.kernels.shapes import Sizes
from stepper.values.arrays import read_only
from stepper.values.conversion import convert
from stepper.values.dtypes import Array, DType, dtype_name, kind_of


def static_shape(shape: Any) -> Sizes | None:
    """A shape that the user declares: None, or a list of sizes and Nones."""
    if shape is None:
        return None
    try:
        listed = [shape] if isinstance(shape, int) else shape
        sizes = tuple(None if size is None else operator.index(size) for size in listed)
    except TypeError:
        sizes = (-1,)
    if any(size is not None and size < 0 for size in sizes):
        raise StepperError(f"{shape!r:.60} is not a shape: each size is None, or 0 or more.")
    return sizes


def as_array(value: Any, dtype: Any = None) -> Array:
    """A Python or numpy value as an array of the given dtype, or else of its default dtype."""
    dtype = natural_dtype(value) if dtype is None else as_dtype(dtype)
    try:
        return convert(value, dtype, bytes)
    except StepperError as error:
        raise DTypeError(f"Cannot make a {dtype_name(dtype)} constant: {error}.") from error


def add_constant(
    value: Value, dtype: DType, shape: Sizes, name: str | None, form: Form = "dense"
) -> Tensor:
    """Add a `Const` node. It keeps `value` without a copy, so the caller must not share it."""
    builder, results = builder_for(), (read_only(value),)
    attrs = {"value": results[0]}
    node = new_node(
        builder, "Const", name, role=Role.CONSTANT, compute=lambda: results, attrs=attrs
    )
    tensor = add_output(node, dtype, shape, form)
    builder.graph.add(node)
    return tensor


def constant(value: Any, dtype: Any = None, shape: Any = None, name: str | None = None) -> Tensor:
    """A tensor that always has this `value`, converted to any `dtype`. `name` names the node.

    With a `shape`, a single value fills it, and several values are reshaped to it.

    >>> st.constant(7, st.float32, shape=[2]).eval()
    array([7., 7.], dtype=float32)
    """
    for element in graph_elements([value]):
        raise DTypeError(f"A constant cannot hold {element.name}. Use convert_to_tensor.")
    array = as_array(value, dtype)
    if shape is not None:
        sizes: Any = static_shape(shape)
        if None in sizes or array.size not in (1, np.prod(sizes)):
            raise StepperError(f"{array.size} values do not make a constant of shape {sizes}.")
        array = np.full(sizes, array.reshape(())) if array.size == 1 else array.reshape(sizes)
    return add_constant(array, array.dtype, array.shape, name)


def add_placeholder(dtype: Any, shape: Any, name: str | None, form: Form) -> Tensor:
    """Add a placeholder for a dense or a sparse value."""
    builder, dtype, shape = builder_for(), as_dtype(dtype), static_shape(shape)
    attrs = {"dtype": dtype, "shape": shape}
    node = new_node(builder, "Placeholder", name, role=Role.PLACEHOLDER, attrs=attrs)
    tensor = add_output(node, dtype, shape, form)
    builder.graph.add(node)
    return tensor


def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Tensor:
    """A tensor of this `dtype` that has no value until it is fed. `name` names the node.

    Feeds must fit `shape`, in which None stands for any size. Without it, any shape fits.

    >>> x = st.placeholder(st.float32, [None], name="x")
    >>> print((x * 2).eval({x: [1, 2]}))
    [2. 4.]
    """
    return add_placeholder(dtype, shape, name, "dense")


def convert_to_tensor(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """`value` as a tensor, which must have any given `dtype`. `name` names a new node.

    A tensor is returned as it is, a variable is read, a list that holds tensors is stacked, and
    anything else becomes a constant.

    >>> print(st.convert_to_tensor([st.constant(1.0), 2]).eval())
    [1. 2.]
    """
    if isinstance(value, Operation):
        raise DTypeError(f"{value.name} is a node, not a tensor.")
    if isinstance(value, Operand):
        if dtype is not None and value.dtype != as_dtype(dtype):
            raise DTypeError(
                f"{value.name} is {dtype_name(value.dtype)}, "
                f"but {dtype_name(as_dtype(dtype))} is needed here. Use cast."
            )
        if isinstance(value, Tensor) and value.node.role is not Role.VARIABLE:
            return value
        read: Tensor = builder_for(value).variables[value.node].value()
        return read
    if not isinstance(value, list | tuple) or not [*graph_elements(value)]:
        return constant(value, dtype, name=name)
    with op_scope(name, "packed", value) as scope:
        return convert_to_tensor(emit(PACK, *unify_list(value), name=scope, axis=0), dtype)


def convert_like(reference: Operand, value: Any, name: str = "value") -> Tensor:
    """`value` as a tensor of `reference`'s dtype. Python values are converted, and tensors not."""
    if not [*graph_elements([value])]:
        return _constant_like(value, reference.dtype, name, reference.name)
    tensor = convert_to_tensor(value, name=name)
    if tensor.dtype != reference.dtype:
        raise _dtype_mismatch(
            reference.name, reference.dtype, getattr(value, "name", tensor.name), tensor.dtype
        )
    return tensor


def unify(**operands: Any) -> list[Tensor]:
    """The operands as tensors of one dtype, which is that of the first tensor among them."""
    reference = next(graph_elements(operands.values()), None)
    if isinstance(reference, Operation):
        raise DTypeError(f"{reference.name} is a node, not a tensor.")
    if reference is not None:
        return [convert_like(reference, value, name) for name, value in operands.items()]
    dtype = _common_dtype([*operands.values()])
    return [_constant_like(value, dtype, name, "an operand") for name, value in operands.items()]


def unify_list(values: Any) -> list[Tensor]:
    """As `unify`, for a list of one or more operands."""
    if not isinstance(values, list | tuple) or not values:
        raise StepperError(f"A list of one or more tensors is needed, not {values!r:.60}.")
    return unify(**{f"values_{index}": value for index, value in enumerate(values)})


def _common_dtype(values: Sequence[Any]) -> DType:
    typed = [value for value in values if isinstance(value, np.ndarray | np.generic)]
    dtypes = [natural_dtype(value) for value in typed[:1] or values]
    return max(dtypes, key=lambda dtype: (kind_of(dtype) in "fc", dtype.itemsize))


def _constant_like(value: Any, dtype: DType, name: str, reference: str) -> Tensor:
    natural = natural_dtype(value)
    try:
        array = convert(value, dtype, bytes)
    except StepperError as error:
        if natural == dtype:
            raise DTypeError(f"{error}, the dtype of {reference}.") from error
        raise _dtype_mismatch(reference, dtype, f"{value!r:.40}", natural, f" ({error})") from error
    if array.size and (kind_of(natural) == "b") != (kind_of(dtype) == "b"):
        raise _dtype_mismatch(reference, dtype, f"{value!r:.40}", natural)
    return add_constant(array, dtype, array.shape, name)


def _dtype_mismatch(
    first: str, dtype: DType, second: str, other: DType, why: str = ""
) -> DTypeError:
    return DTypeError(
        f"The dtypes differ: {first} is {dtype_name(dtype)}, "
        f"but {second} is {dtype_name(other)}{why}. Use cast."
    )


def apply(op: Op, name: str | None, operands: dict[str, Any], **attrs: Any) -> Tensor:
    """Add an op whose operands share a dtype. Constants are named by their keys: `add/y`."""
    with op_scope(name, op.type, [operands, attrs]) as scope:
        return emit(op, *unify(**operands), name=scope, **attrs)


def integer(value: Any, what: str) -> Any:
    """Check an attribute that must be an integer or an integer tensor. Errors call it `what`."""
    if isinstance(value, Operand):
        tensor = convert_to_tensor(value)
        check_kind(what, tensor, INTEGERS)
        return tensor
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise DTypeError(f"{what} takes integers, not {value!r:.60}.")


def integers(value: Any, what: str) -> Any:
    """Check an attribute that must be a list of integers or integer tensors, or one such tensor."""
    if isinstance(value, Operand):
        return integer(value, what)
    many = isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim)
    return tuple(integer(item, what) for item in (value if many else [value]))


def aliased(**aliases: Any) -> Any:
    """The value of an argument that has several names, of which at most one may be given."""
    given = {name: value for name, value in aliases.items() if value is not None}
    if len(given) > 1:
        raise StepperError(f"Give only one of {' and '.join(given)}.")
    return next(iter(given.values()), None)
