"""Sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from stepper.errors import InvalidArgumentError
from stepper.kernels import shapes
from stepper.kernels.op import NUMBERS, Op
from stepper.values.arrays import SparseTensorValue
from stepper.values.dtypes import Array, DType


def _sparse(indices: Array, values: Array, dense_shape: Array) -> Sequence[SparseTensorValue]:
    if dense_shape.ndim != 1 or (dense_shape < 0).any():
        raise InvalidArgumentError(f"{dense_shape.tolist()} is not a shape")
    if not indices.size and not values.size:
        indices = indices.reshape(0, dense_shape.size)
    if values.ndim != 1 or indices.shape != (values.size, dense_shape.size):
        raise InvalidArgumentError(
            f"indices {indices.shape} must have a row for each of the values {values.shape} "
            f"and a column for each of {dense_shape.size} axes"
        )
    if ((indices < 0) | (indices >= dense_shape)).any():
        raise InvalidArgumentError(f"an index lies outside the shape {tuple(dense_shape.tolist())}")
    return (SparseTensorValue(indices, values, dense_shape),)


def _check_same_shape(a: Sequence[int], b: Sequence[int]) -> None:
    if list(a) != list(b):
        raise InvalidArgumentError(f"the shapes {tuple(a)} and {tuple(b)} differ")


def _add(a: SparseTensorValue, b: SparseTensorValue, *, threshold: float) -> Sequence[Any]:
    _check_same_shape(a.dense_shape.tolist(), b.dense_shape.tolist())
    indices, rows, counts = np.unique(
        np.concatenate([a.indices, b.indices]), axis=0, return_inverse=True, return_counts=True
    )
    values = np.zeros(len(indices), a.values.dtype)
    np.add.at(values, rows.ravel(), np.concatenate([a.values, b.values]))
    kept = ~((counts > 1) & (np.abs(values) < threshold))
    return (SparseTensorValue(indices[kept], values[kept], a.dense_shape),)


def _add_dense(a: SparseTensorValue, dense: Array) -> Array:
    _check_same_shape(a.dense_shape.tolist(), dense.shape)
    total = np.array(dense)
    np.add.at(total, tuple(a.indices.T), a.values)
    return total


def _to_dense(a: SparseTensorValue, default: Array) -> Array:
    if len(np.unique(a.indices, axis=0)) < len(a.indices):
        raise InvalidArgumentError("an index is repeated")
    dense = np.full(a.dense_shape, default)
    dense[tuple(a.indices.T)] = a.values
    return dense


def _component(type: str, field: str, rank: int, gives: DType | int = 0) -> Op:
    shape = shapes.always((None,) * rank)
    return Op(type, attrgetter(field), shape=shape, gives=gives, any_form=True)


_INT64 = np.dtype(np.int64)

SPARSE_TENSOR = Op(
    "SparseTensor", _sparse, shape=shapes.always(None), gives=1, packed=True, form="sparse"
)
SPARSE_ADD = Op(
    "SparseAdd", _add, takes=NUMBERS, packed=True, any_form=True, form="sparse", meaning="add"
)
SPARSE_DENSE_ADD = Op(
    "SparseTensorDenseAdd", _add_dense, takes=NUMBERS, any_form=True, meaning="add"
)
SPARSE_TO_DENSE = Op("SparseToDense", _to_dense, any_form=True)
COMPONENTS = {
    "indices": _component("SparseIndices", "indices", 2, _INT64),
    "values": _component("SparseValues", "values", 1),
    "dense_shape": _component("SparseShape", "dense_shape", 1, _INT64),
}
