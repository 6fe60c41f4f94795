"""What a new node takes from its surroundings: graph, name scope, dependencies and call stack."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from stepper.build.graphs import Graph, get_default_graph
from stepper.build.tensor import Operand, Operation
from stepper.errors import StepperError
from stepper.graph import Node
from stepper.sources import SourceLine, is_plumbing


class StackCache:
    """Captures the user's call stack for new nodes. Nodes made at the same place share one copy."""

    def __init__(self) -> None:
        # Code is slow to hash, so its id is the key. Keeping the code keeps that id its own.
        self._known: dict[tuple[int, ...], tuple[tuple[SourceLine, ...], list[CodeType]]] = {}

    def capture(self) -> tuple[SourceLine, ...]:
        """The lines that led to this call, outermost first, without stepper's own."""
        frames, places = [], list[int]()
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and is_plumbing(frame.f_code.co_filename):
            frame = frame.f_back
        while frame is not None:
            frames.append(frame)
            places += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        key = tuple(places)
        if key not in self._known:
            users = (f for f in reversed(frames) if not is_plumbing(f.f_code.co_filename))
            trace = (SourceLine(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in users)
            self._known[key] = tuple(trace), [each.f_code for each in frames]
        return self._known[key][0]


@dataclass
class NativeBuilder:
    """The state of one native graph while it is built: its open scopes, and its variables."""

    graph: Graph
    prefix: str = ""
    #: The innermost of the user's own name scopes.
    module: str = ""
    control_inputs: tuple[Node, ...] = ()
    #: The node whose gradient is being built.
    forward: Node | None = None
    #: The `Variable` that each variable's node stands for.
    variables: dict[Node, Any] = field(default_factory=dict)
    random_ops: int = 0
    stacks: StackCache = field(default_factory=StackCache)

    def claim(self, name: str) -> str:
        """Reserve a unique name in the current scope. One that ends in `/` is reserved already."""
        if not isinstance(name, str) or ":" in name or not name.strip("/"):
            raise StepperError(f"{name!r:.60} is not a name: it must be text with no colon in it.")
        return name[:-1] if name.endswith("/") else self._unique(self.prefix + name)

    def node_name(self, name: str) -> str:
        """Reserve a name as `claim` does, with a suffix if a node already has it."""
        full = self.claim(name)
        while full in self.graph.nodes:
            full = self._unique(full)
        return full

    def _unique(self, full: str) -> str:
        # As in TensorFlow, names that differ only in case count as repeats.
        folded = full.lower()
        return full + self.graph.unique_name(folded).removeprefix(folded)

    @contextmanager
    def using(self, **settings: Any) -> Iterator[None]:
        """Give some fields other values for the length of a `with` block."""
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)


def graph_elements(values: Iterable[Any]) -> Iterator[Operand | Operation]:
    """The tensors, variables and nodes among some nested values."""
    for value in values:
        if isinstance(value, Operand | Operation):
            yield value
        elif isinstance(value, list | tuple):
            yield from graph_elements(value)
        elif isinstance(value, dict):
            yield from graph_elements(value.values())


def builder_for(*values: Any) -> NativeBuilder:
    """The builder of the graph that these values are in, or else of the default graph."""
    first = None
    for element in graph_elements(values):
        if first is None:
            first = element
        elif element.graph is not first.graph:
            raise StepperError(f"{first.name} and {element.name} are in different graphs.")
    graph = get_default_graph() if first is None else first.graph
    builder = graph.builder = graph.builder or NativeBuilder(graph)
    return builder


@contextmanager
def name_scope(
    name: str | None, default_name: str | None = None, values: Any = None
) -> Iterator[str]:
    """Prefix the names of new nodes with `name`, or else `default_name`, in a `with` block.

    It yields the prefix, which is also the new nodes' module. Passing a prefix as `name` enters
    that scope again, and passing no name leaves every scope. The graph is that of the tensors in
    `values`, or else the default one.

    >>> with st.name_scope("layer"):
    ...     print(st.constant(1.0, name="w").name)
    layer/w:0
    """
    with op_scope(name, default_name, values) as prefix, builder_for().using(module=prefix[:-1]):
        yield prefix


@contextmanager
def op_scope(
    name: str | None, default_name: str | None = None, values: Any = None
) -> Iterator[str]:
    """A name scope for the nodes of one op or variable. Unlike `name_scope`, it is not a module."""
    builder = builder_for(values)
    name = default_name if name is None else name
    prefix = "" if name is None or name == "" else builder.claim(name) + "/"
    with builder.graph.as_default(), builder.using(prefix=prefix):
        yield prefix


def _as_node(value: Any) -> Node:
    """A node itself, or the node of a tensor or a variable."""
    if isinstance(value, Operation):
        return value
    if isinstance(value, Operand):
        return value.op
    raise StepperError(f"{value!r:.60} is not a node, tensor or variable.")


@contextmanager
def control_dependencies(control_inputs: Iterable[Any] | None) -> Iterator[None]:
    """Make the nodes created in a `with` block run after all of `control_inputs`.

    None drops the dependencies of the blocks around it.

    >>> count = st.Variable(0)
    >>> count.initializer.run()
    >>> with st.control_dependencies([count.assign_add(1)]):
    ...     print(st.identity(count).eval())
    1
    """
    if isinstance(control_inputs, Operand | Operation):
        raise StepperError(f"control_dependencies takes a list: [{control_inputs.name}].")
    nodes = [] if control_inputs is None else [*map(_as_node, control_inputs)]
    builder = builder_for(nodes)
    outer = () if control_inputs is None else builder.control_inputs
    with builder.using(control_inputs=tuple(dict.fromkeys([*outer, *nodes]))):
        yield
