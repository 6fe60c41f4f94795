"""Tries a second size for dynamic axes, since an export may have its example's size baked in."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

import networkx as nx
import numpy as np

from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.signatures import pair_inputs, stored_feeds
from stepper.analysis.report import Report
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.graph import Tensor
from stepper.values.dtypes import Array

#: One axis of one input.
Axis: TypeAlias = tuple[Tensor, int]

# Inputs of more elements than this are halved rather than doubled.
_LARGE = 1 << 20
_MOST_SINGLE_DIMENSIONS = 4


def with_second_size(
    first: Report,
    calls: Sequence[Run],
    compare: Callable[[Sequence[Run]], Report],
    chosen: Collection[Tensor | str],
) -> Report:
    """A finding at another size if `first` is an agreement, and otherwise `first`.

    `calls` has the reference's call, and then the candidate's if there is one. `chosen` has the
    inputs and the named dimensions whose sizes are the user's own.
    """
    arrays = [_fed_arrays(call) for call in calls] if first.ok else []
    dimensions = _free_dimensions(calls, arrays, chosen) if first.ok else []
    for axes, doubles in _resizings(dimensions, arrays):
        feeds = [{t: _resized(t, a, axes, doubles) for t, a in each.items()} for each in arrays]
        try:
            others = [
                with_feeds(call, stored_feeds(call.backend, each))
                for call, each in zip(calls, feeds, strict=True)
            ]
            others[0].trial(muted=True).advance()
        except StepperError:
            continue
        report = compare(others)
        if report.status != 2:
            report = first if report.ok else report
            resized = {tensor for tensor, _ in axes}
            report.second_size = {t.name: [*a.shape] for t, a in feeds[0].items() if t in resized}
            return report
    first.only_one_size = bool(dimensions) or None
    return first


def _fed_arrays(call: Run) -> dict[Tensor, Array]:
    feeds = call.context.feeds
    values = {t: call.backend.to_numpy(feeds[t]) for t in call.closure.placeholders() if t in feeds}
    return {t: value for t, value in values.items() if isinstance(value, np.ndarray)}


def _free_dimensions(
    calls: Sequence[Run], arrays: Sequence[dict[Tensor, Array]], chosen: Collection[Tensor | str]
) -> list[set[Axis]]:
    """Each set of axes that must keep one size, if no model and no feed of the user's fixes it."""
    ties: nx.Graph[object] = nx.Graph()
    for side, inputs in enumerate(arrays):
        for tensor, array in inputs.items():
            for axis, size in enumerate(tensor.shape or [None] * array.ndim):
                names = re.findall(r"[^\W\d][\w.]*", size) if isinstance(size, str) else []
                is_chosen = tensor in chosen or any(name in chosen for name in names)
                if isinstance(size, int) or is_chosen or not array.size:
                    ties.add_edge((tensor, axis), "fixed")
                # Dimensions with no name are taken to agree along the same axis.
                shared = [] if isinstance(size, int) else names or [str(axis)]
                ties.add_edges_from(((tensor, axis), f"{side} {name}") for name in shared)
    graphs = [call.closure.graph for call in calls]
    for ours, theirs in pair_inputs(*graphs).items() if len(graphs) == 2 else ():
        if ours in arrays[1] and theirs in arrays[0]:
            ties.add_edges_from(((ours, a), (theirs, a)) for a in range(arrays[0][theirs].ndim))
    free = (each for each in nx.connected_components(ties) if "fixed" not in each)
    return [{axis for axis in each if isinstance(axis, tuple)} for each in free]


def _resizings(
    dimensions: Sequence[set[Axis]], arrays: Sequence[dict[Tensor, Array]]
) -> Iterator[tuple[set[Axis], bool]]:
    """The axes to resize and whether to double them, the most telling first.

    Doubling and halving keep the sums and multiples that sizes often have to be of each other.
    """
    if dimensions:
        every = set().union(*dimensions)
        is_small = sum(array.size for array in arrays[0].values()) <= _LARGE
        yield from ((every, is_small), (every, not is_small))
        yield from ((axes, True) for axes in dimensions[:_MOST_SINGLE_DIMENSIONS] if axes != every)


def _resized(tensor: Tensor, array: Array, axes: Collection[Axis], doubles: bool) -> Array:
    """An input made of its own elements, in their order, so that ids and masks stay valid."""
    for axis, size in enumerate(array.shape):
        if (tensor, axis) in axes:
            # Even repeats would leave a mean as it was.
            repeats = np.random.default_rng(0).integers(size, size=size)
            doubled = np.sort(np.concatenate([np.arange(size), repeats]))
            array = array.take(doubled if doubles or size == 1 else np.arange(size // 2), axis)
    return array
