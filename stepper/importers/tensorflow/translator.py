"""Turns TensorFlow's operations into nodes, following each variable's handle to its uses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import networkx as nx
import numpy as np
import tensorflow as tf

from stepper.closure import reach
from stepper.graph import Graph, Kernel, Role, State, Tensor, Value
from stepper.importers.tensorflow import kernels, labels, private, traits
from stepper.importers.tensorflow.functions import (
    LOOPS,
    FunctionGraph,
    Library,
    first_argument,
    refusal_of_pruned_change,
    rule_for,
)
from stepper.importers.tensorflow.kernels import (
    HandleKernel,
    VariableKernel,
    forward,
    is_initialized,
)
from stepper.importers.tensorflow.traits import Operation, Refused, TfNode
from stepper.importers.tensorflow.values import numpy_dtype, static_shape
from stepper.sources import SourceLine
from stepper.values.arrays import map_arrays

#: Variables, by their places among an op's inputs.
Uses = Mapping[int, State]


class Translator:
    """Fills one graph from one of TensorFlow's. Its kernels run eagerly."""

    def __init__(
        self,
        graph: Graph,
        library: Library,
        traces: Mapping[str, Sequence[SourceLine]] | None = None,
        outer: Translator | None = None,
    ) -> None:
        self.graph = graph
        self.nodes: dict[Operation, TfNode] = {}
        #: Names to use in place of the ops' own.
        self.names: dict[Operation, str] = {}
        #: The variable that each handle or reference stands for.
        self.handles: dict[Tensor, State] = {}
        #: TensorFlow's dtype for each variable.
        self.dtypes: dict[State, Any] = {} if outer is None else outer.dtypes
        #: True while ops are being taken in, and for good if Ctrl-C cut that short.
        self.is_part_way = False
        self._library = library
        self._traces = traces
        self._callers: tuple[str, ...] = () if outer is None else (*outer._callers, graph.name)

    def tensor(self, tensor: Any) -> Tensor:
        """The tensor that one of TensorFlow's has become."""
        return self.nodes[tensor.op].outputs[int(tensor.value_index)]

    def take(self, ops: Iterable[Operation]) -> None:
        """Translate these ops and all that they need."""

        def missing(others: Iterable[Operation | None]) -> list[Operation]:
            return [op for op in others if op is not None and op not in self.nodes]

        forward_of = cache(lambda op: labels.forward_of(op, self._lines_of(op)))
        new = reach(missing(ops), lambda op: missing([*_needs(op), forward_of(op)]))
        edges: nx.DiGraph[Operation] = nx.DiGraph()
        edges.add_nodes_from(new)
        edges.add_edges_from((earlier, op) for op in new for earlier in missing(_needs(op)))
        self.is_part_way = True
        for op in nx.lexicographical_topological_sort(edges, key=private.creation_rank):
            self._translate(op)
        for op in new:
            if (forward := self.nodes.get(forward_of(op))) is not None:
                self.nodes[op].forward, self.nodes[op].module = forward, forward.module
        self.is_part_way = False

    def take_results(self, function: FunctionGraph) -> None:
        """Translate all that a function's results need, and make them the graph's."""
        self.take([*(tensor.op for tensor in function.outputs), *function.targets])
        self.graph.outputs = [*map(self.tensor, function.outputs)]
        self.graph.targets = [self.nodes[op] for op in function.targets]

    def add_variable(self, op: Operation, dtype: Any, shape: Any, *, trainable: bool) -> State:
        """Add a variable to the graph for a TensorFlow variable's op, and return its state."""
        node = self._bare_node(op)
        tensor = node.outputs[0]
        tensor.dtype, tensor.shape = numpy_dtype(dtype), static_shape(shape)
        tensor.declared, tensor.feedable = True, tensor.dtype is not None
        tensor.trainable = trainable
        node.op = op.type if op.type in traits.VARIABLES else "VarHandleOp"
        node.attrs = {**node.attrs, "dtype": dtype.name, "shape": tensor.shape}
        state = self.handles[tensor] = self.graph.add_variable(node)
        self.dtypes[state] = dtype
        return state

    def add_second_handle(self, op: Operation, state: State) -> None:
        """Take in an op that names a variable which the graph has already."""
        assert state.tensor is not None
        node = self._bare_node(op)
        node.inputs, node.compute = [state.tensor], HandleKernel(forward, {0: state.name})
        self.handles[node.outputs[0]] = state
        self.graph.add(node)

    def add_constant(self, op: Operation, value: Value) -> None:
        """Take in an op as a constant, such as an input that a function has captured."""
        node = self._bare_node(op)
        node.op, node.role, node.compute = "Const", Role.CONSTANT, lambda: (value,)
        self.graph.add(node)

    def add_new_values(self) -> dict[Tensor, Tensor]:
        """Read each updated variable after its updates, since no op of theirs gives the value."""
        updaters: dict[State, list[TfNode]] = defaultdict(list)
        for node in self.nodes.values():
            for state in node.updates:
                updaters[state].append(node)
        new_values = {}
        for state, nodes in updaters.items():
            if (variable := state.tensor) is None:
                continue
            last, name = nodes[-1], self.graph.unique_name(f"{variable.node.name}/update")
            node = TfNode(name, "ReadVariableOp", [variable], meaning="identity")
            node.compute = VariableKernel(forward, 1, {0: (1, state.name)}, takes_unset=False)
            node.control_inputs, node.reads, node.definition = nodes, (state,), last.definition
            node.trace, node.module, node.rank = last.trace, last.module, last.rank
            node.outputs = [Tensor(f"{name}:0", node, 0, variable.dtype, variable.shape)]
            self.graph.targets.append(self.graph.add(node))
            new_values[variable] = node.outputs[0]
        return new_values

    def _lines_of(self, op: Operation) -> Sequence[SourceLine]:
        return labels.trace_of(op) if self._traces is None else self._traces.get(op.name, ())

    def _bare_node(self, op: Operation) -> TfNode:
        name = self.names.get(op, op.name)
        node = self.nodes[op] = TfNode(
            self.graph.unique_name(name) if name in self.graph.nodes else name,
            op.type,
            attrs=labels.attributes(op),
            **labels.place_of(name, self._lines_of(op)),
            meaning=traits.meaning(op.type),
            computed_by=labels.COMPUTED_BY,
            rank=private.creation_rank(op),
            definition=op,
        )
        node.outputs = [
            Tensor(
                f"{node.name}:{slot}",
                node,
                slot,
                numpy_dtype(output.dtype),
                static_shape(output.shape),
                declared=op.type.startswith("Placeholder"),
                # TensorFlow bars a feed where it has built the value into later ops.
                feedable=not traits.is_opaque(output) and op.graph.is_feedable(output),
            )
            for slot, output in enumerate(op.outputs)
        ]
        return node

    def _translate(self, op: Operation) -> None:
        node = self._bare_node(op)
        if op.type not in traits.V1_CONTROL_FLOW:
            node.inputs = [*map(self.tensor, op.inputs)]
            node.control_inputs = [self.nodes[other] for other in op.control_inputs]
        try:
            self._define(node, op)
        except Refused as reason:
            node.refusal = traits.refusal(node, reason)
        self.graph.add(node)

    def _define(self, node: TfNode, op: Operation) -> None:
        if self._library.writers is not None and (reason := self._library.writers.reason([op])):
            raise Refused(reason)
        if functions := self._library.called_by(op):
            self._define_frame(node, op, functions)
            return
        traits.check_steppable(op)
        if op.type in traits.PLACEHOLDERS:
            node.role = Role.PLACEHOLDER
        elif op.type == "Const":
            node.role, node.compute = Role.CONSTANT, cache(lambda: (_constant(op),))
        elif op.type in traits.VARIABLES:
            raise Refused("it makes a variable inside a function. Make the variable outside.")
        elif op.type in traits.FORWARDING:
            self._define_forwarding(node, op)
        elif variables := self._variables_given(node, op):
            self._define_variable_use(node, op, variables)
        else:
            self._define_kernel(node, op)
            self._give_states(node, op)

    def _variables_given(self, node: TfNode, op: Operation) -> Uses:
        """The variables that the op takes by handle or by reference, and not by value."""
        return {
            place: self.handles[tensor]
            for place, (tensor, dtype) in enumerate(
                zip(node.inputs, private.input_types(op), strict=True)
            )
            if tensor in self.handles and (dtype == tf.resource or private.is_reference(dtype))
        }

    def _define_forwarding(self, node: TfNode, op: Operation) -> None:
        variables = self._variables_given(node, op)
        self.handles.update((node.outputs[place], state) for place, state in variables.items())
        if op.type in traits.VARIABLE_READS:
            node.compute = forward
            self._give_states(node, op, read=variables)
        else:
            node.compute = HandleKernel(forward, _names(variables)) if variables else forward
            self._give_states(node, op)

    def _define_kernel(self, node: TfNode, op: Operation) -> None:
        if traits.uses_resources(op):
            if self._library.in_session:
                raise Refused(
                    "a session's iterators, queues and tables cannot be reached from inside a "
                    "loop, branch or function. Move the op outside, or feed what the body gives."
                )
            if node.attrs.get("shared_name") == "" and not op.type.startswith("Anonymous"):
                raise Refused(
                    "its resource is private to the function. Make the resource outside, or give "
                    "it a shared_name."
                )
        kernel = kernels.seeded_kernel(op) if traits.is_seeded(op) else kernels.eager_kernel(op)
        node.compute = kernel
        if traits.is_effect(op):
            node.compute = _on_copies(kernel)
            node.role, node.fires_once = Role.EFFECT, traits.fires_once(op)
        elif not traits.is_seeded(op):
            node.in_float64 = lambda *values: kernels.eager_kernel(op, wide=True)(*values)

    def _define_variable_use(self, node: TfNode, op: Operation, variables: Uses) -> None:
        if not any(map(traits.is_handle_argument, op.op_def.input_arg)):
            name = next(iter(variables.values())).name
            raise Refused(
                f"it takes the variable {name} where its uses cannot be followed. Read the "
                "variable first, and loop over iter(dataset) in place of a dataset."
            )
        if len(set(variables.values())) < len(variables):
            raise Refused("it takes the same variable twice. Give each input its own.")
        updates = op.type not in traits.VARIABLE_READS
        if op.type == "ReadVariableOp":
            node.compute = forward
        elif op.type in traits.INITIALIZATION_TESTS:
            node.compute = is_initialized
        elif private.is_reference(private.input_types(op)[next(iter(variables))]):
            node.compute = kernels.reference_kernel(op)
        else:
            node.variable_types = {place: self.dtypes[s] for place, s in variables.items()}
            node.compute = kernels.resource_kernel(op, node.variable_types, updates=updates)
        self._give_states(node, op, *(({}, variables) if updates else (variables, {})))

    def _give_states(
        self, node: TfNode, op: Operation, read: Uses | None = None, updated: Uses | None = None
    ) -> None:
        """Have the node's kernel take these variables' values in place of the inputs there."""
        read, updated = read or {}, updated or {}
        if not read and not updated:
            return
        kernel, count = node.compute, len(node.inputs)
        assert kernel is not None
        node.updates = tuple(updated.values())
        node.reads = tuple(s for s in dict.fromkeys(read.values()) if s not in node.updates)
        self._take_variable_tensors(node, node.states)
        sources = {
            place: (len(node.inputs) + node.states.index(state), state.name)
            for place, state in {**read, **updated}.items()
        }
        takes_unset = op.type in traits.ASSIGNMENTS | traits.INITIALIZATION_TESTS
        node.compute = VariableKernel(kernel, count, sources, takes_unset)

    def _take_variable_tensors(self, node: TfNode, states: Iterable[State]) -> None:
        """A handle may have come by way of other nodes, but the engine wants a direct edge too."""
        if not self._callers:
            tensors = dict.fromkeys(state.tensor for state in states)
            node.inputs = [
                *node.inputs,
                *(t for t in tensors if t is not None and t not in node.inputs),
            ]

    def _define_frame(
        self, node: TfNode, op: Operation, functions: Sequence[FunctionGraph]
    ) -> None:
        variables, skipped = self._variables_given(node, op), first_argument(op)
        arguments = {place - skipped: state for place, state in variables.items()}
        inner = [self._translate_body(function, arguments) for function in functions]
        node.bodies = [each.graph for each in inner]
        labels.link_gradient_bodies(node)
        # Said now, and not when the body is entered with half of the run done.
        refusals = filter(None, map(_refusal_in, node.bodies))
        node.refusal = next(refusals, None) or partial(refusal_of_pruned_change, node)
        results = [
            {
                slot: each.handles[t]
                for slot, t in enumerate(each.graph.outputs)
                if t in each.handles
            }
            for each in inner
        ]
        if op.type in LOOPS:
            results[0] = arguments
        if any(other != results[0] for other in results):
            raise Refused(
                "which variable it hands on is known only as it runs. Hand on the value instead."
            )
        self.handles.update((node.outputs[slot], state) for slot, state in results[0].items())
        node.rule = HandleKernel(
            rule_for(op.type, node.bodies), _names(variables), len(node.inputs)
        )
        self._take_variable_tensors(node, variables.values())

    def _translate_body(self, function: FunctionGraph, variables: Uses) -> Translator:
        # Each caller has a body of its own, since each may pass other variables.
        if function.name in self._callers:
            raise Refused("its function calls itself. Use tf.while_loop.")
        inner = Translator(Graph(function.name), self._library, function.traces, self)
        inner.take(tensor.op for tensor in function.inputs)
        inner.graph.inputs = [*map(inner.tensor, function.inputs)]
        inner.handles.update((inner.graph.inputs[p], state) for p, state in variables.items())
        inner.take_results(function)
        return inner


def _needs(op: Operation) -> list[Operation]:
    # These are refused, and leaving out their edges leaves out the cycles of their loops.
    if op.type in traits.V1_CONTROL_FLOW:
        return []
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def _refusal_in(body: Graph) -> str:
    used = {*body.outputs, *(tensor for tensor in body.tensors.values() if tensor.consumers)}
    return traits.first_refusal(body.nodes.values(), used)


def _constant(op: Operation) -> Value:
    proto, dtype = op.get_attr("value"), numpy_dtype(op.outputs[0].dtype)
    shape = tf.TensorShape(proto.tensor_shape)
    # `make_ndarray` fails on empty text that still holds the value it was to be filled with.
    if not shape.num_elements():
        return np.empty(shape, dtype)
    return np.asarray(tf.make_ndarray(proto), dtype)


def _on_copies(kernel: Kernel) -> Kernel:
    """An effect may run the user's Python, which can change the arrays that it takes or gives."""
    return lambda *values: map_arrays(np.copy, kernel(*map_arrays(np.copy, values)))


def _names(variables: Uses) -> dict[int, str]:
    return {place: state.name for place, state in variables.items()}
