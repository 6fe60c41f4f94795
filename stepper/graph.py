"""Graphs, nodes and tensors: plain data, with no framework and no execution."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from stepper.errors import StepperError, suggestion
from stepper.sources import SourceLine, is_users

if TYPE_CHECKING:
    from stepper.training import Training

#: A tensor's value as its framework holds it. `Backend.to_numpy` gives the numpy form.
Value: TypeAlias = Any
#: A size is a number, the name of a free dimension, or unknown.
Shape: TypeAlias = tuple[int | str | None, ...]
Form: TypeAlias = Literal["dense", "sparse", "ragged", "sequence", "map", "optional"]
#: Takes a node's inputs, then the values of its `reads` and `updates` (None if uninitialized).
#: Returns its outputs, then the new values of its `updates`. It never alters an argument, and
#: unless the node is an effect it gives the same bits whenever it is given the same arguments.
Kernel: TypeAlias = Callable[..., Sequence[Value]]
#: Takes a node's inputs, yields each pass through a body and is sent that body's outputs.
#: Returns the node's outputs. The engine carries variables from pass to pass.
Rule: TypeAlias = Callable[..., Generator["Pass", Sequence[Value], Sequence[Value]]]
#: The passes that lead to a frame, from the outside in. Empty for the graph itself.
FramePath: TypeAlias = tuple["Place", ...]


class Role(Enum):
    """What kind of node it is, as far as the engine treats kinds differently."""

    OP = "op"
    #: Has no kernel: its value is fed.
    PLACEHOLDER = "placeholder"
    #: A constant or a weight: its kernel takes nothing and is cheap, so it is readable at once.
    CONSTANT = "constant"
    #: Stands for the one variable that it reads. `Graph.add_variable` makes these.
    VARIABLE = "variable"
    #: Cannot be undone, so it never runs twice on the same inputs within a run.
    EFFECT = "effect"


class Pass(NamedTuple):
    """One run of a body, with a value for each of `body.inputs`."""

    body: Graph
    inputs: Sequence[Value]
    iteration: int = 0


class Place(NamedTuple):
    """One pass through one body of a loop, branch or call."""

    node: Node
    body: Graph
    iteration: int

    def __str__(self) -> str:
        return f"{self.node.name}, pass {self.iteration}"


@dataclass(eq=False, slots=True)
class State:
    """Something that outlives a run. Its value lives in a `Backend`.

    A variable has a tensor in the outermost graph, which every node that uses it takes as an
    input. A random stream has none: it is undone like a variable, but never shown.
    """

    name: str
    tensor: Tensor | None = None

    @property
    def is_variable(self) -> bool:
        """Whether it is a variable, as against a random stream."""
        return self.tensor is not None


@dataclass(eq=False, repr=False, slots=True)
class Tensor:
    """One output of a node. It describes a value, and holds none."""

    name: str
    node: Node
    slot: int = 0
    dtype: np.dtype[Any] | None = None
    shape: Shape | None = None
    #: Whether a fed or injected value must have `shape`. An inferred shape is only shown.
    declared: bool = True
    form: Form = "dense"
    feedable: bool = True
    #: Whether it is a weight that training changes, as against a constant or a buffer.
    trainable: bool = False
    #: Whether it is a buffer that a recorded call itself created, and so is no variable.
    is_buffer: bool = False
    #: Whether, as a result, it may hold an Inf that was written on purpose.
    may_hold_mask: bool = False
    consumers: list[Node] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} shape={self.shape} dtype={self.dtype}>"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One operation in a graph, with the kernel or the bodies that compute it."""

    name: str
    op: str
    inputs: Sequence[Tensor] = ()
    compute: Kernel | None = None
    role: Role = Role.OP
    outputs: Sequence[Tensor] = ()
    control_inputs: Sequence[Node] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    #: State that the node only reads, and state that it reads and replaces.
    reads: tuple[State, ...] = ()
    updates: tuple[State, ...] = ()
    #: A loop, branch or call has a rule and bodies in place of a kernel.
    rule: Rule | None = None
    bodies: Sequence[Graph] = ()
    #: The call stack when the node was made, innermost last.
    trace: Sequence[SourceLine] = ()
    #: The path of the module or layer that it belongs to, such as `h.3.attn`.
    module: str = ""
    #: For part of a gradient, the node that it is the gradient of.
    forward: Node | None = None
    #: The op's kind in `engine.traits`, such as `div` or `softmax`, where that is not `op.lower()`.
    meaning: str = ""
    computed_by: str = ""
    #: Breaks ties in the order. `Graph.add` numbers the nodes that have none.
    rank: int = -1

    @property
    def source(self) -> SourceLine | None:
        """The innermost line of the user's own that made the node, or else a library's."""
        lines = [line for line in self.trace if is_users(line.file)] or self.trace
        return lines[-1] if lines else None

    @property
    def op_kind(self) -> str:
        """The op's kind in `engine.traits`, which is the same in every framework."""
        return self.meaning or self.op.lower()

    @property
    def states(self) -> tuple[State, ...]:
        """The states whose values follow the inputs among its kernel's arguments."""
        return self.reads + self.updates

    @property
    def updates_a_variable(self) -> bool:
        """Whether it changes a variable, and not just a random stream."""
        return any(state.is_variable for state in self.updates)

    def wide_kernel(self) -> Kernel | None:
        """The kernel for arguments in float64, which is another one if `compute` fixes dtypes."""
        return self.compute

    def __repr__(self) -> str:
        return f"<Node {self.name!r} op={self.op}>"


