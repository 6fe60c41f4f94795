"""Functions in a graph's library, and the rules of the ops that call them."""

from __future__ import annotations

import itertools
from collections.abc import Container, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from stepper.closure import reach
from stepper.graph import Graph, Node, Pass, Rule, Tensor, Value, node_of
from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.labels import traces_in
from stepper.importers.tensorflow.private import function_def_to_graph, importer
from stepper.importers.tensorflow.traits import Operation, is_fired_once, refusal
from stepper.importers.tensorflow.writers import FileWriters
from stepper.sources import SourceLine

LOOPS = {"While", "StatelessWhile"}
IFS = {"If", "StatelessIf"}
CASES = {"Case", "StatelessCase"}
CALLS = {"PartitionedCall", "StatefulPartitionedCall"}

#: An op in a function's call: each call, branch or loop on the way with the place of its body,
#: and then the op's own name.
Site: TypeAlias = tuple[str | int, ...]
Passes = Generator[Pass, Sequence[Value], Sequence[Value]]


@dataclass(frozen=True, eq=False)
class FunctionGraph:
    """A function's inputs, outputs and required ops, in TensorFlow's tensors and operations."""

    name: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    targets: Sequence[Operation]
    #: Source lines by name, for ops that were built again from their definitions.
    traces: Mapping[str, Sequence[SourceLine]] | None = None
    #: The calls that were left out, for doing nothing but lead to this function.
    within: Site = ()


class Library:
    """The functions that a graph can call, each built as a graph when it is first wanted."""

    def __init__(self, graph: Any, *, in_session: bool, writers: FileWriters | None) -> None:
        self._graph = graph
        #: Whether queues, tables and iterators live in a session, out of a function's reach.
        self.in_session = in_session
        #: For a graph that came from a file, the ops that must not run.
        self.writers = writers
        self._built: dict[str, FunctionGraph] = {}

    def is_call(self, op: Operation) -> bool:
        """Whether an op is a plain call of a function."""
        return op.type in CALLS or private.function_finder(self._graph)(op.type) is not None

    def called_by(self, op: Operation) -> list[FunctionGraph]:
        """The functions of a loop, branch or call, in the order of its bodies."""
        if op.type in LOOPS:
            names = [op.get_attr("cond").name, op.get_attr("body").name]
        elif op.type in IFS:
            names = [op.get_attr("then_branch").name, op.get_attr("else_branch").name]
        elif op.type in CASES:
            names = [branch.name for branch in op.get_attr("branches")]
        elif op.type in CALLS:
            names = [op.get_attr("f").name]
        else:
            names = [op.type] if self.is_call(op) else []
        for name in names:
            if name not in self._built:
                self._built[name] = self._build(name, called_by_name=name == op.type)
        return [self._built[name] for name in names]

    def _build(self, name: str, called_by_name: bool) -> FunctionGraph:
        # The definition is what runs. The graph that it was traced in may have changed since.
        function = private.function_finder(self._graph)(name)
        definition = private.function_definition(self._graph, name)
        with tf.Graph.as_default(self._graph):
            graph_def, flat_names = function_def_to_graph.function_def_to_graph_def(definition)
        with tf.Graph().as_default() as graph:
            importer.import_graph_def_for_function(graph_def, name="")
        signature, find = definition.signature, graph.as_graph_element
        targets = [find(definition.control_ret[output]) for output in signature.control_output]
        if called_by_name:
            # Such a call runs every stateful op, whether or not anything waits for it.
            targets += [op for op in graph.get_operations() if op.op_def.is_stateful]
        debug_info = getattr(function, "graph_debug_info", None)
        return FunctionGraph(
            name,
            [find(flat_names[argument.name]) for argument in signature.input_arg],
            [find(flat_names[definition.ret[result.name]]) for result in signature.output_arg],
            targets,
            {} if debug_info is None else traces_in(debug_info),
        )


def first_argument(op: Operation) -> int:
    """Where the inputs that go to the bodies start. A branch's first input chooses the body."""
    return 1 if op.type in IFS | CASES else 0


def rule_for(op_type: str, bodies: Sequence[Graph]) -> Rule:
    """The rule that takes a loop, branch or call through its bodies as TensorFlow does."""

    def loop(*values: Value) -> Passes:
        carried: Sequence[Value] = values
        for iteration in itertools.count():
            (goes_on,) = yield Pass(bodies[0], carried, iteration)
            if not _is_true(goes_on):
                break
            carried = yield Pass(bodies[1], carried, iteration)
        return carried

    def branch(condition: Value, *values: Value) -> Passes:
        return (yield Pass(bodies[0 if _is_true(condition) else 1], values))

    def case(index: Value, *values: Value) -> Passes:
        return (yield Pass(bodies[int(index) if 0 <= index < len(bodies) else -1], values))

    def call(*values: Value) -> Passes:
        return (yield Pass(bodies[0], values))

    if op_type in LOOPS:
        return loop
    return branch if op_type in IFS else case if op_type in CASES else call


def _is_true(condition: Value) -> bool:
    """TensorFlow's truth: a scalar that is not zero or empty, or else any element at all."""
    return bool(condition.size if condition.ndim else condition.item())


def refusal_of_pruned_change(node: Node, used: Container[Tensor]) -> str:
    """Why a loop, branch or call cannot be stepped with just these tensors used, or nothing.

    stepper runs a whole body. TensorFlow inlines it, and runs only what the outputs in use need, so
    it may skip an update. In a `tf.function` every update is needed, so there the two agree.
    """
    slots = {tensor.slot for tensor in node.outputs if tensor in used}
    for body in node.bodies[1:] if node.op in LOOPS else node.bodies:
        optional = _needed(body, range(len(body.outputs))) - _needed(body, ())
        changes = [each for each in body.nodes.values() if each in optional and _changes(each)]
        if not changes:
            continue
        needed = _needed(body, _carried(node, slots) if node.op in LOOPS else slots)
        if pruned := next((each for each in changes if each not in needed), None):
            return refusal(
                node,
                f'TensorFlow would skip "{pruned.name}", which only an unused output needs. '
                "Fetch that output too, or take the op out.",
            )
    return ""


def _changes(node: Node) -> bool:
    inner = (n for body in node.bodies for n in body.all_nodes())
    return bool(node.updates) or any(map(is_fired_once, (node, *inner)))


def _needed(body: Graph, slots: Iterable[int]) -> set[Node]:
    starts = [*(body.outputs[slot].node for slot in slots), *map(node_of, body.targets)]
    return reach(starts, lambda node: [*(t.node for t in node.inputs), *node.control_inputs])


def _carried(loop: Node, slots: set[int]) -> set[int]:
    """The loop variables that these ones, or the condition, need from pass to pass."""
    condition, body = loop.bodies

    def inputs_for(graph: Graph, outputs: Iterable[int]) -> set[int]:
        needed = _needed(graph, outputs)
        return {slot for slot, tensor in enumerate(graph.inputs) if tensor.node in needed}

    return reach(slots | inputs_for(condition, [0]), lambda slot: inputs_for(body, [slot]))
