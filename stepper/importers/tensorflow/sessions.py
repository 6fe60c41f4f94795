"""A real `tf.compat.v1.Session`, whose graph is imported as it is asked for and never changed.

Only such a graph has reference variables, and resources that cannot leave the session. Its
variables are read and written through ops that the graph has already.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import tensorflow as tf

from stepper.closure import reach
from stepper.engine.capabilities import WholeRun
from stepper.errors import FailedPreconditionError, StepperError, suggestion
from stepper.graph import Element, Form, Graph, Node, Role, State, Tensor, Value
from stepper.importers.tensorflow import kernels, private, traits
from stepper.importers.tensorflow.backend import TensorFlowBackend
from stepper.importers.tensorflow.functions import FunctionGraph, Library
from stepper.importers.tensorflow.kernels import run_in
from stepper.importers.tensorflow.private import nest
from stepper.importers.tensorflow.startup import without_native_log
from stepper.importers.tensorflow.traits import Operation, Refused, TfNode
from stepper.importers.tensorflow.translator import Translator, Uses
from stepper.importers.tensorflow.values import Opaque
from stepper.importers.tensorflow.writers import FileWriters, needed_by
from stepper.values.arrays import RaggedTensorValue, SparseTensorValue

_COMPOSITES = (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices)


class SparseValue(SparseTensorValue, tf.compat.v1.SparseTensorValue):  # type: ignore[misc]
    """A sparse value that both stepper and the user's program know as their own."""


