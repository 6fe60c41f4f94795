"""Which of a model's nodes have a float16 or bfloat16 form, by their ops' schemas."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import onnx
from onnx import NodeProto

from stepper.engine.formats import Conversion
from stepper.graph import Node, Role, Tensor
from stepper.importers.onnx.functions import subgraphs
from stepper.importers.onnx.private import runtime_schemas
from stepper.importers.onnx.reader import ModelReader
from stepper.values.dtypes import DType

#: The ops whose output has the type that an attribute gives, and that the writer knows how to set.
_TYPED_BY_ATTRIBUTE = ("Cast", "ConstantOfShape")
#: Another type would change these ops' codes, bits or random numbers, and not just round them.
_BOUND_TO_FLOAT32 = ("BitCast", "DequantizeLinear", "QuantizeLinear")


class Parameter(NamedTuple):
    """One input or output of an op."""

    #: Those with the same one, such as `T`, have the same type.
    variable: str
    types: Container[str]


def conversion_of(reader: ModelReader, dtype: DType, floats: Container[Tensor]) -> Conversion:
    """What ONNX allows if the float32 tensors `floats` are to have this dtype."""
    conversion = Conversion(set(), set(), {}, {})
    opsets = {
        "" if opset.domain == "ai.onnx" else opset.domain: opset.version
        for holder in (*reader.model.functions, reader.model)
        for opset in holder.opset_import
    }
    for node, proto in reader.protos.items():
        conversion.names[node] = proto.name
        if node.bodies:
            conversion.captures.update(_captures(reader, node, proto))
        elif node.role is Role.CONSTANT:
            if dtype.name == "bfloat16" and opsets.get("", 1) < 13:
                conversion.fixed.add(node)
        else:
            version = opsets.get(proto.domain, 1)
            places = _fixed_inputs(node, proto, version, f"tensor({dtype.name})", floats)
            if places is None:
                conversion.fixed.add(node)
            else:
                conversion.fixed_inputs.update((node, place) for place in places)
    return conversion


def is_call(reader: ModelReader, proto: NodeProto) -> bool:
    """Whether a node calls one of the model's own functions."""
    return (proto.domain, proto.op_type, proto.overload) in reader.functions


def _captures(
    reader: ModelReader, node: Node, proto: NodeProto
) -> Iterator[tuple[tuple[Node, int], list[Tensor]]]:
    given = [at for at, name in enumerate(proto.input) if name]
    if is_call(reader, proto):
        yield from (((node, place), [node.bodies[0].inputs[at]]) for place, at in enumerate(given))
        return
    outer = [
        tensor
        for body, inner in zip(node.bodies, subgraphs(proto), strict=True)
        for tensor in body.inputs
        if all(tensor.name != own.name for own in inner.input)
    ]
    for place, tensor in list(enumerate(node.inputs))[len(given) :]:
        yield (node, place), [each for each in outer if each.name == tensor.name]


def _fixed_inputs(
    node: Node, proto: NodeProto, version: int, narrow: str, floats: Container[Tensor]
) -> list[int] | None:
    """The inputs that are float32 even in the node's narrow form, or None if it has none."""
    signature = _signature(proto.op_type, proto.domain, version)
    holds_tensors = "Sequence" in proto.op_type or "Optional" in proto.op_type
    is_special = holds_tensors or node.updates or proto.op_type in _BOUND_TO_FLOAT32
    if signature is None or is_special or any(subgraphs(proto)):
        return None
    inputs = _of_floats(signature[0], proto.input, node.inputs, floats)
    outputs = _of_floats(signature[1], proto.output, node.outputs, floats)
    variables = {each.variable for each in inputs.values() if narrow in each.types}
    if proto.op_type in _TYPED_BY_ATTRIBUTE:
        variables.update(each.variable for each in outputs.values() if narrow in each.types)
    if not variables or any(each.variable not in variables for each in outputs.values()):
        return None
    return [place for place, each in inputs.items() if each.variable not in variables]


def _of_floats(
    parameters: Sequence[Parameter],
    names: Sequence[str],
    tensors: Sequence[Tensor],
    floats: Container[Tensor],
) -> dict[int, Parameter]:
    # The last parameter may stand for any number of tensors.
    present = (parameters[min(at, len(parameters) - 1)] for at, name in enumerate(names) if name)
    pairs = enumerate(zip(present, tensors, strict=True))
    return {place: parameter for place, (parameter, tensor) in pairs if tensor in floats}


@cache
def _signature(op: str, domain: str, version: int) -> tuple[list[Parameter], ...] | None:
    """An op's inputs and outputs, from ONNX or else from onnxruntime."""
    if onnx.defs.has(op, version, domain):
        schema = onnx.defs.get_schema(op, version, domain)
        sides = schema.inputs, schema.outputs
        return tuple([Parameter(each.type_str, each.types) for each in side] for side in sides)
    found = runtime_schemas(op, domain)
    if (newest := max((each for each in found if each <= version), default=None)) is None:
        return None
    return tuple([Parameter(*each) for each in side] for side in found[newest])
