"""Nodes that only put others in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stepper.build.arrays import identity
from stepper.build.nodes import new_node
from stepper.build.scopes import builder_for, control_dependencies, op_scope
from stepper.build.tensor import Operation, Tensor
from stepper.values.arrays import leaves


def no_op(name: str | None = None) -> Operation:
    """A node that does nothing but wait for its control dependencies."""
    builder = builder_for()
    node = new_node(builder, "NoOp", name, compute=lambda: ())
    builder.graph.add(node)
    return node


def group(*inputs: Any, name: str | None = None) -> Operation:
    """A node that has run once all of these have."""
    with op_scope(name, "group_deps", inputs) as scope, control_dependencies(leaves(inputs)):
        return no_op(scope)


def with_dependencies(
    dependencies: Sequence[Any], output_tensor: Any, name: str | None = None
) -> Tensor:
    """The value of `output_tensor`, once the dependencies have run."""
    with (
        op_scope(name, "control_dependency", [dependencies, output_tensor]) as scope,
        control_dependencies(dependencies),
    ):
        return identity(output_tensor, scope)
