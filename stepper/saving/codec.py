"""Saves the kernels of a graph whose values are plain arrays: JAX's, TensorFlow's or a native one.

Constants, and ops that cannot run from a folder, are saved in the same way for all of them. A
framework subclasses `OpCodec` to encode and decode its own ops.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from stepper.graph import Kernel, Node, Role, Tensor, Value
from stepper.saving.folder import GRAPH, STORED, Folder, Record, write_json
from stepper.saving.graph_file import GraphWriter
from stepper.saving.kernels import OpCall, ResultLog, StoredResults, returning
from stepper.saving.saver import Snapshot
from stepper.values.archives import save_archive


class KernelRecord(Record):
    """What computes a node. A framework adds kinds and fields for its ops.

    The `entry` of `stored.npz` has the value of a `constant`, or the arguments and the results of
    each call of a `stored` op.
    """

    kind: Any
    entry: str = ""


K = TypeVar("K", bound=KernelRecord)


class OpCodec(ABC, Generic[K]):
    """Turns one graph's kernels into records, or its records into kernels."""

    record_type: type[K]

    def __init__(self) -> None:
        #: The contents of `stored.npz`.
        self.stored: dict[str, Value] = {}

    def can_encode(self, node: Node) -> bool:
        """Whether a node can run from a folder. If it cannot, its results are stored."""
        return True

    @abstractmethod
    def encode(self, node: Node, snapshot: Snapshot) -> K:
        """The record of a node that is no constant, and that `can_encode` accepts."""

    @abstractmethod
    def decode(self, node: Node, record: K) -> None:
        """Give a node the kernel or the rule that `encode` described. Refuse an unsafe op."""

    def describe(self, tensor: Tensor) -> str | None:
        """What the framework must know of a tensor besides its dtype and shape, if anything."""
        return None

    def to_stored(self, value: Value) -> Value:
        """A value in a form that an archive can hold."""
        return value

    def from_stored(self, node: Node, results: list[Value]) -> list[Value]:
        """A node's results from an archive, in the form that the framework's kernels take."""
        return results

    def store(self, value: Value) -> str:
        """Add a value to `stored.npz`, and return the name of its entry."""
        self.stored[entry := str(len(self.stored))] = value
        return entry

    def write(self, snapshot: Snapshot, folder: Path) -> list[Node]:
        """Write `graph.json` and `stored.npz`. Returns the nodes whose results are stored."""
        ops = (node for node in snapshot.all_nodes if node.role is Role.OP and node.compute)
        log = ResultLog(snapshot, [node for node in ops if self._must_run(node)])
        stored_nodes = []

        def record_of(node: Node) -> K:
            record = self._record(node, snapshot, log)
            if record.entry and node.outputs and node.role is not Role.CONSTANT:
                stored_nodes.append(node)
            return record

        write_json(folder / GRAPH, GraphWriter(snapshot, record_of, self.describe).file())
        if self.stored:
            save_archive(folder / STORED, self.stored.items())
        return stored_nodes

    def _must_run(self, node: Node) -> bool:
        return not (isinstance(node.compute, StoredResults) or self.can_encode(node))

    def _record(self, node: Node, snapshot: Snapshot, log: ResultLog) -> K:
        kernel = node.compute
        if node.role is Role.CONSTANT and kernel is not None:
            return self.record_type("constant", self.store(self.to_stored(kernel()[0])))
        calls = kernel.calls if isinstance(kernel, StoredResults) else log.calls.get(node)
        if calls is None:
            return self.encode(node, snapshot)
        values = [[[*map(self.to_stored, side)] for side in call] for call in calls]
        return self.record_type("stored", self.store(values))

    def read(self, folder: Folder, records: Mapping[Node, K]) -> None:
        """Give each node of a graph that was read from a folder its kernel or its rule."""
        self.stored = folder.arrays(STORED)
        for node, record in records.items():
            if node.role is Role.CONSTANT:
                node.compute = self._constant(node, record)
            elif record.kind == "stored":
                saved = self.stored[record.entry]
                calls = [OpCall(taken, self.from_stored(node, given)) for taken, given in saved]
                node.compute = StoredResults(calls, self.to_stored)
            else:
                self.decode(node, record)

    def _constant(self, node: Node, record: K) -> Kernel:
        # In version 1, a native constant has its node's name, and TensorFlow's is in a list.
        value = self.stored[record.entry or node.name]
        return returning(*self.from_stored(node, value if isinstance(value, list) else [value]))
