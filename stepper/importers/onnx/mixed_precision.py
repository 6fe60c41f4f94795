"""Writes a model in which some nodes are narrow: float16 or bfloat16, in place of float32.

The ops' schemas say which nodes can be narrow. A `Cast` goes wherever the two widths meet.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from stepper.closure import Closure
from stepper.engine.capabilities import ConversionRules, MixedModel
from stepper.errors import StepperError
from stepper.graph import Graph, Node, Role, Tensor
from stepper.importers.onnx.control_flow import subgraphs
from stepper.importers.onnx.private import runtime_schemas
from stepper.importers.onnx.reader import ModelReader, opset_versions
from stepper.importers.onnx.runtime import plain_reason
from stepper.importers.onnx.writer import stored
from stepper.values.dtypes import Array, DType
from stepper.values.narrow_floats import clamped

#: The opset that brought bfloat16, and the one that gave it to nearly all the other ops.
_FIRST_BFLOAT16, _ALL_BFLOAT16 = 13, 22
_FLOAT16, _BFLOAT16 = "tensor(float16)", "tensor(bfloat16)"
#: The ops whose output has the type that an attribute gives, and that the writer knows how to set.
_TYPED_BY_ATTRIBUTE = ("Cast", "ConstantOfShape")
#: Another type would change these ops' codes, bits or random numbers, and not just round them.
_BOUND_TO_FLOAT32 = ("BitCast", "DequantizeLinear", "QuantizeLinear")
#: Past this many bytes the weights go to a file of their own. A message holds 2 GiB at most.
MOST_EMBEDDED = 1 << 30
#: These give the same dtype for an input of either width, so they need no cast before them.
_TAKE_ANY_WIDTH = ("Cast", "Shape", "Size")
#: A weight with no more elements is stored in each width that is needed, and never cast.
_NEVER_CAST = 64


class FormalParameter(NamedTuple):
    """One input or output of an op."""

    #: Those with the same one, such as `T`, have the same type.
    variable: str
    types: Container[str]


#: An op's inputs, and its outputs.
Signature: TypeAlias = list[list[FormalParameter]]


def conversion_rules(
    reader: ModelReader, dtype: DType, floats: Container[Tensor], raised_to: int = _ALL_BFLOAT16
) -> ConversionRules:
    """What ONNX allows if the tensors `floats` are to have this dtype, once the opset is raised."""
    conversion, opsets = ConversionRules(set(), set(), {}, {}), _opsets_of(reader)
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


def _opsets_of(reader: ModelReader) -> dict[str, int]:
    """The version of each domain that a model or one of its functions uses."""
    holders = (*reader.model.functions, reader.model)
    return opset_versions([opset for holder in holders for opset in holder.opset_import])


def _opset_for(reader: ModelReader, mixed: MixedModel) -> int:
    """The oldest opset, from the model's own on, in which the narrow nodes can have their dtype."""
    own = _opsets_of(reader).get("", 1)
    if mixed.dtype.name != "bfloat16":
        return own

    def obstacles(version: int) -> tuple[set[Node], set[tuple[Node, int]]]:
        fixed, inputs, *_ = conversion_rules(reader, mixed.dtype, mixed.floats, version)
        return fixed & mixed.narrow, {each for each in inputs if each[0] in mixed.narrow}

    fewest, versions = obstacles(_ALL_BFLOAT16), range(max(own, _FIRST_BFLOAT16), _ALL_BFLOAT16)
    return next((each for each in versions if obstacles(each) == fewest), max(own, _ALL_BFLOAT16))


def _is_call(reader: ModelReader, proto: NodeProto) -> bool:
    """Whether a node calls one of the model's own functions."""
    return (proto.domain, proto.op_type, proto.overload) in reader.functions