class SessionBackend(TensorFlowBackend, WholeRun):
    """The backend of a session, a frozen graph or a version 1 SavedModel."""

    def __init__(
        self,
        session: Any,
        signature: FunctionGraph | None = None,
        writers: FileWriters | None = None,
    ) -> None:
        """A session that was loaded from a file has its `signature` and its `writers`."""
        super().__init__(Graph("" if signature is None else signature.name))
        self._session = session
        self._signature = signature
        self._writers = writers
        self._variables = SessionVariables(session)
        self._version = session.graph.version
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.graph.nodes.clear()
        self.graph.tensors.clear()
        self._translator = SessionTranslator(
            self.graph, self._session, self._variables, self._writers
        )
        if (signature := self._signature) is not None:
            self.graph.sources_float = True
            self._translator.take(tensor.op for tensor in signature.inputs)
            self.graph.inputs = [*map(self._translator.tensor, signature.inputs)]
            self._translator.take_results(signature)
            for aliases in (self.graph.input_aliases, self.graph.output_aliases):
                aliases.update({key: self.graph.tensors[t.name] for key, t in aliases.items()})

    def resolve(self, key: Any) -> Element:
        if isinstance(key, Tensor | Node):
            return super().resolve(key)
        if self._translator.is_part_way:
            self._start_afresh()
        self._forget_if_rewritten()
        if isinstance(key, _COMPOSITES):
            return self._assemble(key)
        if isinstance(key, str) and (known := self.graph.find(key)) is not None:
            return known
        element = self._find(key.handle if private.is_whole_resource_variable(key) else key)
        if isinstance(element, tf.Operation):
            self._translator.take([element])
            return self._translator.nodes[element]
        self._translator.take([element.op])
        return self._translator.tensor(element)

    def _find(self, key: Any) -> Any:
        graph = self._session.graph
        try:
            return graph.as_graph_element(key)
        except (KeyError, TypeError, ValueError) as error:
            if isinstance(key, str):
                near = suggestion(key, (op.name for op in graph.get_operations()))
                raise StepperError(f"{key} is not in the graph.{near}") from error
            raise StepperError(
                f"{key!r:.80} is not a tensor, operation or variable of this session's graph."
            ) from error

    def _forget_if_rewritten(self) -> None:
        """Taking a gradient gives the loops and branches on the way new bodies and more outputs."""
        version, self._version = self._version, self._session.graph.version
        if version != self._version and any(
            len(op.outputs) != len(node.outputs)
            for op, node in self._translator.nodes.items()
            if node.bodies
        ):
            self._start_afresh()

    def _assemble(self, composite: Any) -> Tensor:
        """A node that puts the parts of a sparse or ragged fetch together."""
        parts, contract = private.expansion(composite)[1](composite)
        inputs = [tensor for tensor in map(self.resolve, parts) if isinstance(tensor, Tensor)]
        form: Form = "sequence"
        build: Callable[..., Value] = lambda *values: contract(values)  # noqa: E731
        if isinstance(composite, tf.SparseTensor):
            form, build = "sparse", SparseValue
        elif isinstance(composite, tf.RaggedTensor):
            form, build = "ragged", ragged_value
        kind = type(composite).__name__
        for node in inputs[-1].consumers:
            if node.op == kind and node.inputs == inputs:
                return node.outputs[0]
        values = self.resolve(getattr(composite, "flat_values", composite.values))
        assert isinstance(values, Tensor)
        # No name in TensorFlow has an @, so the graph cannot grow into this one.
        name = self.graph.unique_name(f"{values.node.name}@{kind}")
        node = Node(name, kind, inputs, lambda *arrays: (build(*arrays),), trace=values.node.trace)
        node.rank = max(tensor.node.rank for tensor in inputs)
        node.outputs = [Tensor(f"{name}:0", node, dtype=values.dtype, form=form, feedable=False)]
        return self.graph.add(node).outputs[0]

    def expand_feeds(self, feed_dict: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
        for whole, given in nest.flatten_dict_items(dict(feed_dict)).items():
            for key, value in private.expansion(whole)[2](whole, given):
                if not isinstance(key, str | Tensor | Node):
                    key = self._find(key)
                    value = _as_tensorflow_takes_it(value, key)
                if (element := self.resolve(key)) in self._translator.bypassed:
                    raise StepperError(
                        f"Cannot feed {element.name}: a node that waits for an update reads the "
                        "variable in its place. Feed the variable, or use a resource variable."
                    )
                yield element, value

    def home(self, state: State) -> Hashable:
        return id(self._session), state.name

    def read(self, states: Sequence[State]) -> Sequence[Value]:
        return self._variables.read(states)

    def write(self, values: Mapping[State, Value]) -> None:
        self._variables.write(values)

    def run_whole(self, feeds: Mapping[Tensor, Value]) -> Sequence[Value]:
        if self._signature is None:
            raise StepperError(WholeRun.if_missing)
        fed = [(self._find(tensor.name), value) for tensor, value in feeds.items()]
        if self._writers is not None:
            self._writers.check("Cannot make a whole run", needed_by(self._signature.outputs))
        with self.leaving_no_trace():
            return run_in(self._session, self._signature.outputs, fed)


def ragged_value(*parts: Value) -> Value:
    """A ragged value from its row splits, outermost first, and its flat values."""
    *splits, value = parts
    for row_splits in reversed(splits):
        value = RaggedTensorValue(value, row_splits)
    return value


def _as_tensorflow_takes_it(value: Any, tensor: Any) -> Any:
    """A session casts a feed without asking, and a program that relies on that must still run."""
    if isinstance(tensor, tf.Tensor) and (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        with suppress(TypeError, ValueError, OverflowError):
            return np.asarray(value, tensor.dtype.as_numpy_dtype)
    return value


class SessionTranslator(Translator):
    """A translator that has the session itself run the ops that cannot run eagerly."""

    def __init__(
        self, graph: Graph, session: Any, variables: SessionVariables, writers: FileWriters | None
    ) -> None:
        super().__init__(graph, Library(session.graph, in_session=True, writers=writers))
        self._session = session
        self._variables = variables
        self._by_shared_name: dict[tuple[bool, bytes, bytes], State] = {}
        self._trainable: set[str] = set()
        #: Handles and datasets, whose values never leave the session.
        self._resident: set[Tensor] = set()
        #: Tensors that share a reference variable's memory, and so see its later updates.
        self._views: dict[Tensor, State] = {}
        #: The views that some node passes over, to read the variable after an update.
        self.bypassed: set[Tensor] = set()
        #: Sets of reference updates, as bits: each variable's, and those at or before each node.
        self._updates_of: dict[State, int] = {}
        self._updates_by: dict[Node, int] = {}
        self._update_numbers = itertools.count()

    def _translate(self, op: Operation) -> None:
        if op.type in traits.VARIABLES:
            self._translate_variable(op)
            return
        super()._translate(op)
        node = self.nodes[op]
        for state in (s for s in node.updates if s not in self._variables.writers):
            node.refusal = traits.refusal(
                node, f"no op in the graph could put {state.name} back. Add an assignment to it."
            )
        self._updates_by[node] = self._updates_before(node)
        for state in self._updates_of.keys() & node.updates:
            own = 1 << next(self._update_numbers)
            self._updates_of[state] |= own
            self._updates_by[node] |= own

    def _translate_variable(self, op: Operation) -> None:
        is_reference = op.type in traits.REFERENCE_VARIABLES
        name = op.get_attr("shared_name") or op.name.encode()
        key = is_reference, op.get_attr("container"), name
        if key in self._by_shared_name:
            self.add_second_handle(op, self._by_shared_name[key])
        else:
            dtype, shape = op.get_attr("dtype"), op.get_attr("shape")
            state = self.add_variable(op, dtype, shape, trainable=self._is_trainable(op))
            self._by_shared_name[key] = state
            self._variables.add(state, op)
            if state not in self._variables.readers:
                self.nodes[op].refusal = traits.refusal(
                    self.nodes[op], "no op in the graph reads its value. Add a ReadVariableOp."
                )
            if is_reference:
                self._updates_of[state] = 0

    def _is_trainable(self, op: Operation) -> bool:
        listed = op.graph.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
        if len(listed) != len(self._trainable):
            self._trainable = {variable.name for variable in listed}
        return op.outputs[0].name in self._trainable

    # Reference variables

    def _updates_before(self, node: TfNode) -> int:
        bits = 0
        for earlier in (*(tensor.node for tensor in node.inputs), *node.control_inputs):
            bits |= self._updates_by.get(earlier, 0)
        return bits

    def _late_reads(self, node: TfNode, op: Operation) -> Uses:
        """The inputs that show a reference variable as it is when this node runs.

        `a/read` copies nothing, so an op that waits for an update of `a` finds the new value in it.
        """
        before, late = self._updates_before(node), {}
        for place, (tensor, dtype) in enumerate(
            zip(node.inputs, private.input_types(op), strict=False)
        ):
            state = self._views.get(tensor) or self.handles.get(tensor)
            if state in self._updates_of and not private.is_reference(dtype):
                missed = before & self._updates_of[state] & ~self._updates_by.get(tensor.node, 0)
                if missed or tensor.node.op in traits.REFERENCE_VARIABLES:
                    late[place] = state
        return late

    def _give_states(
        self, node: TfNode, op: Operation, read: Uses | None = None, updated: Uses | None = None
    ) -> None:
        late, inputs = self._late_reads(node, op), list(node.inputs)
        for place, state in late.items():
            assert state.tensor is not None
            if inputs[place] is not state.tensor:
                node.control_inputs = [*node.control_inputs, inputs[place].node]
                self.bypassed.add(inputs[place])
                inputs[place] = state.tensor
        node.inputs = inputs
        for tensor, output in zip(node.outputs, op.outputs, strict=True):
            if updated and private.is_reference(output.dtype):
                self.handles[tensor] = updated[0]
        super()._give_states(node, op, {**(read or {}), **late}, updated)

    def _define_forwarding(self, node: TfNode, op: Operation) -> None:
        for source, output in zip(node.inputs, node.outputs, strict=True):
            state = self._views.get(source) or self.handles.get(source)
            if state in self._updates_of and op.type != "Snapshot":
                self._views[output] = state
            if source in self._resident:
                self._keep_in_session(output)
        super()._define_forwarding(node, op)

    def _define_frame(
        self, node: TfNode, op: Operation, functions: Sequence[FunctionGraph]
    ) -> None:
        before = self._updates_before(node)
        for state in self._late_reads(node, op).values():
            if before & self._updates_of[state]:
                raise Refused(
                    f"it takes the reference variable {state.name} after an update. Pass it "
                    "read_value(), made under the same control_dependencies."
                )
        super()._define_frame(node, op, functions)

    # Resources

    def _keep_in_session(self, tensor: Tensor) -> None:
        self._resident.add(tensor)
        tensor.dtype, tensor.feedable = None, False

    def _define_kernel(self, node: TfNode, op: Operation) -> None:
        if traits.makes_handle(op):
            for tensor in node.outputs:
                self._keep_in_session(tensor)
            handles = [Opaque(f"{op.type} in the session") for _ in node.outputs]
            node.compute = lambda *values: handles
        elif traits.uses_resources(op) or self._resident.intersection(node.inputs):
            self._define_in_session(node, op)
        elif traits.is_seeded(op) and not self._repeated_with(op)[1]:
            # The session's kernel is the one that knows how far the stream has come.
            self._define_in_session(node, op)
        else:
            super()._define_kernel(node, op)

    def _can_feed(self, tensor: Any) -> bool:
        return not traits.is_opaque(tensor) and self.tensor(tensor) not in self._resident

    def _repeated_with(self, op: Operation) -> tuple[list[Operation], list[Node]]:
        """The ops that the session runs for this one with all else fed, and the harmful ones."""

        def unfed(each: Operation) -> list[Operation]:
            if self.nodes[each].refusal:
                return []
            return [*(t.op for t in each.inputs if not self._can_feed(t)), *each.control_inputs]

        others = sorted(reach([op], unfed) - {op}, key=private.creation_rank)
        nodes = map(self.nodes.__getitem__, others)
        return others, [
            n for n in nodes if n.updates or n.bodies or n.refusal or n.role is Role.EFFECT
        ]

    def _define_in_session(self, node: TfNode, op: Operation) -> None:
        others, harmful = self._repeated_with(op)
        if harmful:
            raise Refused(
                f'only the session can run it, and that would run "{harmful[0].name}" again. '
                "Run the two in separate calls, or feed this node's outputs."
            )
        if any(map(traits.is_opaque, op.outputs)):
            raise Refused("its result cannot leave the session. Feed what is computed from it.")
        wanted = [t for other in others for t in other.inputs if self._can_feed(t)]
        wanted += [other.outputs[0] for other in others if other.type in traits.PLACEHOLDERS]
        extra = {self.tensor(t): t for t in wanted if self.tensor(t) not in node.inputs}
        node.inputs = [*node.inputs, *extra]
        tensors = [*op.inputs, *extra.values()]
        fed = {t.name: (place, t) for place, t in enumerate(tensors) if self._can_feed(t)}.values()

        def compute(*values: Value) -> Sequence[Value]:
            feeds = [(tensor, values[place]) for place, tensor in fed]
            return kernels.run_in(self._session, op.outputs, feeds, [op])

        node.compute, node.role, node.fires_once = compute, Role.EFFECT, traits.fires_once(op)


class SessionVariables:
    """The op that reads, and the op that assigns, each of a session's variables."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self.readers: dict[State, Any] = {}
        self.writers: dict[State, Operation] = {}
        self._initialized: set[State] = set()

    def add(self, state: State, variable: Operation) -> None:
        """Find the ops that read and assign a variable. A loaded graph may lack either."""
        is_reference = variable.type in traits.REFERENCE_VARIABLES
        readers = [variable] if is_reference else _free_uses(variable, {"ReadVariableOp"})
        if readers and not traits.is_opaque(readers[0].outputs[0]):
            self.readers[state] = readers[0].outputs[0]
        if writers := _free_uses(variable, traits.ASSIGNMENTS):
            # If any assignment may change the shape, then restoring may have to.
            self.writers[state] = min(writers, key=lambda op: op.get_attr("validate_shape"))

    def read(self, states: Sequence[State]) -> list[Value]:
        """Each variable's value, or None if it is uninitialized."""
        if not states:
            return []
        # Only a failed read tells that a variable is uninitialized, and the session logs those.
        quiet = nullcontext if self._initialized.issuperset(states) else without_native_log
        try:
            with quiet():
                values = run_in(self._session, [self.readers[state] for state in states])
        except FailedPreconditionError:
            return [None] if len(states) == 1 else [self.read([state])[0] for state in states]
        self._initialized.update(states)
        return values

    def write(self, values: Mapping[State, Value]) -> None:
        """Assign these values, in as few runs of the session as can be."""
        waiting = [(self.writers[state], value) for state, value in values.items()]
        while waiting:
            # Variables that are initialized from one tensor cannot be fed in the same run.
            batch = {op.inputs[1].name: (op, value) for op, value in waiting}.values()
            feeds, targets = [(op.inputs[1], value) for op, value in batch], [op for op, _ in batch]
            run_in(self._session, (), feeds, targets)
            written = set(targets)
            waiting = [(op, value) for op, value in waiting if op not in written]


def _free_uses(variable: Operation, types: Collection[str]) -> list[Operation]:
    """The ops of these types that act on the variable and wait for nothing, oldest first."""
    uses = (op for op in variable.outputs[0].consumers() if op.type in types)
    free = (op for op in uses if op.inputs[0].op is variable and not op.control_inputs)
    return sorted(free, key=private.creation_rank)
