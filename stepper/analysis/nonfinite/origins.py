"""Which NaNs and Infs a node makes, as against those that its inputs bring, and their repair."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from stepper.engine.backend import Backend
from stepper.engine.frame import Frame
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.arrays import arrays_in, is_opaque, map_arrays, map_nested
from stepper.values.dtypes import Array, float_info, is_float, widened


class Repair(NamedTuple):
    """What stands in for NaN and for Inf. An Inf keeps its sign; None is the largest number."""

    nan: float
    inf: float | None = None

    def apply(self, array: Array, where: Array | None = None) -> Array:
        if not is_float(array.dtype):
            return array
        largest = float(float_info(array.dtype).max)
        inf = largest if self.inf is None else self.inf
        nan = float(np.clip(self.nan, -largest, largest))
        wide = widened(array)
        mended = np.nan_to_num(wide, nan=nan, posinf=inf, neginf=-inf)
        return np.asarray(mended if where is None else np.where(where, mended, wide), array.dtype)


def argument_tensors(node: Node) -> list[Tensor | None]:
    """The tensor that stands for each argument of a kernel; None for a random stream."""
    return [*node.inputs, *(state.tensor for state in node.states)]


def result_tensors(node: Node) -> list[Tensor | None]:
    return [*node.outputs, *(state.tensor for state in node.updates)]


def rewrite(
    backend: Backend, tensor: Tensor, value: Value, change: Callable[[Array], Array]
) -> Value:
    """A stored value, with each of its arrays changed."""
    arrays = map_nested(_as_array, backend.to_numpy(value))
    return backend.from_numpy(map_arrays(change, arrays), tensor, value)


def _as_array(value: Value) -> Value:
    return np.asarray(value) if isinstance(value, np.generic | float) else value


def made_here(frame: Frame, node: Node) -> dict[int, list[Array]]:
    """For each result with NaNs or Infs that nothing brought, where they are in its arrays.

    To find out for any op, and element by element, it is computed again without what its inputs
    brought: a NaN that outlasts their NaNs, or an Inf that outlasts both, is its own.
    """
    backend, arguments, results = frame.context.backend, frame.arguments(node), frame.results(node)
    tensors = argument_tensors(node)
    brought = {
        position: tensor
        for position, tensor in enumerate(tensors)
        if tensor is not None and not backend.all_finite(arguments[position])
    }
    inputs = [*map(backend.to_numpy, arguments[: len(node.inputs)])]
    # An effect cannot be computed again, and a TensorFlow list may hold anything unseen.
    if brought if node.role is Role.EFFECT else _has_sealed_input(node, inputs):
        return {}

    def new_infs(array: Array) -> Array:
        new = np.isinf(array) & ~np.isin(array, infinite_attributes(node))
        # Inf / 0 passes an Inf on, although 1 / 0 would make one.
        for given in arrays_in(inputs) if traits_of(node).elementwise else ():
            with suppress(ValueError):
                new = new & ~np.broadcast_to(_mask(np.isinf, given), array.shape)
        return np.asarray(new)

    def without(change: Callable[[Array], Array]) -> Sequence[Value]:
        if not brought:
            return results
        mended = list(arguments)
        for position, tensor in brought.items():
            mended[position] = rewrite(backend, tensor, arguments[position], change)
        try:
            return node.compute(*mended) if node.compute else ()
        except Exception:
            return ()

    made: dict[int, list[Array]] = {}
    kinds: list[tuple[Callable[[Array], Array], Callable[[Array], Array]]] = [
        (np.isnan, lambda array: Repair(1.0).apply(array, array != array)),
        (new_infs, Repair(1.0, 1.0).apply),
    ]
    for is_bad, change in kinds:
        found = [[_mask(is_bad, a) for a in arrays_in(backend.to_numpy(v))] for v in results]
        if not any(mask.any() for masks in found for mask in masks):
            continue
        for slot, (masks, again) in enumerate(zip(found, without(change), strict=False)):
            arrays = list(arrays_in(backend.to_numpy(again)))
            if [a.shape for a in arrays] == [mask.shape for mask in masks]:
                own = [mask & _mask(is_bad, a) for mask, a in zip(masks, arrays, strict=True)]
                if any(mask.any() for mask in own):
                    made[slot] = [*map(np.logical_or, own, made.get(slot, own))]
    return made


def _has_sealed_input(node: Node, inputs: Sequence[Value]) -> bool:
    # A variable's handle is opaque too, but its value comes with it.
    return not node.states and any(map(is_opaque, inputs))


def _mask(is_bad: Callable[[Array], Array], array: Array) -> Array:
    return np.asarray(
        is_bad(widened(array)) if is_float(array.dtype) else np.zeros(array.shape, bool)
    )


def infinite_attributes(node: Node) -> list[float]:
    arrays = (array for array in arrays_in(node.attrs) if is_float(array.dtype))
    return [float(value) for a in arrays for value in np.unique(widened(a)[np.isinf(a)].real)]


def holds(is_bad: Callable[[Array], Array], value: Value) -> bool:
    """Whether a value in numpy form has any element that is NaN, say."""
    return any(_mask(is_bad, array).any() for array in arrays_in(value))
