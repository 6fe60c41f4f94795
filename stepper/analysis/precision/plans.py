"""Which of a model's nodes a plan decides about, and what follows from it for the others.

A plan names the wide nodes, which stay float32. The rules are those of float16 converters:

- A narrow node rounds its inputs and its outputs. So a value stays float32 only on its way from
  one wide node to another, from an input or to an output.
- A weight is stored once, and is narrow unless every node that takes it is wide.
- A loop, a branch or a call hands values on as they are.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cache, lru_cache
from typing import TypeAlias

from stepper.analysis.precision.ranges import Ranges, is_literal, is_weight
from stepper.closure import reach
from stepper.engine.backend import Backend
from stepper.engine.capabilities import ConversionRules, MixedModel, MixedPrecision
from stepper.graph import Graph, Node, Role, Tensor

Plan: TypeAlias = frozenset[str]
#: A node and the position of one of its inputs, or None for the outputs of a graph.
Use: TypeAlias = tuple[Node, int] | None


class Choices:
    """The nodes of one model that can be either float32 or narrow."""

    def __init__(self, backend: Backend, ranges: Ranges) -> None:
        self.ranges = ranges
        self.conversion = conversion = (
            backend.conversion_rules(ranges.dtype, ranges.by_tensor)
            if isinstance(backend, MixedPrecision)
            else ConversionRules(set(), set(), {}, {})
        )
        #: Gives where a tensor goes, also within the bodies that read it.
        self.uses = cache(self._uses)
        graphs = backend.graph.with_bodies()
        self._outputs = {tensor for graph in graphs for tensor in graph.outputs}
        #: The name that each node has in a plan, and the loops, branches and calls around it.
        self.names: dict[Node, str] = {}
        self.owners: dict[Node, list[Node]] = {}
        self._name_nodes(graphs)
        touching = [node for node in ranges.ran if ranges.floats_at(node) and not node.bodies]
        self.unsupported = [node for node in touching if node in conversion.fixed]
        #: The nodes that go by each name, in the order that they run.
        self.nodes: dict[str, list[Node]] = {}
        self._weights: dict[Node, list[Use]] = {}
        for node in touching:
            if is_weight(node):
                uses = self.uses(node.outputs[0])
                if uses and all(use and use[0] not in ranges.ran for use in uses):
                    continue
                if node not in conversion.names:
                    self._weights[node] = uses
                    continue
            if node.role is not Role.PLACEHOLDER and node not in conversion.fixed:
                self.nodes.setdefault(self.names[node], []).append(node)
        self._free = {node for nodes in self.nodes.values() for node in nodes}
        #: Gives the nodes and the weights that are narrow under a plan.
        self.narrow = lru_cache(maxsize=2)(self._narrow)

    def _name_nodes(self, graphs: list[Graph]) -> None:
        """Give each node its name in a plan. As in a converter's block list, some may share one."""
        given = self.conversion.names
        taken, prefixes = set(given.values()), {graphs[0]: ""}
        for graph in graphs:
            for node in graph.nodes.values():
                name = given.get(node) or prefixes[graph] + node.name
                while not given.get(node) and name in taken:
                    name += "_"
                self.names[node] = name
                taken.add(name)
                for body in node.bodies:
                    prefixes.setdefault(body, f"{name}/")
                    for inner in body.all_nodes():
                        self.owners.setdefault(inner, []).append(node)

    def _uses(self, tensor: Tensor) -> list[Use]:
        captures = self.conversion.captures

        def inside(outer: Tensor) -> Iterator[Tensor]:
            for place in _places(outer):
                yield from captures.get(place, ())

        uses: list[Use] = []
        for each in reach([tensor], inside):
            uses += [place for place in _places(each) if place not in captures]
            uses += [None] * (each in self._outputs)
        return uses

    def _narrow(self, plan: Plan) -> set[Node]:
        nodes = self._free.difference(node for name in plan for node in self.nodes[name])
        return nodes.union(
            weight
            for weight, uses in self._weights.items()
            if not all(self._is_wide(use, nodes) for use in uses)
        )

    def _is_wide(self, use: Use, narrow: set[Node]) -> bool:
        return use is None or use[0] not in narrow or use in self.conversion.fixed_inputs

    def unrounded(self, node: Node, narrow: set[Node]) -> list[Tensor]:
        """A wide node's inputs and outputs that stay float32, given which nodes are `narrow`."""
        return [
            tensor
            for tensor in self.ranges.floats_at(node)
            if tensor.node not in narrow
            and (
                tensor.node is not node or any(self._is_wide(u, narrow) for u in self.uses(tensor))
            )
        ]

    def effect(self, plan: Plan) -> Hashable:
        """A key that is equal for plans which round at the same places, and so agree."""
        narrow = self.narrow(plan)
        return frozenset(
            (node, tensor)
            for name in plan
            for node in self.nodes[name]
            # A constant that is kept is not clamped.
            for tensor in (node.outputs if is_literal(node) else self.unrounded(node, narrow))
        )

    def groups(self, plan: Plan) -> list[Plan]:
        """A plan split into groups of nodes that pass float32 values to one another."""
        narrow = self.narrow(plan)
        unrounded = {
            name: [
                tensor
                for node in self.nodes[name]
                for tensor in self.unrounded(node, narrow)
                if tensor.node.role is not Role.PLACEHOLDER
            ]
            for name in plan
        }
        sharing: dict[Tensor, list[str]] = {}
        for name, tensors in unrounded.items():
            for tensor in tensors:
                sharing.setdefault(tensor, []).append(name)
        groups, left = [], set(plan)
        for name in self.in_order(plan):
            if name in left:
                group = reach(
                    [name], lambda n: (other for t in unrounded[n] for other in sharing[t])
                )
                groups.append(frozenset(group))
                left -= group
        return groups

    def mixed(self, plan: Plan) -> MixedModel:
        """The model under a plan, for its importer to write."""
        narrow = frozenset(self.narrow(plan))
        return MixedModel(self.ranges.dtype, self.ranges.by_tensor, narrow, self.names)

    def block_list(self, plan: Plan) -> list[str]:
        """A plan's names, each after those of the loops, branches and calls around it."""
        nodes = (node for name in self.in_order(plan) for node in self.nodes[name])
        around = (each for node in nodes for each in (*self.owners.get(node, ()), node))
        return [*dict.fromkeys(self.names[node] for node in around)]

    def in_order(self, plan: Plan) -> list[str]:
        """A plan's names in the order that their nodes run."""
        return [name for name in self.nodes if name in plan]


def _places(tensor: Tensor) -> list[tuple[Node, int]]:
    nodes = tensor.consumers
    return [(node, at) for node in nodes for at, each in enumerate(node.inputs) if each is tensor]
