"""The graph that new nodes go into, and the session that runs it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from stepper import graph as plain
from stepper.engine import session
from stepper.engine.backend import Backend
from stepper.errors import StepperError
from stepper.graph import Node, Tensor, node_of, only_tensor


class Graph(plain.Graph):
    """A graph of stepper's own ops. Ops add their nodes to the default graph.

    `name` labels it. With `sources_float`, constants and variables are stepped just before their
    first use, and not in the order of their creation.

    >>> with st.Graph().as_default() as graph:
    ...     x = st.constant(1.0, name="x")
    >>> x.graph is graph
    True
    """

    #: The graph-level random seed.
    seed: int | None = None
    #: The graph's `NativeBuilder`, once a node has been added.
    builder: Any = None

    def get_tensor_by_name(self, name: str) -> Tensor:
        """The tensor called `name`, or the only output of the node called `name`.

        >>> x = st.constant(1.0, name="x")
        >>> x.graph.get_tensor_by_name("x:0") is x
        True
        """
        return only_tensor(self.get(name))

    def get_operation_by_name(self, name: str) -> Node:
        """The node called `name`, or the node that computes the tensor called `name`.

        >>> st.exp(1.0, name="y").graph.get_operation_by_name("y").type
        'Exp'
        """
        return self.nodes.get(name) or node_of(self.get(name))

    def get_operations(self) -> list[Node]:
        """Every node, in the order of creation.

        >>> [node.name for node in st.exp(1.0, name="y").graph.get_operations()]
        ['y/x', 'y']
        """
        return list(self.nodes.values())

    @contextmanager
    def as_default(self) -> Iterator[Graph]:
        """Make this the default graph for the length of a `with` block.

        >>> with st.Graph().as_default() as graph:
        ...     print(st.get_default_graph() is graph)
        True
        """
        token = _entered_graph.set(self)
        try:
            yield self
        finally:
            _entered_graph.reset(token)


_entered_graph: ContextVar[Graph | None] = ContextVar("entered_graph", default=None)
_global_graph = Graph()


def get_default_graph() -> Graph:
    """The graph that ops add their nodes to.

    >>> st.constant(1.0).graph is st.get_default_graph()
    True
    """
    return _entered_graph.get() or _global_graph


def reset_default_graph() -> None:
    """Replace the default graph with an empty one. Call it outside any session's `with` block.

    >>> x = st.constant(1.0)
    >>> st.reset_default_graph()
    >>> st.get_default_graph().get_operations()
    []
    """
    global _global_graph
    if _entered_graph.get() is not None:
        raise StepperError("reset_default_graph cannot be called inside `with graph.as_default()`.")
    _global_graph = Graph()


class Session(session.Session):
    """Runs a `graph`, by default the default one, and holds the values of its variables.

    In a `with` block it is the default session, and it is closed at the end. `backend` is for
    `st.load`, which passes an imported model in place of a graph.

    >>> with st.Session(st.Graph()) as sess:
    ...     print(sess.run(st.add(1, 2)))
    3
    """

    def __init__(self, graph: plain.Graph | None = None, *, backend: Backend | None = None) -> None:
        super().__init__(backend or Backend(graph or get_default_graph()))

    def graph_as_default(self) -> AbstractContextManager[Any]:
        return self.graph.as_default() if isinstance(self.graph, Graph) else nullcontext()
