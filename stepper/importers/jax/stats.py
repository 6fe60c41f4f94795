"""Measures a training step's loss and norms inside its screened form, for the run's history."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal

from stepper.graph import Role, Tensor
from stepper.importers.jax.builder import JaxprBuilder
from stepper.importers.jax.signatures import NamedJaxpr
from stepper.training import StepStats


@dataclass(frozen=True, eq=False)
class StatsPlan:
    """Which variables of a jaxpr to measure. They are all the outermost function's own."""

    #: For each parameter: its module's path or else its own name, its weight and its gradient.
    modules: Sequence[str]
    weights: Sequence[Any]
    gradients: Sequence[Any]
    loss: Any | None
    loss_scale: Any | None

    @classmethod
    def of(cls, function: NamedJaxpr, live: ClosedJaxpr) -> StatsPlan | None:
        """None if no weight is seen to get a gradient. `live` is without the dead equations."""
        built, jaxpr = JaxprBuilder(function), live.jaxpr
        found, made = built.found, (v for equation in jaxpr.eqns for v in equation.outvars)
        computed = {*jaxpr.constvars, *jaxpr.invars, *made}

        def atom_of(tensor: Tensor | None) -> Any:
            atom = built.atoms.get(tensor) if tensor else None
            return atom if isinstance(atom, Literal) or atom in computed else None

        parameters = [
            each
            for each in found.parameters
            if (each.new_value or each.value.node.role is Role.VARIABLE)
            and atom_of(each.value) is not None
            and atom_of(each.gradient) is not None
        ]
        if not parameters or (found.loss_scale and atom_of(found.loss_scale) is None):
            return None
        return cls(
            [each.value.node.module or each.value.name for each in parameters],
            [atom_of(each.value) for each in parameters],
            [atom_of(each.gradient) for each in parameters],
            atom_of(found.losses[0]) if len(found.losses) == 1 else None,
            atom_of(found.loss_scale),
        )

    def measure(self, values: Mapping[Any, Any]) -> list[Any]:
        """The scalars that `read` takes, traced from the values of the jaxpr's variables."""

        def value_of(atom: Any) -> Any:
            return 1.0 if atom is None else atom.val if isinstance(atom, Literal) else values[atom]

        norms = [_norm(value_of(atom)) for atom in (*self.weights, *self.gradients)]
        return [jnp.real(value_of(self.loss)), value_of(self.loss_scale), *norms]

    def read(self, numbers: Sequence[float], stats: StepStats) -> None:
        """Fill `stats` from the scalars that `measure` gave in one call."""
        loss, scale, *norms = numbers
        stats.fill(
            None if self.loss is None else loss,
            zip(self.modules, norms, norms[len(self.modules) :], strict=False),
            None if self.loss_scale is None else scale,
        )


def _norm(array: Any) -> Any:
    sizes = jnp.astype(jnp.abs(array), jnp.float32)
    return jnp.sqrt(jnp.sum(sizes * sizes))