Element: TypeAlias = Tensor | Node


def node_of(element: Element) -> Node:
    """A node itself, or the node that gives a tensor."""
    return element.node if isinstance(element, Tensor) else element


class Graph:
    """A whole model, or the body of a loop, branch or function."""

    def __init__(self, name: str = "", *, sources_float: bool = False) -> None:
        self.name = name
        #: Whether constants and variables sort just before their first use, whatever their rank.
        self.sources_float = sources_float
        self.nodes: dict[str, Node] = {}
        self.tensors: dict[str, Tensor] = {}
        #: A model's or a body's signature. `targets` run with the outputs but give no value.
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.targets: list[Element] = []
        #: Whether it is one call that really ran, with inputs and random numbers of its own.
        self.is_recording = False
        #: What a recorded function returned besides tensors, as arrays, each by its way there.
        self.returned: dict[str, Value] = {}
        #: The objects that it returned and that stepper cannot look into.
        self.opaque: list[str] = []
        #: Its losses, gradients and updates, if the importer found that it has any.
        self.training: Training | None = None
        #: A signature's own names, which come before any other. One that both an input and an
        #: output have means the input, except as a fetch.
        self.input_aliases: dict[str, Tensor] = {}
        self.output_aliases: dict[str, Tensor] = {}
        self._repeats: dict[str, int] = {}

    def unique_name(self, name: str) -> str:
        """Reserve `name`, or `name_1`, `name_2` and so on if it is taken."""
        unique = name
        while unique in self._repeats or unique in self.nodes:
            self._repeats[name] = count = self._repeats.get(name, 0) + 1
            unique = f"{name}_{count}"
        self._repeats[unique] = 0
        return unique

    def add(self, node: Node) -> Node:
        """Take in a node whose name is unique and whose inputs, outputs and bodies are set."""
        if node.rank < 0:
            node.rank = len(self.nodes)
        if node.bodies:
            inner = [each for body in node.bodies for each in body.nodes.values()]
            updates = dict.fromkeys(state for each in inner for state in each.updates)
            reads = dict.fromkeys(s for each in inner for s in each.reads if s not in updates)
            node.reads, node.updates = tuple(reads), tuple(updates)
        self.nodes[node.name] = node
        for tensor in node.outputs:
            self.tensors[tensor.name] = tensor
        for tensor in dict.fromkeys(node.inputs):
            tensor.consumers.append(node)
        return node

    def add_variable(self, node: Node) -> State:
        """Take in the node that stands for a variable. Its one output is the variable's value."""
        state = State(node.outputs[0].name, node.outputs[0])
        node.role, node.reads, node.compute = Role.VARIABLE, (state,), lambda value: (value,)
        self.add(node)
        return state

    def find(self, name: str) -> Element | None:
        """The tensor of this name, or else the node."""
        alias = self.input_aliases.get(name) or self.output_aliases.get(name)
        return self.tensors.get(name, self.nodes.get(name)) if alias is None else alias

    def get(self, name: str) -> Element:
        """As `find`, but an unknown name is an error that suggests a near one."""
        element = self.find(name)
        if element is None:
            known = [*self.nodes, *self.tensors]
            raise StepperError(f"{name} is not in the graph.{suggestion(name, known)}")
        return element

    def placeholders(self) -> list[Tensor]:
        """The signature's inputs or, in a graph that has none, all that must be fed."""
        nodes = self.nodes.values()
        return self.inputs or [n.outputs[0] for n in nodes if n.role is Role.PLACEHOLDER]

    def names_of(self, tensor: Tensor) -> list[str]:
        """What an input or an output may be called from outside, the likeliest first."""
        named = (*self.input_aliases.items(), *self.output_aliases.items())
        aliases = [name for name, other in named if other is tensor]
        return [*aliases, tensor.name, *([] if tensor.slot else [tensor.node.name])]

    def with_bodies(self) -> list[Graph]:
        """This graph and every body in it, outer ones first."""
        graphs, seen = [self], {self}
        for graph in graphs:
            for body in (body for node in graph.nodes.values() for body in node.bodies):
                if body not in seen:
                    seen.add(body)
                    graphs.append(body)
        return graphs

    def all_nodes(self) -> list[Node]:
        """Its own nodes, and then those of every body in it."""
        return [node for graph in self.with_bodies() for node in graph.nodes.values()]


def only_tensor(element: Element) -> Tensor:
    """A tensor, or the output of a node that has exactly one."""
    if isinstance(element, Tensor):
        return element
    if len(element.outputs) == 1:
        return element.outputs[0]
    if not element.outputs:
        raise StepperError(f"{element.name} has no output, so it has no value.")
    names = ", ".join(tensor.name for tensor in element.outputs)
    raise StepperError(f"{element.name} has several outputs. Name one of them: {names}")
