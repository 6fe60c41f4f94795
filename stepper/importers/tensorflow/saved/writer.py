"""Writes a part of a TensorFlow graph."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from msgspec.structs import replace

from stepper.errors import StepperError
from stepper.graph import Node, Role, Value
from stepper.importers.tensorflow import kernels, kinds, wrapping
from stepper.importers.tensorflow.kinds import TfNode
from stepper.importers.tensorflow.saved.reader import SavedBackend
from stepper.importers.tensorflow.saved.records import KernelRecord, is_known
from stepper.saving.folder import write_json
from stepper.saving.graph_file import GRAPH, GraphWriter
from stepper.saving.kernels import ResultLog
from stepper.saving.saver import STORED, Snapshot
from stepper.values.archives import save_archive
from stepper.values.arrays import is_opaque
from stepper.values.checksums import digest


def write(snapshot: Snapshot, folder: Path) -> Sequence[Node]:
    """As `Saver.write`."""
    starts = {s.name: v for s, v in snapshot.states.items()} | {
        t.name: v for t, v in snapshot.feeds.items()
    }
    for name, value in starts.items():
        if is_opaque(value):
            raise StepperError(f"{name} cannot be saved: only TensorFlow can look into it.")
    writer = _Writer(snapshot)
    write_json(folder / GRAPH, GraphWriter(snapshot, writer.record, lambda tensor: None).file())
    if writer.values:
        save_archive(folder / STORED, writer.values.items())
    return writer.stored


class _Writer:
    def __init__(self, snapshot: Snapshot) -> None:
        self.values: dict[str, Value] = {}
        self.stored: list[Node] = []
        self._snapshot = snapshot
        self._cases = ResultLog(snapshot, [*filter(_cannot_travel, snapshot.all_nodes)]).cases

    def record(self, node: Node) -> KernelRecord:
        """A node's record. Any values that it needs are kept."""
        if isinstance(backend := self._snapshot.backend, SavedBackend):
            record = backend.records[node]
            if record.entry and record.kind == "constant" and node.compute:
                record = replace(record, entry=self._keep(_without_handles(node.compute())))
            elif record.entry:
                record = replace(record, entry=self._keep(backend.stored[record.entry]))
        else:
            record = self._wrapped(node, node.compute or node.rule)
        if record.kind in ("stored", "effect") and node.outputs:
            self.stored.append(node)
        return record

    def _keep(self, value: Value) -> str:
        self.values[entry := str(len(self.values))] = value
        return entry

    def _wrapped(self, node: Node, kernel: Any) -> KernelRecord:
        if node in self._cases:
            cases = [[*map(_without_handles, case)] for case in self._cases[node]]
            return KernelRecord("stored", entry=self._keep(cases))
        if node.role is Role.EFFECT:
            # Constants tell no firing from another, and one that names a file has been reworded.
            is_fixed = all(tensor.node.role is Role.CONSTANT for tensor in node.inputs)
            once = is_fixed or kinds.is_fired_once(node)
            passes = [
                [
                    [(digest(()) if once else key).hex(), _without_handles(results)]
                    for key, results in fired.items()
                ]
                for fired in self._snapshot.effects.firings(node)
            ]
            return KernelRecord("effect", entry=self._keep(passes), fires_once=once)
        if isinstance(kernel, wrapping.Reading):
            inner, sources = self._wrapped(node, kernel.kernel), {**kernel.sources}
            return replace(
                inner, sources=sources, count=kernel.count, takes_unset=kernel.takes_unset
            )
        if isinstance(kernel, wrapping.Naming):
            inner = self._wrapped(node, kernel.function)
            return replace(inner, handles={**kernel.variables}, count=kernel.count)
        return self._bare(node, kernel)

    def _bare(self, node: Node, kernel: Any) -> KernelRecord:
        if not isinstance(node, TfNode):
            return KernelRecord("composite")
        if node.rule is not None:
            return KernelRecord("frame")
        if kernel in (wrapping.forward, wrapping.is_initialized):
            return KernelRecord(kernel.__name__)
        if node.role is Role.CONSTANT:
            return KernelRecord("constant", entry=self._keep(_without_handles(kernel())))
        if _only_names_a_resource(node):
            return KernelRecord("handle")
        definition, inputs = kernels.definition_of(node.definition)
        variables = {place: dtype.as_datatype_enum for place, dtype in node.variable_types.items()}
        types = tuple(dtype.as_datatype_enum for dtype in inputs)
        return KernelRecord("op", self._reworded(definition), types, variables)

    def _reworded(self, definition: bytes) -> bytes:
        """A `NodeDef` in which the text of a print or a check is fit to be saved."""
        node_def = tf.compat.v1.NodeDef.FromString(definition)
        for name in {"message", "template"}.intersection(node_def.attr):
            node_def.attr[name].s = self._snapshot.text_filter.within(node_def.attr[name].s)
        return bytes(node_def.SerializeToString(deterministic=True))


def _only_names_a_resource(node: TfNode) -> bool:
    return kinds.makes_handle(node.definition) and not node.states


def _cannot_travel(node: Node) -> bool:
    if not isinstance(node, TfNode) or node.role is not Role.OP or node.definition is None:
        return False
    kernel = node.compute
    while isinstance(kernel, wrapping.Reading | wrapping.Naming):
        kernel = kernel.kernel if isinstance(kernel, wrapping.Reading) else kernel.function
    is_an_op = kernel not in (None, wrapping.forward, wrapping.is_initialized)
    return is_an_op and not (_only_names_a_resource(node) or is_known(node.definition))


def _without_handles(values: Sequence[Value]) -> list[Value]:
    return [None if is_opaque(value) else value for value in values]
