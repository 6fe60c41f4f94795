"""Reads, extends, registers and runs a `FunctionDef`, in which a tensor is only a string."""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from stepper.closure import reach
from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.private import context

NodeDef: TypeAlias = Any
#: An argument's name, or `node:output:index`.
Ref: TypeAlias = str

_SUFFIX = "_stepper_"
_numbers = itertools.count()


class FunctionEditor:
    """A function. What it tells of nodes and tensors is so of those that it began with."""

    def __init__(self, proto: Any = None) -> None:
        self.proto = private.function_pb2.FunctionDef() if proto is None else proto
        arguments = self.proto.signature.input_arg
        self.arguments: list[Ref] = [argument.name for argument in arguments]
        self.results: list[Ref] = [self.proto.ret[r.name] for r in self.proto.signature.output_arg]
        self.dtypes: dict[Ref, Any] = {a.name: tf.as_dtype(a.type) for a in arguments}
        by_name = {node.name: node for node in self.proto.node_def}
        needed = reach(
            map(_node_name, [*self.results, *self.proto.control_ret.values()]),
            lambda name: map(_node_name, by_name[name].input if name in by_name else ()),
        )
        #: The nodes that TensorFlow does not prune, in the order that they were made.
        self.nodes: dict[str, NodeDef] = {n: node for n, node in by_name.items() if n in needed}
        self.outputs: dict[str, list[Ref]] = {}
        #: The nodes that take each tensor, and in which place.
        self.consumers: dict[Ref, list[tuple[NodeDef, int]]] = {}
        for node in self.nodes.values():
            self._note_outputs(node)
            for place, ref in enumerate(inputs_of(node)):
                self.consumers.setdefault(ref, []).append((node, place))

    @classmethod
    def of(cls, name: str) -> FunctionEditor:
        """An editor of a new copy of the function that TensorFlow knows by this name."""
        return cls(context.context().get_function_def(name))

    def ref_of(self, tensor: Any) -> Ref:
        """A tensor of the graph that the function was traced in."""
        return self.outputs[tensor.op.name][int(tensor.value_index)]

    def _note_outputs(self, node: NodeDef) -> list[Ref]:
        refs = self.outputs[node.name] = []
        for output in op_def(node).output_arg:
            if output.type_list_attr:
                types = list(node.attr[output.type_list_attr].list.type)
            else:
                count = node.attr[output.number_attr].i if output.number_attr else 1
                types = [output.type or _type_attribute(node, output.type_attr)] * count
            for index, dtype in enumerate(types):
                refs.append(f"{node.name}:{output.name}:{index}")
                self.dtypes[refs[-1]] = tf.as_dtype(dtype)
        return refs

    def producer(self, ref: Ref) -> NodeDef | None:
        """The node that gives a tensor, unless it is an argument."""
        return self.nodes.get(_node_name(ref))

    def is_float(self, ref: Ref) -> bool:
        """Whether a tensor can hold a NaN."""
        return bool(self.dtypes[ref].is_floating or self.dtypes[ref].is_complex)

    def add(self, op: str, inputs: Sequence[Ref] = (), **attrs: Any) -> list[Ref]:
        """Add a node, and return its outputs. An input `^name` is a node to wait for."""
        name = f"stepper_{len(self.proto.node_def)}"
        node = self.proto.node_def.add(name=name, op=op, input=inputs)
        kinds = {attr.name: attr.type for attr in op_def(node).attr}
        for key, value in attrs.items():
            node.attr[key].CopyFrom(private.attribute_value(value, kinds[key], key))
        return self._note_outputs(node)

    def waiting_for_last(self) -> str:
        """The input by which a node waits for the one that was added last."""
        return f"^{self.proto.node_def[-1].name}"

    def apply(self, op: str, *inputs: Ref, **attrs: Any) -> Ref:
        """The one output of a new node whose type `T` is that of its first input."""
        return self.add(op, inputs, T=self.dtypes[inputs[0]], **attrs)[0]

    def constant(self, value: Any, *waits_for: str) -> Ref:
        """A new constant."""
        tensor = tf.make_tensor_proto(value)
        return self.add("Const", waits_for, value=tensor, dtype=tf.as_dtype(tensor.dtype))[0]

    def add_argument(self, dtype: Any) -> Ref:
        """Have the function take one more tensor, after all the others."""
        arguments = self.proto.signature.input_arg
        name = f"stepper_in_{len(arguments)}"
        arguments.add(name=name, type=dtype.as_datatype_enum)
        self.dtypes[name] = dtype
        if "_input_shapes" in self.proto.attr:
            self.proto.attr["_input_shapes"].list.shape.add()
        return name

    def add_result(self, ref: Ref, *waits_for: str) -> None:
        """Have the function return one more tensor, after all the others."""
        results = self.proto.signature.output_arg
        name = f"stepper_out_{len(results)}"
        results.add(name=name, type=self.dtypes[ref].as_datatype_enum)
        self.proto.ret[name] = self.apply("Identity", ref, *waits_for)

    def drop_result(self) -> None:
        """Have the function return all but its last result."""
        del self.proto.ret[self.proto.signature.output_arg.pop().name]

    def add_output(self, node: NodeDef, dtype: Any) -> Ref:
        """One more output of a call, branch or loop whose functions return one more result."""
        node.attr[op_def(node).output_arg[0].type_list_attr].list.type.append(
            dtype.as_datatype_enum
        )
        for name in ("output_shapes", "_output_shapes"):
            if name in node.attr and node.attr[name].list.shape:
                node.attr[name].list.shape.add(unknown_rank=dtype != tf.bool)
        node.ClearField("experimental_type")
        return self._note_outputs(node)[-1]

    def reroute(self, ref: Ref, instead: Ref) -> None:
        """Give all that took one tensor another."""
        for node, place in self.consumers.get(ref, ()):
            if node.input[place : place + 1] == [ref]:
                node.input[place] = instead
        for name in [name for name, result in self.proto.ret.items() if result == ref]:
            self.proto.ret[name] = instead


