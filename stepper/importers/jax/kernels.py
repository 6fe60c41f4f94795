"""Computes one equation, by its own primitive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from stepper.errors import UnimplementedError
from stepper.graph import Value
from stepper.importers.jax import private


@dataclass(frozen=True, eq=False)
class EquationKernel:
    """The kernel of one equation."""

    equation: JaxprEqn

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        try:
            outputs = private.bind(self.equation, inputs, self.equation.params)
        except (TypeError, LookupError, AttributeError, AssertionError) as error:
            # JAX accepted this equation when it traced the program, so the program is not at fault.
            reason = f"stepper cannot compute it with JAX {jax.__version__}: {error!r}"
            raise UnimplementedError(reason) from error
        # JAX computes in the background, so an error or a time would be laid on a later node.
        jax.block_until_ready(outputs)
        if self.equation.effects:
            jax.effects_barrier()
        return outputs

    def in_float64(self, inputs: Sequence[Value]) -> Sequence[Value]:
        """The outputs as numpy's arrays, for inputs whose floats are float64."""
        if any(jaxprs_in_params(self.equation.params)):
            raise TypeError("the function inside it has fixed dtypes")
        params = {name: _widened(value) for name, value in self.equation.params.items()}
        with jax.enable_x64(True):
            return [*map(np.asarray, private.bind(self.equation, inputs, params))]


def _widened(param: Any) -> Any:
    is_float = isinstance(param, np.dtype) and jnp.issubdtype(param, jnp.floating)
    return np.dtype(np.float64) if is_float else param
