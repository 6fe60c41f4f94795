"""Saves a recorded or an exported PyTorch graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stepper.errors import StepperError, UnimplementedError
from stepper.graph import Graph, Kernel, Node, Role, Value
from stepper.importers.torch import kernels, private
from stepper.importers.torch.kernels import RULES
from stepper.importers.torch.layouts import Layout
from stepper.importers.torch.saved import records
from stepper.importers.torch.saved.reader import CpuFallback, SavedDropout
from stepper.importers.torch.saved.values import (
    CONSTANTS,
    ValueWriter,
    describe,
    describe_example,
    name_of,
)
from stepper.importers.torch.values import TorchValues
from stepper.saving.folder import GRAPH, STORED, write_json
from stepper.saving.graph_file import GraphWriter
from stepper.saving.kernels import (
    OpCall,
    ResultLog,
    StoredResults,
    ZeroedMemory,
)
from stepper.saving.literals import NotALiteralError, refuse, to_literal
from stepper.saving.saver import Snapshot
from stepper.values.archives import save_archive
from stepper.values.dtypes import dtype_name

#: The kinds of device that every machine has.
EVERYWHERE = ("cpu", "meta")
# What these draw depends on no element of their first tensor.
_ONLY_DRAW = {
    *("bernoulli_", "normal_", "uniform_", "random_", "exponential_", "geometric_", "cauchy_"),
    *("log_normal_", "rand_like", "randn_like", "randint_like"),
}


def write(snapshot: Snapshot, folder: Path) -> Sequence[Node]:
    """Write a PyTorch graph. See `Saver.write`."""
    with torch.no_grad():
        return _KernelWriter(snapshot).write(folder)


class _KernelWriter:
    """Makes a record of each node's kernel, and collects the values that those name."""

    def __init__(self, snapshot: Snapshot) -> None:
        assert isinstance(snapshot.backend, TorchValues)
        self._snapshot, self._examples = snapshot, snapshot.backend.examples
        self._values = ValueWriter()
        self._log = ResultLog(snapshot, [*filter(self._needs_substitute, snapshot.all_nodes)])
        self._stored: list[Node] = []

    def write(self, folder: Path) -> Sequence[Node]:
        snapshot = self._snapshot
        inputs = {t.name: self._start(t.name, value) for t, value in snapshot.feeds.items()}
        names = snapshot.state_names
        variables = {names[s]: self._start(s.name, value) for s, value in snapshot.states.items()}
        graphs = GraphWriter(
            snapshot, self._node, lambda t: describe_example(self._examples.get(t))
        )
        file = graphs.file()
        write_json(
            folder / GRAPH,
            records.TorchGraphFile(file.graphs, file.lines, file.absent, inputs, variables),
        )
        if self._values:
            save_archive(folder / STORED, self._values)
        return self._stored

    def _start(self, name: str, value: Value) -> records.ValueRecord:
        try:
            return self._values.add(value, has_entry=True)
        except NotALiteralError as error:
            raise StepperError(f"{name} is a {error}, which cannot be saved.") from error

    def _needs_substitute(self, node: Node) -> bool:
        """Whether a node's op cannot run from a folder, or would run otherwise on a CPU."""
        call = _op_kernel_in(node.compute)
        if call is None:
            return False
        try:
            _call_record(call)
        except NotALiteralError:
            return True
        examples = map(self._examples.get, (*node.inputs, *node.outputs))
        devices = {each.device.type for each in examples if isinstance(each, Layout | torch.Tensor)}
        if devices.issubset(EVERYWHERE) or not isinstance(op := call.op, private.OpOverload):
            return False
        return call is not node.compute or _widens(node) or not private.has_kernel(op, "cpu")

    # Kernels

    def _node(self, node: Node) -> records.TorchRecord:
        if isinstance(rule := node.rule, kernels.Bound):
            name = next(name for name, function in RULES.items() if function is rule.function)
            return records.Rule(name, *_arguments(rule.args, rule.kwargs, node.bodies))
        try:
            return self._kernel(node, node.compute)
        except NotALiteralError:
            self._stored.append(node)
            return self._results(node) if node.outputs else records.Given([])

    def _kernel(self, node: Node, kernel: Kernel | None) -> records.TorchRecord:
        add = self._values.add
        match kernel:
            case ZeroedMemory(kernels.OpKernel(garbage=torch.Tensor() as garbage) as replay, blank):
                kept = blank(garbage)
                is_zero = self._snapshot.backend.all_finite(kept)
                return self._kernel(node, replace(replay, garbage=None if is_zero else kept))
            case ZeroedMemory(compute) | CpuFallback(compute):
                return self._kernel(node, compute)
            case kernels.identity | kernels.replace_variable | kernels.copy_to_variable:
                does: Any = kernel.__name__
                return records.Simple(does)
            case kernels.ConstantKernel(results):
                self._stored += [node] if node.meaning == "collective" else []
                return records.Given([*map(add, results)])
            case kernels.ViewKernel(wanted, pieces):
                return records.View(describe(wanted), [*map(describe, pieces)])
            case kernels.ZeroingKernel(stale):
                return records.Zero(self._values.add_dense(stale))
            case kernels.ReadKernel(_, op, value, refuses):
                return records.ReadRecord(_call_record(op) if op else None, add(value), refuses)
            case kernels.FailingKernel(error):
                return self._fails(error)
            case StoredResults(calls):
                self._stored.append(node)
                return self._stored_calls(calls)
            case SavedDropout(mask, scale):
                return records.Dropout(self._values.add_dense(mask), scale)
            case _ if node.role is Role.CONSTANT and kernel is not None:
                return records.Given([*map(add, kernel())])
        record = self._op(kernel)
        if "assert" in record.op:
            record.args = self._snapshot.text_filter.apply(record.args)
        if node in self._log.calls:
            record.elsewhere = self._substitute(node)
        return record

    def _op(self, kernel: Kernel | None) -> records.OpRecord:
        match kernel:
            case kernels.SeededKernel(drawing, state):
                record = self._op(drawing)
                assert record.draw is not None
                record.draw.state = self._values.add_dense(state)
            case kernels.RandomKernel(generator, compute):
                record, source = self._op(compute), generator.source
                is_own = isinstance(source, torch.Generator)
                device = source.device if isinstance(source, torch.Generator) else source
                is_default = not is_own or source is torch.default_generator
                record.draw = records.Draw(str(device), is_default)
            case kernels.OpKernel():
                record = _call_record(kernel)
                if kernel.garbage is not None:
                    record.garbage = self._values.add_dense(kernel.garbage)
            case _:
                raise TypeError(f"{kernel} is no kind of kernel that can be saved")
        return record

    # Substitutes for ops that may not run where the folder is opened

    def _substitute(
        self, node: Node
    ) -> records.Given | records.Stored | records.Dropout | records.Fails:
        """What takes the place of a node's op on a machine that lacks its device."""
        calls, name = self._log.calls[node], node.op.split(".")[1]
        if calls and not node.updates:
            if name == "native_dropout" and 0 < node.attrs["p"] < 1 and node.attrs["train"]:
                mask = self._values.add_dense(calls[0].results[1])
                return records.Dropout(mask, 1 / (1 - node.attrs["p"]))
            if len(node.inputs) <= (name in _ONLY_DRAW):
                return records.Given([*map(self._values.add, calls[0].results)])
        return self._results(node)

    def _results(self, node: Node) -> records.Stored | records.Fails:
        calls, error = self._log.calls.get(node, []), self._log.errors.get(node)
        if error is not None and not calls:
            return self._fails(error)
        try:
            return self._stored_calls(calls)
        except NotALiteralError as error:
            refusal = kernels.cannot_replay(f"it takes or gives a {error}, which is not saved")
            return self._fails(refusal.error)

    def _fails(self, error: Exception) -> records.Fails:
        reason = self._snapshot.text_filter.message(str(error).strip() or type(error).__name__)
        return records.Fails(reason, isinstance(error, UnimplementedError))

    def _stored_calls(self, calls: Sequence[OpCall]) -> records.Stored:
        add = self._values.add
        return records.Stored([([*map(add, took)], [*map(add, gave)]) for took, gave in calls])


