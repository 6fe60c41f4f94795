"""Saves a native call as `graph.json` and `stored.npz`, and opens it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stepper.build.nodes import binder
from stepper.build.scopes import graph_elements
from stepper.build.tensor import Operation, Tensor
from stepper.engine.traits import traits_of
from stepper.errors import StepperError
from stepper.graph import Kernel, Node, Role
from stepper.kernels.arrays import IDENTITY, Span
from stepper.kernels.op import OPS, Op
from stepper.kernels.state import READ
from stepper.kernels.text import PRINT
from stepper.saving.folder import Folder, Record, write_json
from stepper.saving.graph_file import GRAPH, GraphFile, GraphReader, GraphWriter
from stepper.saving.literals import from_literal, refuse, to_literal
from stepper.saving.saver import STORED, OpenedFolder, ReplayBackend, Snapshot, StartValues
from stepper.values.archives import save_archive
from stepper.values.arrays import read_only
from stepper.values.dtypes import DType, kind_of

GRAPH_FILE = GRAPH
HAS_WEIGHTS = False


class KernelRecord(Record):
    """The attributes of a node's op. A constant's value is in `stored.npz`."""

    fixed: dict[str, Any]
    #: Those that hold tensors, each of which is `{"input": null}`.
    computed: dict[str, Any]


@dataclass(eq=False, repr=False, slots=True)
class _SavedNode(Node):
    bind: Callable[[DType], Kernel] | None = None

    def wide_kernel(self) -> Kernel | None:
        is_float = self.outputs and self.outputs[0].dtype and kind_of(self.outputs[0].dtype) == "f"
        return self.bind(np.dtype(np.float64)) if self.bind and is_float else self.compute


class SavedBackend(ReplayBackend):
    """A call that was opened from a folder."""

    #: For each node, what it was opened from.
    records: dict[Node, KernelRecord]


def _op_of(node: Node) -> Op | None:
    # As in TensorFlow, a variable's read is an Identity too.
    if node.op == READ.type:
        return READ if node.reads else IDENTITY
    return OPS.get(node.op)


def write(snapshot: Snapshot, folder: Path) -> Sequence[Node]:
    """As `Saver.write`."""

    def record(node: Node) -> KernelRecord:
        if isinstance(snapshot.backend, SavedBackend):
            return snapshot.backend.records[node]
        if not isinstance(node, Operation) or node.definition is not _op_of(node):
            raise StepperError(f"{node.name} cannot be saved: {node.op} is not an op of stepper's.")
        fixed = {} if node.definition is None else _printing_nowhere_else(node, node.attrs)
        fixed = snapshot.text_filter.within(fixed) if traits_of(node).hands_over else fixed
        return KernelRecord(_literals(fixed), _literals(node.computed_attrs))

    write_json(folder / GRAPH, GraphWriter(snapshot, record, lambda tensor: None).file())
    constants = (node for node in snapshot.nodes if node.role is Role.CONSTANT)
    if values := [(node.name, node.compute()[0]) for node in constants if node.compute]:
        save_archive(folder / STORED, values)
    return ()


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


def read(folder: Folder, start: StartValues) -> OpenedFolder:
    """As `Saver.read`."""
    graphs = GraphReader(folder.json(GRAPH, GraphFile[KernelRecord, None]), _SavedNode)
    backend, stored = SavedBackend(graphs.graph), folder.arrays(STORED)
    backend.records = graphs.kernels
    backend.begin_with(start, graphs.states)
    for node, record in graphs.kernels.items():
        assert isinstance(node, _SavedNode)
        if node.role is Role.CONSTANT:
            node.attrs = {"value": read_only(stored[node.name])}
            node.compute = _giving(node.attrs["value"])
        elif node.op == "NoOp":
            node.compute = _giving()
        else:
            _give_kernel(node, record)
    return OpenedFolder(backend)


def _giving(*results: Any) -> Kernel:
    return lambda: results


def _give_kernel(node: _SavedNode, record: KernelRecord) -> None:
    if (op := _op_of(node)) is None:
        raise StepperError(f"its op {node.op!r:.80} is not one of this stepper's")
    node.attrs = _printing_nowhere_else(node, _attributes(node, record.fixed))
    computed = _attributes(node, record.computed)
    own_inputs = len(node.inputs) - len([*graph_elements(computed.values())])
    node.bind = binder(op, node.attrs, computed, own_inputs)
    dtype: Any = node.outputs[0].dtype if node.outputs else op.gives
    node.compute = node.bind(dtype)
