"""The backend of a concrete function, and what it shares with that of a session."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from stepper.closure import Closure, reach
from stepper.engine.backend import Backend
from stepper.engine.capabilities import WholeRun
from stepper.errors import StepperError
from stepper.graph import Element, Graph, Node, State, Tensor, Value
from stepper.importers.tensorflow import private, traits
from stepper.importers.tensorflow.functions import FunctionGraph, Library
from stepper.importers.tensorflow.gradients import TapeCall, only_gradients, tape_calls_in
from stepper.importers.tensorflow.kernels import clean_errors, read_resource, write_resource
from stepper.importers.tensorflow.private import context
from stepper.importers.tensorflow.traits import Operation, first_refusal, is_fired_once
from stepper.importers.tensorflow.translator import Translator
from stepper.importers.tensorflow.values import from_eager, static_shape, to_eager
from stepper.importers.tensorflow.writers import FileWriters
from stepper.interrupts import despite_interrupts
from stepper.training import Parameter, Training, find_phases


class TensorFlowBackend(Backend):
    """Values are numpy's arrays, and variables live in TensorFlow."""

    # That takes an op which the user's graph does not have.
    can_uninitialize = False
    saved_as = "tensorflow"

    def check_steppable(self, closure: Closure) -> None:
        running = (node for node in closure.order if node not in closure.cut)
        if reason := first_refusal(running, closure.tensors):
            raise StepperError(reason)

    def effect_inputs(self, node: Node, arguments: Sequence[Value]) -> Sequence[Value]:
        return () if is_fired_once(node) else arguments

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Lets TensorFlow run the whole graph its own way, and then puts the variables back."""
        nodes = self.graph.all_nodes()
        if lasting := next(filter(is_fired_once, nodes), None):
            raise StepperError(
                f'A whole run would repeat "{lasting.name}" ({lasting.op}), which cannot be undone.'
            )
        states = list(dict.fromkeys(state for node in nodes for state in node.updates))
        values = zip(states, self.read(states), strict=True)
        before = {state: value for state, value in values if value is not None}
        try:
            yield
        finally:
            despite_interrupts(lambda: self.write(before))


_WRAPPING = {"Placeholder", "Identity", "NoOp"}
_LOSS_SCALE = re.compile(r"(^|/)(dynamic_scale|current_loss_scale):0$")


class ConcreteBackend(TensorFlowBackend, WholeRun):
    """The backend of a `tf.function`, a Keras model or a version 2 SavedModel.

    Its variables and other resources live in the eager context.
    """

    def __init__(
        self,
        concrete: Any,
        arguments: Sequence[Any] | None = None,
        names: Sequence[str] = (),
        owner: object = None,
        from_file: bool = False,
        captured: Sequence[Any] | None = None,
    ) -> None:
        """`arguments` and `names` are flat, with an item for each input that is not captured.

        `owner` is kept alive for the sake of its variables. A function `from_file` never writes
        files. `captured` takes the place of the function's own captured inputs.
        """
        super().__init__(Graph(concrete.graph.name, sources_float=True))
        self._concrete = concrete
        # A function holds its variables weakly.
        self._owner = owner, concrete.variables
        self._handles: dict[State, Any] = {}
        self._by_identity: dict[str, State] = {}
        traced = concrete.graph
        captured = concrete.captured_inputs if captured is None else captured
        count = len(traced.inputs) - len(captured)
        #: What the function is called with: eager tensors, or the tensors to find in the feeds.
        self._inputs = [*([None] * count if arguments is None else arguments), *captured]

        self._writers = FileWriters(traced) if from_file else None
        library = Library(traced, in_session=False, writers=self._writers)
        # A gradient adds outputs to the graph, which the function itself does not return.
        outputs = traced.outputs[: len(concrete.function_def.signature.output_arg)]
        whole = FunctionGraph(traced.name, traced.inputs, outputs, traced.control_outputs)
        function = _unwrap(whole, library)
        self.within = function.within
        self._translator = translator = Translator(self.graph, library, function.traces)
        self._trainable = {_identity(v.handle) for v in concrete.variables if v.trainable}
        variable_names = {
            _identity(v.handle): v.name.removesuffix(":0") for v in concrete.variables
        }
        for place, (outer, inner) in enumerate(zip(whole.inputs, function.inputs, strict=True)):
            op, given = inner.op, self._inputs[place]
            translator.names[op] = names[place] if place < len(names) else _name_of(outer.op)
            if place < count and not traits.is_opaque(outer):
                self._inputs[place] = self._take_argument(op, outer.shape, given)
            elif _is_variable(self._check_eager(op, given)):
                translator.names[op] = variable_names.get(_identity(given), translator.names[op])
                self._take_variable(op, given)
            else:
                translator.add_constant(op, from_eager(given))
        for key, tensor in zip(_output_keys(concrete), function.outputs, strict=False):
            if tensor.op.type == "Identity":
                translator.names.setdefault(tensor.op, key)
        translator.take_results(function)
        graph = self.graph
        graph.output_aliases = dict(zip(_output_keys(concrete), graph.outputs, strict=False))
        # An input goes by its node's name, which an output's alias would otherwise hide.
        graph.input_aliases = {
            t.node.name: t for t in graph.inputs if t.node.name in graph.output_aliases
        }
        source = traced if function is whole else private.traced_graph(traced, function.name)
        scale = self._find_loss_scale()
        if scale or any(node.forward for node in graph.all_nodes()):
            graph.training = self._training(tape_calls_in(source) if source else (), scale)

    def _find_loss_scale(self) -> Tensor | None:
        """The scale of a `LossScaleOptimizer` that steps in this function."""
        scale = loss_scale_of(self._concrete)
        state = None if scale is None else self._by_identity.get(_identity(scale.handle))
        if state is None or not any(state in node.updates for node in self.graph.nodes.values()):
            return None
        for node in self.graph.all_nodes():
            if node.op == "IsFinite" and any(c.op == "All" for c in node.outputs[0].consumers):
                # It skips the update, which is no way of dealing with a NaN.
                node.meaning = "skips_step"
        return state.tensor

    def _training(self, calls: Sequence[TapeCall], scale: Tensor | None) -> Training:
        tensors = {
            output.name: tensor
            for op, node in self._translator.nodes.items()
            for output, tensor in zip(op.outputs, node.outputs, strict=True)
        }
        losses = [tensors.get(call.loss.name) for call in calls if call.loss is not None]
        parameters = {}
        for handle, gradient in only_gradients(calls):
            if (state := self._by_identity.get(_identity(handle))) and state.tensor:
                # The optimizer takes neither a scaled gradient nor a sparse one as one tensor.
                is_plain = scale is None and isinstance(gradient, tf.Tensor)
                found = tensors.get(gradient.name) if is_plain else None
                parameters[state.tensor] = Parameter(state.tensor, gradient=found)
        if any(each.gradient for each in parameters.values()):
            # The optimizer's own variables are among these, as it does not say whose they are.
            for variable, new_value in self._translator.add_new_values().items():
                parameters.setdefault(variable, Parameter(variable)).new_value = new_value
        phases = find_phases(self.graph.all_nodes())
        return Training([*filter(None, losses)], scale, [*parameters.values()], phases)

    def feeds_of(self, inputs: Sequence[Any]) -> dict[Tensor, Value]:
        """The feeds among the flat inputs of another call of the function."""
        pairs = zip(self._inputs, inputs, strict=True)
        return {tensor: from_eager(given) for tensor, given in pairs if isinstance(tensor, Tensor)}

    def _check_eager(self, op: Operation, given: Any) -> Any:
        name = self._translator.names[op]
        if given is None:
            raise StepperError(f"The argument {name} cannot be fed. Give the function's arguments.")
        if tf.is_symbolic_tensor(given):
            raise StepperError(
                f"The function's {name} belongs to a graph. Step a session that calls the function."
            )
        return given

    def _take_argument(self, op: Operation, shape: Any, given: Any) -> Tensor:
        self._translator.take([op])
        tensor = self._translator.tensor(op.outputs[0])
        tensor.shape = static_shape(shape)
        # Its lines are those of the call that traced the function, which may not be this one.
        tensor.node.trace = ()
        self.graph.inputs.append(tensor)
        if given is not None:
            self.example_feeds[tensor] = from_eager(self._check_eager(op, given)).copy()
        return tensor

    def _take_variable(self, op: Operation, handle: Any) -> None:
        if state := self._by_identity.get(_identity(handle)):
            self._translator.add_second_handle(op, state)
            return
        held = private.handle_data(handle).shape_and_type[0]
        state = self._translator.add_variable(
            op, tf.as_dtype(held.dtype), held.shape, trainable=_identity(handle) in self._trainable
        )
        self._handles[state], self._by_identity[_identity(handle)] = handle, state

    def resolve(self, key: Any) -> Element:
        # A Keras variable is a `tf.Variable`'s stand-in, with the same handle.
        handle = getattr(key, "handle", None)
        state = None if handle is None else self._by_identity.get(_identity(handle))
        return super().resolve(key if state is None else state.tensor)

    def home(self, state: State) -> Hashable:
        return _identity(self._handles[state])

    def read(self, states: Sequence[State]) -> Sequence[Value]:
        with context.eager_mode():
            return [read_resource(self._handles[s], self._translator.dtypes[s]) for s in states]

    def write(self, values: Mapping[State, Value]) -> None:
        with context.eager_mode():
            for state, value in values.items():
                write_resource(self._handles[state], value, self._translator.dtypes[state])

    def run_whole(self, feeds: Mapping[Tensor, Value]) -> Sequence[Value]:
        if odd := feeds.keys() ^ self.graph.inputs:
            names = ", ".join(sorted(tensor.name for tensor in odd))
            raise StepperError(f"A whole run is fed its inputs and nothing else, unlike: {names}")
        if self._writers is not None:
            self._writers.check("Cannot make a whole run", self._concrete.graph.get_operations())
        with context.eager_mode(), self.leaving_no_trace(), clean_errors():
            inputs = [
                to_eager(feeds[given], tensor.dtype) if isinstance(given, Tensor) else given
                for given, tensor in zip(self._inputs, self._concrete.graph.inputs, strict=True)
            ]
            outputs = private.flat_caller(self._concrete)(*inputs)
            return [*map(from_eager, outputs[: len(self.graph.outputs)])]


def loss_scale_of(concrete: Any) -> Any:
    """The variable by which a `LossScaleOptimizer` in this function scales the loss, or None."""
    return next((v for v in concrete.variables if _LOSS_SCALE.search(v.name)), None)


def _unwrap(function: FunctionGraph, library: Library) -> FunctionGraph:
    """The innermost function of which this one is only a call, with the same signature."""
    while True:
        results = [*(tensor.op for tensor in function.outputs), *function.targets]
        ops = reach(results, lambda op: [*(t.op for t in op.inputs), *op.control_inputs])
        work = [op for op in ops if op.type not in _WRAPPING]
        if len(work) != 1 or not library.is_call(call := work[0]):
            return function
        given = [_source(tensor).name for tensor in call.inputs]
        returned = [*map(_source, function.outputs)]
        if sorted(given) != sorted(tensor.name for tensor in function.inputs) or any(
            tensor.op is not call for tensor in returned
        ):
            return function
        (inner,) = library.called_by(call)
        parameters = dict(zip(given, inner.inputs, strict=True))
        function = FunctionGraph(
            inner.name,
            [parameters[tensor.name] for tensor in function.inputs],
            [inner.outputs[tensor.value_index] for tensor in returned],
            inner.targets,
            inner.traces,
            (*function.within, call.name, 0),
        )


def _source(tensor: Any) -> Any:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _is_variable(tensor: Any) -> bool:
    # The op answers False for a resource of any other kind.
    return tensor.dtype == tf.resource and bool(tf.raw_ops.VarIsInitializedOp(resource=tensor))


def _identity(handle: Any) -> str:
    """Equal for two handles of one resource: the text has its device, container and name."""
    return str(handle)


def _name_of(placeholder: Operation) -> str:
    """A saved function's own names for its inputs are in lower case."""
    attrs = placeholder.node_def.attr
    name: str = attrs["_user_specified_name"].s.decode() if "_user_specified_name" in attrs else ""
    return name if name.lower() == placeholder.name.lower() else placeholder.name


def _output_keys(concrete: Any) -> list[str]:
    """The keys of a function that returns a dict of tensors, as every signature does."""
    outputs = concrete.structured_outputs
    if isinstance(outputs, Mapping) and all(
        isinstance(output, tf.Tensor | tf.TensorSpec) for output in outputs.values()
    ):
        return [*map(str, sorted(outputs))]
    return []
