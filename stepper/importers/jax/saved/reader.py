"""Opens a saved JAX call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax

from stepper.graph import Kernel, Node, Tensor, Value
from stepper.importers.jax import values
from stepper.importers.jax.backend import JaxValues
from stepper.importers.jax.kernels import EquationKernel
from stepper.importers.jax.rules import RULES
from stepper.importers.jax.saved.records import KernelRecord, equation_of
from stepper.saving.folder import GRAPH, STORED, Folder
from stepper.saving.graph_file import GraphFile, GraphReader
from stepper.saving.kernels import OpCall, StoredResults
from stepper.saving.saver import OpenedFolder, ReplayBackend, StartValues


class SavedBackend(ReplayBackend, JaxValues):
    """A call that was opened from a folder."""


def read(folder: Folder, start: StartValues) -> OpenedFolder:
    """As `Saver.read`."""
    graphs = GraphReader(folder.json(GRAPH, GraphFile[KernelRecord, str]))
    for tensor, generator in graphs.likes.items():
        if generator:
            values.note_generator(tensor, generator)
    backend, stored = SavedBackend(graphs.graph), folder.arrays(STORED)
    backend.begin_with(start, graphs.states)
    backend.starts = {
        state: values.stored(value, state.tensor)
        for state, value in backend.starts.items()
        if state.tensor
    }
    for node, record in graphs.kernels.items():
        if record.kind == "frame":
            node.rule = partial(RULES[node.op], node)
        else:
            node.compute = _kernel(node, record, stored)
    return OpenedFolder(backend)


def _kernel(node: Node, record: KernelRecord, stored: Mapping[str, Value]) -> Kernel:
    def outputs(arrays: Sequence[Value]) -> list[Value]:
        return [*map(values.stored, arrays, node.outputs)]

    match record.kind:
        case "identity":
            return lambda *inputs: inputs
        case "print":
            return lambda *inputs: ()
        case "constant":
            constant = outputs([stored[record.entry]])
            return lambda: constant
        case "stored":
            cases = [OpCall(took, outputs(gave)) for took, gave in stored[record.entry]]
            return StoredResults(cases, values.to_numpy)
    return EquationKernel(equation_of(node.op, record, map(_type_of, node.inputs)))


def _type_of(tensor: Tensor) -> Any:
    return jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
