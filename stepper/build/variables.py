"""Variables: their reads, their updates and their initializers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from stepper.build.nodes import add_node, add_output, group, new_node
from stepper.build.operands import convert_like, convert_to_tensor, static_shape
from stepper.build.scopes import builder_for, op_scope
from stepper.build.tensor import Operand, Operation, Tensor
from stepper.closure import needs, reach
from stepper.engine.session import BaseSession
from stepper.errors import StepperError
from stepper.graph import Node, Role, State
from stepper.kernels import state as kernels
from stepper.kernels.op import Op
from stepper.values.dtypes import dtype_name


class Variable(Operand):
    """A value that a session keeps from one run to the next."""

    def __init__(
        self,
        initial_value: Any,
        trainable: bool = True,
        *,
        validate_shape: bool = True,
        name: str | None = None,
        dtype: Any = None,
        shape: Any = None,
    ) -> None:
        builder = builder_for(initial_value)
        # A variable is there from the start, whatever block it happens to be made in.
        with (
            op_scope(name, "Variable", [initial_value]) as scope,
            builder.using(control_inputs=()),
        ):
            given = initial_value() if callable(initial_value) else initial_value
            self.initial_value = convert_to_tensor(given, dtype, "initial_value")
            if self.initial_value.form != "dense":
                raise StepperError(f"A variable cannot be {self.initial_value.form}.")
            if shape is None and validate_shape:
                shape = self.initial_value.shape
            self.dtype, self.trainable = self.initial_value.dtype, trainable
            attrs = {"dtype": self.dtype, "shape": static_shape(shape), "trainable": trainable}
            self.node = new_node(builder, "VariableV2", scope, role=Role.VARIABLE, attrs=attrs)
            self._tensor = add_output(self.node, self.dtype, static_shape(shape))
            self._tensor.trainable = trainable
            self.name, self.shape = self._tensor.name, self._tensor.shape
            self.state = builder.graph.add_variable(self.node)
            builder.variables[self.node] = self
            self.initializer = self.assign(self.initial_value).op
            self._shared_read = self.read_value()

    def __repr__(self) -> str:
        return f"<Variable {self.name!r} shape={self.shape} dtype={dtype_name(self.dtype)}>"

    def as_element(self) -> Tensor:
        """The tensor that stands for the variable in its graph."""
        return self._tensor

    def value(self) -> Tensor:
        """The shared read or, inside `control_dependencies`, one that waits for them."""
        return self.read_value() if builder_for(self).control_inputs else self._shared_read

    def read_value(self) -> Tensor:
        """A new read."""
        return self._read(kernels.READ, "read")

    def initialized_value(self) -> Tensor:
        """The variable's value or, while it has none, its initial value."""
        return self._read(kernels.INITIALIZED_VALUE, "initialized_value", self.initial_value)

    def _read(self, op: Op, name: str, *others: Tensor) -> Tensor:
        with op_scope(f"{self.node.name}/", values=[self]):
            attrs = {"variable": self.node.name}
            node = add_node(op, [self._tensor, *others], attrs, name, reads=(self.state,))
            return node.outputs[0]

    def assign(self, value: Any, *, name: str | None = None) -> Tensor:
        """A tensor that, when it runs, sets the variable to `value`."""
        return assign(self, value, name=name)

    def assign_add(self, delta: Any, *, name: str | None = None) -> Tensor:
        """A tensor that, when it runs, adds `delta` to the variable."""
        return assign_add(self, delta, name=name)

    def assign_sub(self, delta: Any, *, name: str | None = None) -> Tensor:
        """A tensor that, when it runs, subtracts `delta` from the variable."""
        return assign_sub(self, delta, name=name)

    def eval(  # type: ignore[override]
        self, session: BaseSession | None = None, feed_dict: Mapping[Any, Any] | None = None
    ) -> Any:
        """The session comes first here, unlike a tensor's, as it does in TensorFlow."""
        return super().eval(feed_dict, session)


