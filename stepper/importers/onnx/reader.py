"""Reads an ONNX model into a graph."""

from __future__ import annotations

import math
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import onnx
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    helper,
    numpy_helper,
)

from stepper.closure import Closure
from stepper.errors import StepperError
from stepper.graph import Graph, Kernel, Node, Pass, Role, State, Tensor, Value
from stepper.importers.onnx import traits
from stepper.importers.onnx.control_flow import (
    OnnxRule,
    Passes,
    call,
    instantiate,
    loop,
    rule_for,
    subgraphs,
)
from stepper.importers.onnx.files import Weights
from stepper.importers.onnx.kernels import Computed, OnnxKernel, RandomStream, is_random
from stepper.importers.onnx.modules import assign_modules
from stepper.importers.onnx.runtime import Runtime
from stepper.importers.onnx.types import declare, numpy_dtype
from stepper.sources import SourceLine

#: Bodies within bodies. It also stops a function that calls itself.
MAX_NESTING = 100

_TRACE_ENTRY = re.compile(r'File "(.*)", line (\d{1,6}), in (.*)\n?(?: {4}(.*))?')
#: A weight with no more elements than this may be a shape, which inference reads.
_SMALL = 64


@dataclass
class Subgraph:
    """A graph that has been read, with what it needs from the one around it."""

    graph: Graph
    #: The outer values that it reads. They are its last inputs.
    captured: list[str]


class ModelReader:
    """Reads a model into `graph`, and keeps what ties each node and tensor to its message."""

    def __init__(self, model: onnx.ModelProto, weights: Weights, runtime: Runtime) -> None:
        self.model = model
        self.weights = weights
        self.runtime = runtime
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.kernels: dict[Hashable, OnnxKernel] = {}
        self.calls: dict[Hashable, Subgraph] = {}
        self.protos: dict[Node, NodeProto] = {}
        #: Each random node's op alone, with the seed that it is given here if it had none.
        self.seeded: dict[Node, NodeProto] = {}
        self.types: dict[Tensor, onnx.TypeProto] = {}
        body = _GraphProtoReader(self, opset_versions(self.model.opset_import), 0).read(
            self.model.graph
        )
        if body.captured:
            raise StepperError(f"The model uses {body.captured[0]}, which nothing in it produces.")
        self.graph = body.graph

    @cached_property
    def inferred_types(self) -> dict[Tensor, onnx.TypeProto]:
        """The types of inner tensors. Only an injection or a loop with no pass needs them."""
        return infer_types(self.model, self.graph, self.protos, self.types)

    def embed_weights_of_bodies(self, proto: NodeProto) -> None:
        """Copy the external weights of a node's bodies into its message."""
        for body in subgraphs(proto):
            for weight in body.initializer:
                self.weights.embed(weight)
            for inner in body.node:
                self.embed_weights_of_bodies(inner)


