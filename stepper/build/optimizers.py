"""Optimizers. One node, such as `opt/update_w/ApplyAdam`, updates a variable and its slots.

A slot is a variable that holds the optimizer's state for one trained variable, such as its
momentum.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

from stepper.build import dtypes
from stepper.build.arrays import zeros, zeros_like
from stepper.build.backprop import gradients
from stepper.build.math import cast
from stepper.build.nodes import group
from stepper.build.operands import constant, convert_like, convert_to_tensor
from stepper.build.scopes import builder_for, control_dependencies, op_scope
from stepper.build.tensor import Operand, Operation, Tensor
from stepper.build.variables import Variable, add_update, as_variable, assign_add, compound_assign
from stepper.errors import StepperError
from stepper.graph import Graph
from stepper.kernels import state as kernels
from stepper.kernels.op import Op
from stepper.values.dtypes import DType, is_numpys_own


class Optimizer:
    """Adds the nodes that move variables against their gradients."""

    _slot_names: Sequence[str] = ()

    def __init__(self, op: Op, name: str, hyperparameters: dict[str, Any], **attrs: Any) -> None:
        self._op, self._name, self._hyperparameters, self._attrs = op, name, hyperparameters, attrs
        self._slots: dict[Variable, list[Variable]] = {}

    def _scalars(self, first: Variable) -> dict[str, Any]:
        """The scalar inputs of each update op. `first` is the first variable to be updated."""
        return self._hyperparameters

    def _finish(self, first: Variable) -> Sequence[Tensor]:
        """The optimizer's updates of its own state, which run after those of the variables."""
        return ()

    def minimize(
        self,
        loss: Any,
        global_step: Any = None,
        var_list: Iterable[Any] | None = None,
        *,
        name: str | None = None,
        grad_loss: Any = None,
    ) -> Operation:
        """A node that takes one training step: `compute_gradients`, and then `apply_gradients`.

        Args:
            loss: The tensor to minimize.
            global_step: A variable to add 1 to after each step.
            var_list: The variables to update. By default, all that are trainable.
            name: The node's name.
            grad_loss: The incoming gradient of `loss`. By default it is 1.

        >>> w = st.Variable(1.0)
        >>> step = st.train.GradientDescentOptimizer(0.25).minimize(w * w)
        >>> w.initializer.run()
        >>> step.run()
        >>> print(w.eval())
        0.5
        """
        pairs = self.compute_gradients(loss, var_list, grad_loss=grad_loss)
        return self.apply_gradients(pairs, global_step, name)

    def compute_gradients(
        self, loss: Any, var_list: Iterable[Any] | None = None, *, grad_loss: Any = None
    ) -> list[tuple[Tensor | None, Variable]]:
        """A `(gradient, variable)` pair of `loss` for each of `var_list`, or of all trainable ones.

        `grad_loss` is the incoming gradient of `loss`, by default 1.

        >>> w = st.Variable(3.0)
        >>> [(gradient, variable)] = st.train.AdamOptimizer().compute_gradients(w * w)
        >>> w.initializer.run()
        >>> print(gradient.eval(), variable is w)
        6.0 True
        """
        if not isinstance(loss, Operand):
            raise StepperError(f"The loss must be a tensor, not {loss!r:.60}.")
        if var_list is None:
            var_list = (v for v in builder_for(loss).variables.values() if v.trainable)
        variables = list(dict.fromkeys(map(as_variable, var_list)))
        if not variables:
            raise StepperError("There are no variables to optimize.")
        return list(zip(gradients([loss], variables, [grad_loss]), variables, strict=True))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: Any = None,
        name: str | None = None,
    ) -> Operation:
        """A node called `name` that applies `grads_and_vars`, and adds 1 to any `global_step`.

        They are `(gradient, variable)` pairs. A pair whose gradient is None is skipped.

        >>> w = st.Variable(1.0)
        >>> w.initializer.run()
        >>> st.train.GradientDescentOptimizer(0.25).apply_gradients([(2.0, w)]).run()
        >>> print(w.eval())
        0.5
        """
        given = [(g, as_variable(variable)) for g, variable in grads_and_vars]
        pairs = [(g, variable) for g, variable in given if g is not None]
        if not pairs:
            names = ", ".join(variable.name for _, variable in given)
            raise StepperError(f"None of these variables has a gradient: {names:.200}")
        first = pairs[0][1]
        with op_scope(name, self._name, [pairs, global_step]) as scope:
            values = self._scalars(first)

            @cache
            def scalars(dtype: DType) -> Sequence[Tensor]:
                return [_scalar(value, dtype, key) for key, value in values.items()]

            steps = [self._step(g, variable, scalars(variable.dtype)) for g, variable in pairs]
            with control_dependencies(steps):
                steps += self._finish(first)
            if global_step is None:
                return group(steps, name=scope)
            with control_dependencies([group(steps, name="update")]):
                return assign_add(global_step, 1, name=scope).op

    def _step(self, g: Any, variable: Variable, scalars: Sequence[Tensor]) -> Tensor:
        if variable not in self._slots:
            self._slots[variable] = [self._new_slot(variable) for _ in self._slot_names]
        with op_scope(f"update_{variable.node.name}"):
            updated, inputs = (
                [variable, *self._slots[variable]],
                [*scalars, convert_like(variable, g)],
            )
            return add_update(self._op, updated, inputs, None, **self._attrs)

    def _new_slot(self, variable: Variable) -> Variable:
        def initial() -> Tensor:
            if variable.shape is None or None in variable.shape:
                return zeros_like(variable.initialized_value())
            return zeros(variable.shape, variable.dtype)

        with op_scope(f"{variable.node.name}/"):
            return Variable(initial, trainable=False, name=self._name)

    def get_slot_names(self) -> list[str]:
        """The names of the slots: the state variables that are kept for each trained variable.

        >>> st.train.AdamOptimizer().get_slot_names()
        ['m', 'v']
        """
        return list(self._slot_names)

    def get_slot(self, var: Variable, name: str) -> Variable | None:
        """The slot called `name` of the trained variable `var`, or None if there is none.

        >>> w, optimizer = st.Variable(1.0, name="w"), st.train.MomentumOptimizer(0.1, 0.9)
        >>> step = optimizer.minimize(w * w)
        >>> optimizer.get_slot(w, "momentum").name
        'w/Momentum:0'
        """
        return dict(zip(self._slot_names, self._slots.get(var, ()), strict=False)).get(name)

    def variables(self) -> list[Variable]:
        """The variables that hold the optimizer's state.

        >>> w, optimizer = st.Variable(1.0, name="w"), st.train.AdamOptimizer()
        >>> step = optimizer.minimize(w * w)
        >>> [variable.name for variable in optimizer.variables()]
        ['beta1_power:0', 'beta2_power:0', 'w/Adam:0', 'w/Adam_1:0']
        """
        return [slot for slots in self._slots.values() for slot in slots]