def _captures(
    reader: ModelReader, node: Node, proto: NodeProto
) -> Iterator[tuple[tuple[Node, int], list[Tensor]]]:
    """For each input of a node that its bodies read as it is: the bodies' tensors for it."""
    given = [at for at, name in enumerate(proto.input) if name]
    if _is_call(reader, proto):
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
    parameters: Sequence[FormalParameter],
    names: Sequence[str],
    tensors: Sequence[Tensor],
    floats: Container[Tensor],
) -> dict[int, FormalParameter]:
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
        return None if newest is None else [[*map(FormalParameter._make, s)] for s in found[newest]]
    old = onnx.defs.get_schema(op, version, domain)
    new = old if domain else onnx.defs.get_schema(op, max(version, raised_to), domain)

    def parameter(formal: Any, later: Any) -> FormalParameter:
        # What takes float16 now takes bfloat16 too, if it does in the later version.
        gained = later.types & {_BFLOAT16} if later and _FLOAT16 in formal.types else set()
        return FormalParameter(formal.type_str, formal.types | gained)

    sides = (old.inputs, new.inputs), (old.outputs, new.outputs)
    return [[*map(parameter, now, chain(then, repeat(None)))] for now, then in sides]


# Writing the model


@dataclass(eq=False)
class MixedTensor:
    """One tensor of the old model, with its name in each width that the new one has it in."""

    name: str
    #: The graph that it is in. Its casts go there too, and so stay out of the loops that read it.
    home: GraphProto
    is_narrow: bool = False
    is_output: bool = False
    #: The names that it has so far, by whether they are the narrow one.
    versions: dict[bool, str] = field(default_factory=dict)
    #: A weight, or the tensor that a `Cast` takes. These are written when a width is asked for.
    weight: Array | None = None
    cast_from: str | None = None
    node_name: str = ""


def save_mixed(reader: ModelReader, mixed: MixedModel, path: Path, weights: Path) -> None:
    """Write the model to `path` and, if they are large, its weights to the file beside it."""
    model = onnx.ModelProto()
    for described, value in reader.model.ListFields():
        if described.name not in ("graph", "functions", "opset_import", "training_info"):
            model.MergeFrom(onnx.ModelProto(**{described.name: value}))
    # Functions are written out in the place of their calls, and may have domains of their own.
    opsets = {"": 13} | _opsets_of(reader)
    model.opset_import.extend(helper.make_opsetid(*each) for each in opsets.items())
    # Before version 4, every weight has to be an input as well.
    model.ir_version = max(model.ir_version, 4)
    conversion = conversion_rules(reader, mixed.dtype, mixed.floats)
    _MixedWriter(reader, mixed, conversion, weights).write_main(model.graph)
    if (version := _opset_for(reader, mixed)) > opsets[""]:
        model = _raised(model, version)
    path.write_bytes(model.SerializeToString())


