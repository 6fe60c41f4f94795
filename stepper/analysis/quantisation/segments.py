"""A segment of the quantised model, and the part of the reference that does the same work."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from stepper.analysis.diff.match import Match
from stepper.analysis.diff.sides import Reference, ahead, made_from
from stepper.analysis.quantisation.codes import Codes
from stepper.closure import reach
from stepper.engine.traits import traits_of
from stepper.graph import Node, Tensor
from stepper.values.dtypes import Array

_MOST_VISITED = 300


@dataclass(eq=False)
class Segment:
    """The candidate's nodes that compute `end` from `inputs`, all of which match the reference's.

    A typical one is `MatMulInteger`, `Cast` and `Mul`, where the reference has a `MatMul`.
    """

    end: Tensor
    nodes: list[Node]
    inputs: list[Tensor]
    codes: Codes
    #: Whether rounding explains the difference from the reference.
    is_explained: bool = True

    @cached_property
    def weights(self) -> list[Tensor]:
        """The quantised weights that it uses."""
        behind = self.codes.weight_behind
        return [*dict.fromkeys(behind[t] for n in self.nodes for t in n.inputs if t in behind)]

    @cached_property
    def core(self) -> Node:
        """The node that reports name: the one with the quantised weight, or else the last."""
        codes = self.codes
        quantised = (node for node in self.compute_nodes if node in codes.ops)
        weighted = (
            n for n in self.compute_nodes if not codes.weight_behind.keys().isdisjoint(n.inputs)
        )
        return next(chain(quantised, weighted), self.compute_nodes[-1])

    @cached_property
    def compute_nodes(self) -> list[Node]:
        """Its nodes without the conversions and changes of layout, as far as that leaves any."""
        nodes = [node for node in self.nodes if not self.codes.is_conversion(node)]
        return [node for node in nodes if not traits_of(node).layout] or nodes or self.nodes

    @property
    def parts(self) -> list[Node]:
        """Its `compute_nodes`, without those that only scale an integer product's result."""
        return [n for n in self.compute_nodes if n is self.core or not self.codes.rescales(n)]

    @property
    def is_conversion(self) -> bool:
        """Whether it is a single quantise or dequantise node."""
        return len(self.nodes) == len(self.inputs) == 1 and self.codes.is_conversion(self.core)

    @property
    def takes_codes(self) -> bool:
        """Whether any of its inputs is codes."""
        return any(tensor in self.codes.written for tensor in self.inputs)

    @property
    def rounds(self) -> bool:
        """Whether anything in it is quantised."""
        codes = self.codes
        is_quantised = (node in codes.ops or node in codes.rounding_within for node in self.nodes)
        return bool(self.weights) or self.takes_codes or any(is_quantised)


def as_ours(reference: Reference, match: Match, array: Array) -> Array:
    """A value of `match.theirs` in the candidate's layout. One of another shape stays as it is."""
    view = match.their_view
    if view.is_identity or array.shape != np.shape(reference.value(match.theirs)):
        return array
    return np.asarray(view.of(array))


def as_theirs(reference: Reference, match: Match, array: Array) -> Array:
    """A value of `match.ours` in the reference's layout. One of another shape stays as it is."""
    if array.shape != match.their_view.shape:
        return array
    theirs = np.empty(np.shape(reference.value(match.theirs)), array.dtype)
    match.their_view.of(theirs)[...] = array
    return theirs


def following(reference: Reference, starts: Iterable[Tensor], size: int, most: int) -> list[Tensor]:
    """Up to `most` of the reference's tensors with `size` elements: `starts`, then later ones."""
    # Those that are equal too: it may be another view of a tensor that the next node takes.
    seen = dict.fromkeys(equal for start in starts for equal in (start, *reference.equals(start)))
    queue, found = deque(seen), list[Tensor]()
    while queue and len(found) < most:
        tensor = queue.popleft()
        if reference.sizes.get(tensor) == size:
            found.append(tensor)
        if len(seen) < _MOST_VISITED:
            later = [t for t in made_from(tensor) if t in reference.sizes and t not in seen]
            seen |= dict.fromkeys(later)
            queue += later
    return found


def nodes_between(reference: Reference, starts: Collection[Tensor], end: Tensor) -> list[Node]:
    """The reference's nodes that lead from these tensors, or from their equals, to another."""
    if end in starts:
        return []
    ends = {equal for start in starts for equal in reference.equals(start)} - {end}
    position = reference.closure.position
    earliest = min((position[tensor.node] for tensor in ends), default=position[end.node])

    def earlier(tensor: Tensor) -> Iterable[Tensor]:
        inputs = () if tensor in ends else reference.closure.inputs_of(tensor.node)
        return (t for t in inputs if position[t.node] >= earliest)

    behind = reach([end], earlier)
    between = ahead(ends & behind, behind) - ends
    return reference.closure.sorted({end.node, *(tensor.node for tensor in between)})


def recomputed(reference: Reference, end: Tensor, values: Mapping[Tensor, Array]) -> Array:
    """The reference's value for `end` when some earlier tensors are given other `values`."""
    if end in values:
        return values[end]
    if not values:
        return np.asarray(reference.value(end))
    nodes = nodes_between(reference, values.keys(), end)
    inputs = {tensor for node in nodes for tensor in node.inputs}
    equal = {other: value for t, value in values.items() for other in reference.equals(t)}
    replaced = {t: value for t, value in {**equal, **values}.items() if t in inputs}
    trial = reference.replay(nodes, replaced, end)
    trial.advance()
    return np.asarray(reference.backend.to_numpy(trial.root.value(end)))