def _widens(node: Node) -> bool:
    """Whether it is a softmax from half precision to float32, or its gradient, as no CPU has."""
    if "input_dtype" in node.attrs:
        return bool(node.attrs["input_dtype"] != dtype_name(node.inputs[0].dtype))
    return bool(node.attrs.get("half_to_float"))


def _op_kernel_in(kernel: Kernel | None) -> kernels.OpKernel | None:
    """The `OpKernel` inside any wrappers for random numbers or a missing device, or None."""
    match kernel:
        case kernels.SeededKernel(inner) | kernels.RandomKernel(_, inner) | CpuFallback(inner):
            return _op_kernel_in(inner)
    return kernel if isinstance(kernel, kernels.OpKernel) else None


def _call_record(call: kernels.OpKernel) -> records.OpRecord:
    name = records.op_name(call.op) or refuse(call.op)
    record = records.OpRecord(name, *_arguments(call.args, call.kwargs))
    if call.kept is not None:
        record.kept, record.has_grad_enabled = [*call.kept], call.has_grad_enabled
    else:
        record.several = call.several
    return record


def _arguments(
    args: Any, kwargs: Any, bodies: Sequence[Graph] = ()
) -> tuple[list[Any], dict[str, Any]]:
    literal = partial(to_literal, other=partial(_argument, bodies))
    return [*map(literal, args)], {name: literal(value) for name, value in kwargs.items()}


def _argument(bodies: Sequence[Graph], value: Any) -> Any:
    match value:
        case kernels.Blank(layout):
            return {"input": layout and describe(layout)}
        case Graph():
            return {"body": bodies.index(value)}
        case torch.device():
            return {"device": str(value)}
        case torch.Generator():
            return {"generator": None}
    return {"torch": name_of(value)} if isinstance(value, CONSTANTS) else refuse(value)
