"""Comparisons, choices of index and casts to integers, which have no right answer on a NaN.

Nor have they one between two overflows. No sample number shows that, so the test is to give the
decision its other outcome, and see whether a result changes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from stepper.analysis.nonfinite.origins import not_finite, where
from stepper.engine.frame import Frame
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Value
from stepper.values.dtypes import Array, float_info, is_float, is_integer, widened

_RANDOM_ORDERS = 3


def is_decision(frame: Frame, node: Node) -> bool:
    """Whether a node that has just run gave integers or booleans. Its inputs may be floats."""
    can_decide = node.role is Role.OP or node.op_kind == "categorical"
    if node.compute is None or not can_decide or node in frame.schedule.idle:
        return False
    return bool(node.inputs) and any(_is_discrete(frame, node, t.slot) for t in node.outputs)


def _is_discrete(frame: Frame, node: Node, slot: int) -> bool:
    dtype = (tensor := node.outputs[slot]).dtype
    if dtype is None:
        dtype = getattr(frame.context.backend.to_numpy(frame.value(tensor)), "dtype", None)
    return dtype is not None and (is_integer(dtype) or dtype.kind == "b")


def dense_inputs(frame: Frame, node: Node) -> list[Array]:
    """A node's inputs as arrays. One that is no array counts as a zero."""
    values = (frame.context.backend.to_numpy(frame.value(tensor)) for tensor in node.inputs)
    return [np.asarray(v if isinstance(v, np.ndarray | np.generic) else 0) for v in values]


def count_bad_inputs(frame: Frame, node: Node) -> int:
    """How many elements of a node's inputs are NaN or infinite."""
    return sum(int(where(not_finite, array).sum()) for array in dense_inputs(frame, node))


def decide_otherwise(frame: Frame, node: Node, masks: Sequence[Array] = ()) -> None:
    """Give a decision that has just run another outcome, wherever its inputs left it open.

    `masks` has the places in each input where an Inf is deliberate, and so leaves nothing open.
    """
    backend, inputs = frame.context.backend, dense_inputs(frame, node)
    bad = [where(not_finite, array) for array in inputs]
    if [mask.shape for mask in masks] == [each.shape for each in bad]:
        bad = [each & ~mask for each, mask in zip(bad, masks, strict=True)]
    if not any(each.any() for each in bad):
        return
    slots = [t.slot for t in node.outputs if _is_discrete(frame, node, t.slot)]
    outcome = {slot: np.asarray(backend.to_numpy(frame.results(node)[slot])) for slot in slots}
    if traits_of(node).compares or node.op_kind == "cast":
        others = {0: _flipped(node, inputs, bad, outcome[0])}
    elif node.op_kind == "categorical":
        others = {0: _other_classes(inputs[0], bad[0], outcome[0])}
    else:
        others = _reordered(frame, node, inputs, bad, outcome)
    for slot, other in others.items():
        tensor = node.outputs[slot]
        frame.substitute(node, slot, backend.from_numpy(other, tensor, frame.value(tensor)))


def _flipped(node: Node, inputs: Sequence[Array], bad: Sequence[Array], outcome: Array) -> Array:
    if node.op_kind == "cast":
        # An overflow is rightly true, but it is no integer.
        is_open = bad[0] & where(np.isnan if outcome.dtype.kind == "b" else not_finite, inputs[0])
    else:
        is_open = reduce(np.logical_or, (where(np.isnan, array) for array in inputs))
        if len(inputs) == 2:
            is_open = is_open | (bad[0] & bad[1] & (widened(inputs[0]) == widened(inputs[1])))
    return np.where(is_open, outcome == 0, outcome).astype(outcome.dtype)


def has_masked_row(logits: Array) -> bool:
    """Whether every class of some row is -inf."""
    return bool(where(np.isneginf, logits).all(-1).any())


def _other_classes(logits: Array, bad: Array, drawn: Array) -> Array:
    """A draw cannot be made again. It is right at a -inf, unless that leaves no class to draw."""
    is_never = where(np.isneginf, logits)
    is_open = (bad & ~is_never).any(-1) | (bad.any(-1) & is_never.all(-1))
    return np.where(np.expand_dims(is_open, -1), drawn == 0, drawn).astype(drawn.dtype)


def _reordered(
    frame: Frame,
    node: Node,
    inputs: Sequence[Array],
    bad: Sequence[Array],
    outcome: dict[int, Array],
) -> dict[int, Array]:
    """The outcome with each element that some other order of the bad ones would change."""
    backend, arguments = frame.context.backend, frame.arguments(node)
    others = dict(outcome)
    for arrays in zip(*map(_stand_ins, inputs, bad), strict=True):
        tried: list[Value] = list(arguments)
        for position, tensor in enumerate(node.inputs):
            if bad[position].any():
                tried[position] = backend.from_numpy(arrays[position], tensor, arguments[position])
        try:
            results = node.compute(*tried)  # type: ignore[misc]
        except Exception:
            # An op may refuse a stand-in, and then that order shows nothing.
            continue
        for slot, original in outcome.items():
            other = np.asarray(backend.to_numpy(results[slot]))
            if other.shape != original.shape:
                return {slot: other}
            others[slot] = np.where(other != original, other, others[slot])
    return others


def _stand_ins(array: Array, bad: Array) -> Iterator[Array]:
    """The array with its NaNs above, below and among the rest, and its overflows told apart."""
    rank = np.cumsum(bad).reshape(bad.shape)
    draw = np.random.default_rng(0)
    picks = [rank < 0, rank >= 0, rank % 2 == 0, rank % 2 == 1]
    picks += [draw.random(bad.shape) < 0.5 for _ in range(_RANDOM_ORDERS)]
    if not (is_float(array.dtype) and bad.any()):
        yield from [array] * (len(picks) + 1)
        return
    wide, largest = widened(array), float(float_info(array.dtype).max)
    # Lowering some overflows to the largest number keeps each of them above every other element.
    is_only_overflow = np.count_nonzero(bad & np.isinf(wide)) == 1
    for pick in picks:
        overflows = wide if is_only_overflow else np.where(pick, wide, np.sign(wide) * largest)
        stand_in = np.where(np.isnan(wide), np.where(pick, largest, -largest), overflows)
        yield np.where(bad, stand_in, wide).astype(array.dtype)
    yield np.where(np.isnan(wide), 0, wide).astype(array.dtype)
