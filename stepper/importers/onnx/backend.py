"""An ONNX model's feeds, whole run and parts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from stepper.closure import Closure
from stepper.engine.numpy_backend import NumpyBackend
from stepper.errors import StepperError
from stepper.graph import Graph, Node, Role, Tensor, Value
from stepper.importers.onnx.functions import subgraphs
from stepper.importers.onnx.kernels import open_session, plain_reason
from stepper.importers.onnx.reader import ModelReader
from stepper.importers.onnx.types import declare, fit, type_of
from stepper.importers.onnx.weights import Weights
from stepper.values.dtypes import Array


class OnnxBackend(NumpyBackend):
    text = str

    def __init__(
        self,
        model: onnx.ModelProto,
        path: Path | None = None,
        apart: Mapping[str, Array] | None = None,
    ) -> None:
        self._model = model
        self._path = path and path.absolute()
        self._reader = ModelReader(model, Weights(self._path, apart or {}))
        self._inferred = False
        super().__init__(self._reader.read())

    def from_numpy(self, value: Any, tensor: Tensor, like: Value = None) -> Value:
        if tensor.dtype is None and like is None:
            self._infer_types()
        if tensor.form != "dense":
            return fit(value, self._reader.types[tensor])
        if isinstance(like, list | dict):
            return fit(value, type_of(like))
        admitted = super().from_numpy(value, tensor, like)
        if tensor.dtype is None and like is None and admitted.dtype == np.float64:
            # Nothing says what the type is, and Python's and numpy's default is seldom a model's.
            return admitted.astype(np.float32)
        return admitted

    def _infer_types(self) -> None:
        """Most files have no types for inner tensors. Only an injection needs them."""
        if self._inferred:
            return
        self._inferred = True
        known = [
            *self.graph.inputs,
            *(t for t in self.graph.tensors.values() if t.node.op == "Initializer"),
        ]
        inputs = [
            helper.make_value_info(t.name, self._reader.types.get(t) or _type_of_weight(t))
            for t in known
        ]
        # In order, since inference goes through the nodes once.
        order = Closure(self.graph, list(self.graph.nodes.values()), ()).order
        protos = [self._reader.protos[node] for node in order if node in self._reader.protos]
        graph = helper.make_graph(protos, "types", inputs, [])
        inferred = onnx.shape_inference.infer_shapes(self._like_model(graph)).graph
        self._take_types(self.graph, [n for n in order if n in self._reader.protos], inferred)

    def _take_types(self, graph: Graph, nodes: Sequence[Node], inferred: onnx.GraphProto) -> None:
        for info in inferred.value_info:
            tensor = graph.tensors.get(info.name)
            if tensor is not None and tensor.dtype is None:
                declare(tensor, info.type)
                tensor.shape = None
                self._reader.types[tensor] = info.type
        for node, proto in zip(nodes, inferred.node, strict=True):
            for body, inner in zip(node.bodies, subgraphs(proto), strict=False):
                inside = [each for each in body.nodes.values() if each in self._reader.protos]
                self._take_types(body, inside, inner)

    def _like_model(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        model = self._model
        return helper.make_model(
            graph,
            opset_imports=model.opset_import,
            functions=model.functions,
            ir_version=max(model.ir_version, 4),
        )

    def run_whole(self, feeds: Mapping[Tensor, Value]) -> Sequence[Value]:
        source = str(self._path) if self._path else self._model.SerializeToString()
        try:
            session = open_session(source, onnxruntime.SessionOptions())
            outputs: Sequence[Value] = session.run(None, {t.name: v for t, v in feeds.items()})
        except Exception as error:
            reason = plain_reason(error)
            raise StepperError(f"onnxruntime cannot run the whole model: {reason}") from error
        return outputs

    def save_part(
        self,
        nodes: Sequence[Node],
        inputs: Mapping[Tensor, Value],
        outputs: Mapping[Tensor, Value],
        folder: Path,
    ) -> Path:
        def described(values: Mapping[Tensor, Value]) -> list[onnx.ValueInfoProto]:
            return [
                onnx.ValueInfoProto(
                    name=t.name, type=None if v is None else type_of(v, shaped=True)
                )
                for t, v in values.items()
            ]

        used = dict.fromkeys(tensor for node in nodes for tensor in node.inputs)
        weights = [
            numpy_helper.from_array(tensor.node.compute()[0], tensor.name)
            for tensor in used
            if tensor.node.role is Role.CONSTANT and tensor.node.compute and tensor not in inputs
        ]
        protos = [self._reader.protos[node] for node in nodes]
        graph = helper.make_graph(protos, "part", described(inputs), described(outputs), weights)
        for node, proto in zip(nodes, graph.node, strict=True):
            proto.name = node.name
        model, path = self._like_model(graph), folder / "model.onnx"
        if any(value is None for value in outputs.values()):
            _declare_unknown_outputs(model)
        too_big = sum(weight.ByteSize() for weight in weights) > 1 << 30
        onnx.save(model, path, save_as_external_data=too_big, location="weights")
        return path


def _type_of_weight(tensor: Tensor) -> onnx.TypeProto:
    element = helper.np_dtype_to_tensor_dtype(tensor.dtype) if tensor.dtype is not None else 0
    return helper.make_tensor_type_proto(element, tensor.shape)


def _declare_unknown_outputs(model: onnx.ModelProto) -> None:
    """A valid model declares its outputs, even those of a node that fails."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    for output, guess in zip(model.graph.output, inferred.output, strict=True):
        if not guess.type.WhichOneof("value") and inferred.input:
            guess.type.tensor_type.elem_type = inferred.input[0].type.tensor_type.elem_type
        if guess.type.HasField("tensor_type"):
            guess.type.tensor_type.shape.SetInParent()
        output.CopyFrom(guess)
