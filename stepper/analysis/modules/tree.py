"""A graph's nodes as a tree of modules. It is plain data, and needs no run."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from stepper.closure import reach
from stepper.graph import Node, Role, Tensor
from stepper.values.dtypes import DType, is_float

_PART = re.compile(r"[^./]+")


@dataclass(eq=False)
class Module:
    """A module, a layer or a name scope. The root, which is the whole graph, has an empty path."""

    #: The last part of the path, such as `attn`.
    name: str = ""
    #: As its nodes spell it, such as `h.3.attn` or `block/dense`.
    path: str = ""
    #: The nodes that are in it and in none of its children.
    nodes: list[Node] = field(default_factory=list)
    #: The outputs of those nodes that are its parameters.
    weights: list[Tensor] = field(default_factory=list)
    #: By name, in the order that they first compute something.
    children: dict[str, Module] = field(default_factory=dict)

    def walk(self) -> Iterator[Module]:
        """This module and every one inside it, each before its children."""
        stack = [self]
        while stack:
            module = stack.pop()
            yield module
            stack += reversed(module.children.values())

    def all_nodes(self) -> list[Node]:
        """Its own nodes, and those of every module inside it."""
        return [node for module in self.walk() for node in module.nodes]

    def parameters(self) -> int:
        """How many numbers its weights hold, with those of every module inside it."""
        return sum(_size(weight) for module in self.walk() for weight in module.weights)

    def innermost(self) -> Module:
        """The first module, from this one down, that has no child or more than one."""
        module = self
        while len(module.children) == 1:
            (module,) = module.children.values()
        return module

    def find(self, path: str) -> list[Module]:
        """The module with this whole path, or else all those whose paths end so."""
        parts = parts_of(path)
        paths = [(module, parts_of(module.path)) for module in self.walk()]
        whole = [module for module, own in paths if own == parts]
        return whole or [module for module, own in paths if own[-len(parts) :] == parts]


def parts_of(path: str) -> list[str]:
    """A module's path, split at each `.` and `/`."""
    return _PART.findall(path)


def module_tree(nodes: Iterable[Node]) -> Module:
    """The root of the tree that these nodes' modules make. Give the nodes in the order they run."""
    root, nodes = Module(), list(nodes)
    by_path: dict[str, Module] = {}
    # Weights may come first, and in any order, so the nodes that compute set the children's order.
    for node in sorted(nodes, key=_only_prepares):
        if node.module not in by_path:
            module = root
            for part in _PART.finditer(node.module):
                child = Module(part[0], node.module[: part.end()])
                module = module.children.setdefault(child.name, child)
            by_path[node.module] = module
    for node in nodes:
        by_path[node.module].nodes.append(node)
    for weight in _weights(nodes):
        by_path[weight.node.module].weights.append(weight)
    return root


def _only_prepares(node: Node) -> bool:
    """Whether a node only gives an input or a weight, or works on nothing but weights."""
    return all(tensor.node.role in (Role.CONSTANT, Role.VARIABLE) for tensor in node.inputs)


def with_inner_nodes(nodes: Iterable[Node]) -> list[Node]:
    """These nodes, each after the nodes of its bodies."""
    found: dict[Node, None] = {}
    for node in nodes:
        found |= dict.fromkeys(inner for body in node.bodies for inner in body.all_nodes())
        found[node] = None
    return [*found]


def _weights(nodes: Sequence[Node]) -> list[Tensor]:
    """What training changes or, in a model that does not say, its stored arrays of numbers."""
    stored = [t for n in nodes if n.role in (Role.VARIABLE, Role.CONSTANT) for t in n.outputs]
    # A parameter that is frozen still counts.
    known = [tensor for tensor in stored if tensor.trainable or tensor.node.op_kind == "parameter"]
    # An optimizer's state may pass for weights, but is in no module and has no gradient.
    differentiated = (node.forward for node in nodes if node.forward is not None)
    used = reach(differentiated, lambda node: (tensor.node for tensor in node.inputs))
    trained = [t for t in known if t.node.module or t.node in used] if used else []
    return trained or known or [t for t in stored if _size(t) > 1 and _can_be_learnt(t.dtype)]


def _can_be_learnt(dtype: DType | None) -> bool:
    """Floats can, and so can the small integers of a quantised model."""
    return dtype is not None and (is_float(dtype) or (dtype.itemsize == 1 and dtype.kind != "b"))


def _size(tensor: Tensor) -> int:
    sizes = (None,) if tensor.shape is None else tensor.shape
    return math.prod(size if isinstance(size, int) else 0 for size in sizes)
