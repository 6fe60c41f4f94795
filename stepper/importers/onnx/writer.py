"""Writes some of a model's nodes as a model of their own."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from stepper.graph import Node, Role, Tensor, Value
from stepper.importers.onnx.control_flow import subgraphs
from stepper.importers.onnx.reader import ModelReader, model_like
from stepper.importers.onnx.types import is_packed, shape_of, type_of
from stepper.saving.saver import Snapshot
from stepper.values.dtypes import Array, is_text

#: Weights go to a file of their own past this many bytes, as a message would copy them thrice.
_MOST_EMBEDDED = 64 << 20
#: Shape inference reads small weights, and only from the model itself.
_ALWAYS_EMBEDDED = 1 << 10
_PAGE = 1 << 12


def write_model(reader: ModelReader, part: Snapshot, path: Path) -> None:
    """Write a part's nodes and their weights. Big weights go to the file `weights` beside it."""
    ops = [node for node in part.nodes if node in reader.protos and not _is_fed(node, part)]
    made = {tensor for node in ops for tensor in node.outputs}
    fed = [*(n.outputs[0] for n in part.nodes if n.role is Role.PLACEHOLDER), *part.feeds]
    inputs = [*dict.fromkeys([*(t for t in part.graph.inputs if t in fed), *fed])]
    outputs = [*part.outputs] or [t for n in part.targets if isinstance(n, Node) for t in n.outputs]
    used = dict.fromkeys([*(tensor for node in ops for tensor in node.inputs), *outputs])
    weights = {
        tensor.name: tensor.node.compute()[0]
        for tensor in used
        if tensor.node.compute and tensor not in made and tensor not in inputs
    }
    # The sizes that a model declares inside may be those of its example, so a part has none.
    is_whole = {*inputs} <= {*reader.graph.inputs} and {*outputs} <= {*reader.graph.outputs}
    declared = reader.types if is_whole else {t: reader.types.get(t) for t in reader.graph.inputs}

    def described(tensor: Tensor, value: Value) -> onnx.ValueInfoProto:
        kind = declared.get(tensor) or _inferred_type(reader, tensor, value)
        return onnx.ValueInfoProto(name=tensor.name, type=kind)

    graph = helper.make_graph(
        [reader.protos[node] for node in ops],
        part.graph.name if is_whole and part.graph.name else "part",
        [described(tensor, part.feeds.get(tensor)) for tensor in inputs],
        [described(tensor, part.results.get(tensor.name)) for tensor in outputs],
        _initializers(weights, path.with_name("weights")),
    )
    for node, proto in zip(ops, graph.node, strict=True):
        proto.name = node.name
        _make_whole(reader, node, proto)
        for tensor in node.outputs:
            if tensor in part.feeds:
                proto.output[[*proto.output].index(tensor.name)] += " (unused)"
            elif declared.get(tensor) and tensor not in outputs:
                graph.value_info.append(described(tensor, None))
    model = model_like(reader.model, graph)
    if any(t.name not in part.results and not declared.get(t) for t in outputs):
        _declare_unknown_outputs(model)
    path.write_bytes(model.SerializeToString())


def _is_fed(node: Node, part: Snapshot) -> bool:
    return node.role is Role.CONSTANT and node.outputs[0] in part.feeds


def _is_complete(kind: onnx.TypeProto) -> bool:
    return kind.WhichOneof("value") not in (None, "tensor_type") or kind.tensor_type.HasField(
        "shape"
    )


def _inferred_type(reader: ModelReader, tensor: Tensor, value: Value) -> onnx.TypeProto | None:
    """A value's type, in which a size is fixed only if it would be for any inputs of the model."""
    inferred = None
    # A model with an op that ONNX does not know may have none.
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = reader.inferred_types.get(tensor)
    if not isinstance(value, np.ndarray):
        return inferred if value is None else type_of(value)
    sizes = shape_of(inferred) if inferred else None
    if sizes is None or len(sizes) != value.ndim:
        sizes = (None,) * value.ndim
    shape = [
        size if size == actual or (isinstance(size, str) and not size.startswith("unk__")) else None
        for size, actual in zip(sizes, value.shape, strict=True)
    ]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _make_whole(reader: ModelReader, node: Node, proto: onnx.NodeProto) -> None:
    """Give a node's message the weights and the seeds that it has had from elsewhere."""
    if node in reader.seeded:
        del proto.attribute[:]
        proto.attribute.extend(reader.seeded[node].attribute)
    if node.role is Role.CONSTANT and node.compute and proto.attribute[0].HasField("t"):
        proto.attribute[0].t.CopyFrom(numpy_helper.from_array(node.compute()[0]))
    reader.embed_weights_of_bodies(proto)
    for body, inner in zip(node.bodies, subgraphs(proto), strict=False):
        ops = (each for each in body.nodes.values() if each in reader.protos)
        for pair in zip(ops, inner.node, strict=True):
            _make_whole(reader, *pair)


def _initializers(weights: Mapping[str, Array], file: Path) -> list[TensorProto]:
    is_big = sum(array.nbytes for array in weights.values()) > _MOST_EMBEDDED
    return [stored(name, array, file if is_big else None) for name, array in weights.items()]


def stored(name: str, array: Array, file: Path | None) -> TensorProto:
    """A weight's message. With a `file`, the bytes of a large one are appended to that."""
    if file is not None and array.nbytes > _ALWAYS_EMBEDDED and not is_text(array.dtype):
        return _written_to(file, name, array)
    return numpy_helper.from_array(array, name)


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
    """Give each output a type, which a valid model needs even for a node that fails."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    for output, guess in zip(model.graph.output, inferred.output, strict=True):
        if _is_complete(output.type):
            continue
        if not guess.type.WhichOneof("value") and inferred.input:
            guess.type.tensor_type.elem_type = inferred.input[0].type.tensor_type.elem_type
        if guess.type.HasField("tensor_type"):
            guess.type.tensor_type.shape.SetInParent()
        output.CopyFrom(guess)
