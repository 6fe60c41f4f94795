"""A local function as the plain graph that one call of it runs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The bodies among a node's attributes."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def instantiate(function: FunctionProto, caller: NodeProto) -> GraphProto:
    """The function with the call's attributes filled in, and its omitted inputs left empty."""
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
