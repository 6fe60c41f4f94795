"""Which NaNs and Infs a node makes, as against those that its inputs bring."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias, TypeVar

import numpy as np

from stepper.engine.backend import Backend
from stepper.engine.frame import Frame
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.arrays import arrays_in, chunks_of, is_opaque, map_arrays, map_nested
from stepper.values.dtypes import Array, is_float, widened

T = TypeVar("T")
Change: TypeAlias = Callable[[Array], Array]
#: For each of a node's results that has any, where they are in each of its arrays.
Places: TypeAlias = dict[int, list[Array]]


def argument_tensors(node: Node) -> list[Tensor | None]:
    """The tensor that stands for each argument of a kernel; None for a random stream."""
    return [*node.inputs, *(state.tensor for state in node.states)]


def result_tensors(node: Node) -> list[Tensor | None]:
    """The tensor that stands for each result of a kernel; None for a random stream."""
    return [*node.outputs, *(state.tensor for state in node.updates)]


def operands_for(node: Node, slot: int, inputs: Sequence[T]) -> Sequence[T]:
    """The inputs behind one output, where a node does one op on each tensor of some lists."""
    count = len(node.outputs)
    is_batch = count > 1 and traits_of(node).elementwise and len(inputs) % count == 0
    return inputs[slot::count] if is_batch else inputs


def is_source(frame: Frame, node: Node) -> bool:
    """Whether a node is a weight, a constant or a feed. A body's inputs only pass values on."""
    if node in frame.schedule.idle:
        return not frame.path
    return node.role in (Role.CONSTANT, Role.VARIABLE)


def marks_unfilled(node: Node) -> bool:
    """Whether a node's NaNs were written out or stored earlier, rather than computed or fed."""
    if node.role in (Role.CONSTANT, Role.VARIABLE):
        return not node.outputs[0].trainable
    # Such as `ones(4) * nan`.
    is_literal = all(t.node.role is Role.OP and not t.node.inputs for t in node.inputs)
    is_written = is_literal and bool(nan_attributes(node))
    return is_written or traits_of(node).fills or node.op_kind == "empty"


def nan_attributes(node: Node) -> list[str]:
    """The names of a node's attributes that are NaN."""
    return [name for name, value in node.attrs.items() if type(value) is float and value != value]


def where(is_bad: Change, array: Array) -> Array:
    """The elements that are NaN, say, in an array of any dtype."""
    found = is_bad(widened(array)) if is_float(array.dtype) else np.zeros(array.shape, bool)
    return np.asarray(found)


def first_place(mask: Array) -> tuple[int, ...]:
    """The index of the first element that is true."""
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def holds(is_bad: Change, value: Value) -> bool:
    """Whether a value in numpy form has any element that is NaN, say."""
    return any(where(is_bad, array).any() for each in arrays_in(value) for array in chunks_of(each))


def not_finite(array: Array) -> Array:
    """The elements that are NaN or Inf."""
    return np.asarray(~np.isfinite(array))


def infinite_attributes(node: Node) -> list[float]:
    """The infinities that are written into a node, as a mask's is."""
    arrays = (array for array in arrays_in(node.attrs) if is_float(array.dtype))
    return [float(value) for a in arrays for value in np.unique(widened(a)[np.isinf(a)].real)]


def rewrite(backend: Backend, tensor: Tensor, value: Value, change: Change) -> Value:
    """A stored value, with each of its arrays changed."""
    arrays = map_nested(_as_array, backend.to_numpy(value))
    return backend.from_numpy(map_arrays(change, arrays), tensor, value)


def in_float64(
    backend: Backend, node: Node, arguments: Sequence[Value], known: Mapping[int, Array]
) -> Sequence[Value]:
    """A node's results in numpy form, or none if its framework cannot widen it."""
    if node.op_kind == "cast":
        first = known.get(0, backend.to_numpy(arguments[0]))
        return [np.asarray(first, np.float64)] if isinstance(first, np.ndarray | np.generic) else []
    try:
        return backend.compute_wide(node, arguments, known)
    except Exception:
        return []


def _as_array(value: Value) -> Value:
    return np.asarray(value) if isinstance(value, np.generic | float) else value


def filled(nan: float, inf: float = np.inf) -> Change:
    """A change that puts these numbers in the place of NaN and, with its sign, of Inf."""

    def change(array: Array) -> Array:
        if not is_float(array.dtype):
            return array
        return np.asarray(
            np.nan_to_num(widened(array), nan=nan, posinf=inf, neginf=-inf), array.dtype
        )

    return change


def made_here(frame: Frame, node: Node) -> Places:
    """Where a node that has just run made NaNs or Infs that nothing brought.

    To find out for any op, and element by element, it is computed again without what its inputs
    brought: a NaN that outlasts their NaNs, or an Inf that outlasts both, is its own.
    """
    backend, arguments, results = frame.context.backend, frame.arguments(node), frame.results(node)
    brought = {
        position: tensor
        for position, tensor in enumerate(argument_tensors(node))
        if tensor is not None and not backend.all_finite(arguments[position])
    }
    inputs = [*map(backend.to_numpy, arguments[: len(node.inputs)])]
    if not _can_tell(node, inputs, brought, results):
        return {}

    def new_infs(slot: int, array: Array) -> Array:
        new = where(np.isinf, array)
        if new.any():
            new = new & ~np.isin(widened(array), infinite_attributes(node))
            # Inf / 0 passes an Inf on, although 1 / 0 would make one.
            operands = operands_for(node, slot, inputs) if traits_of(node).elementwise else ()
            for given in arrays_in(operands):
                with suppress(ValueError):
                    new = new & ~np.broadcast_to(where(np.isinf, given), array.shape)
        return np.asarray(new)

    def without(change: Change) -> Sequence[Value]:
        if not brought:
            return results
        mended = list(arguments)
        for position, tensor in brought.items():
            mended[position] = rewrite(backend, tensor, arguments[position], change)
        try:
            return node.compute(*mended) if node.compute else ()
        except Exception:
            return ()

    def masks_in(values: Sequence[Value], is_nan: bool) -> list[list[Array]]:
        return [
            [where(np.isnan, a) if is_nan else new_infs(slot, a) for a in arrays_in(value)]
            for slot, value in enumerate(map(backend.to_numpy, values))
        ]

    made: Places = {}
    for is_nan, change in ((True, filled(1.0)), (False, filled(1.0, 1.0))):
        found = masks_in(results, is_nan)
        if not any(mask.any() for masks in found for mask in masks):
            continue
        lasting = masks_in(without(change), is_nan) if brought else found
        for slot, (masks, again) in enumerate(zip(found, lasting, strict=False)):
            if [mask.shape for mask in again] == [mask.shape for mask in masks]:
                own = [*map(np.logical_and, masks, again)]
                if any(mask.any() for mask in own):
                    made[slot] = [*map(np.logical_or, own, made.get(slot, own))]
    return made


def _can_tell(
    node: Node, inputs: Sequence[Value], brought: Iterable[int], results: Sequence[Value]
) -> bool:
    if node.role is Role.EFFECT:
        # It cannot be computed again.
        return not brought
    # Far past a fault all is NaN, and nothing new can show.
    if len(results) == 1 and traits_of(node).shows == "all":
        for array in arrays_in(
            [inputs[position] for position in brought if position < len(inputs)]
        ):
            if where(np.isnan, array).all():
                return False
    # An opaque list may hold anything unseen. A variable's handle is opaque too, but has its value.
    return bool(node.states) or not any(map(is_opaque, inputs))
