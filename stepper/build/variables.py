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
    """A value that a session keeps from one run to the next. Initialize it before you read it.

    Args:
        initial_value: A value, a tensor, or a function that returns one.
        trainable: Whether optimizers update it by default.
        validate_shape: Whether it must keep the shape of its initial value.
        name: The node's name.
        dtype: Its dtype. By default, that of the initial value.
        shape: The shape that its values must have, with None for any size.

    >>> w = st.Variable([1.0, 2.0], name="w")
    >>> w.initializer.run()
    >>> print((w * 2).eval())
    [2. 4.]
    """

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
        """The tensor that ops use to read the variable.

        They all share one, except inside `control_dependencies`, where each gets a new read.

        >>> st.Variable(1.0, name="w").value().name
        'w/read:0'
        """
        return self.read_value() if builder_for(self).control_inputs else self._shared_read

    def read_value(self) -> Tensor:
        """Add a new node that reads the variable, and return its output.

        >>> st.Variable(1.0, name="w").read_value().name
        'w/read_1:0'
        """
        return self._read(kernels.READ, "read")

    def initialized_value(self) -> Tensor:
        """A tensor with the variable's value or, before it is initialized, its initial value.

        >>> print(st.Variable(3).initialized_value().eval())
        3
        """
        return self._read(kernels.INITIALIZED_VALUE, "initialized_value", self.initial_value)

    def _read(self, op: Op, name: str, *others: Tensor) -> Tensor:
        with op_scope(f"{self.node.name}/", values=[self]):
            attrs = {"variable": self.node.name}
            node = add_node(op, [self._tensor, *others], attrs, name, reads=(self.state,))
            return node.outputs[0]

    def assign(self, value: Any, *, name: str | None = None) -> Tensor:
        """A tensor that sets the variable to `value` when it runs. `name` names the node.

        >>> print(st.Variable(1).assign(5).eval())
        5
        """
        return assign(self, value, name=name)

    def assign_add(self, delta: Any, *, name: str | None = None) -> Tensor:
        """A tensor that adds `delta` to the variable when it runs. `name` names the node.

        >>> w = st.Variable(5)
        >>> w.initializer.run()
        >>> print(w.assign_add(2).eval())
        7
        """
        return assign_add(self, delta, name=name)

    def assign_sub(self, delta: Any, *, name: str | None = None) -> Tensor:
        """A tensor that subtracts `delta` from the variable when it runs. `name` names the node.

        >>> w = st.Variable(5)
        >>> w.initializer.run()
        >>> print(w.assign_sub(2).eval())
        3
        """
        return assign_sub(self, delta, name=name)

    def eval(  # type: ignore[override]
        self, session: BaseSession | None = None, feed_dict: Mapping[Any, Any] | None = None
    ) -> Any:
        """The variable's value in `session`, or in the default session, given `feed_dict`.

        As in TensorFlow, the arguments are in the opposite order to those of `Tensor.eval`.

        >>> w = st.Variable(5)
        >>> sess.run(w.initializer)
        >>> print(w.eval(sess))
        5
        """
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
    """A tensor that sets the variable `ref` to `value` when it runs, and has the new value.

    With `validate_shape`, the value must fit the variable's shape. `name` names the node.

    >>> w = st.Variable(1)
    >>> print(st.assign(w, 5).eval(), w.eval())
    5 5
    """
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
    """A tensor that adds `value` to the variable `ref` when it runs. `name` names the node.

    >>> w = st.Variable(5)
    >>> w.initializer.run()
    >>> print(st.assign_add(w, 2).eval(), w.eval())
    7 7
    """
    return compound_assign(kernels.ASSIGN_ADD, ref, value, name)


def assign_sub(ref: Any, value: Any, *, name: str | None = None) -> Tensor:
    """A tensor that subtracts `value` from the variable `ref` when it runs. `name` names the node.

    >>> w = st.Variable(5)
    >>> w.initializer.run()
    >>> print(st.assign_sub(w, 2).eval(), w.eval())
    3 3
    """
    return compound_assign(kernels.ASSIGN_SUB, ref, value, name)


def global_variables() -> list[Variable]:
    """Every variable of the default graph, in the order of creation.

    >>> w, count = st.Variable(1.0), st.Variable(0, trainable=False)
    >>> st.global_variables() == [w, count]
    True
    """
    return list(builder_for().variables.values())


def trainable_variables() -> list[Variable]:
    """The variables of the default graph that optimizers update by default.

    >>> w, count = st.Variable(1.0), st.Variable(0, trainable=False)
    >>> st.trainable_variables() == [w]
    True
    """
    return [variable for variable in global_variables() if variable.trainable]


def global_variables_initializer() -> Operation:
    """A node that initializes every variable that the default graph has so far.

    >>> a = st.Variable(2)
    >>> b = st.Variable(a * 10)
    >>> st.global_variables_initializer().run()
    >>> print(a.eval(), b.eval())
    2 20
    """
    return variables_initializer(global_variables())


def variables_initializer(var_list: Iterable[Any], name: str = "init") -> Operation:
    """A node called `name` that initializes the variables in `var_list`.

    If one's initial value is computed from others in the list, those are initialized first.

    >>> w = st.Variable(2)
    >>> st.variables_initializer([w]).run()
    >>> print(w.eval())
    2
    """
    variables = [*map(as_variable, var_list)]
    with op_scope(name, values=variables) as scope:
        return group(_ordered_initializers({v.state: v.initializer for v in variables}), name=scope)


def _ordered_initializers(initializers: dict[State, Operation]) -> list[Operation]:
    """The initializers, rewired so that each runs after those of the variables that it reads.

    A read sees the value from the start of the run unless it depends on an update, and a node's
    edges never change. So a read of a listed variable is copied, with a control dependency on that
    variable's initializer, and so is every node between that read and an initializer.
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
