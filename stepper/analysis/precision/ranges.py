"""What the float32 model does on the feeds: which nodes run, and how large their values get."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepper.analysis.tolerance import MASK_FOR_SEARCH, is_mask
from stepper.engine.frame import Frame
from stepper.graph import Graph, Node, Role, Tensor
from stepper.values.dtypes import Array, DType, float_info

_PIECE = 1 << 16
#: In any large tensor a few elements are tiny by chance. This share of them is not chance.
_MANY = 0.01


def is_weight(node: Node) -> bool:
    """Whether a node gives a stored value, and computes nothing."""
    return node.role in (Role.CONSTANT, Role.VARIABLE)


def is_literal(node: Node) -> bool:
    """Whether a node gives numbers that are written in the model, which converters clamp."""
    return node.role is Role.CONSTANT or node.op_kind == "full"


@dataclass
class ValueRange:
    """How far a float32 tensor's finite values went outside the range of a narrow dtype."""

    #: The largest size of an element that is too large, or 0. Masks are counted apart.
    overflow: float = 0.0
    mask: float = 0.0
    #: The smallest size of an element that is too small to have all its digits.
    underflow: float = math.inf
    has_many_underflows: bool = False

    def add(self, array: Array, dtype: DType) -> None:
        """Take in one more value of the tensor."""
        info, flat, tiny = float_info(dtype), array.reshape(-1), 0
        largest, smallest = float(info.max), float(info.smallest_normal)
        for start in range(0, flat.size, _PIECE):
            values = flat[start : start + _PIECE]
            sizes = np.abs(values)
            if not sizes.max() <= largest:
                huge = values[(sizes > largest) & (sizes < np.inf)]
                masks = is_mask(huge, MASK_FOR_SEARCH)
                self.overflow = float(np.abs(huge[~masks]).max(initial=self.overflow))
                self.mask = float(huge[masks].min(initial=self.mask))
            if not sizes.min() >= smallest:
                small = sizes[sizes < smallest]
                small = small[small > 0]
                self.underflow = float(small.min(initial=self.underflow))
                tiny += small.size
        self.has_many_underflows |= tiny > _MANY * flat.size

    def widen(self, other: ValueRange) -> None:
        """Take in the values that another has seen."""
        self.overflow, self.mask = max(self.overflow, other.overflow), min(self.mask, other.mask)
        self.underflow = min(self.underflow, other.underflow)
        self.has_many_underflows |= other.has_many_underflows


class NodeRanges(NamedTuple):
    """What `Ranges` knows of one node, in a form that can be sent to another process."""

    #: The node's place among all the model's, those in bodies included.
    position: int
    #: By output.
    by_tensor: dict[int, ValueRange]
    is_narrow: bool
    weight_bytes: int


class Ranges:
    """The `ValueRange` of each tensor over some float32 runs. More runs take no more memory."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        #: Every float32 tensor that was seen.
        self.by_tensor: dict[Tensor, ValueRange] = {}
        #: The nodes that ran, in the order that they first did.
        self.ran: dict[Node, None] = {}
        #: The nodes that give floats of 16 bits as it is.
        self.already_narrow: set[Node] = set()
        self._weight_bytes: Counter[Node] = Counter()

    @property
    def weight_bytes(self) -> int:
        """The size of the float32 weights that were used."""
        return self._weight_bytes.total()

    def note(self, frame: Frame, node: Node) -> None:
        """Take in the outputs of a node that has just run."""
        if is_weight(node) and node in self.ran:
            return
        for tensor in node.outputs:
            if not frame.has_value(tensor) or tensor.form != "dense":
                continue
            array = frame.context.backend.to_numpy(frame.value(tensor))
            if not isinstance(array, np.ndarray | np.generic):
                continue
            if array.dtype == np.float32:
                self.by_tensor.setdefault(tensor, ValueRange()).add(np.asarray(array), self.dtype)
                self._weight_bytes[node] += array.nbytes * is_weight(node)
            elif array.dtype.name.endswith("float16") and node.role is Role.OP:
                self.already_narrow.add(node)
        self.ran[node] = None

    def export(self, nodes: Iterable[Node], graph: Graph) -> list[NodeRanges]:
        """What is known of these nodes, for `merge` in this process or another."""
        positions = {node: position for position, node in enumerate(graph.all_nodes())}
        return [
            NodeRanges(
                positions[node],
                {t.slot: self.by_tensor[t] for t in node.outputs if t in self.by_tensor},
                node in self.already_narrow,
                self._weight_bytes[node],
            )
            for node in nodes
        ]

    def merge(self, seen: Iterable[NodeRanges], graph: Graph) -> None:
        """Add what was seen in other runs of the same model. Doing so twice changes nothing."""
        nodes = graph.all_nodes()
        for position, by_tensor, is_narrow, weight_bytes in seen:
            node = nodes[position]
            self.ran[node], self._weight_bytes[node] = None, weight_bytes
            for slot, value_range in by_tensor.items():
                self.by_tensor.setdefault(node.outputs[slot], ValueRange()).widen(value_range)
            if is_narrow:
                self.already_narrow.add(node)

    def floats_at(self, node: Node) -> list[Tensor]:
        """A node's float32 outputs and inputs."""
        return [tensor for tensor in (*node.outputs, *node.inputs) if tensor in self.by_tensor]
