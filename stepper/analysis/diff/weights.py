"""The weights and numeric attributes of nodes, and which of them differ between two models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.judge import gap_from
from stepper.analysis.diff.layouts import closest_layout, layouts
from stepper.analysis.diff.match import Matching
from stepper.analysis.diff.sides import Side, is_same_op, is_weight, weight_behind
from stepper.analysis.report import gap_text
from stepper.analysis.tolerance import EXACT, Difference, Signal, Tolerance, compare_arrays
from stepper.engine.traits import setting_name, settings_of
from stepper.graph import Node, Tensor
from stepper.values.dtypes import Array, is_float


class NodeConstant(NamedTuple):
    """A weight as a node takes it, or one of the node's numeric attributes."""

    node: Node
    name: str
    array: Array
    #: The node's input. None for an attribute.
    tensor: Tensor | None = None
    #: The tolerance of the narrowest dtype that it was stored in.
    precision: Tolerance = EXACT

    @property
    def is_weight(self) -> bool:
        """Whether it is an input of the node, as against an attribute."""
        return self.tensor is not None


class ConstantPair(NamedTuple):
    """A constant of the candidate and one of the reference's. `str()` says how they differ."""

    ours: NodeConstant
    theirs: NodeConstant

    @property
    def tolerance(self) -> Tolerance:
        """A constant is not computed, so only its storage can have rounded it."""
        return Tolerance(max(self.ours.precision.rtol, self.theirs.precision.rtol, 1e-6) / 10, 0.0)

    @property
    def expected(self) -> Array:
        """The reference's value, in the candidate's layout."""
        return closest_layout(self.theirs.array, self.ours.array)

    def are_equal(self) -> bool:
        """Whether the two are equal, in some layout."""
        options = layouts(self.theirs.array, self.ours.array.shape)
        return any(self.difference_from(option).excess <= 1 for option in options)

    def difference_from(self, expected: Array) -> Difference:
        """How far the candidate's value is from the reference's in one layout."""
        actual, tolerance = self.ours.array, self.tolerance
        whole = compare_arrays(expected, actual, tolerance)
        if whole.excess > 1 or not whole.excess:
            return whole
        return Signal(expected, has_rows=False).compare(actual, tolerance)

    def are_interchangeable(self) -> bool:
        """Whether one can take the other's place. An integer weight is an axis or a shape."""
        whole = [c for c in self if c.is_weight and not is_float(c.array.dtype)]
        others = [c for c in self if not c.is_weight and not _is_axis(c.name)]
        fits = len(whole) == 2 or not whole or not (others or all(c.is_weight for c in self))
        return fits and self.ours.array.size == self.theirs.array.size

    def __str__(self) -> str:
        ours, theirs = self
        actual, expected = ours.array, self.expected
        if actual.size <= 4 and not (ours.is_weight and theirs.is_weight):
            values = (", ".join(map(shown, a.ravel().tolist())) for a in (actual, expected))
            change = "is {}, not {}".format(*values)
        elif np.mean(expected != actual) > 0.5 and np.isin(actual, expected).all():
            change = "differs, and is laid out in another order"
        else:
            change = gap_text(gap_from(ours.name, expected, actual, self.difference_from(expected)))
        if not ours.is_weight:
            return f"its attribute {ours.name} {change}"
        role = "" if theirs.is_weight else f", which is the reference's {theirs.name}"
        return f"the weight {ours.name} {change}{role}"


def _is_axis(attribute: str) -> bool:
    return setting_name(attribute.rstrip("012")) == "axis"


def constants_of(side: Side, nodes: Sequence[Node]) -> Iterator[NodeConstant]:
    """The weights and numeric attributes of some nodes."""
    for node in nodes:
        for tensor in node.inputs or node.outputs:
            weight = weight_behind(tensor)
            if weight is not None and (array := side.array(tensor)) is not None:
                yield NodeConstant(node, weight.name, array, tensor, side.precision[tensor])
        for shared, value in settings_of(node).items():
            items = value if isinstance(value, list) else [value]
            if items and all(type(item) in (int, float) for item in items):
                yield NodeConstant(node, own_name(node, shared), np.array(value))


def changed_weight(matching: Matching, node: Node, other: Node) -> ConstantPair | None:
    """The largest weight of `node` that `other` lacks, paired with the one of its size there."""
    ours = [c for c in constants_of(matching, [node]) if c.is_weight and not node.bodies]
    theirs = [c for c in constants_of(matching.reference, [other]) if c.is_weight]
    lacking = [
        right for right in theirs if not any(ConstantPair(c, right).are_equal() for c in ours)
    ]
    for mine in sorted(ours, key=lambda constant: -constant.array.size):
        right = next((c for c in lacking if c.array.size == mine.array.size), None)
        if right is not None and not any(ConstantPair(mine, c).are_equal() for c in theirs):
            return ConstantPair(mine, right)
    return None


def is_same_node(matching: Matching, node: Node, other: Node) -> bool:
    """Whether a node has the op, the attributes, the inputs and the weights of the reference's."""
    if node.states or not (is_same_op(node, other) and matching.has_same_inputs(node, other)):
        return False
    ours = [c for c in constants_of(matching, [node]) if c.is_weight]
    theirs = [c for c in constants_of(matching.reference, [other]) if c.is_weight]
    places = [[*map(is_weight, each.inputs)] for each in (node, other)]
    if places[0] != places[1] or not sum(places[0]) == len(ours) == len(theirs):
        return False
    changes = map(ConstantPair, ours, theirs)
    return all(change.difference_from(change.theirs.array).excess <= 1 for change in changes)


def own_name(node: Node, shared: str) -> str:
    """A node's own name for an attribute, such as `eps` for the shared name `epsilon`."""
    return next((own for own in node.attrs if setting_name(own) == shared), shared)


def shown(value: object) -> str:
    """An attribute's value, written so that equal ones read the same in any framework."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return "unset" if value is None else str(int(value) if isinstance(value, bool) else value)
