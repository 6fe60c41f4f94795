"""Between TensorFlow's tensors and the engine's values: numpy arrays where they can be."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from stepper.graph import Shape, Value
from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.private import context, ops
from stepper.values.dtypes import DType


@dataclass(frozen=True, eq=False, repr=False)
class Opaque:
    """A value that only TensorFlow can look into."""

    label: str
    #: None for one that lives in a session, and for a variable's handle, which only names a state.
    tensor: Any = None

    def __repr__(self) -> str:
        return f"<{self.label}>"


def numpy_dtype(dtype: Any) -> DType | None:
    """numpy's dtype for one of TensorFlow's, or None for a handle or a variant."""
    if dtype.base_dtype in (tf.resource, tf.variant):
        return None
    found: DType = np.dtype(dtype.as_numpy_dtype)
    # A quantized type is a record of one integer.
    return found[0] if found.names else found


def static_shape(shape: Any) -> Shape | None:
    """One of TensorFlow's shapes as a tuple, or None if its rank is unknown."""
    shape = tf.TensorShape(shape)
    return None if shape.rank is None else tuple(shape.as_list())


def from_eager(tensor: Any) -> Value:
    """An eager tensor as the engine's value, sharing its memory."""
    dtype = tensor.dtype
    if dtype in (tf.resource, tf.variant):
        return Opaque(dtype.name, tensor)
    # Unlike `numpy`, this does not copy. A kernel overwrites only a buffer that nobody else holds.
    return np.asarray(private.shared_array(tensor), object if dtype == tf.string else None)


def to_eager(value: Value, dtype: Any) -> Any:
    """The engine's value as an eager tensor, sharing its memory."""
    if isinstance(value, Opaque):
        return value.tensor
    # Unlike `tf.constant`, this does not copy. No kernel overwrites memory that it has on loan.
    eager = context.context()
    eager.ensure_initialized()
    return ops.EagerTensor(value, eager.device_name, dtype.as_datatype_enum)
