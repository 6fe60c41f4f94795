"""The types of a model's inner tensors, which most files leave out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper, numpy_helper

from stepper.closure import Closure
from stepper.graph import Graph, Node, Tensor
from stepper.importers.onnx.functions import subgraphs

#: A weight with no more elements than this may be a shape, which inference reads.
_SMALL = 64


def model_like(model: ModelProto, graph: GraphProto) -> ModelProto:
    """A model of this graph, with another model's opsets and functions."""
    return helper.make_model(
        graph,
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=max(model.ir_version, 4),
    )


def infer_types(
    model: ModelProto,
    graph: Graph,
    protos: Mapping[Node, NodeProto],
    declared: Mapping[Tensor, TypeProto],
) -> dict[Tensor, TypeProto]:
    """The types that ONNX infers for a graph and its bodies. No big weight is read."""
    # In order, since inference goes through the nodes once.
    order = Closure(graph, list(graph.nodes.values()), ()).order
    outline = helper.make_graph([protos[node] for node in order if node in protos], "types", [], [])
    for tensor in graph.inputs:
        outline.input.append(onnx.ValueInfoProto(name=tensor.name, type=declared.get(tensor)))
    for weight in (node for node in order if node.op == "Initializer"):
        tensor = weight.outputs[0]
        if tensor.dtype is None or weight.compute is None:
            continue
        if math.prod(map(int, filter(None, tensor.shape or ()))) <= _SMALL:
            outline.initializer.append(numpy_helper.from_array(weight.compute()[0], tensor.name))
        else:
            element = helper.np_dtype_to_tensor_dtype(tensor.dtype)
            outline.input.append(helper.make_tensor_value_info(tensor.name, element, tensor.shape))
    types: dict[Tensor, TypeProto] = {}

    def take(graph: Graph, nodes: Sequence[Node], inferred: GraphProto) -> None:
        for info in inferred.value_info:
            if info.name in graph.tensors:
                types[graph.tensors[info.name]] = info.type
        for node, proto in zip((n for n in nodes if n in protos), inferred.node, strict=True):
            for body, inner in zip(node.bodies, subgraphs(proto), strict=False):
                take(body, list(body.nodes.values()), inner)

    take(graph, order, onnx.shape_inference.infer_shapes(model_like(model, outline)).graph)
    return types
