"""Opens a saved PyTorch call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from stepper.errors import StepperError, UnimplementedError
from stepper.graph import Kernel, Node, Value
from stepper.importers.torch import kernels, private
from stepper.importers.torch.kernels import RULES, GeneratorStore
from stepper.importers.torch.saved import records
from stepper.importers.torch.saved.values import ValueReader, constant_named
from stepper.importers.torch.tensors import to_numpy
from stepper.importers.torch.values import TorchValues
from stepper.saving.folder import GRAPH, STORED, DamagedError, Folder
from stepper.saving.graph_file import GraphReader
from stepper.saving.kernels import (
    CROSS_DEVICE_TOLERANCE,
    TOLERANCE,
    OpCall,
    StoredResults,
)
from stepper.saving.literals import from_literal
from stepper.saving.saver import OpenedFolder, ReplayBackend, StartValues
from stepper.text import abridged


class SavedTorchBackend(ReplayBackend, TorchValues):
    """A PyTorch call that was opened from a folder."""


def read(folder: Folder, start: StartValues) -> OpenedFolder:
    """Open a PyTorch graph. See `Saver.read`."""
    file = folder.json(GRAPH, records.TorchGraphFile)
    graphs, values = GraphReader(file), ValueReader(folder.arrays(STORED))
    backend = SavedTorchBackend(
        graphs.graph, {t: values.example(e) for t, e in graphs.descriptions.items()}
    )
    backend.whole_run_outputs = start.whole_run_outputs
    with torch.no_grad(), torch.inference_mode(False), torch.device("cpu"):
        backend.example_feeds = {
            graphs.graph.tensors[name]: values.value(record, start.inputs.pop(name, None))
            for name, record in file.inputs.items()
        }
        backend.starts = {
            state: values.value(file.variables[name], start.variables.pop(name, None))
            for name, state in graphs.states.items()
        }
        reader = _KernelReader(values)
        for node, record in graphs.kernels.items():
            reader.give(node, record)
    return OpenedFolder(backend, reader.notes())


class _KernelReader:
    """Makes each node's kernel from its record, for the CPU if its own device is missing."""

    def __init__(self, values: ValueReader) -> None:
        self._values = values
        self._tolerance = CROSS_DEVICE_TOLERANCE if values.missing_devices else TOLERANCE
        self._substituted: list[str] = []

    def notes(self) -> list[str]:
        """What the user should know of a call whose device is missing."""
        if not self._values.missing_devices:
            return []
        devices, ops = (
            ", ".join(sorted(self._values.missing_devices)),
            [*dict.fromkeys(self._substituted)],
        )
        notes = [f"It was saved on {devices}, and runs here on the CPU, which rounds differently."]
        if ops:
            notes.append(f"These ops give the results that they had there: {abridged(ops)}.")
        return notes

    def give(self, node: Node, record: records.TorchRecord) -> None:
        """Give a node its kernel or its rule."""
        if isinstance(record, records.Rule):
            others: dict[str, Any] = {
                "input": lambda _: kernels.Blank(),
                "body": node.bodies.__getitem__,
            }
            node.rule = kernels.Bound(RULES[record.op], *self._arguments(record, others))
        else:
            node.compute = self._kernel(node, record)

    def _kernel(self, node: Node, record: records.TorchRecord) -> Kernel:
        value, layout = self._values.value, self._values.layout
        match record:
            case records.OpRecord():
                return self._op(node, record)
            case records.View(wanted, pieces):
                if len(pieces) != len(node.inputs):
                    raise DamagedError(f"its node {node.name} is incomplete")
                return kernels.ViewKernel(layout(wanted), [*map(layout, pieces)])
            case records.ReadRecord(op, seen, refuses):
                tolerance = self._tolerance if self._values.missing_devices else 0.0
                reader = self._op_kernel(node, op) if op else None
                return kernels.ReadKernel(node, reader, value(seen), refuses, tolerance)
            case records.Zero(stale):
                return kernels.ZeroingKernel(value(stale))
            case records.Simple(does):
                simple: Kernel = getattr(kernels, does)
                return simple
            case records.Given(results):
                return kernels.ConstantKernel([*map(value, results)])
            case records.Stored(cases):
                calls = [OpCall([*map(value, a)], [*map(value, r)]) for a, r in cases]
                return StoredResults(calls, to_numpy, self._tolerance)
            case records.Dropout(mask, scale):
                return SavedDropout(value(mask), scale)
            case records.Fails(reason, cannot_replay):
                return kernels.FailingKernel(
                    (UnimplementedError if cannot_replay else RuntimeError)(reason)
                )
        raise DamagedError(f"its node {node.name} is incomplete")

    def _op(self, node: Node, record: records.OpRecord) -> Kernel:
        op, draw, values = _known(record.op), record.draw, self._values
        device = values.device(draw.device if draw else "cpu")
        if values.missing_devices and record.elsewhere is not None:
            self._substituted.append(record.op)
            return self._kernel(node, record.elsewhere)
        if draw and draw.device in values.missing_devices:
            return kernels.cannot_replay(f"it drew its numbers on {draw.device}")
        if (
            values.missing_devices
            and isinstance(op, private.OpOverload)
            and not private.has_kernel(op, "cpu")
        ):
            return kernels.cannot_replay("torch does not have it for a CPU")
        own = torch.Generator(device) if draw and not draw.is_default else None
        compute: Kernel = self._op_kernel(node, record, own)
        if draw is not None:
            generator = GeneratorStore(own) if own else GeneratorStore.default(device)
            compute = drawing = kernels.RandomKernel(generator, compute, len(node.outputs))
            if draw.state is not None:
                compute = kernels.SeededKernel(drawing, values.value(draw.state))
        # An op that failed on its own device too gave nothing to tell its outputs' types by.
        has_failed = any(tensor.dtype is None for tensor in node.outputs)
        return CpuFallback(compute) if values.missing_devices and not has_failed else compute

    def _op_kernel(
        self, node: Node, record: records.OpRecord, own: torch.Generator | None = None
    ) -> kernels.OpKernel:
        def blank(layout: Any) -> kernels.Blank:
            described = msgspec.convert(layout, records.Dense | None)
            return kernels.Blank(self._values.layout(described) if described else None)

        return kernels.OpKernel(
            _known(record.op),
            *self._arguments(record, {"input": blank, "generator": lambda _: own}),
            several=record.several,
            kept=record.kept,
            has_grad_enabled=record.has_grad_enabled,
            garbage=self._values.value(record.garbage) if record.garbage else None,
            shapes=() if record.kept is None else [tensor.shape for tensor in node.inputs],
        )

    def _arguments(
        self, record: records.OpRecord | records.Rule, own: Mapping[str, Callable[[Any], Any]]
    ) -> tuple[list[Any], dict[str, Any]]:
        others = {"device": self._values.device, "torch": constant_named, **own}
        kwargs = {name: from_literal(value, others) for name, value in record.kwargs.items()}
        if self._values.missing_devices and "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return from_literal(record.args, others), kwargs


@dataclass(eq=False, slots=True)
class SavedDropout:
    """Dropout with the mask that it drew on a device that this machine lacks."""

    mask: torch.Tensor
    scale: float

    def __call__(self, value: Value) -> Sequence[Value]:
        return value * self.mask * self.scale, self.mask


@dataclass(eq=False, slots=True)
class CpuFallback:
    """Runs a missing device's op on the CPU. A failure there is no fault of the model's."""

    compute: Kernel

    def __call__(self, *values: Value) -> Sequence[Value]:
        try:
            return self.compute(*values)
        except (RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise UnimplementedError(
                f"it ran on its own device, but not here: {reason:.200}"
            ) from error


def _known(name: str) -> Any:
    if (op := records.op_named(name)) is None:
        raise StepperError(
            f"its op {name!r:.80} is not one of torch {torch.__version__} that only computes"
        )
    return op