def _scalar(value: Any, dtype: DType, name: str) -> Tensor:
    # In bfloat16 a rate of 0.999 would be 1, and Adam would never move.
    dtype = dtype if is_numpys_own(dtype) else dtypes.float32
    if isinstance(value, Operand):
        return cast(convert_to_tensor(value), dtype)
    return constant(value, dtype, name=name)


class GradientDescentOptimizer(Optimizer):
    """Subtracts `learning_rate` times the gradient. `name` is the name scope of its nodes.

    >>> w = st.Variable(1.0)
    >>> step = st.train.GradientDescentOptimizer(0.25).minimize(3 * w)
    >>> st.global_variables_initializer().run()
    >>> step.run()
    >>> print(w.eval())
    0.25
    """

    def __init__(self, learning_rate: Any, *, name: str = "GradientDescent") -> None:
        super().__init__(kernels.APPLY_GRADIENT_DESCENT, name, {"learning_rate": learning_rate})


class MomentumOptimizer(Optimizer):
    """Subtracts `learning_rate` times a sum of past gradients that decays by `momentum` each step.

    `use_nesterov` selects Nesterov momentum, and `name` is the name scope of its nodes.

    >>> w = st.Variable(0.0)
    >>> step = st.train.MomentumOptimizer(1.0, momentum=0.5).minimize(w)
    >>> st.global_variables_initializer().run()
    >>> for _ in range(2):
    ...     step.run()
    ...     print(w.eval())
    -1.0
    -2.5
    """

    _slot_names = ("momentum",)

    def __init__(
        self,
        learning_rate: Any,
        momentum: Any,
        *,
        name: str = "Momentum",
        use_nesterov: bool = False,
    ) -> None:
        hyperparameters = {"learning_rate": learning_rate, "momentum": momentum}
        super().__init__(kernels.APPLY_MOMENTUM, name, hyperparameters, use_nesterov=use_nesterov)


class AdamOptimizer(Optimizer):
    """Adam, which scales each step by running means of the gradient and of its square.

    Args:
        learning_rate: About how far a variable moves in one step.
        beta1: The decay of the gradient's mean.
        beta2: The decay of the squared gradient's mean.
        epsilon: A small number that is added to the denominator.
        name: The name scope of its nodes.

    >>> w = st.Variable(1.0)
    >>> step = st.train.AdamOptimizer(0.25).minimize(1000 * w)
    >>> st.global_variables_initializer().run()
    >>> step.run()
    >>> print(w.eval().round(3))
    0.75
    """

    _slot_names = ("m", "v")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        *,
        name: str = "Adam",
    ) -> None:
        self._betas = {"beta1": beta1, "beta2": beta2}
        hyperparameters = {"learning_rate": learning_rate, **self._betas, "epsilon": epsilon}
        super().__init__(kernels.APPLY_ADAM, name, hyperparameters)
        #: For each graph, each beta raised to the number of the next step.
        self._powers: dict[Graph, dict[str, Variable]] = {}

    def _scalars(self, first: Variable) -> dict[str, Any]:
        if first.graph not in self._powers:
            dtype = dtypes.float64 if first.dtype == dtypes.float64 else dtypes.float32
            with op_scope(None):
                self._powers[first.graph] = {
                    key: Variable(
                        partial(_scalar, beta, dtype, "initial_value"),
                        trainable=False,
                        name=f"{key}_power",
                    )
                    for key, beta in self._betas.items()
                }
        powers = {power.node.name: power for power in self._powers[first.graph].values()}
        return powers | self._hyperparameters

    def _finish(self, first: Variable) -> Sequence[Tensor]:
        return [
            compound_assign(kernels.ASSIGN_MUL, power, _scalar(self._betas[key], power.dtype, key))
            for key, power in self._powers[first.graph].items()
        ]

    def variables(self) -> list[Variable]:
        powers = [power for each in self._powers.values() for power in each.values()]
        return [*powers, *super().variables()]
