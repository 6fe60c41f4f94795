"""Arrays, and the sparse, ragged and nested values that hold them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stepper.graph import Shape, Value
from stepper.values.dtypes import Array, dtype_name, is_float, widened

_CHUNK = 1 << 20


class SparseTensorValue(NamedTuple):
    """The value of a sparse tensor: `values` at `indices`, within `dense_shape`.

    >>> value = st.SparseTensor([[0, 1]], [5], [2, 2]).eval()
    >>> print(value.indices, value.values, value.dense_shape)
    [[0 1]] [5] [2 2]
    """

    indices: Array
    values: Array
    dense_shape: Array


@dataclass(frozen=True)
class RaggedTensorValue:
    """Rows of different lengths. `row_splits` has the index in `values` at which each row starts.

    Its last entry is the end of the last row.

    >>> value = st.ragged.constant([[1, 2], [3]]).eval()
    >>> print(value.values, value.row_splits)
    [1 2 3] [0 2 3]
    """

    values: Array | RaggedTensorValue
    row_splits: Array

    def to_list(self) -> list[Any]:
        """The rows as nested Python lists.

        >>> st.RaggedTensorValue(np.array([1, 2, 3]), np.array([0, 2, 3])).to_list()
        [[1, 2], [3]]
        """
        inner = self.values
        flat = inner.to_list() if isinstance(inner, RaggedTensorValue) else inner.tolist()
        bounds = self.row_splits
        return [flat[bounds[row] : bounds[row + 1]] for row in range(len(bounds) - 1)]


def map_nested(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply a function to the leaves of lists, tuples and dicts, keeping their types."""
    if isinstance(nest, list):
        return [map_nested(function, item) for item in nest]
    if isinstance(nest, tuple):
        items = [map_nested(function, item) for item in nest]
        return nest._make(items) if hasattr(nest, "_make") else tuple(items)
    if isinstance(nest, dict):
        mapped = nest.copy()
        mapped.update((key, map_nested(function, item)) for key, item in nest.items())
        return mapped
    return function(nest)


def leaves(nest: Any) -> list[Any]:
    """All that nested lists, tuples and dicts hold, in order."""
    found: list[Any] = []
    map_nested(found.append, nest)
    return found


def map_arrays(function: Callable[[Array], Any], value: Value) -> Value:
    """Apply a function to every array in a value, indices included."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, RaggedTensorValue):
            return RaggedTensorValue(visit(leaf.values), visit(leaf.row_splits))
        return function(leaf) if isinstance(leaf, np.ndarray) else leaf

    return map_nested(visit, value)


def arrays_in(value: Value) -> Iterator[Array]:
    """The arrays that hold a value's elements, without those that only index them."""
    if isinstance(value, np.ndarray | np.generic | float | int | complex):
        yield np.asarray(value)
    elif isinstance(value, str | bytes):
        yield np.array(value, object)
    elif isinstance(value, SparseTensorValue | RaggedTensorValue):
        yield from arrays_in(value.values)
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from arrays_in(item)


def is_opaque(value: Value) -> bool:
    """Whether a value has no numpy form, as a TensorFlow resource or variant has none."""
    is_container = value is None or isinstance(value, list | tuple | Mapping)
    return not is_container and next(arrays_in(value), None) is None


def copy_out(value: Value) -> Value:
    """A copy for the user to keep. An array with no axes becomes a scalar."""
    return map_arrays(lambda array: np.array(array) if array.ndim else array[()], value)


def read_only(value: Value) -> Value:
    """A view that cannot be written to, for when a copy would cost too much."""
    return map_arrays(_locked, value)


def _locked(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def size_of(value: Value) -> int:
    """Bytes in a value, in numpy's form or a framework's."""
    try:
        return value.nbytes  # type: ignore[no-any-return]
    except (AttributeError, RuntimeError):  # PyTorch's sparse tensors raise the latter
        if isinstance(value, list | tuple):
            return sum(map(size_of, value))
        return sum(array.nbytes for array in arrays_in(value))


def chunks_of(array: Array) -> Iterator[Array]:
    """An array's elements in order, in flat pieces that are small enough to copy."""
    if array.flags.c_contiguous or array.ndim == 1 or array.size <= _CHUNK:
        flat = array.reshape(-1)
        yield from (flat[start : start + _CHUNK] for start in range(0, array.size, _CHUNK))
    elif rows := _CHUNK // array[0].size:
        yield from (array[start : start + rows].reshape(-1) for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from chunks_of(row)


def all_finite(value: Value) -> bool:
    """Whether a value holds no NaN and no Inf. True of text, integers and empty values."""
    if type(value) is not np.ndarray:
        return all(map(all_finite, arrays_in(value)))
    if not is_float(value.dtype):
        return True
    if value.size > _CHUNK:
        return all(map(all_finite, chunks_of(value)))
    # A finite sum of squares settles it in one pass, with no array of flags.
    if value.dtype.char in "fd" and math.isfinite(np.vdot(value, value)):
        return True
    return bool(np.isfinite(value).all())


def shape_text(shape: Shape | None) -> str:
    """A static shape as text, with `?` for what is unknown."""
    if shape is None:
        return "?"
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"({', '.join(sizes)}{',' if len(sizes) == 1 else ''})"


def describe(value: Value) -> str:
    """A value's dtype and shape, such as `float32 (2, 3)`."""
    if isinstance(value, np.ndarray | np.generic):
        return f"{dtype_name(value.dtype)} {value.shape}"
    if isinstance(value, SparseTensorValue):
        return f"sparse {dtype_name(value.values.dtype)} {tuple(value.dense_shape.tolist())}"
    if isinstance(value, RaggedTensorValue):
        return f"ragged {dtype_name(next(arrays_in(value)).dtype)} ({len(value.row_splits) - 1}, ?)"
    if isinstance(value, list | tuple | Mapping):
        return f"{'map' if isinstance(value, Mapping) else 'sequence'} of {len(value)}"
    if isinstance(value, str | bytes):
        return "string ()"
    return "no value" if value is None else type(value).__name__


def largest_difference(first: Value, second: Value) -> float:
    """The largest gap between elements. NaN equals NaN, and unlike shapes are infinitely apart."""
    left, right = list(arrays_in(first)), list(arrays_in(second))
    if [a.shape for a in left] != [b.shape for b in right]:
        return math.inf
    largest = 0.0
    for a, b in zip(map(widened, left), map(widened, right), strict=True):
        unequal = np.asarray((a != b) & ((a == a) | (b == b)))
        if unequal.any():
            gap = np.abs(a[unequal] - b[unequal]).max() if is_float(a.dtype) else math.inf
            largest = max(largest, math.inf if math.isnan(gap) else float(gap))
    return largest


def in_float64(value: Value) -> Value:
    """A real float array in float64, and any other value as it is."""
    is_array = isinstance(value, np.ndarray | np.generic)
    is_real = is_array and is_float(value.dtype) and value.dtype.kind != "c"
    return np.asarray(value, np.float64) if is_real else value
