"""Sparse tensors. Each is one tensor, whose value is a `SparseTensorValue`."""

from __future__ import annotations

from typing import Any

from stepper.build import dtypes
from stepper.build.nodes import emit
from stepper.build.operands import add_placeholder, aliased, convert_like, convert_to_tensor, unify
from stepper.build.scopes import op_scope
from stepper.build.tensor import Tensor, TensorShape
from stepper.errors import StepperError
from stepper.graph import Role
from stepper.kernels import sparse as kernels
from stepper.kernels.arrays import zero_of
from stepper.values.arrays import SparseTensorValue


def SparseTensor(indices: Any, values: Any, dense_shape: Any, name: str | None = None) -> Tensor:
    """A sparse tensor of shape `dense_shape` with `values` at `indices`. `name` names the node.

    >>> x = st.SparseTensor(indices=[[0], [2]], values=[5, 7], dense_shape=[4])
    >>> print(st.sparse_tensor_to_dense(x).eval())
    [5 0 7 0]
    """
    with op_scope(name, "SparseTensor", [indices, values, dense_shape]) as scope:
        indices = convert_to_tensor(indices, dtypes.int64, "indices")
        values = convert_to_tensor(values, name="values")
        dense_shape = convert_to_tensor(dense_shape, dtypes.int64, "dense_shape")
        tensor = emit(kernels.SPARSE_TENSOR, indices, values, dense_shape, name=scope)
    if dense_shape.node.role is Role.CONSTANT and len(dense_shape.shape) == 1:
        tensor.shape = TensorShape(dense_shape.node.attrs["value"].tolist())
    return tensor


def sparse_placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Tensor:
    """A placeholder for a `SparseTensorValue` of this `dtype` and `shape`. `name` names the node.

    >>> x = st.sparse_placeholder(st.int32)
    >>> print(st.sparse_tensor_to_dense(x).eval({x: st.SparseTensorValue([[1]], [5], [3])}))
    [0 5 0]
    """
    return add_placeholder(dtype, shape, name, "sparse")


def _operand(value: Any) -> Any:
    return SparseTensor(*value) if isinstance(value, SparseTensorValue) else value


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.form == "sparse"


def sparse_add(
    a: Any,
    b: Any,
    threshold: float | None = None,
    thresh: float | None = None,
    name: str | None = None,
) -> Tensor:
    """The sum of `a` and `b`, of which at least one is sparse. `name` names the node.

    If both are sparse, so is the result, and it leaves out sums whose magnitude is below
    `threshold`. `thresh` is an older name for that.

    >>> print(st.sparse_add(st.SparseTensor([[1]], [5], [3]), [1, 1, 1]).eval())
    [1 6 1]
    """
    with op_scope(name, "SparseAdd", [a, b]) as scope:
        a, b = unify(a=_operand(a), b=_operand(b))
        forms = {a.form, b.form}
        if forms == {"sparse"}:
            least = aliased(threshold=threshold, thresh=thresh) or 0
            return emit(kernels.SPARSE_ADD, a, b, name=scope, threshold=least)
        if forms != {"sparse", "dense"}:
            raise StepperError("sparse_add takes a sparse tensor, and a sparse or dense one.")
        return emit(kernels.SPARSE_DENSE_ADD, *((a, b) if _is_sparse(a) else (b, a)), name=scope)


def sparse_tensor_to_dense(
    sp_input: Any, default_value: Any = None, *, name: str | None = None
) -> Tensor:
    """The dense form of `sp_input`, with `default_value` or 0 elsewhere. `name` names the node.

    >>> print(st.sparse_tensor_to_dense(st.SparseTensor([[1]], [5], [3]), -1).eval())
    [-1  5 -1]
    """
    with op_scope(name, "SparseToDense", [sp_input, default_value]) as scope:
        sp_input = _operand(sp_input)
        if not _is_sparse(sp_input):
            raise StepperError(f"{sp_input!r:.60} is not a sparse tensor.")
        default = zero_of(sp_input.dtype) if default_value is None else default_value
        return emit(kernels.SPARSE_TO_DENSE, sp_input, convert_like(sp_input, default), name=scope)


def component(tensor: Tensor, field: str) -> Tensor:
    """A sparse tensor's `indices`, `values` or `dense_shape`, as a tensor."""
    if not _is_sparse(tensor):
        raise AttributeError(f"{tensor.name} is not sparse, so it has no {field}.")
    with op_scope(f"{tensor.node.name}/", values=[tensor]):
        return emit(kernels.COMPONENTS[field], tensor, name=field)
