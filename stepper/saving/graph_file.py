"""Writes and reads `graph.json`, for frameworks with no file format that is both safe and whole.

The records mirror `Graph`, `Node` and `Tensor`. A framework supplies two types: `K`, the record of
a node's kernel, and `T`, anything more that it must know of a tensor, such as its strides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
from msgspec import Meta
from numpy.lib.format import read_array, write_array

from stepper.engine.frame import MAX_DEPTH
from stepper.graph import Element, Form, Graph, Node, Role, State, Tensor
from stepper.saving.folder import DamagedError, Record
from stepper.saving.literals import from_literal, to_literal
from stepper.saving.saver import Snapshot
from stepper.saving.training import TrainingRecord, read_training, training_record
from stepper.sources import SavedLine, SourceLine
from stepper.values.dtypes import Array, dtype_named, is_text

K = TypeVar("K")
T = TypeVar("T")
Index = Annotated[int, Meta(ge=0)]


class TensorRecord(Record, Generic[T]):
    name: str
    dtype: str | None = None
    shape: tuple[Index | str | None, ...] | None = None
    declared: bool = True
    form: Form = "dense"
    feedable: bool = True
    trainable: bool = False
    may_hold_mask: bool = False
    is_buffer: bool = False
    #: The framework's own description of it.
    like: T | None = None


class NodeRecord(Record, Generic[K, T]):
    name: str
    op: str
    role: Role = Role.OP
    inputs: tuple[str, ...] = ()
    outputs: tuple[TensorRecord[T], ...] = ()
    control_inputs: tuple[str, ...] = ()
    kernel: K | None = None
    attrs: dict[str, Any] = {}  # noqa: RUF012
    #: Entries of `variables.npz`.
    reads: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()
    #: Indices into the file's `graphs` and `lines`.
    bodies: tuple[Index, ...] = ()
    trace: tuple[Index, ...] = ()
    module: str = ""
    #: The name of its forward node or, if that was not saved, its index in the file's `absent`.
    forward: str | Index | None = None
    meaning: str = ""
    computed_by: str = ""


class GraphRecord(Record, Generic[K, T]):
    name: str
    #: In the order in which they run.
    nodes: list[NodeRecord[K, T]]
    inputs: list[str]
    outputs: list[str]
    #: What is computed besides the outputs, and the nodes that run for their own sake.
    results: list[str]
    targets: list[str]
    input_aliases: dict[str, str]
    output_aliases: dict[str, str]
    sources_float: bool = False
    loss_scale: str | None = None
    is_recording: bool = False
    #: What a function returned besides tensors, each as a .npy file.
    returned: dict[str, bytes] = {}  # noqa: RUF012
    opaque: tuple[str, ...] = ()
    training: TrainingRecord | None = None


class GraphFile(Record, Generic[K, T]):
    #: The call's own graph is the last. A body comes before the graph that has its node.
    graphs: list[GraphRecord[K, T]]
    #: Each has a file, a line's number, a function and the code.
    lines: list[tuple[str, Index, str, str]]
    #: Forward nodes that were not saved, but that saved gradient nodes refer to.
    absent: list[NodeRecord[K, T]]


class GraphWriter(Generic[K, T]):
    """Turns a snapshot into a `GraphFile`.

    `kernel` gives the record of each node that is neither fed nor a variable, and `like` the
    framework's own description of each tensor.
    """

    def __init__(
        self, snapshot: Snapshot, kernel: Callable[[Node], K], like: Callable[[Tensor], T | None]
    ) -> None:
        self._snapshot, self._kernel, self._like = snapshot, kernel, like
        self._lines: dict[SourceLine, int] = {}
        self._absent: dict[Node, int] = {}
        self._graphs: list[GraphRecord[K, T]] = []
        self._places: dict[Graph, int] = {}

    def file(self) -> GraphFile[K, T]:
        """The whole contents of `graph.json`."""
        snapshot, inside = self._snapshot, set(self._snapshot.nodes)
        cut = [tensor for tensor in snapshot.feeds if tensor.node not in inside]
        own = [t for t in snapshot.graph.inputs if t.node in inside or t in snapshot.feeds]
        fed = [t for t in snapshot.feeds if t in cut or t.node.role is Role.PLACEHOLDER]
        inputs = [*dict.fromkeys([*own, *fed])]
        self._add(snapshot.graph, snapshot.nodes, cut, inputs, snapshot.outputs, snapshot.targets)
        absent = [self._label(node) for node in self._absent]
        filtered = map(snapshot.text_filter.line, self._lines)
        lines = [(line.file, line.line, line.function, line.code) for line in filtered]
        return GraphFile(self._graphs, lines, absent)

    def _add(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        cut: Sequence[Tensor],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        targets: Sequence[Element],
    ) -> int:
        """Add a graph's record, and return its index. Each tensor in `cut` gets a placeholder."""
        inside, shown, filtered = set(nodes), set(outputs), self._snapshot.text_filter.apply
        tensors = {*cut, *(tensor for node in nodes for tensor in node.outputs)}
        targets = [t for t in dict.fromkeys(targets) if t not in shown]
        scale = graph.training.loss_scale if graph.training else None
        record = GraphRecord(
            filtered(graph.name),
            [*map(self._placeholder, cut), *(self._node(node, inside) for node in nodes)],
            _names(inputs),
            _names(outputs),
            _names([target for target in targets if target in tensors]),
            _names([target for target in targets if target in inside]),
            {name: t.name for name, t in graph.input_aliases.items() if t in tensors},
            {name: t.name for name, t in graph.output_aliases.items() if t in tensors},
            graph.sources_float,
            scale.name if scale and scale in tensors else None,
            graph.is_recording and {*targets, *outputs}.issuperset(graph.targets),
            {filtered(key): _as_npy(array, filtered) for key, array in graph.returned.items()},
            filtered(tuple(graph.opaque)),
            training_record(graph.training, tensors, self._literal) if graph.training else None,
        )
        self._graphs.append(record)
        return len(self._graphs) - 1

    def _body(self, body: Graph) -> int:
        if body not in self._places:
            nodes = [*body.nodes.values()]
            self._places[body] = self._add(body, nodes, (), body.inputs, body.outputs, body.targets)
        return self._places[body]

    def _label(self, node: Node) -> NodeRecord[K, T]:
        """A record with only a node's name, op and origin in the source."""
        trace = tuple(self._lines.setdefault(line, len(self._lines)) for line in node.trace)
        return NodeRecord(node.name, node.op, trace=trace, module=node.module, meaning=node.meaning)

    def _placeholder(self, tensor: Tensor) -> NodeRecord[K, T]:
        node, record = tensor.node, self._label(tensor.node)
        record.name = node.name if len(node.outputs) == 1 else tensor.name
        record.op = node.op if node.role is Role.PLACEHOLDER else "placeholder"
        record.role, record.meaning = Role.PLACEHOLDER, ""
        record.outputs = (self._tensor(tensor),)
        return record

    def _node(self, node: Node, inside: set[Node]) -> NodeRecord[K, T]:
        record, states = self._label(node), self._snapshot.state_names
        record.role, record.computed_by = node.role, node.computed_by
        record.inputs = tuple(_names(node.inputs))
        record.outputs = tuple(map(self._tensor, node.outputs))
        record.control_inputs = tuple(each.name for each in node.control_inputs if each in inside)
        record.reads = tuple(states[state] for state in node.reads)
        record.updates = tuple(states[state] for state in node.updates)
        record.bodies = tuple(map(self._body, node.bodies))
        if node.role is not Role.CONSTANT:
            record.attrs = {name: self._literal(value) for name, value in node.attrs.items()}
        if node.role is not Role.VARIABLE and (node.compute or node.rule):
            record.kernel = self._kernel(node)
        if node.forward in inside:
            record.forward = node.forward.name
        elif node.forward is not None:
            record.forward = self._absent.setdefault(node.forward, len(self._absent))
        return record

    def _literal(self, value: Any) -> Any:
        filtered = self._snapshot.text_filter.apply
        return to_literal(filtered(value), lambda other: filtered(str(other)))

    def _tensor(self, tensor: Tensor) -> TensorRecord[T]:
        return TensorRecord(
            tensor.name,
            None if tensor.dtype is None else tensor.dtype.name,
            None if tensor.shape is None else tuple(tensor.shape),
            tensor.declared,
            tensor.form,
            tensor.feedable,
            tensor.trainable,
            tensor.may_hold_mask,
            tensor.is_buffer,
            self._like(tensor),
        )


