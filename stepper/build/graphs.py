"""The graph that new nodes go into, and the session that runs it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from stepper import graph as plain
from stepper.engine import session
from stepper.engine.backend import Backend
from stepper.engine.numpy_backend import NumpyBackend
from stepper.errors import StepperError
from stepper.graph import Node, Tensor, node_of, only_tensor


class Graph(plain.Graph):
    """A native graph. Ops add their nodes to the default one."""

    #: The graph-level random seed.
    seed: int | None = None
    #: What `build.scopes` keeps while the graph is built.
    builder: Any = None

    def get_tensor_by_name(self, name: str) -> Tensor:
        """The tensor of this name, or the one output of the node of this name."""
        return only_tensor(self.get(name))

    def get_operation_by_name(self, name: str) -> Node:
        """The node of this name, or the one that gives the tensor of this name."""
        return self.nodes.get(name) or node_of(self.get(name))

    def get_operations(self) -> list[Node]:
        """Every node, in the order of creation."""
        return list(self.nodes.values())

    @contextmanager
    def as_default(self) -> Iterator[Graph]:
        """Make this the default graph for the length of a `with` block."""
        token = _entered_graph.set(self)
        try:
            yield self
        finally:
            _entered_graph.reset(token)


_entered_graph: ContextVar[Graph | None] = ContextVar("entered_graph", default=None)
_global_graph = Graph()


def get_default_graph() -> Graph:
    """The graph that ops add their nodes to."""
    return _entered_graph.get() or _global_graph


def reset_default_graph() -> None:
    """Replace the default graph with an empty one."""
    global _global_graph
    if _entered_graph.get() is not None:
        raise StepperError("reset_default_graph cannot be called inside `with graph.as_default()`.")
    _global_graph = Graph()


class Session(session.Session):
    """Runs a graph, by default the default one, and holds the values of its variables."""

    def __init__(self, graph: plain.Graph | None = None, *, backend: Backend | None = None) -> None:
        super().__init__(backend or NumpyBackend(graph or get_default_graph()))

    def graph_as_default(self) -> AbstractContextManager[Any]:
        return self.graph.as_default() if isinstance(self.graph, Graph) else nullcontext()
