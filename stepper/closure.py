"""Which nodes a run needs, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import TypeVar

from stepper.errors import StepperError
from stepper.graph import Element, Graph, Node, Role, State, Tensor

T = TypeVar("T")


def reach(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The items in `starts`, and all that following `neighbours` from them leads to."""
    seen = set(starts)
    stack = list(seen)
    while stack:
        for other in neighbours(stack.pop()):
            if other not in seen:
                seen.add(other)
                stack.append(other)
    return seen


def needs(node: Node, given: Container[Tensor] = ()) -> list[Node]:
    """A node's direct dependencies, leaving out the producers of the tensors in `given`."""
    return [*(t.node for t in node.inputs if t not in given), *node.control_inputs]


def upstream(targets: Iterable[Element], given: Container[Tensor] = ()) -> set[Node]:
    """The nodes that must run to compute `targets`, if the tensors in `given` have values."""
    starts = [t if isinstance(t, Node) else t.node for t in targets if t not in given]
    return reach(starts, lambda node: needs(node, given))


def tensors_used(targets: Iterable[Element], nodes: Iterable[Node]) -> set[Tensor]:
    """The tensors that are fetched, or that one of these nodes takes."""
    fetched = {target for target in targets if isinstance(target, Tensor)}
    return fetched.union(tensor for node in nodes for tensor in node.inputs)


def effects_in(nodes: Sequence[Node]) -> list[Node]:
    """The nodes with side effects that cannot be undone, among these and inside their bodies."""
    inner = (each for node in nodes for body in node.bodies for each in body.all_nodes())
    return [node for node in (*nodes, *inner) if node.role is Role.EFFECT]


class Closure:
    """The nodes that some fetches need, in the order that they run. Runs can share one."""

    def __init__(self, graph: Graph, targets: Sequence[Element], fed: Collection[Tensor]) -> None:
        self.graph = graph
        self.targets = targets
        self.fed = frozenset(fed)
        running = upstream(targets, self.fed)
        self.tensors = tensors_used(targets, running)
        #: The nodes that do not run, and are listed only because one of their outputs is fed.
        self.cut = {tensor.node for tensor in self.fed & self.tensors} - running
        self.order = self._sort(running)
        self.position = {node: position for position, node in enumerate(self.order)}
        self.stateful = [n for n in self.order if (n.reads or n.updates) and n in running]
        self.states = list(dict.fromkeys(s for node in self.stateful for s in node.states))

    def placeholders(self) -> list[Tensor]:
        """The tensors that must be fed, in order."""
        return [node.outputs[0] for node in self.order if node.role is Role.PLACEHOLDER]

    def inputs_of(self, node: Node) -> Sequence[Tensor]:
        """A node's inputs, or none if it is here only because its output is fed."""
        return () if node in self.cut else node.inputs

    def sorted(self, nodes: Iterable[Node]) -> list[Node]:
        """These nodes in the closure's order."""
        return sorted(nodes, key=self.position.__getitem__)

    @cached_property
    def updated_variables(self) -> set[State]:
        """The variables that some node updates. Random streams are left out."""
        return {s for node in self.stateful for s in node.updates if s.is_variable}

    @cached_property
    def effects(self) -> list[Node]:
        """The nodes whose side effects cannot be undone, also inside loops and branches."""
        return effects_in(self.order)

    @cached_property
    def successors(self) -> dict[Node, list[Node]]:
        """The nodes that take each node's outputs or wait for it."""
        successors: dict[Node, list[Node]] = {node: [] for node in self.order}
        for node in self.order:
            if node not in self.cut:
                for earlier in dict.fromkeys(needs(node)):
                    successors[earlier].append(node)
        return successors

    @cached_property
    def last_user(self) -> dict[Tensor, Node]:
        """For each tensor that is not fetched, the node after which nothing needs it."""
        last = {t: node for node in self.order for t in (*self.inputs_of(node), *node.outputs)}
        for target in self.targets:
            if isinstance(target, Tensor):
                last.pop(target, None)
        return last

    def _sort(self, running: set[Node]) -> list[Node]:
        """A topological order that keeps the graph's own order wherever it can.

        If the graph has `sources_float`, each constant and variable goes just before its first use.
        """
        rank = attrgetter("rank")
        floating = set()
        if self.graph.sources_float:
            sources = (Role.CONSTANT, Role.VARIABLE)
            floating = {n for n in running | self.cut if n.role in sources and not needs(n)}
        edges = {n: needs(n) if n in running else [] for n in sorted(running | self.cut, key=rank)}
        ranked = [node for node in edges if node not in floating]
        # Most graphs are listed in a valid order already, which is then the answer.
        if any(e.rank >= n.rank and e not in floating for n in ranked for e in edges[n]):
            ranked = _topological_order({node: edges[node] for node in ranked}, floating)
        if not floating:
            return ranked
        placed = [e for n in ranked for e in (*filter(floating.__contains__, edges[n]), n)]
        return list(dict.fromkeys([*placed, *sorted(floating, key=rank)]))


def _topological_order(edges: dict[Node, list[Node]], left_out: set[Node]) -> list[Node]:
    # Imported here, since it takes longer to import than most graphs take to open.
    import networkx as nx

    digraph: nx.DiGraph[Node] = nx.DiGraph()
    digraph.add_nodes_from(edges)
    digraph.add_edges_from((e, n) for n in edges for e in edges[n] if e not in left_out)
    try:
        return list(nx.lexicographical_topological_sort(digraph, key=attrgetter("rank")))
    except nx.NetworkXUnfeasible:
        names = [edge[0].name for edge in nx.find_cycle(digraph)]
        shown = names if len(names) <= 10 else [*names[:10], "..."]
        raise StepperError(f"The graph has a cycle: {' -> '.join([*shown, names[0]])}") from None