def op_def(node: NodeDef) -> Any:
    """The definition of a node's op, which in an old file may be a function."""
    found = private.op_def_registry.get(node.op)
    return context.context().get_function_def(node.op).signature if found is None else found


def inputs_of(node: NodeDef) -> list[Ref]:
    """The tensors that a node takes, without the nodes that it only waits for."""
    return [ref for ref in node.input if not ref.startswith("^")]


def waiting_for(ref: Ref) -> str:
    """The input by which a node waits for a tensor's node."""
    return f"^{_node_name(ref)}"


def _node_name(ref: str) -> str:
    return ref.removeprefix("^").partition(":")[0]


def _type_attribute(node: NodeDef, name: str) -> int:
    default = next(attr.default_value for attr in op_def(node).attr if attr.name == name)
    return int(node.attr.get(name, default).type)


class RegisteredFunctions:
    """Functions that TensorFlow knows for as long as this object lives."""

    def __init__(self) -> None:
        self._names: list[str] = []
        weakref.finalize(self, _forget, self._names).atexit = False

    def add(self, function: FunctionEditor) -> str:
        """Register a function, and return the new name that it has."""
        signature = function.proto.signature
        signature.name += f"{_SUFFIX}{next(_numbers)}"
        context.context().add_function_def(function.proto)
        self._names.append(signature.name)
        return self._names[-1]


def _forget(names: Sequence[str]) -> None:
    for name in names:
        context.context().remove_function(name)


def with_original_names(message: str) -> str:
    """An error's message as the function itself would have given it."""
    return re.sub(rf"{_SUFFIX}\d+", "", message)


_call_function = context.Context.call_function


def run(name: bytes, inputs: Sequence[Any], count: int) -> list[Any]:
    """The `count` results of a function, from a call that is not taken for the program's."""
    return _call_function(context.context(), name, list(inputs), count) or []