class _GraphProtoReader:
    """Reads one graph: the model's own, a body or a function."""

    def __init__(self, model: ModelReader, opsets: Mapping[str, int], depth: int) -> None:
        if depth > MAX_NESTING:
            raise StepperError(f"Bodies and functions are nested more than {MAX_NESTING} deep.")
        self._model = model
        self._opsets = opsets
        self._depth = depth
        self._graph = Graph(sources_float=True)
        self._tensors: dict[str, Tensor] = {}
        self._captured: list[str] = []

    def read(self, proto: GraphProto) -> Subgraph:
        """Make a node of each weight, input and op."""
        graph = self._graph
        graph.name = proto.name
        # Nodes that have a name of their own get first pick.
        first = {node.name: index for index, node in reversed(list(enumerate(proto.node)))}
        names = {index: graph.unique_name(name) for name, index in first.items() if name}
        for weight in (*proto.initializer, *proto.sparse_initializer):
            name = weight.name if isinstance(weight, TensorProto) else weight.values.name
            graph.add(self._constant(self._node(name, "Initializer", [name]), weight))
        graph.inputs = [self._input(i.name) for i in proto.input if i.name not in self._tensors]
        # Files may list a node before its inputs, so all outputs are made first.
        nodes = [
            self._node(
                names.get(index) or node.name or node.op_type,
                node.op_type,
                node.output,
                index in names,
            )
            for index, node in enumerate(proto.node)
        ]
        for node, node_proto in zip(nodes, proto.node, strict=True):
            self._connect(node, node_proto)
            graph.add(node)
        assign_modules(graph, self._model.protos)
        graph.outputs = [self._tensor(output.name) for output in proto.output]
        for info in (*proto.value_info, *proto.output, *proto.input):
            if info.name in self._tensors and info.type.WhichOneof("value"):
                declare(self._tensors[info.name], info.type)
                self._model.types[self._tensors[info.name]] = info.type
        for tensor in graph.inputs:
            if tensor.form == "optional":
                # An optional input that is not fed is empty.
                tensor.node.compute = lambda: (None,)
        return Subgraph(graph, self._captured)

    def _node(self, name: str, op: str, outputs: Sequence[str], reserved: bool = False) -> Node:
        node = Node(name if reserved else self._graph.unique_name(name), op)
        node.outputs = [Tensor(n, node, slot) for slot, n in enumerate(filter(None, outputs))]
        for tensor in node.outputs:
            if self._tensors.setdefault(tensor.name, tensor) is not tensor:
                raise StepperError(f"The model produces {tensor.name} twice.")
        return node

    def _input(self, name: str) -> Tensor:
        node = self._node(name, "Input", [name])
        node.role = Role.PLACEHOLDER
        return self._graph.add(node).outputs[0]

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._captured.append(name)
            self._graph.inputs.append(self._input(name))
        return self._tensors[name]

    def _constant(self, node: Node, weight: TensorProto | SparseTensorProto) -> Node:
        read = self._model.weights.named(node.outputs[0].name if node.outputs else "", weight)
        node.role, node.compute = Role.CONSTANT, lambda: (read(),)
        data_type = weight.data_type if isinstance(weight, TensorProto) else weight.values.data_type
        for tensor in node.outputs:
            tensor.dtype, tensor.shape = numpy_dtype(data_type), tuple(weight.dims)
        return node

    def _connect(self, node: Node, proto: NodeProto) -> None:
        self._model.protos[node] = proto
        if proto.domain == "ai.onnx":
            proto.domain = ""
        _note_origin(node, proto)
        is_constant = proto.op_type == "Constant" and not proto.domain
        for attribute in proto.attribute if is_constant else ():
            if attribute.name in ("value", "sparse_value"):
                self._constant(node, helper.get_attribute_value(attribute))
                return
        node.meaning = traits.meaning(node.op)
        node.attrs = {a.name: self._attribute(a) for a in proto.attribute}
        function_key = (proto.domain, proto.op_type, proto.overload)
        if function_key in self._model.functions:
            bodies = {"body": self._function(function_key, proto)}
            rule: OnnxRule | None = call
        else:
            bodies = {a.name: self._body(a.g) for a in proto.attribute if a.HasField("g")}
            rule = None if proto.domain else rule_for(node.op, self._opsets.get("", 1))
        captured = list(dict.fromkeys(name for body in bodies.values() for name in body.captured))
        node.inputs = [self._tensor(name) for name in (*filter(None, proto.input), *captured)]
        if rule is not None:
            op_kernel = cache(partial(self._op_kernel, proto, captured))
            without_pass = partial(self._without_pass, node, op_kernel)
            _give_bodies(node, proto, rule, bodies, captured, without_pass)
        elif is_random(proto):
            node.updates = (State(node.name),)
            kernel = self._op_kernel(proto, captured)
            node.compute = _kernel(node, RandomStream(kernel).evaluate)
            self._model.seeded[node] = kernel.proto
        else:
            kernel = self._op_kernel(proto, captured)
            key = (kernel.proto.SerializeToString(), *kernel.opsets.items())
            node.compute = _kernel(node, self._model.kernels.setdefault(key, kernel).evaluate)
            if is_constant:
                node.role, node.compute = Role.CONSTANT, cache(node.compute)

    def _without_pass(
        self, node: Node, kernel: Callable[[], OnnxKernel], arguments: Sequence[Value]
    ) -> Computed:
        """The empty outputs of a loop that ran no pass, with the types that onnxruntime infers."""
        types = ChainMap(self._model.types, self._model.inferred_types)
        return kernel().evaluate_declared(arguments, [types.get(tensor) for tensor in node.inputs])

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.HasField("t"):
            self._model.weights.embed(attribute.t)
            return onnx.numpy_helper.to_array(attribute.t)
        if attribute.HasField("g"):
            return f"a graph of {len(attribute.g.node)} nodes"
        value = helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _body(self, proto: GraphProto, opsets: Mapping[str, int] | None = None) -> Subgraph:
        return _GraphProtoReader(self._model, opsets or self._opsets, self._depth + 1).read(proto)

    def _function(self, key: tuple[str, str, str], proto: NodeProto) -> Subgraph:
        attributes = (attribute.SerializeToString() for attribute in proto.attribute)
        signature = (key, *map(bool, proto.input), *attributes)
        if signature not in self._model.calls:
            function = self._model.functions[key]
            opsets = {**self._opsets, **opset_versions(function.opset_import)}
            self._model.calls[signature] = self._body(instantiate(function, proto), opsets)
        return self._model.calls[signature]

    def _op_kernel(self, proto: NodeProto, captured: Sequence[str]) -> OnnxKernel:
        inputs = [name and f"input {index}" for index, name in enumerate(proto.input)]
        outputs = [name and f"output {index}" for index, name in enumerate(proto.output)]
        alone = NodeProto(op_type=proto.op_type, domain=proto.domain, input=inputs, output=outputs)
        alone.attribute.extend(proto.attribute)
        names = [*filter(None, inputs), *captured]
        runtime = self._model.runtime
        if any(subgraphs(alone)):
            self._model.embed_weights_of_bodies(alone)
            return OnnxKernel(alone, names, self._opsets, runtime, self._model.model.functions)
        version = _oldest_equal_opset(
            proto.op_type, proto.domain, self._opsets.get(proto.domain, 1)
        )
        default = min(self._opsets.get("", 17), 17)
        return OnnxKernel(alone, names, {"": default, proto.domain: version}, runtime)


