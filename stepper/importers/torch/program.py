"""A model as one flat fx graph in which no op alters its arguments."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import fx
from torch.export import ExportedProgram

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.importers.torch import ops, private
from stepper.importers.torch.control_flow import RULES
from stepper.importers.torch.models import (
    GRADIENT_KINDS,
    RESULT_KINDS,
    UPDATE_KINDS,
    VARIABLE_KINDS,
    Model,
    fixed_value,
    is_input,
)
from stepper.importers.torch.private import HigherOrderOperator, OpOverload

aten = torch.ops.aten


class Constant(NamedTuple):
    name: str
    value: Value


@dataclass
class Program:
    module: fx.GraphModule
    #: What each placeholder stands for.
    inputs: dict[fx.Node, str] = field(default_factory=dict)
    variables: dict[fx.Node, str] = field(default_factory=dict)
    constants: dict[fx.Node, Constant] = field(default_factory=dict)
    #: The model's flat results: nodes, or plain values that tracing has fixed.
    results: list[Any] = field(default_factory=list)
    #: By the name of a variable or input: its gradient, and its new value.
    gradients: dict[str, fx.Node] = field(default_factory=dict)
    updates: dict[str, fx.Node] = field(default_factory=dict)
    #: What else the call computes, such as the new value of an input that it alters.
    others: list[fx.Node] = field(default_factory=list)


def functional_program(model: Model) -> Program:
    with keeping_draws():
        exported = model.export()
        # Tracing again takes as long as the export did, and most models have no need of it.
        if model.autocasts or not all(map(_stands_alone, _calls(exported))):
            exported = exported.run_decompositions(_DECOMPOSITIONS)
    for node in filter(ops.alters_arguments, _calls(exported)):
        raise StepperError(f"torch has no form of {node.target} that leaves its arguments alone.")
    program = Program(exported.graph_module)
    _read_inputs(program, exported, model)
    _read_outputs(program, exported, model)
    if not (program.results or program.updates or program.others):
        raise StepperError("it returns no tensor, alone or in a list, tuple, dict or dataclass.")
    return program


@contextmanager
def keeping_draws() -> Iterator[None]:
    """Stop torch from pruning a random op whose value is unused: later draws depend on it."""
    is_impure = fx.Node.is_impure

    def is_kept(node: fx.Node, *args: Any, **kwargs: Any) -> bool:
        return is_impure(node, *args, **kwargs) or ops.is_random(node)

    with patch.object(fx.Node, "is_impure", is_kept):
        yield


def _calls(exported: ExportedProgram) -> Iterator[fx.Node]:
    for module in exported.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


def _stands_alone(node: fx.Node) -> bool:
    """Whether an op can run by itself: it alters no argument, and sets no mode for others."""
    if isinstance(node.target, OpOverload):
        return not ops.alters_arguments(node)
    if isinstance(node.target, HigherOrderOperator):
        return ops.bare_name(node.target) in RULES
    return ops.is_arithmetic(node.target)


def _eager_dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Tracing picks the fused dropout, but a CPU runs these ops, which round differently."""
    if x.device.type != "cpu" or train is False or not 0 < p < 1:
        return NotImplemented
    keep = aten.bernoulli.p(x, 1 - p)
    return x * (keep / (1 - p)), keep != 0


def _tracking_instance_norm(*args: Any) -> Any:
    """torch takes this op for functional, and would keep it whole, but it updates statistics."""
    _, _, _, running_mean, _, use_input_stats, *_ = args
    if running_mean is None or not use_input_stats:
        return NotImplemented
    return private.decomposed(aten.instance_norm.default, *args)


_DECOMPOSITIONS: dict[Any, Any] = {
    aten.native_dropout.default: _eager_dropout,
    aten.instance_norm.default: _tracking_instance_norm,
}


def _read_inputs(program: Program, exported: ExportedProgram, model: Model) -> None:
    names = iter(model.inputs)
    placeholders = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind in VARIABLE_KINDS:
            program.variables[node] = model.variable_at[str(spec.target)]
        elif is_input(spec):
            program.inputs[node] = next(names)
        else:
            program.constants[node] = Constant(
                spec.target or node.name, fixed_value(exported, spec)
            )


def _read_outputs(program: Program, exported: ExportedProgram, model: Model) -> None:
    values: Any = exported.graph.output_node().args[0]
    for value, spec in zip(values, exported.graph_signature.output_specs, strict=True):
        if spec.kind in UPDATE_KINDS:
            program.updates[model.variable_at[str(spec.target)]] = value
        elif spec.kind in GRADIENT_KINDS:
            program.gradients[str(spec.target)] = value
        elif spec.kind not in RESULT_KINDS:
            program.others.append(value)
        elif value is not None:
            program.results.append(value)
