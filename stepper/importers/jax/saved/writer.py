"""Writes a part of a JAX graph."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stepper.errors import StepperError
from stepper.graph import Node, Role, Value
from stepper.importers.jax import values
from stepper.importers.jax.kernels import EquationKernel
from stepper.importers.jax.saved.records import KernelRecord, record_of
from stepper.saving.folder import GRAPH, STORED, write_json
from stepper.saving.graph_file import GraphWriter
from stepper.saving.kernels import ResultLog, StoredResults
from stepper.saving.literals import NotALiteralError
from stepper.saving.saver import Snapshot
from stepper.values.archives import save_archive
from stepper.values.arrays import map_nested


def write(snapshot: Snapshot, folder: Path) -> Sequence[Node]:
    """As `Saver.write`."""
    records = {node: _record(node) for node in snapshot.all_nodes if node.compute or node.rule}
    stored = [node for node, record in records.items() if record.kind == "stored"]
    fresh = [node for node in stored if not isinstance(node.compute, StoredResults)]
    cases = ResultLog(snapshot, fresh).cases
    kept: dict[str, Value] = {}

    def record(node: Node) -> KernelRecord:
        found = records[node]
        if found.kind in ("constant", "stored"):
            assert node.compute is not None
            known = (
                node.compute.cases if isinstance(node.compute, StoredResults) else cases.get(node)
            )
            held = node.compute()[0] if known is None else [[[*a], [*b]] for a, b in known]
            found.entry = str(len(kept))
            kept[found.entry] = map_nested(values.to_numpy, held)
        return found

    write_json(folder / GRAPH, GraphWriter(snapshot, record, values.generator_of).file())
    if kept:
        save_archive(folder / STORED, kept.items())
    return stored


def _record(node: Node) -> KernelRecord:
    if node.rule is not None:
        return KernelRecord("frame")
    if node.role is Role.EFFECT and node.outputs:
        raise StepperError(f"{node.name} cannot be saved: it calls into the program.")
    if node.role is not Role.OP:
        return KernelRecord("print" if node.role is Role.EFFECT else "constant")
    if node.word == "identity":
        return KernelRecord("identity")
    with suppress(NotALiteralError):
        if isinstance(node.compute, EquationKernel):
            return record_of(node.compute.equation)
    return KernelRecord("stored")