def opset_versions(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """The version of each domain, with ONNX's own under the empty name."""
    return {"" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in imports}


@cache
def _oldest_equal_opset(op: str, domain: str, version: int) -> int:
    """An old opset in which an op is the same, so that an older onnxruntime can compute it."""
    if domain or not onnx.defs.has(op, version, domain):
        return version
    return max(onnx.defs.get_schema(op, version, domain).since_version, min(version, 17))


def _kernel(node: Node, evaluate: Callable[[Sequence[Value]], Computed]) -> Kernel:
    def compute(*arguments: Value) -> Sequence[Value]:
        node.computed_by, results = evaluate(arguments)
        return results

    # If the kernel crashes the process, the stack that Python prints has the node's name.
    name = f"node '{node.name}' ({node.op})"
    compute.__code__ = compute.__code__.replace(co_name=name, co_qualname=name)
    return compute


def _give_bodies(
    node: Node,
    proto: NodeProto,
    rule: OnnxRule,
    bodies: Mapping[str, Subgraph],
    captured: Sequence[str],
    without_pass: Callable[[Sequence[Value]], Computed],
) -> None:
    """Set a node's `bodies`, and a `rule` that hands them the outer values which they read."""
    graphs = {name: body.graph for name, body in bodies.items()}
    present, wanted = [*map(bool, proto.input)], [*map(bool, proto.output)]

    def passes(*arguments: Value) -> Passes:
        rest = iter(arguments)
        inputs = [next(rest) if is_present else None for is_present in present]
        outer = dict(zip(captured, rest, strict=True))
        has_passed = False

        def enter(name: str, own: Sequence[Value], iteration: int) -> Pass:
            nonlocal has_passed
            body, has_passed = bodies[name], True
            return Pass(body.graph, [*own, *(outer[name] for name in body.captured)], iteration)

        results = yield from rule(enter, graphs, node.attrs, inputs)
        if rule is loop and not has_passed:
            # Where onnxruntime lacks an op of the body, the body's declarations have to do.
            with suppress(Exception):
                return without_pass(arguments)[1]
        return [results[slot] for slot, is_wanted in enumerate(wanted) if is_wanted]

    node.rule, node.bodies = passes, list(graphs.values())


def _note_origin(node: Node, proto: NodeProto) -> None:
    """Set a node's `trace` from the stack that PyTorch's exporter recorded for it."""
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.stack_trace":
            lines = _TRACE_ENTRY.findall(entry.value)
            node.trace = [SourceLine(file, int(line), *rest) for file, line, *rest in lines]


# The types of inner tensors, which most files leave out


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
