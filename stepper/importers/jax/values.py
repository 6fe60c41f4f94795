"""JAX's arrays in numpy form, and back. There a random key is its 32-bit words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stepper.graph import Node, Tensor, Value
from stepper.importers.jax import private
from stepper.importers.jax.jaxprs import is_float, is_key
from stepper.values.dtypes import Array

# The attribute that names, for each of a node's outputs that holds keys, their generator.
_GENERATORS = "generators"


def generator_of(tensor: Tensor) -> str | None:
    """The kind of random keys that a tensor holds, such as `threefry2x32`, if it holds any."""
    generator: str | None = tensor.node.attrs.get(_GENERATORS, {}).get(tensor.slot)
    return generator


def note_generator(tensor: Tensor, generator: str) -> None:
    """Record that a tensor holds random keys of this kind, for `generator_of`."""
    node = tensor.node
    others = node.attrs.get(_GENERATORS, {})
    node.attrs = {**node.attrs, _GENERATORS: {**others, tensor.slot: generator}}


def tensor_for(name: str, node: Node, slot: int, kind: Any) -> Tensor:
    """A tensor that has the type of one of a jaxpr's variables."""
    if is_key(kind):
        words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(kind.shape, kind.dtype))
        keys = Tensor(name, node, slot, words.dtype, words.shape)
        note_generator(keys, private.generator_name(kind))
        return keys
    if getattr(kind, "dtype", jax.dtypes.float0) == jax.dtypes.float0:
        # A token, or the gradient of an integer.
        return Tensor(name, node, slot, feedable=False)
    return Tensor(name, node, slot, kind.dtype, kind.shape)


def to_numpy(value: Value) -> Value:
    """An array as numpy's. The gradient of an integer has no value, and is None."""
    if isinstance(value, jax.Array):
        return np.asarray(jax.random.key_data(value) if is_key(value) else value)
    return None if getattr(value, "dtype", None) == jax.dtypes.float0 else value


def stored(array: Array, tensor: Tensor) -> Value:
    """An array of a tensor's dtype, as the tensor's kernels take it."""
    if generator := generator_of(tensor):
        return jax.random.wrap_key_data(array, impl=generator)
    return array


def given(value: Any, kind: Any) -> Value:
    """An argument or a constant, which may be a plain number, as a value of its jaxpr's type."""
    return value if isinstance(value, jax.Array) else np.array(value, kind.dtype)


def for_the_program(array: Value, tensor: Tensor, kind: Any) -> Value:
    """A stepped result as the function would have returned it."""
    if tensor.dtype is None:
        return np.zeros(kind.shape, kind.dtype)
    return stored(array, tensor) if is_key(kind) else private.like(array, kind)


def holds_inf(value: Any) -> bool:
    """Whether an array or a number, which is not being traced, has an infinite element."""
    return is_float(jax.typeof(value)) and bool(np.isinf(np.asarray(value)).any())


def floats_in(tree: Any) -> list[Array]:
    """The float arrays of a pytree that this process can read, in numpy form."""
    arrays = (a for a in map(_viewed, jax.tree.leaves(tree)) if isinstance(a, private.ARRAY))
    return [np.asarray(a) for a in arrays if is_alive(a) and a.is_fully_addressable and is_float(a)]


def _viewed(leaf: Any) -> Any:
    """The array behind what `np.asarray` gave for one on a CPU, or else the leaf itself."""
    is_view = isinstance(leaf, np.ndarray) and isinstance(leaf.base, memoryview)
    return leaf.base.obj if is_view else leaf


def is_alive(value: Value) -> bool:
    """Whether a value is still there, and was not donated."""
    return not (isinstance(value, jax.Array) and value.is_deleted())


def copy_of(value: Value) -> Value:
    """An argument that can be donated in this one's place."""
    is_array = isinstance(value, jax.Array) and is_alive(value)
    return jax.device_put(value, may_alias=False) if is_array else value


def donate(arguments: Iterable[Value]) -> None:
    """Have JAX delete arrays as a call would. It spares one whose memory numpy still shares."""
    if arrays := [each for each in arguments if isinstance(each, jax.Array) and is_alive(each)]:
        _take(arrays)


_take = private.jit(lambda arrays: arrays, donate_argnums=0)


def stacked(rows: Sequence[Value], tensor: Tensor) -> Value:
    """A loop's results as one array. JAX would compile an op with an input for each row."""
    if not rows:
        return stored(np.zeros(tensor.shape, tensor.dtype), tensor)
    return stored(np.stack([*map(to_numpy, rows)]), tensor)


def all_finite(value: jax.Array) -> bool:
    """Whether an array on an accelerator holds no NaN and no Inf."""
    return bool(jnp.isfinite(value).all())