def _raised(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    try:
        raised = onnx.version_converter.convert_version(model, version)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise StepperError(
            f"The mixed model needs opset {version}, and onnx cannot raise it to that: "
            f"{plain_reason(error)}. Export it with that opset."
        ) from error
    needed = helper.find_min_ir_version_for(raised.opset_import, ignore_unknown=True)
    raised.ir_version = max(raised.ir_version, needed)
    # The converter writes in the sizes that it infers.
    del raised.graph.output[:]
    raised.graph.output.extend(model.graph.output)
    return raised


class _MixedWriter:
    """Copies a model's nodes in order, and makes each tensor in the widths that are asked for."""

    def __init__(
        self, reader: ModelReader, mixed: MixedModel, conversion: ConversionRules, weights: Path
    ) -> None:
        self._reader = reader
        self._mixed = mixed
        self._conversion = conversion
        self._element = helper.np_dtype_to_tensor_dtype(mixed.dtype)
        self._weights = weights if self._weight_bytes() > MOST_EMBEDDED else None
        self._tensor_names, self._node_names = Graph(), Graph()
        self._outputs: set[Tensor] = set()

    def _weight_bytes(self) -> int:
        return sum(
            math.prod(map(int, filter(None, tensor.shape or ())))
            * (2 if node in self._mixed.narrow else tensor.dtype.itemsize)
            for node in self._reader.graph.all_nodes()
            for tensor in node.outputs
            if node.role is Role.CONSTANT and tensor.dtype is not None
        )

    def write_main(self, into: GraphProto) -> None:
        """Write the outermost graph. Its inputs and outputs keep their names and their types."""
        old, graph = self._reader.model.graph, self._reader.graph
        into.name, into.doc_string = old.name, old.doc_string
        inputs = {tensor.name for tensor in graph.inputs}
        into.input.extend(each for each in old.input if each.name in inputs)
        for name in {each.name for each in (*into.input, *old.output)}:
            self._tensor_names.unique_name(name)
        self._outputs = set(graph.outputs)
        slots = [MixedTensor(t.name, into, versions={False: t.name}) for t in graph.inputs]
        results = self._write_nodes(graph, slots, into)
        for name, slot in dict(zip((t.name for t in graph.outputs), results, strict=True)).items():
            self._name_output(slot, name, into)
        into.output.extend(old.output)

    def _name_output(self, slot: MixedTensor, name: str, into: GraphProto) -> None:
        if False in slot.versions or slot.is_output:
            if (source := self._as(slot, False)) != name:
                self._add(into, "Identity", source, name)
        else:
            self._as(slot, False, name)

    def _write_nodes(
        self, graph: Graph, inputs: Sequence[MixedTensor], into: GraphProto
    ) -> list[MixedTensor]:
        """Write what a graph's outputs need, and return those."""
        slots = dict(zip(graph.inputs, inputs, strict=True))
        for node in Closure(graph, graph.outputs, ()).order:
            if node.role is Role.CONSTANT:
                slots[node.outputs[0]] = self._weight(node, into)
            elif node.role is not Role.PLACEHOLDER:
                made = self._write_node(node, [slots[tensor] for tensor in node.inputs], into)
                slots.update(zip(node.outputs, made, strict=True))
        return [slots[tensor] for tensor in graph.outputs]

    def _write_node(
        self, node: Node, inputs: list[MixedTensor], into: GraphProto
    ) -> list[MixedTensor]:
        old, is_narrow = self._reader.protos[node], node in self._mixed.narrow
        if _is_call(self._reader, old):
            given = iter(inputs)
            arguments = [next(given) if name else MixedTensor("", into) for name in old.input]
            results = self._write_nodes(node.bodies[0], arguments, into)
            return [slot for slot, name in zip(results, old.output, strict=False) if name]
        if node.bodies:
            return self._write_bodies(node, inputs, into)
        if node.op == "Cast" and not old.domain and node.outputs[0] in self._mixed.floats:
            return [self._cast(node, inputs[0], into)]
        floats, fixed = self._mixed.floats, self._conversion.fixed_inputs
        widths = [
            slot.is_narrow
            if node.op in _TAKE_ANY_WIDTH
            else is_narrow and tensor in floats and (node, place) not in fixed
            for place, (tensor, slot) in enumerate(zip(node.inputs, inputs, strict=True))
        ]
        names = [*map(self._as, inputs, widths)]
        # A body that is not stepped into reads outer tensors by their old names.
        outer = list(zip(node.inputs, names, strict=True))[len([*filter(None, old.input)]) :]
        if any(tensor.name != name for tensor, name in outer):
            raise StepperError(f"Cannot write {node.name}: its body reads a narrow tensor.")
        new = self._copy(node)
        if is_narrow and node.op == "ConstantOfShape":
            fill = self._narrowed(node.attrs.get("value", np.zeros(1, np.float32)))
            del new.attribute[:]
            new.attribute.append(helper.make_attribute("value", numpy_helper.from_array(fill)))
        self._reader.embed_weights_of_bodies(new)
        return self._finish(
            node, new, names, [is_narrow and t in floats for t in node.outputs], into
        )

    def _copy(self, node: Node) -> NodeProto:
        new = NodeProto()
        new.CopyFrom(self._reader.protos[node])
        new.name = self._node_names.unique_name(self._mixed.names[node])
        return new

    def _finish(
        self,
        node: Node,
        new: NodeProto,
        inputs: Iterable[str],
        widths: Sequence[bool],
        into: GraphProto,
    ) -> list[MixedTensor]:
        """Connect a node, and add it to the graph."""
        slots = [*map(self._named_slot, node.outputs, widths, [into] * len(widths))]
        given, made = iter(inputs), (slot.versions[slot.is_narrow] for slot in slots)
        new.input[:] = [name and next(given) for name in new.input]
        new.output[:] = [name and next(made) for name in new.output]
        into.node.append(new)
        return slots

    def _slot(self, tensor: Tensor, is_narrow: bool, home: GraphProto) -> MixedTensor:
        return MixedTensor(tensor.name, home, is_narrow, tensor in self._outputs)

    def _named_slot(self, tensor: Tensor, is_narrow: bool, home: GraphProto) -> MixedTensor:
        slot = self._slot(tensor, is_narrow, home)
        slot.versions[is_narrow] = self._name_for(slot, is_narrow)
        return slot

    def _name_for(self, slot: MixedTensor, narrow: bool) -> str:
        """A tensor keeps its name in the first width that is written, and an output in float32."""
        if slot.is_output and not narrow:
            return slot.name
        name = self._tensor_names.unique_name(slot.name)
        width = self._mixed.dtype.name if narrow else "float32"
        return name if name == slot.name else self._tensor_names.unique_name(f"{slot.name}_{width}")

    # Weights and casts

    def _weight(self, node: Node, into: GraphProto) -> MixedTensor:
        assert node.compute is not None
        slot = self._slot(node.outputs[0], node in self._mixed.narrow, into)
        slot.weight = node.compute()[0]
        return slot

    def _narrowed(self, array: Array) -> Array:
        return clamped(array, self._mixed.dtype).astype(self._mixed.dtype)

    def _cast(self, node: Node, source: MixedTensor, into: GraphProto) -> MixedTensor:
        """The result of a `Cast` to float32, which goes straight to the needed width, if at all."""
        if node.inputs[0] in self._mixed.floats:
            return source
        slot = self._slot(node.outputs[0], node in self._mixed.narrow, into)
        slot.cast_from, slot.node_name = self._as(source, False), self._mixed.names[node]
        return slot

    def _as(self, slot: MixedTensor, narrow: bool, name: str | None = None) -> str:
        """The name of a tensor in one width, which is made now if it is not there yet."""
        if narrow in slot.versions:
            return slot.versions[narrow]
        if slot.weight is not None and (
            narrow == slot.is_narrow or slot.weight.size <= _NEVER_CAST
        ):
            array = self._narrowed(slot.weight) if slot.is_narrow else slot.weight
            if narrow != slot.is_narrow:
                with np.errstate(all="ignore"):
                    array = array.astype(self._mixed.dtype if narrow else np.float32)
            name = name or self._name_for(slot, narrow)
            slot.home.initializer.append(stored(name, array, self._weights))
        else:
            source = slot.cast_from or self._as(slot, slot.is_narrow)
            name = name or self._name_for(slot, narrow)
            element = self._element if narrow else TensorProto.FLOAT
            cast = self._add(slot.home, "Cast", source, name, slot.node_name)
            cast.attribute.append(helper.make_attribute("to", element))
        slot.versions[narrow] = name
        return name

    def _add(
        self, into: GraphProto, op: str, source: str, output: str, name: str = ""
    ) -> NodeProto:
        unique = self._node_names.unique_name(name or f"{output}_{op}")
        node: NodeProto = into.node.add(op_type=op, input=[source], output=[output], name=unique)
        return node

    # Loops and branches

    def _write_bodies(
        self, node: Node, inputs: list[MixedTensor], into: GraphProto
    ) -> list[MixedTensor]:
        old, new = self._reader.protos[node], self._copy(node)
        count = len([*filter(None, old.input)])
        outer = {t.name: slot for t, slot in zip(node.inputs[count:], inputs[count:], strict=True)}
        given = iter(inputs)
        own = [next(given) if name else MixedTensor("", into) for name in old.input]
        carried = _carried(node, len(own))
        widths = self._entry_widths(node, own, carried)
        names = [self._as(slot, w) for slot, w in zip(own, widths, strict=True) if slot.name]
        bodies = list(zip(node.bodies, subgraphs(old), subgraphs(new), strict=True))
        results = [self._write_body(*each, widths, outer) for each in bodies]
        # A sequence cannot be cast, so its items stay float32.
        ends = [
            widths[carried[at]]
            if at in carried
            else node.op != "SequenceMap" and all(slot.is_narrow for slot in slots)
            for at, slots in enumerate(zip(*results, strict=True))
        ]
        for (_, before, after), slots in zip(bodies, results, strict=True):
            for output, slot, width in zip(before.output, slots, ends, strict=True):
                self._add_output(after, output, slot, width)
        ends = ends[1:] if node.op == "Loop" else ends
        wanted = [width for width, name in zip(ends, old.output, strict=False) if name]
        return self._finish(node, new, names, wanted, into)

    def _entry_widths(
        self, node: Node, own: Sequence[MixedTensor], carried: dict[int, int]
    ) -> list[bool]:
        """Which values go into a body narrow: those that are, and those that it would round."""
        widths, body = [slot.is_narrow for slot in own], node.bodies[0]
        narrow, floats = self._mixed.narrow, self._mixed.floats
        for at in carried.values() if node.op == "Loop" else range(len(own) * (node.op == "Scan")):
            users = body.inputs[at].consumers
            widths[at] |= body.inputs[at] in floats and bool(users) and narrow.issuperset(users)
        for output, at in carried.items():
            widths[at] &= body.outputs[output].node in narrow
        return widths

    def _write_body(
        self,
        body: Graph,
        old: GraphProto,
        new: GraphProto,
        widths: Sequence[bool],
        outer: dict[str, MixedTensor],
    ) -> list[MixedTensor]:
        new.Clear()
        new.name, own = old.name, {}
        for at, formal in enumerate(old.input):
            if (tensor := body.tensors[formal.name]).node.role is Role.PLACEHOLDER:
                is_narrow = at < len(widths) and widths[at]
                own[tensor] = slot = self._named_slot(tensor, is_narrow, new)
                new.input.append(self._declared(formal, slot.versions[is_narrow], is_narrow))
        return self._write_nodes(body, [own.get(t) or outer[t.name] for t in body.inputs], new)

    def _add_output(
        self, body: GraphProto, old: ValueInfoProto, slot: MixedTensor, narrow: bool
    ) -> None:
        name = self._as(slot, narrow)
        # Each output of a body has to be made by a node of that body, and be its only such output.
        is_made_here = any(name in node.output for node in body.node)
        if not is_made_here or any(name == other.name for other in body.output):
            source, name = name, self._tensor_names.unique_name(old.name)
            self._add(body, "Identity", source, name)
        body.output.append(self._declared(old, name, narrow))

    def _declared(self, old: ValueInfoProto, name: str, narrow: bool) -> ValueInfoProto:
        new = ValueInfoProto()
        new.CopyFrom(old)
        new.name = name
        if narrow and new.type.HasField("tensor_type"):
            new.type.tensor_type.elem_type = self._element
        return new


def _carried(node: Node, inputs: int) -> dict[int, int]:
    """Which of its body's inputs each of the body's outputs becomes in the next pass."""
    if node.op == "Loop":
        return {at - 1: at for at in range(2, inputs)}
    return {at: at for at in range(inputs - node.attrs.get("num_scan_inputs", inputs))}
