"""Saves an ONNX call as `model.onnx`, which onnxruntime runs as it is, and opens it again."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from stepper.graph import Node
from stepper.importers.onnx.backend import OnnxBackend
from stepper.importers.onnx.files import Weights, read_model
from stepper.importers.onnx.runtime import Provider, Runtime
from stepper.importers.onnx.writer import write_model
from stepper.saving.folder import STORED, Folder, Record, write_json
from stepper.saving.kernels import (
    CROSS_DEVICE_TOLERANCE,
    TOLERANCE,
    OpCall,
    ResultLog,
    StoredResults,
)
from stepper.saving.literals import from_literal, to_literal
from stepper.saving.saver import OpenedFolder, ReplayBackend, Snapshot, StartValues, TextFilter
from stepper.sources import SavedLine, SourceLine
from stepper.values.archives import save_archive

GRAPH_FILE = "model.onnx"
HAS_WEIGHTS = True
_RUNTIME = "runtime.json"
_OWN_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training", "com.microsoft")
_SCOPES, _STACK = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"
_STACK_ENTRY = re.compile(r'File "(.*)", line (\d{1,6}), in (.*)\n?(?: {4}(.*))?')


class RuntimeRecord(Record):
    """`runtime.json`: what the model file cannot say of a call. An empty one is not written."""

    #: The execution providers that were tried before the CPU.
    providers: tuple[str, ...] = ()
    #: The earlier draws of each random node that had made any.
    draws: dict[str, Any] = {}  # noqa: RUF012


class SavedOnnxBackend(OnnxBackend, ReplayBackend):
    """An ONNX call that was opened from a folder."""


def write(snapshot: Snapshot, folder: Path) -> Sequence[Node]:
    """Write an ONNX model, and the results of its custom ops. See `Saver.write`."""
    assert isinstance(snapshot.backend, OnnxBackend)
    reader = snapshot.backend.reader
    write_model(reader, snapshot, folder / GRAPH_FILE)
    model = onnx.load_model(folder / GRAPH_FILE, load_external_data=False)
    _strip_metadata(model, snapshot.text_filter)
    (folder / GRAPH_FILE).write_bytes(model.SerializeToString())
    draws = {state.name: to_literal(value) for state, value in snapshot.states.items() if value}
    if (record := RuntimeRecord(reader.runtime.accelerators, draws)) != RuntimeRecord():
        write_json(folder / _RUNTIME, record)
    custom = [node for node in snapshot.all_nodes if _is_custom(node, reader.protos.get(node))]
    calls = {node: found for node, found in ResultLog(snapshot, custom).calls.items() if found}
    by_op: dict[str, list[OpCall]] = {}
    for node, found in calls.items():
        by_op.setdefault(_op_key(reader.protos[node]), []).extend(found)
    if by_op:
        save_archive(folder / STORED, by_op.items())
    return [*calls]


def read(
    folder: Folder,
    start: StartValues,
    *,
    providers: Sequence[Provider] = (),
    custom_ops: Sequence[str | Path] = (),
) -> OpenedFolder:
    """Open an ONNX model. See `Saver.read`.

    If `custom_ops` names their libraries, custom ops really run, in place of their stored results.
    """
    path, runtime = folder.file(GRAPH_FILE), Runtime(providers, custom_ops)
    model, apart = read_model(path)
    backend = SavedOnnxBackend(model, Weights(path, apart), runtime)
    graph, protos = backend.graph, backend.reader.protos
    record = folder.json(_RUNTIME, RuntimeRecord) if folder.has(_RUNTIME) else RuntimeRecord()
    is_moved = record.providers != runtime.accelerators
    stored = {} if custom_ops else folder.arrays(STORED)
    nodes = graph.all_nodes()
    for node in nodes:
        node.trace = [SavedLine(*line) for line in node.trace]
        if _is_custom(node, protos.get(node)) and (key := _op_key(protos[node])) in stored:
            calls = [OpCall(*call) for call in stored[key]]
            node.compute = StoredResults(
                calls, backend.to_numpy, CROSS_DEVICE_TOLERANCE if is_moved else TOLERANCE
            )
    backend.begin_with(start, {})
    backend.starts = {s: from_literal(record.draws.get(s.name)) for n in nodes for s in n.states}
    then, now = (", ".join(each) or "the CPU" for each in (record.providers, runtime.accelerators))
    note = f"It was saved on {then}, and runs here on {now}, which rounds differently."
    return OpenedFolder(backend, [note] if is_moved else [])


def _strip_metadata(message: Any, text_filter: TextFilter) -> None:
    """Remove the paths and source that exporters leave, but for each node's module and lines."""
    # By the descriptor, since to list a message's own fields would copy its weights.
    for field in message.DESCRIPTOR.fields:
        if field.name == "doc_string":
            message.ClearField(field.name)
        elif field.name == "metadata_props":
            notes = {entry.key: entry.value for entry in message.metadata_props}
            message.ClearField(field.name)
            if _SCOPES in notes:
                message.metadata_props.add(key=_SCOPES, value=notes[_SCOPES])
            if _STACK in notes:
                message.metadata_props.add(
                    key=_STACK, value=_filtered_stack(notes[_STACK], text_filter)
                )
        elif field.message_type is not None:
            inner = getattr(message, field.name)
            if hasattr(inner, "DESCRIPTOR"):
                inner = [inner] if message.HasField(field.name) else []
            for each in inner:
                _strip_metadata(each, text_filter)
    if isinstance(message, onnx.GraphProto):
        message.name = text_filter.apply(message.name)


def _filtered_stack(stack: str, text_filter: TextFilter) -> str:
    found = _STACK_ENTRY.findall(stack)
    lines = (text_filter.line(SourceLine(file, int(line), *rest)) for file, line, *rest in found)
    return "\n".join(
        f'File "{line.file}", line {line.line}, in {line.function}\n    {line.code}'
        for line in lines
    )


def _is_custom(node: Node, proto: onnx.NodeProto | None) -> bool:
    return proto is not None and node.compute is not None and proto.domain not in _OWN_DOMAINS


def _op_key(proto: onnx.NodeProto) -> str:
    """A custom op's entry in `stored.npz`, shared by all nodes with its type and attributes."""
    alone = onnx.NodeProto(attribute=proto.attribute, output=[str(bool(n)) for n in proto.output])
    digest = hashlib.sha256(alone.SerializeToString(deterministic=True)).hexdigest()
    return f"{proto.domain}.{proto.op_type} {digest[:16]}"
