"""A real `tf.compat.v1.Session`, whose graph is imported as it is asked for and never changed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from stepper.engine.capabilities import WholeRun
from stepper.errors import StepperError, suggestion
from stepper.graph import Element, Form, Graph, Node, State, Tensor, Value
from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.backend import TensorFlowBackend
from stepper.importers.tensorflow.functions import Function
from stepper.importers.tensorflow.kernels import run_in
from stepper.importers.tensorflow.private import nest
from stepper.importers.tensorflow.session_translator import SessionTranslator
from stepper.importers.tensorflow.session_variables import SessionVariables
from stepper.importers.tensorflow.writers import FileWriters, needed_by
from stepper.values.arrays import RaggedTensorValue, SparseTensorValue

_COMPOSITES = (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices)


class SparseValue(SparseTensorValue, tf.compat.v1.SparseTensorValue):  # type: ignore[misc]
    """A sparse value that both stepper and the user's program know as their own."""


class SessionBackend(TensorFlowBackend, WholeRun):
    """The backend of a session, a frozen graph or a version 1 SavedModel."""

    def __init__(
        self, session: Any, signature: Function | None = None, writers: FileWriters | None = None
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