def _as_npy(array: Array, text_filter: Callable[[Any], Any]) -> bytes:
    if is_text(array.dtype):
        array = np.array(text_filter(array.tolist()))
    write_array(file := BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _names(elements: Sequence[Element]) -> list[str]:
    return [element.name for element in elements]


class GraphReader(Generic[K, T]):
    """Builds the graph in a `GraphFile`. The caller then makes kernels of its `kernels`."""

    def __init__(self, file: GraphFile[K, T], node_class: type[Node] = Node) -> None:
        #: The framework's records, of each node's kernel and of each tensor.
        self.kernels: dict[Node, K] = {}
        self.descriptions: dict[Tensor, T | None] = {}
        #: By their entries in `variables.npz`.
        self.states: dict[str, State] = {}
        self._node_class = node_class
        self._lines = [SavedLine(*line) for line in file.lines]
        self._absent = [*map(self._label, file.absent)]
        self._graphs: list[Graph] = []
        self._depths: dict[Graph, int] = {}
        for record in file.graphs:
            self._graphs.append(self._graph(record))
        self.graph, record = self._graphs[-1], file.graphs[-1]
        self.graph.training = read_training(self.graph, record.training, record.loss_scale)

    def _graph(self, record: GraphRecord[K, T]) -> Graph:
        graph = Graph(record.name, sources_float=record.sources_float)
        nodes = [self._add(graph, each) for each in record.nodes]
        for node, each in zip(nodes, record.nodes, strict=True):
            if isinstance(each.forward, str):
                node.forward = graph.nodes[each.forward]
            elif each.forward is not None:
                node.forward = self._absent[each.forward]
        inner = (self._depths[body] for node in nodes for body in node.bodies)
        self._depths[graph] = max(inner, default=0) + 1
        if self._depths[graph] > MAX_DEPTH:
            raise DamagedError(f"its bodies are nested more than {MAX_DEPTH} deep")
        tensor = graph.tensors.__getitem__
        graph.inputs, graph.outputs = [*map(tensor, record.inputs)], [*map(tensor, record.outputs)]
        graph.targets = [*map(tensor, record.results), *(graph.nodes[n] for n in record.targets)]
        graph.input_aliases = {name: tensor(t) for name, t in record.input_aliases.items()}
        graph.output_aliases = {name: tensor(t) for name, t in record.output_aliases.items()}
        graph.is_recording = record.is_recording
        graph.returned = {key: read_array(BytesIO(npy)) for key, npy in record.returned.items()}
        graph.opaque = [*record.opaque]
        return graph

    def _label(self, record: NodeRecord[K, T]) -> Node:
        trace = [self._lines[index] for index in record.trace]
        return self._node_class(
            record.name, record.op, trace=trace, module=record.module, meaning=record.meaning
        )

    def _add(self, graph: Graph, record: NodeRecord[K, T]) -> Node:
        node = self._label(record)
        node.role, node.computed_by = record.role, record.computed_by
        node.inputs = [graph.tensors[name] for name in record.inputs]
        node.outputs = [self._tensor(node, *each) for each in enumerate(record.outputs)]
        node.control_inputs = [graph.nodes[name] for name in record.control_inputs]
        node.reads = tuple(self.states.setdefault(name, State(name)) for name in record.reads)
        node.updates = tuple(self.states.setdefault(name, State(name)) for name in record.updates)
        node.bodies = [self._graphs[index] for index in record.bodies]
        node.attrs = {name: from_literal(value) for name, value in record.attrs.items()}
        if node.name in graph.nodes or any(t.name in graph.tensors for t in node.outputs):
            raise DamagedError(f"it has {node.name} twice")
        is_source = node.role in (Role.PLACEHOLDER, Role.VARIABLE)
        if len(node.outputs) != 1 if is_source else record.kernel is None:
            raise DamagedError(f"its node {node.name} is incomplete")
        if node.role is Role.VARIABLE:
            (state,) = node.reads
            state.tensor, node.compute = node.outputs[0], lambda value: (value,)
        elif record.kernel is not None:
            self.kernels[node] = record.kernel
        return graph.add(node)

    def _tensor(self, node: Node, slot: int, record: TensorRecord[T]) -> Tensor:
        tensor = Tensor(
            record.name,
            node,
            slot,
            None if record.dtype is None else dtype_named(record.dtype),
            record.shape,
            record.declared,
            record.form,
            record.feedable,
            record.trainable,
            is_buffer=record.is_buffer,
            may_hold_mask=record.may_hold_mask,
        )
        self.descriptions[tensor] = record.like
        return tensor
