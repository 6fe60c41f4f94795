"""Works out which module each node of an ONNX graph came from, as a path like torch's own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import takewhile

from onnx import NodeProto

from stepper.graph import Graph, Node, Role


def assign_modules(graph: Graph, protos: Mapping[Node, NodeProto]) -> None:
    """Set `module` from the exporter's notes, or else from names, or else from neighbours."""
    nodes = [node for node in graph.nodes.values() if node.role is not Role.PLACEHOLDER]
    stated = {node: _stated(node, protos[node]) for node in nodes if node in protos}
    placed = {node: path for node, path in stated.items() if path is not None}
    tops = {path.partition(".")[0] for path in placed.values() if path}
    for weight in (node for node in nodes if node not in protos):
        path = _owner(weight.outputs[0].name) if weight.outputs else ""
        # A tool may put a prefix on the weights alone. Then the nodes that use them know better.
        if path and (not tops or path.partition(".")[0] in tops):
            placed[weight] = path

    # What only prepares a weight, and a weight with a made-up name, go with the nodes that use it.
    fixed: dict[Node, None] = {}
    for node in nodes:
        if all(tensor.node in fixed for tensor in node.inputs):
            fixed[node] = None
    for node in nodes:
        # A fused op, or one from an exporter that only numbers its nodes, goes with its weights.
        if node not in placed and node not in fixed:
            owners = [placed[t.node] for t in node.inputs if t.node in fixed and t.node in placed]
            placed[node] = _shared(owners)
    # A quantiser is named after the value that it takes, but is part of the layer that it feeds.
    quantisers = [node for node in nodes if node.op == "DynamicQuantizeLinear"]
    for node in (*quantisers, *reversed(fixed)):
        if node not in placed or node not in fixed:
            users = (user for tensor in node.outputs for user in tensor.consumers)
            placed[node] = _shared([placed[user] for user in users if user in placed])
    for node, path in placed.items():
        node.module = path


def _stated(node: Node, proto: NodeProto) -> str | None:
    """A node's module by the exporter's metadata or the slashes in its name, if either says."""
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # The modules from the outside in, each by its whole path, and last the op.
            return str(["", *re.findall(r"'([^']*)'", entry.value)[:-1]][-1])
    names = (proto.name, *(tensor.name for tensor in node.outputs))
    return next((_scope_of(name) for name in names if "/" in name), None)


def _scope_of(name: str) -> str:
    """`/encoder/layer.2/output/Add` gives `encoder.layer.2.output`."""
    # A node made of several has all their names, with semicolons between them.
    scopes = [*filter(None, name.partition(";")[0].split("/")[:-1])]
    # PyTorch names a container again in each of its items: `/layer1/layer1.0/conv1/Conv`.
    return ".".join(
        scope.removeprefix(f"{outer}.") if scope.rpartition(".")[2].isdecimal() else scope
        for outer, scope in zip(["", *scopes], scopes, strict=False)
    )


def _owner(weight: str) -> str:
    """`fc1.weight` gives `fc1`. A made-up name, such as `onnx::MatMul_862`, gives nothing."""
    path, _, own = weight.rpartition(".")
    return path if own.isidentifier() and "/" not in path else ""


def _shared(paths: list[str]) -> str:
    """The innermost module that holds all of these."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(parts[0] for parts in takewhile(lambda parts: len({*parts}) == 1, levels))
