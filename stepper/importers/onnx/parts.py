"""Writes some of a model's nodes as a model of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from stepper.graph import Node, Role, Tensor, Value
from stepper.importers.onnx.inference import model_like
from stepper.importers.onnx.reader import ModelReader
from stepper.importers.onnx.types import is_packed, type_of
from stepper.values.dtypes import Array, is_text

#: Weights go to a file of their own past this many bytes, as a message would copy them thrice.
_MOST_EMBEDDED = 64 << 20
#: Shape inference reads small weights, and only from the model itself.
_ALWAYS_EMBEDDED = 1 << 10
_PAGE = 1 << 12


def save_part(
    reader: ModelReader,
    nodes: Sequence[Node],
    inputs: Mapping[Tensor, Value],
    outputs: Mapping[Tensor, Value],
    folder: Path,
) -> Path:
    """Write the nodes and their weights to `model.onnx` in the folder."""
    used = dict.fromkeys(tensor for node in nodes for tensor in node.inputs)
    weights = {
        tensor.name: tensor.node.compute()[0]
        for tensor in used
        if tensor.node.role is Role.CONSTANT and tensor.node.compute and tensor not in inputs
    }
    is_big = sum(array.nbytes for array in weights.values()) > _MOST_EMBEDDED
    initializers = [
        _written_to(folder / "weights", name, array)
        if is_big and array.nbytes > _ALWAYS_EMBEDDED and not is_text(array.dtype)
        else numpy_helper.from_array(array, name)
        for name, array in weights.items()
    ]
    protos = [reader.protos[node] for node in nodes]
    graph = helper.make_graph(protos, "part", _described(inputs), _described(outputs), initializers)
    for node, proto in zip(nodes, graph.node, strict=True):
        proto.name = node.name
        reader.embed_weights_of_bodies(proto)
    model, path = model_like(reader.model, graph), folder / "model.onnx"
    if any(value is None for value in outputs.values()):
        _declare_unknown_outputs(model)
    path.write_bytes(model.SerializeToString())
    return path


def _described(values: Mapping[Tensor, Value]) -> list[onnx.ValueInfoProto]:
    return [
        onnx.ValueInfoProto(name=t.name, type=None if v is None else type_of(v, shaped=True))
        for t, v in values.items()
    ]


def _written_to(path: Path, name: str, array: Array) -> TensorProto:
    """Append a weight to a file, with no copy, and give the message that points to it."""
    if is_packed(array.dtype):
        data = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    else:
        data = array.reshape(-1).view(np.uint8)
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _PAGE))
        place = {"location": path.name, "offset": file.tell(), "length": data.size}
        file.write(data.data)
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    proto = TensorProto(name=name, data_type=element, dims=array.shape)
    proto.data_location = TensorProto.EXTERNAL
    for key, value in place.items():
        proto.external_data.add(key=key, value=str(value))
    return proto


def _declare_unknown_outputs(model: onnx.ModelProto) -> None:
    """A valid model declares its outputs, even those of a node that fails."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    for output, guess in zip(model.graph.output, inferred.output, strict=True):
        if not guess.type.WhichOneof("value") and inferred.input:
            guess.type.tensor_type.elem_type = inferred.input[0].type.tensor_type.elem_type
        if guess.type.HasField("tensor_type"):
            guess.type.tensor_type.shape.SetInParent()
        output.CopyFrom(guess)
