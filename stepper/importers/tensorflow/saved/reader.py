"""Opens a saved TensorFlow call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stepper.errors import UnimplementedError
from stepper.graph import Kernel, Node, Value
from stepper.importers.tensorflow import kernels, private, wrapping
from stepper.importers.tensorflow.functions import rule_for
from stepper.importers.tensorflow.kinds import Operation, TfNode
from stepper.importers.tensorflow.saved.records import KernelRecord, is_known
from stepper.importers.tensorflow.sessions import SparseValue, ragged_value
from stepper.importers.tensorflow.values import Opaque
from stepper.saving.folder import Folder
from stepper.saving.graph_file import GRAPH, GraphFile, GraphReader
from stepper.saving.kernels import OpCall, StoredResults, not_stored
from stepper.saving.saver import STORED, OpenedFolder, ReplayBackend, StartValues
from stepper.values.arrays import is_opaque
from stepper.values.checksums import digest

_COMPOSITES = {"SparseTensor": SparseValue, "RaggedTensor": ragged_value}
_NOT_SAVED = Opaque("a resource that was not saved")


class SavedBackend(ReplayBackend):
    """A call that was opened from a folder."""

    saved_as = "tensorflow"
    #: What each node was opened from, and the values that those records name.
    records: dict[Node, KernelRecord]
    stored: dict[str, Value]


def read(folder: Folder, start: StartValues) -> OpenedFolder:
    """As `Saver.read`."""
    file = folder.json(GRAPH, GraphFile[KernelRecord, None])
    for number, node in enumerate(node for graph in file.graphs for node in graph.nodes):
        # An effect may give something else in each pass, so it counts them.
        if node.kernel and node.kernel.kind == "effect" and node.outputs and not node.updates:
            node.updates = (f"passes of node {number}",)
    graphs = GraphReader(file, TfNode)
    backend = SavedBackend(graphs.graph)
    backend.records, backend.stored = graphs.kernels, folder.arrays(STORED)
    backend.begin_with(start, graphs.states)
    with tf.Graph().as_default():
        for each, record in graphs.kernels.items():
            assert isinstance(each, TfNode)
            _define(each, record, backend.stored)
    return OpenedFolder(backend)


def _define(node: TfNode, record: KernelRecord, stored: Mapping[str, Value]) -> None:
    if record.kind == "frame":
        node.rule = wrapping.Naming(rule_for(node.op, node.bodies), record.handles, record.count)
        return
    node.compute = _kernel(node, record, stored[record.entry] if record.entry else None)
    if record.handles:
        node.compute = wrapping.Naming(node.compute, record.handles)
    if record.sources:
        count = record.count or 0
        node.compute = wrapping.Reading(node.compute, count, record.sources, record.takes_unset)


def _kernel(node: TfNode, record: KernelRecord, stored: Value) -> Kernel:
    match record.kind:
        case "forward":
            return wrapping.forward
        case "is_initialized":
            return wrapping.is_initialized
        case "composite":
            return _giving_one(_COMPOSITES.get(node.op, lambda *parts: parts))
        case "handle" | "constant":
            results = _with_handles(stored or [None] * len(node.outputs))
            return lambda *values: results
        case "stored":
            cases = [OpCall(took, _with_handles(gave)) for took, gave in stored]
            return StoredResults(cases, lambda value: None if is_opaque(value) else value)
        case "effect":
            return _effect(stored, record.fires_once) if node.outputs else lambda *values: ()
    return _op_kernel(node, record)


def _giving_one(build: Any) -> Kernel:
    return lambda *values: (build(*values),)


def _with_handles(values: Sequence[Value]) -> list[Value]:
    return [_NOT_SAVED if value is None else value for value in values]


def _effect(stored: Sequence[Any], fires_once: bool) -> Kernel:
    passes = [{key.item(): _with_handles(results) for key, results in fired} for fired in stored]

    def compute(*values: Value) -> Sequence[Value]:
        *inputs, earlier = values
        done, key = int(earlier or 0), digest(() if fires_once else inputs).hex()
        if done >= len(passes) or key not in passes[done]:
            raise not_stored()
        return [*passes[done][key], np.int64(done + 1)]

    return compute


def _op_kernel(node: TfNode, record: KernelRecord) -> Kernel:
    op = _operation(record)
    if op is None:
        raise UnimplementedError(
            f"its op {node.op!r:.80} is not one of TensorFlow {tf.__version__} that only computes"
        )
    if record.variable_types:
        dtypes = {place: tf.as_dtype(number) for place, number in record.variable_types.items()}
        return kernels.resource_kernel(op, dtypes, updates=bool(node.updates))
    if any(map(private.is_reference, private.input_types(op))):
        return kernels.reference_kernel(op)
    run = kernels.eager_kernel(op)
    if not record.sources:
        node.in_float64 = lambda *values: kernels.eager_kernel(op, wide=True)(*values)

    def compute(*values: Value) -> Sequence[Value]:
        if any(value is _NOT_SAVED for value in values):
            raise UnimplementedError("it takes a resource or a variant, which is not saved.")
        return run(*values)

    return compute


def _operation(record: KernelRecord) -> Operation | None:
    """A record's op, on inputs of no importance in the default graph, if it is a known one."""
    definition = tf.compat.v1.NodeDef.FromString(record.definition)
    if not hasattr(tf.raw_ops, definition.op):
        return None
    types = [*map(tf.as_dtype, record.input_types)]
    inputs = [
        tf.raw_ops.VariableV2(shape=None, dtype=dtype.base_dtype)
        if private.is_reference(dtype)
        else tf.raw_ops.Placeholder(dtype=dtype)
        for dtype in types
    ]
    make = private.op_maker(tf.compat.v1.get_default_graph())
    op = make(definition.op, inputs, input_types=types, attrs=dict(definition.attr))
    return op if is_known(op) else None
