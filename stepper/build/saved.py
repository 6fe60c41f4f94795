"""Saves a native call as `graph.json` and `stored.npz`, and opens it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stepper.build.nodes import binder
from stepper.build.scopes import graph_elements
from stepper.build.tensor import Operation, Tensor
from stepper.engine.traits import traits_of
from stepper.errors import StepperError
from stepper.graph import Kernel, Node, Role, Value
from stepper.kernels.arrays import IDENTITY, Span
from stepper.kernels.op import OPS, Op
from stepper.kernels.state import READ
from stepper.kernels.text import PRINT
from stepper.saving.codec import KernelRecord, OpCodec
from stepper.saving.folder import GRAPH, Folder
from stepper.saving.graph_file import GraphFile, GraphReader
from stepper.saving.kernels import returning
from stepper.saving.literals import from_literal, refuse, to_literal
from stepper.saving.saver import OpenedFolder, ReplayBackend, Snapshot, StartValues
from stepper.values.arrays import read_only
from stepper.values.dtypes import DType, kind_of

GRAPH_FILE = GRAPH
HAS_WEIGHTS = False


class NativeRecord(KernelRecord):
    """The attributes of a node's op."""

    kind: Literal["op", "constant"] = "op"
    fixed: dict[str, Any] = {}  # noqa: RUF012
    #: The attributes that hold tensors, each of which is `{"input": null}`.
    computed: dict[str, Any] = {}  # noqa: RUF012


@dataclass(eq=False, repr=False, slots=True)
class _SavedNode(Node):
    computed_attrs: Mapping[str, Any] = field(default_factory=dict)
    bind: Callable[[DType], Kernel] | None = None

    def wide_kernel(self) -> Kernel | None:
        is_float = self.outputs and self.outputs[0].dtype and kind_of(self.outputs[0].dtype) == "f"
        return self.bind(np.dtype(np.float64)) if self.bind and is_float else self.compute


def write(snapshot: Snapshot, folder: Path) -> Sequence[Node]:
    """Write a native graph. See `Saver.write`."""
    return _NativeCodec().write(snapshot, folder)


def read(folder: Folder, start: StartValues) -> OpenedFolder:
    """Open a native graph. See `Saver.read`."""
    graphs = GraphReader(folder.json(GRAPH, GraphFile[NativeRecord, None]), _SavedNode)
    backend = ReplayBackend(graphs.graph)
    backend.begin_with(start, graphs.states)
    _NativeCodec().read(folder, graphs.kernels)
    for node in graphs.kernels:
        if node.role is Role.CONSTANT and node.compute:
            node.attrs = {"value": node.compute()[0]}
    return OpenedFolder(backend)


class _NativeCodec(OpCodec[NativeRecord]):
    record_type = NativeRecord

    def encode(self, node: Node, snapshot: Snapshot) -> NativeRecord:
        is_builtin = isinstance(node, Operation) and node.definition is _op_of(node)
        if not (is_builtin or isinstance(node, _SavedNode)):
            raise StepperError(f"{node.name} cannot be saved: {node.op} is not an op of stepper's.")
        assert isinstance(node, Operation | _SavedNode)
        fixed = {} if _op_of(node) is None else _printing_nowhere_else(node, node.attrs)
        fixed = snapshot.text_filter.apply(fixed) if traits_of(node).hands_over else fixed
        return NativeRecord(fixed=_literals(fixed), computed=_literals(node.computed_attrs))

    def decode(self, node: Node, record: NativeRecord) -> None:
        assert isinstance(node, _SavedNode)
        if node.op == "NoOp":
            node.compute = returning()
            return
        if (op := _op_of(node)) is None:
            raise StepperError(f"its op {node.op!r:.80} is not one of this stepper's")
        node.attrs = _printing_nowhere_else(node, _attributes(node, record.fixed))
        node.computed_attrs = computed = _attributes(node, record.computed)
        own_inputs = len(node.inputs) - len([*graph_elements(computed.values())])
        node.bind = binder(op, node.attrs, computed, own_inputs)
        dtype: Any = node.outputs[0].dtype if node.outputs else op.gives
        node.compute = node.bind(dtype)

    def from_stored(self, node: Node, results: list[Value]) -> list[Value]:
        return [*map(read_only, results)]


def _op_of(node: Node) -> Op | None:
    # As in TensorFlow, a variable's read is an Identity too.
    if node.op == READ.type:
        return READ if node.reads else IDENTITY
    return OPS.get(node.op)


def _literals(attrs: Mapping[str, Any]) -> dict[str, Any]:
    def other(value: Any) -> Any:
        if isinstance(value, Span):
            return {"span": to_literal([*value], other)}
        return {"input": None} if isinstance(value, Tensor) else refuse(value)

    return {name: to_literal(value, other) for name, value in attrs.items()}


def _attributes(node: Node, literals: Mapping[str, Any]) -> dict[str, Any]:
    others: dict[str, Callable[[Any], Any]] = {
        "input": lambda nothing: Tensor("", node),
        "span": lambda bounds: Span(*from_literal(bounds, others)),
    }
    return {name: from_literal(value, others) for name, value in literals.items()}


def _printing_nowhere_else(node: Node, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
    """A print may have named a file or a function, and a saved call reaches neither."""
    is_elsewhere = node.op == PRINT.type and attrs["output_stream"] != "stdout"
    return {**attrs, "output_stream": "stderr"} if is_elsewhere else attrs
