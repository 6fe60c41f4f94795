"""Which of a model's nodes have a float16 or bfloat16 form, by their ops' schemas."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import cache
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

import onnx
from onnx import NodeProto

from stepper.engine.capabilities import ConversionRules, MixedModel
from stepper.graph import Node, Role, Tensor
from stepper.importers.onnx.functions import subgraphs
from stepper.importers.onnx.private import runtime_schemas
from stepper.importers.onnx.reader import ModelReader
from stepper.values.dtypes import DType

#: The opset that brought bfloat16, and the one that gave it to nearly all the other ops.
_FIRST_BFLOAT16, _ALL_BFLOAT16 = 13, 22
_FLOAT16, _BFLOAT16 = "tensor(float16)", "tensor(bfloat16)"
#: The ops whose output has the type that an attribute gives, and that the writer knows how to set.
_TYPED_BY_ATTRIBUTE = ("Cast", "ConstantOfShape")
#: Another type would change these ops' codes, bits or random numbers, and not just round them.
_BOUND_TO_FLOAT32 = ("BitCast", "DequantizeLinear", "QuantizeLinear")


class Parameter(NamedTuple):
    """One input or output of an op."""

    #: Those with the same one, such as `T`, have the same type.
    variable: str
    types: Container[str]


#: An op's inputs, and its outputs.
Signature: TypeAlias = list[list[Parameter]]


def conversion_of(
    reader: ModelReader, dtype: DType, floats: Container[Tensor], raised_to: int = _ALL_BFLOAT16
) -> ConversionRules:
    """What ONNX allows if the tensors `floats` are to have this dtype, once the opset is raised."""
    conversion, opsets = ConversionRules(set(), set(), {}, {}), opsets_of(reader)
    for node, proto in reader.protos.items():
        conversion.names[node] = proto.name
        if node.bodies:
            conversion.captures.update(_captures(reader, node, proto))
        elif node.role is not Role.CONSTANT:
            version = opsets.get(proto.domain, 1)
            signature = _signature(proto.op_type, proto.domain, version, raised_to)
            places = _fixed_inputs(node, proto, signature, f"tensor({dtype.name})", floats)
            if places is None:
                conversion.fixed.add(node)
            else:
                conversion.fixed_inputs.update((node, place) for place in places)
    return conversion


def opsets_of(reader: ModelReader) -> dict[str, int]:
    """The version of each domain that a model or one of its functions uses."""
    return {
        "" if opset.domain == "ai.onnx" else opset.domain: opset.version
        for holder in (*reader.model.functions, reader.model)
        for opset in holder.opset_import
    }


def opset_for(reader: ModelReader, mixed: MixedModel) -> int:
    """The oldest opset, from the model's own on, in which the narrow nodes can have their dtype."""
    own = opsets_of(reader).get("", 1)
    if mixed.dtype.name != "bfloat16":
        return own

    def obstacles(version: int) -> tuple[set[Node], set[tuple[Node, int]]]:
        fixed, inputs, *_ = conversion_of(reader, mixed.dtype, mixed.floats, version)
        return fixed & mixed.narrow, {each for each in inputs if each[0] in mixed.narrow}

    fewest, versions = obstacles(_ALL_BFLOAT16), range(max(own, _FIRST_BFLOAT16), _ALL_BFLOAT16)
    return next((each for each in versions if obstacles(each) == fewest), max(own, _ALL_BFLOAT16))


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
    node: Node,
    proto: NodeProto,
    signature: Signature | None,
    narrow: str,
    floats: Container[Tensor],
) -> list[int] | None:
    """The inputs that are float32 even in the node's narrow form, or None if it has none."""
    holds_tensors = "Sequence" in proto.op_type or "Optional" in proto.op_type
    is_special = holds_tensors or node.updates or proto.op_type in _BOUND_TO_FLOAT32
    if signature is None or is_special or any(subgraphs(proto)):
        return None
    inputs = _of_floats(signature[0], proto.input, node.inputs, floats)
    outputs = _of_floats(signature[1], proto.output, node.outputs, floats)
    variables = {each.variable for each in inputs.values()}
    if proto.op_type in _TYPED_BY_ATTRIBUTE:
        variables.update(each.variable for each in outputs.values())
    variables -= {
        p.variable for p in (*inputs.values(), *outputs.values()) if narrow not in p.types
    }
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
def _signature(op: str, domain: str, version: int, raised_to: int) -> Signature | None:
    """An op's inputs and outputs, from ONNX or else from onnxruntime."""
    if not onnx.defs.has(op, version, domain):
        found = runtime_schemas(op, domain)
        newest = max((each for each in found if each <= version), default=None)
        return None if newest is None else [[*map(Parameter._make, s)] for s in found[newest]]
    old = onnx.defs.get_schema(op, version, domain)
    new = old if domain else onnx.defs.get_schema(op, max(version, raised_to), domain)

    def parameter(formal: Any, later: Any) -> Parameter:
        # What takes float16 now takes bfloat16 too, if it does in the later version.
        gained = later.types & {_BFLOAT16} if later and _FLOAT16 in formal.types else set()
        return Parameter(formal.type_str, formal.types | gained)

    sides = (old.inputs, new.inputs), (old.outputs, new.outputs)
    return [[*map(parameter, now, chain(then, repeat(None)))] for now, then in sides]
