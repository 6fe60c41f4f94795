"""Builds a model's graph by recording one call, which can include autograd's backward pass."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx

from stepper.errors import StepperError
from stepper.graph import Role, Value, only_tensor
from stepper.importers.torch import private
from stepper.importers.torch.kernels import ConstantKernel
from stepper.importers.torch.models import ExportedModel, ModelGraph, TorchModel, private_copy
from stepper.importers.torch.monitor.hooks import observed_by
from stepper.importers.torch.monitor.observer import Observer
from stepper.importers.torch.origins import module_of, trace_of
from stepper.importers.torch.tape.builder import TapeBuilder
from stepper.importers.torch.tape.events import Stack, current_stack, lines_of
from stepper.importers.torch.tape.recording import NamedTensor, ProgramNames, TapeRecording
from stepper.importers.torch.tape.tape import Tape
from stepper.patches import Patch, around, patched
from stepper.sources import SourceLine
from stepper.training import Parameter


@contextmanager
def differentiable() -> Iterator[None]:
    """Autograd on, in this thread, whatever mode the caller is in."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def gradients_of(results: Sequence[Value], sources: Mapping[str, Value]) -> dict[str, torch.Tensor]:
    """The gradients of the loss, which is the first result that is one differentiable number."""
    losses = (r for r in results if _requires_grad(r) and r.numel() == 1)
    if (loss := next(losses, None)) is None:
        raise StepperError(
            "backward=True needs a loss, a single number that depends on a parameter "
            "or on an input that requires grad, but it returns none."
        )
    wanted = {name: source for name, source in sources.items() if _requires_grad(source)}
    with private.without_autocast():
        found = torch.autograd.grad(loss, list(wanted.values()), allow_unused=True)
    return {name: grad for name, grad in zip(wanted, found, strict=True) if grad is not None}


def _requires_grad(value: Value) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def record_model(model: TorchModel, *, backward: bool) -> ModelGraph:
    """Record one call, and perhaps its backward pass, as a graph on the model's own variables."""
    if any(example is None for example in model.inputs.values()):
        raise StepperError("backward=True needs example inputs, and it has none.")
    if model.inputs.keys() & set(model.variables):
        raise StepperError("backward=True needs its arguments and its variables named apart.")
    is_program = isinstance(model, ExportedModel)
    observer = Observer(tape := Tape(True, _place_in_program if is_program else current_stack))
    mode = differentiable() if backward else torch.no_grad()
    with mode, patched(PATCHES), ExitStack() as undo:
        undo.callback(tape.undo)
        inputs = {name: private_copy(value) for name, value in model.inputs.items()}
        given = {name: _stand_in(model.tensor(name)) for name in model.variables}
        variables = dict(given)
        with observed_by(observer):
            observer.name_arguments([*inputs], [*inputs.values()], {})
            for tensor in given.values():
                tape.ref(tensor)
            results = model.call(variables, [*inputs.values()])
            gradients = gradients_of(results, given | inputs) if backward else {}
            outputs = [*map(torch.as_tensor, results)]
            with observer.internal_ops():
                for output in outputs:
                    tape.mark("output", output)
                for name, gradient in gradients.items():
                    tape.mark("output", gradient, f"{name}.grad")
        names = ProgramNames(dict(model.module_paths))
        for name, tensor in given.items():
            kind, module = model.kind_of(name), model.module_of(name)
            names.tensors.append(NamedTensor(name, tensor, kind, module, variables[name]))
        recording = TapeRecording(tape, names, is_model_graph=True, has_own_outputs=True)
        caller = lines_of(current_stack(inspect.currentframe()))
        recording.locate = _locate_in_program if is_program else partial(_locate, caller)
        builder = TapeBuilder(recording, model.name)
    graph = builder.graph
    for fixed in graph.inputs[len(inputs) :]:
        # A tensor that is a plain attribute of the module is fixed in the graph.
        fixed.node.role, fixed.node.op = Role.CONSTANT, "constant"
        fixed.node.compute = ConstantKernel([builder.memory.feeds[fixed].clone()])
    del graph.inputs[len(inputs) :]
    if graph.training is not None:
        parameters = {each.value: each for each in graph.training.parameters}
        for name, end in zip(gradients, graph.outputs[len(outputs) :], strict=True):
            value = only_tensor(graph.get(name))
            parameters.setdefault(value, Parameter(value)).gradient = end
        graph.training.parameters = [*parameters.values()]
    states = {state.name: state for state in builder.memory.variables}
    return model.with_graph(graph, builder.memory, states)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory, whose `grad` and version are its own."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(tensor.data, tensor.requires_grad) if is_parameter else tensor.data


def _locate(caller: Sequence[SourceLine], stack: Stack) -> tuple[Sequence[SourceLine], None]:
    """What led up to stepper's own call is no part of the model."""
    return [line for line in lines_of(stack) if line not in caller], None


def _place_in_program(*frame: Any) -> Mapping[str, Any]:
    return fx.traceback.get_current_meta()


def _locate_in_program(meta: Any) -> tuple[Sequence[SourceLine], str | None]:
    return trace_of(meta or {}), module_of(meta or {})


def _no_checkpoint(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    """A checkpoint rewinds the generator to draw the same numbers again, which no graph records."""
    yield


_CHECKPOINTS, _, _GENERATOR = private.CHECKPOINT_GENERATOR.rpartition(".")
PATCHES = [Patch(_CHECKPOINTS, _GENERATOR, around(_no_checkpoint), "turn checkpointing off")]
