"""How If, Loop, Scan, SequenceMap and calls of local functions run their bodies.

Each has a rule: a generator that yields each pass through a body, and is sent its outputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto

from stepper.graph import Graph, Pass, Tensor, Value

Passes: TypeAlias = Generator[Pass, Sequence[Value], Sequence[Value]]
#: Makes a pass from the name of a body, the body's own inputs and the iteration.
Enter: TypeAlias = Callable[[str, Sequence[Value], int], Pass]
#: Takes an `Enter`, the bodies, the attributes, and the inputs with None for any left empty.
OnnxRule: TypeAlias = Callable[[Enter, Mapping[str, Graph], Mapping[str, Any], list[Value]], Passes]


def call(enter: Enter, bodies: Mapping[str, Graph], attrs: Any, inputs: list[Value]) -> Passes:
    """A call of a local function: one pass through its body."""
    return (yield enter("body", inputs, 0))


def branch(enter: Enter, bodies: Mapping[str, Graph], attrs: Any, inputs: list[Value]) -> Passes:
    """`If`: one pass through the branch that the condition picks."""
    return (yield enter("then_branch" if inputs[0].item() else "else_branch", (), 0))


def loop(enter: Enter, bodies: Mapping[str, Graph], attrs: Any, inputs: list[Value]) -> Passes:
    """`Loop`: passes until the count or the condition ends them."""
    limit, condition, *carried = inputs + [None] * (2 - len(inputs))
    body = bodies["body"]
    scanned = body.outputs[1 + len(carried) :]
    slices: list[list[Value]] = [[] for _ in scanned]
    go_on = _scalar(True if condition is None else condition.item(), bool, body.inputs[1])
    for iteration in itertools.count() if limit is None else range(limit.item()):
        # As in onnxruntime, the body's condition counts even if the node was given none.
        if not go_on.item():
            break
        counter = _scalar(iteration, np.int64, body.inputs[0])
        go_on, *results = yield enter("body", [counter, go_on, *carried], iteration)
        carried = results[: len(carried)]
        for collected, value in zip(slices, results[len(carried) :], strict=True):
            collected.append(value)
    return [*carried, *map(_stack, slices, scanned)]


def scan(enter: Enter, bodies: Mapping[str, Graph], attrs: Any, inputs: list[Value]) -> Passes:
    """`Scan`: a pass for each slice of the scanned inputs."""

    def setting(name: str, index: int) -> int:
        return int(attrs[name][index]) if name in attrs else 0

    carried, sequences = inputs[: -attrs["num_scan_inputs"]], inputs[-attrs["num_scan_inputs"] :]
    sequences = [
        np.moveaxis(x, setting("scan_input_axes", i), 0)[
            :: -1 if setting("scan_input_directions", i) else 1
        ]
        for i, x in enumerate(sequences)
    ]
    if len({len(x) for x in sequences}) > 1:
        raise ValueError(f"the scanned inputs differ in length: {[len(x) for x in sequences]}")
    scanned = bodies["body"].outputs[len(carried) :]
    slices: list[list[Value]] = [[] for _ in scanned]
    for iteration in range(len(sequences[0])):
        items = [x[iteration, ...].copy() for x in sequences]
        results = yield enter("body", [*carried, *items], iteration)
        carried = list(results[: len(carried)])
        for collected, value in zip(slices, results[len(carried) :], strict=True):
            collected.append(value)
    outputs = []
    for i, (collected, tensor) in enumerate(zip(slices, scanned, strict=True)):
        stacked = _stack(collected[:: -1 if setting("scan_output_directions", i) else 1], tensor)
        outputs.append(
            np.ascontiguousarray(np.moveaxis(stacked, 0, setting("scan_output_axes", i)))
        )
    return [*carried, *outputs]


def each(enter: Enter, bodies: Mapping[str, Graph], attrs: Any, inputs: list[Value]) -> Passes:
    """`SequenceMap`: a pass for each item."""
    sequences: list[list[Value]] = [[] for _ in bodies["body"].outputs]
    for iteration in range(len(inputs[0])):
        items = [x[iteration] if isinstance(x, list) else x for x in inputs]
        results = yield enter("body", items, iteration)
        for collected, value in zip(sequences, results, strict=True):
            collected.append(value)
    return sequences


def rule_for(op: str, opset: int) -> OnnxRule | None:
    """The rule of one of ONNX's own ops, or None if it runs as one node."""
    # Opset 8's Scan, with its batch axis, runs whole in onnxruntime.
    if op == "Scan" and opset < 9:
        return None
    return {"If": branch, "Loop": loop, "Scan": scan, "SequenceMap": each}.get(op)


def _scalar(value: Any, dtype: Any, formal: Tensor) -> Value:
    return np.full((1,) if formal.shape else (), value, dtype)


def _stack(slices: list[Value], tensor: Tensor) -> Value:
    if slices:
        return np.stack(slices)
    sizes = (size if isinstance(size, int) else 0 for size in tensor.shape or ())
    return np.empty((0, *sizes), tensor.dtype or np.float32)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The bodies among a node's attributes."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def instantiate(function: FunctionProto, caller: NodeProto) -> GraphProto:
    """A local function as the graph that one call runs, with that call's attributes filled in.

    The inputs that the call omits are left empty.
    """
    given = {name for name, actual in zip(function.input, caller.input, strict=False) if actual}
    graph = GraphProto(
        name=function.name,
        node=function.node,
        input=[ValueInfoProto(name=name) for name in function.input[: len(caller.input)]],
        output=[ValueInfoProto(name=name) for name in function.output],
        value_info=function.value_info,
    )
    attributes = {a.name: a for a in (*function.attribute_proto, *caller.attribute)}
    _fill(graph.node, attributes, set(function.input) - given)
    return graph


def _fill(
    nodes: Iterable[NodeProto], attributes: Mapping[str, AttributeProto], omitted: Container[str]
) -> None:
    for node in nodes:
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for body in subgraphs(node):
            _fill(body.node, attributes, omitted)
        for index, attribute in reversed(list(enumerate(node.attribute))):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in attributes:
                attribute.CopyFrom(attributes[reference])
                attribute.name = name
            elif reference:
                del node.attribute[index]
