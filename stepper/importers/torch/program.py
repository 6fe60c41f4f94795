"""A model as one flat fx graph in which no op alters its arguments."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.importers.torch import ops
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
    #: Whether the gradients were added to the model, rather than exported with it.
    backward: bool = False


def functional_program(model: Model) -> Program:
    with keeping_draws():
        exported = model.export()
        # Tracing again takes as long as the export did, and most models have no need of it.
        if model.autocasts or not _stands_alone(exported.graph_module):
            exported = exported.run_decompositions({aten.native_dropout.default: _eager_dropout})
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


def _stands_alone(module: fx.GraphModule) -> bool:
    """Whether each op can run by itself: none alters an argument or sets a mode for others."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if node.op == "call_function"):
        if isinstance(node.target, OpOverload):
            alone = not ops.alters_arguments(node)
        elif isinstance(node.target, HigherOrderOperator):
            alone = ops.bare_name(node.target) in RULES
        else:
            alone = ops.is_arithmetic(node.target)
        if not alone:
            return False
    return True


def _eager_dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Tracing picks the fused dropout, but a CPU runs these ops, which round differently."""
    if x.device.type != "cpu" or train is False or not 0 < p < 1:
        return NotImplemented
    keep = aten.bernoulli.p(x, 1 - p)
    return x * (keep / (1 - p)), keep != 0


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
