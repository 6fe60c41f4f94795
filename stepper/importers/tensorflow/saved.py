"""Saves a TensorFlow call as `graph.json` and `stored.npz`, and opens it again."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from msgspec.structs import replace

from stepper.errors import StepperError, UnimplementedError
from stepper.graph import Kernel, Node, Role, Value
from stepper.importers.tensorflow import kernels, private, traits
from stepper.importers.tensorflow.functions import rule_for
from stepper.importers.tensorflow.sessions import SparseValue, ragged_value
from stepper.importers.tensorflow.traits import Operation, TfNode
from stepper.importers.tensorflow.values import Opaque
from stepper.saving.codec import KernelRecord, OpCodec
from stepper.saving.folder import GRAPH, Folder
from stepper.saving.graph_file import GraphFile, GraphReader, Index
from stepper.saving.kernels import not_stored, returning
from stepper.saving.saver import OpenedFolder, ReplayBackend, Snapshot, StartValues, TextFilter
from stepper.values.arrays import is_opaque
from stepper.values.checksums import digest

GRAPH_FILE = GRAPH
HAS_WEIGHTS = False

_ON_VARIABLES = re.compile(
    r"(Resource)?(Assign|Apply|SparseApply|Scatter|Gather|StridedSliceAssign|CountUpTo)\w*"
    r"|VariableShape|DisableCopyOnRead|Rng\w*Skip|Stateful\w*(Uniform|Normal|Binomial)\w*"
)
# Marked stateless, but they end the process, or reach a file that they are given the name of.
_NOT_JUST_COMPUTING = re.compile(r"Abort|GenerateVocabRemapping|(De|En)codeProto\w*|_.*|Debug.*")
_COMPOSITES = {"SparseTensor": SparseValue, "RaggedTensor": ragged_value}
_NOT_SAVED = Opaque("a resource that was not saved")


class TfRecord(KernelRecord):
    """What computes a TensorFlow node.

    An `op` runs, and a `frame` is a loop, branch or call. An `effect`, such as a random draw, has
    an entry in `stored.npz` with its results in each pass, by the digest of its inputs.
    """

    kind: Literal[
        "op",
        "frame",
        "forward",
        "is_initialized",
        "composite",
        "handle",
        "constant",
        "stored",
        "effect",
    ]
    #: An op's `NodeDef`, and the number of each input's `DataType`.
    definition: bytes = b""
    input_types: tuple[Index, ...] = ()
    #: For an op on resource variables, their `DataType`s by their places among its inputs.
    variable_types: dict[Index, Index] = {}  # noqa: RUF012
    #: For an effect, whether what it gives is the same whatever it takes.
    fires_once: bool = False
    #: The fields of a `HandleKernel` and of a `VariableKernel` around it.
    handles: dict[Index, str] = {}  # noqa: RUF012
    sources: dict[Index, tuple[Index, str]] = {}  # noqa: RUF012
    count: Index | None = None
    takes_unset: bool = False


class SavedTfBackend(ReplayBackend):
    """A TensorFlow call that was opened from a folder."""

    saved_as = "tensorflow"
    #: Each node's record, and the values that the records name, so that it can be saved again.
    records: dict[Node, TfRecord]
    stored: dict[str, Value]


def write(snapshot: Snapshot, folder: Path) -> Sequence[Node]:
    """Write a TensorFlow graph. See `Saver.write`."""
    states = ((state.name, value) for state, value in snapshot.states.items())
    feeds = ((tensor.name, value) for tensor, value in snapshot.feeds.items())
    for name, value in (*states, *feeds):
        if is_opaque(value):
            raise StepperError(f"{name} cannot be saved: only TensorFlow can look into it.")
    return _TfCodec().write(snapshot, folder)


def read(folder: Folder, start: StartValues) -> OpenedFolder:
    """Open a TensorFlow graph. See `Saver.read`."""
    file = folder.json(GRAPH, GraphFile[TfRecord, None])
    for number, node in enumerate(node for graph in file.graphs for node in graph.nodes):
        # An effect may give something else in each pass, so it counts them.
        if node.kernel and node.kernel.kind == "effect" and node.outputs and not node.updates:
            node.updates = (f"passes of node {number}",)
    graphs, codec = GraphReader(file, TfNode), _TfCodec()
    backend = SavedTfBackend(graphs.graph)
    backend.begin_with(start, graphs.states)
    with tf.Graph().as_default():
        codec.read(folder, graphs.kernels)
    backend.records, backend.stored = graphs.kernels, codec.stored
    return OpenedFolder(backend)


class _TfCodec(OpCodec[TfRecord]):
    record_type = TfRecord

    def to_stored(self, value: Value) -> Value:
        return None if is_opaque(value) else value

    def from_stored(self, node: Node, results: list[Value]) -> list[Value]:
        return [_NOT_SAVED if value is None else value for value in results]

    def can_encode(self, node: Node) -> bool:
        if not isinstance(node, TfNode) or node.definition is None:
            return True
        kernel = node.compute
        while isinstance(kernel, kernels.VariableKernel | kernels.HandleKernel):
            kernel = (
                kernel.kernel if isinstance(kernel, kernels.VariableKernel) else kernel.function
            )
        is_our_own = kernel in (kernels.forward, kernels.is_initialized)
        return is_our_own or _only_names_a_resource(node) or _only_computes(node.definition)

    def encode(self, node: Node, snapshot: Snapshot) -> TfRecord:
        if isinstance(backend := snapshot.backend, SavedTfBackend):
            record = backend.records[node]
            record = replace(
                record, entry=record.entry and self.store(backend.stored[record.entry])
            )
        elif node.role is Role.EFFECT:
            record = self._effect_record(node, snapshot)
        else:
            record = _record_of(node, node.compute or node.rule)
        return replace(record, definition=_filtered(record.definition, snapshot.text_filter))

    def _effect_record(self, node: Node, snapshot: Snapshot) -> TfRecord:
        # Constants tell no firing from another, and one that names a file has been redacted.
        is_fixed = all(tensor.node.role is Role.CONSTANT for tensor in node.inputs)
        once = is_fixed or traits.is_fired_once(node)
        passes = [
            [
                [(digest(()) if once else key).hex(), [*map(self.to_stored, results)]]
                for key, results in fired.items()
            ]
            for fired in snapshot.effects.firings(node)
        ]
        return TfRecord("effect", self.store(passes), fires_once=once)

    def decode(self, node: Node, record: TfRecord) -> None:
        assert isinstance(node, TfNode)
        if record.kind == "frame":
            node.rule = kernels.HandleKernel(
                rule_for(node.op, node.bodies), record.handles, record.count
            )
            return
        node.compute = self._kernel(node, record)
        if record.handles:
            node.compute = kernels.HandleKernel(node.compute, record.handles)
        if record.sources:
            count = record.count or 0
            node.compute = kernels.VariableKernel(
                node.compute, count, record.sources, record.takes_unset
            )

    def _kernel(self, node: TfNode, record: TfRecord) -> Kernel:
        match record.kind:
            case "forward":
                return kernels.forward
            case "is_initialized":
                return kernels.is_initialized
            case "composite":
                build: Any = _COMPOSITES.get(node.op, lambda *parts: parts)
                return lambda *values: (build(*values),)
            case "handle":
                return returning(*[_NOT_SAVED] * len(node.outputs))
            case "effect":
                return self._effect_kernel(node, record) if node.outputs else returning()
        return _op_kernel(node, record)

    def _effect_kernel(self, node: Node, record: TfRecord) -> Kernel:
        passes = [
            {key.item(): self.from_stored(node, results) for key, results in fired}
            for fired in self.stored[record.entry]
        ]

        def compute(*values: Value) -> Sequence[Value]:
            *inputs, earlier = values
            done, key = int(earlier or 0), digest(() if record.fires_once else inputs).hex()
            if done >= len(passes) or key not in passes[done]:
                raise not_stored()
            return [*passes[done][key], np.int64(done + 1)]

        return compute


def _record_of(node: Node, kernel: Any) -> TfRecord:
    """The record of a node's kernel or rule, with that of any wrappers around it."""
    if isinstance(kernel, kernels.VariableKernel):
        inner, sources = _record_of(node, kernel.kernel), {**kernel.sources}
        return replace(inner, sources=sources, count=kernel.count, takes_unset=kernel.takes_unset)
    if isinstance(kernel, kernels.HandleKernel):
        inner = _record_of(node, kernel.function)
        return replace(inner, handles={**kernel.variables}, count=kernel.count)
    if not isinstance(node, TfNode):
        return TfRecord("composite")
    if node.rule is not None:
        return TfRecord("frame")
    if kernel in (kernels.forward, kernels.is_initialized):
        return TfRecord("forward" if kernel is kernels.forward else "is_initialized")
    if _only_names_a_resource(node):
        return TfRecord("handle")
    definition, inputs = kernels.definition_of(node.definition)
    variables = {place: dtype.as_datatype_enum for place, dtype in node.variable_types.items()}
    types = tuple(dtype.as_datatype_enum for dtype in inputs)
    return TfRecord("op", definition=definition, input_types=types, variable_types=variables)


def _filtered(definition: bytes, text_filter: TextFilter) -> bytes:
    """A `NodeDef` in which the text of a print or a check is fit to be saved."""
    node_def = tf.compat.v1.NodeDef.FromString(definition)
    for name in {"message", "template"}.intersection(node_def.attr):
        node_def.attr[name].s = text_filter.apply(node_def.attr[name].s)
    return bytes(node_def.SerializeToString(deterministic=True))


def _only_names_a_resource(node: TfNode) -> bool:
    return traits.makes_handle(node.definition) and not node.states


def _only_computes(op: Operation) -> bool:
    """Whether an op is one of TensorFlow's own that only computes, perhaps on a variable."""
    if any("func" in attr.type for attr in op.op_def.attr) or not hasattr(tf.raw_ops, op.type):
        return False
    if traits.uses_resources(op):
        return bool(_ON_VARIABLES.fullmatch(op.type))
    return not (traits.is_effect(op) or _NOT_JUST_COMPUTING.fullmatch(op.type))


def _op_kernel(node: TfNode, record: TfRecord) -> Kernel:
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


def _operation(record: TfRecord) -> Operation | None:
    """Build a record's op on dummy inputs in the default graph. None if it is not a safe one."""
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
    return op if _only_computes(op) else None