def as_variable(ref: Any) -> Variable:
    """A variable itself, or the one that a tensor stands for."""
    variable = builder_for(ref).variables.get(ref.node) if isinstance(ref, Tensor) else ref
    if not isinstance(variable, Variable):
        raise StepperError(f"{getattr(ref, 'name', repr(ref)):.60} is not a variable.")
    return variable


def add_update(
    op: Op, variables: Sequence[Variable], inputs: Sequence[Tensor], name: str | None, **attrs: Any
) -> Tensor:
    """Add an op that computes new values for `variables` from their old ones."""
    attrs["variables"] = tuple(variable.node.name for variable in variables)
    refs = [variable.as_element() for variable in variables]
    return add_node(
        op, [*refs, *inputs], attrs, name, updates=tuple(v.state for v in variables)
    ).outputs[0]


def assign(ref: Any, value: Any, validate_shape: bool = True, *, name: str | None = None) -> Tensor:
    """Set a variable when the result runs. The result is the new value."""
    variable = as_variable(ref)
    with op_scope(name, "Assign", [variable, value]) as scope:
        inputs = [variable.as_element(), convert_like(variable, value)]
        attrs = {"fits": variable.shape if validate_shape else None}
        return add_node(kernels.ASSIGN, inputs, attrs, scope, updates=(variable.state,)).outputs[0]


def compound_assign(op: Op, ref: Any, value: Any, name: str | None = None) -> Tensor:
    """Add an op that combines a variable with one value of its dtype, and stores the result."""
    variable = as_variable(ref)
    with op_scope(name, op.type, [variable, value]) as scope:
        return add_update(op, [variable], [convert_like(variable, value)], scope)


def assign_add(ref: Any, value: Any, *, name: str | None = None) -> Tensor:
    """Add to a variable when the result runs. The result is the new value."""
    return compound_assign(kernels.ASSIGN_ADD, ref, value, name)


def assign_sub(ref: Any, value: Any, *, name: str | None = None) -> Tensor:
    """Subtract from a variable when the result runs. The result is the new value."""
    return compound_assign(kernels.ASSIGN_SUB, ref, value, name)


def global_variables() -> list[Variable]:
    """Every variable of the default graph, in the order of creation."""
    return list(builder_for().variables.values())


def trainable_variables() -> list[Variable]:
    """The variables of the default graph that optimizers update by default."""
    return [variable for variable in global_variables() if variable.trainable]


def global_variables_initializer() -> Operation:
    """A node that initializes every variable that the default graph has so far."""
    return variables_initializer(global_variables())


def variables_initializer(var_list: Iterable[Any], name: str = "init") -> Operation:
    """Initializes each variable after those of the list that its initial value is made from."""
    variables = [*map(as_variable, var_list)]
    with op_scope(name, values=variables) as scope:
        return group(_ordered_initializers({v.state: v.initializer for v in variables}), name=scope)


def _ordered_initializers(initializers: dict[State, Operation]) -> list[Operation]:
    """The initializers, with copies in place of those that use another one's variable.

    A read sees a variable as the run began unless an edge says otherwise, and a node's edges
    never change. So each such read is copied with that edge, and so is all that follows from it.
    """
    copies: dict[Node, Operation] = {}
    upstream: set[Any] = reach(initializers.values(), needs)
    for node in sorted(upstream, key=attrgetter("rank")):
        used = () if node.role is Role.VARIABLE else node.states
        waits = [initializers[s] for s in used if initializers.get(s, node) is not node]
        if waits or any(earlier in copies for earlier in needs(node)):
            copies[node] = _copy(node, waits, copies)
    return [copies.get(node, node) for node in initializers.values()]


def _copy(node: Operation, waits: Sequence[Node], copies: Mapping[Node, Operation]) -> Operation:
    copy = replace(
        node,
        name=builder_for(node).node_name(node.name),
        inputs=[
            copies.get(tensor.node, tensor.node).outputs[tensor.slot] for tensor in node.inputs
        ],
        control_inputs=[copies.get(earlier, earlier) for earlier in (*node.control_inputs, *waits)],
        outputs=[],
        rank=-1,
    )
    for tensor in node.outputs:
        add_output(copy, tensor.dtype, tensor.shape, tensor.form)
    node.graph.add(copy)
    return copy
