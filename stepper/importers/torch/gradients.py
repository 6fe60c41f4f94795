"""Traces a model together with autograd's own backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._export.utils import _compiling_state_context
from torch._functorch._aot_autograd.functional_utils import from_fun, has_data_mutation, to_fun
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.importers.torch.models import Model
from stepper.importers.torch.program import Program, keeping_draws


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
    with torch._C._DisableAutocast():
        found = torch.autograd.grad(loss, list(wanted.values()), allow_unused=True)
    return {name: grad for name, grad in zip(wanted, found, strict=True) if grad is not None}


def _requires_grad(value: Value) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def trace_with_gradients(model: Model) -> Program:
    """An export would lose the backward of a custom `autograd.Function`, so this is no export."""
    if any(example is None for example in model.inputs.values()):
        raise StepperError("backward=True needs example inputs, and it has none.")
    sources = {name: model.tensor(name) for name in model.variables} | model.inputs
    if len(sources) < len(model.variables) + len(model.inputs):
        raise StepperError("backward=True needs its arguments and its variables named apart.")
    #: The names of the gradients and of the updated variables, which follow the results.
    differentiated: list[str] = []
    updated: list[str] = []

    def call_and_differentiate(*flat: Value) -> list[Value]:
        with FunctionalTensorMode(), _linking_gradients(), _without_checkpoints():
            given = dict(zip(sources, map(to_fun, flat), strict=True))
            variables = {name: given[name] for name in model.variables}
            results = model.call(variables, [given[name] for name in model.inputs])
            gradients = gradients_of(results, given)
            differentiated.extend(gradients)
            for name, value in variables.items():
                if value.shape != given[name].shape:
                    raise StepperError(f"its call changes the shape of {name}.")
                if value is not given[name] or has_data_mutation(value):
                    updated.append(name)
            return [*map(from_fun, [*results, *gradients.values(), *map(variables.get, updated)])]

    with differentiable(), _compiling_state_context(), keeping_draws():
        trace = make_fx(call_and_differentiate, tracing_mode="fake", _allow_non_fake_inputs=True)
        module = trace(*sources.values())
    # Autograd detaches each value that it saves, which means nothing without autograd.
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
        module.graph.erase_node(node)

    program = Program(module, backward=True)
    for node, name in zip(module.graph.find_nodes(op="placeholder"), sources, strict=True):
        (program.inputs if name in model.inputs else program.variables)[node] = name
    values: Any = module.graph.output_node().args[0]
    count = len(values) - len(differentiated) - len(updated)
    rest = iter(values[count:])
    program.results = values[:count]
    program.gradients = {name: next(rest) for name in differentiated}
    program.updates = {name: next(rest) for name in updated}
    return program


def _without_checkpoints() -> AbstractContextManager[object]:
    """A checkpoint rewinds the generator to draw the same numbers again, which no graph records."""

    def pauses_once(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    return patch("torch.utils.checkpoint._checkpoint_without_reentrant_generator", pauses_once)


@contextmanager
def _linking_gradients() -> Iterator[None]:
    """Note in `meta["forward"]` of each node of the backward pass which node it is for."""
    mode = get_proxy_mode()
    assert mode is not None
    create_node = mode.tracer.create_node
    forward: dict[int, fx.Node] = {}
    first = torch._C._autograd._get_sequence_nr()

    def create_linked(*args: Any, **kwargs: Any) -> fx.Node:
        node = create_node(*args, **kwargs)
        if (gradient := torch._C._current_autograd_node()) is not None:
            # An update of a view takes several numbers, of which only the first has an owner.
            numbers = filter(forward.__contains__, range(gradient._sequence_nr(), first - 1, -1))
            node.meta["forward"] = next(map(forward.get, numbers), None)
        elif node.op == "call_function" and node.target is not torch.ops.aten.detach.default:
            # Autograd numbers an op just before it runs, so the first node to see a number owns it.
            forward.setdefault(torch._C._autograd._get_sequence_nr() - 1, node)
        return node

    with patch.object(mode.tracer, "create_node", create_linked):
        yield
