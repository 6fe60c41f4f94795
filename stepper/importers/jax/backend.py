"""The backend of one call of a JAX function. The function is pure, so no run changes anything."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import IO, Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from stepper.closure import Closure
from stepper.engine.backend import Backend
from stepper.engine.capabilities import WholeRun
from stepper.errors import StepperError
from stepper.graph import Node, Role, State, Tensor, Value
from stepper.importers.jax import private, values
from stepper.importers.jax.builder import JaxprBuilder
from stepper.importers.jax.jaxprs import is_float, is_key
from stepper.importers.jax.kernels import EquationKernel
from stepper.importers.jax.signatures import NamedJaxpr
from stepper.values import arrays


class JaxValues(Backend):
    """Values are JAX's arrays, or numpy's, which its primitives take too."""

    saved_as = "jax"

    def check_steppable(self, closure: Closure) -> None:
        dtypes = {tensor.dtype for tensor in closure.tensors if tensor.dtype is not None}
        for dtype in dtypes:
            if jax.dtypes.canonicalize_dtype(dtype) != dtype:
                raise StepperError(f"JAX computes in {dtype} only with JAX_ENABLE_X64=1 set.")

    def to_numpy(self, value: Value) -> Value:
        return values.to_numpy(value)

    def from_numpy(self, value: Any, tensor: Tensor, like: Value = None) -> Value:
        array = super().from_numpy(values.to_numpy(value), tensor, like)
        return values.stored(array, tensor)

    def shape_of(self, value: Value) -> tuple[int, ...] | None:
        return super().shape_of(values.to_numpy(value) if is_key(value) else value)

    def device_of(self, value: Value) -> str:
        if not isinstance(value, jax.Array):
            return super().device_of(value)
        return ",".join(sorted(f"{device.platform}:{device.id}" for device in value.devices()))

    def all_finite(self, value: Value) -> bool:
        if not is_float(value):
            return True
        # On a CPU numpy shares the memory, and has nothing to compile.
        if isinstance(value, jax.Array) and any(d.platform != "cpu" for d in value.devices()):
            return values.all_finite(value)
        return arrays.all_finite(np.asarray(value))

    def largest_difference(self, first: Value, second: Value) -> float:
        return arrays.largest_difference(values.to_numpy(first), values.to_numpy(second))

    def compute_wide(
        self, node: Node, arguments: Sequence[Value], known: Mapping[int, Value]
    ) -> Sequence[Value]:
        wide = [known.get(i, arrays.in_float64(self.to_numpy(v))) for i, v in enumerate(arguments)]
        return node.compute.in_float64(wide) if isinstance(node.compute, EquationKernel) else wide

    def spill(self, value: Value, file: IO[bytes]) -> None:
        # An array that is sharded cannot be pickled.
        super().spill(value if is_key(value) else jax.device_get(value), file)


class JaxBackend(JaxValues, WholeRun):
    """A function with its arguments. Weights are variables, and the other arguments are feeds."""

    whole_run_name = "the run under jax.jit"

    def __init__(self, function: NamedJaxpr, arguments: Sequence[Any], built: JaxprBuilder) -> None:
        super().__init__(built.graph)
        self._jaxpr = function.jaxpr
        given = map(values.given, arguments, function.jaxpr.in_avals)
        self._arguments = dict(zip(built.arguments, given, strict=True))
        if not all(map(values.is_alive, arguments)):
            raise StepperError("One of its arguments was donated, and is gone.")
        self.example_feeds = {tensor: self._arguments[tensor] for tensor in self.graph.inputs}

    def home(self, state: State) -> Hashable:
        # Nothing is ever written, so no two runs share a variable.
        return object()

    def read(self, states: Sequence[State]) -> Sequence[Value]:
        return [self._arguments[state.tensor] for state in states if state.tensor]

    def run_whole(self, feeds: Mapping[Tensor, Value]) -> Sequence[Value]:
        for tensor in feeds:
            if tensor.node.role not in (Role.PLACEHOLDER, Role.VARIABLE):
                raise StepperError(f"JAX's own run cannot be fed the tensor {tensor.name}.")
        whole = private.jit(jaxpr_as_fun(self._jaxpr))
        return [*whole(*{**self._arguments, **feeds}.values())]
