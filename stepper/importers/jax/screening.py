"""Runs a function's screened form, which is compiled like any other."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from stepper.importers.jax import jaxprs, private
from stepper.importers.jax.screen import screened
from stepper.importers.jax.values import holds_inf

# The screened form is held against the program's own on so many calls, and then ever more seldom.
_FIRST_COMPARED = 4


class Likeness(NamedTuple):
    """How the program's own results of a call are, beside those of the screened form."""

    are_same: bool
    are_as_finite: bool


class Screening:
    """All that is kept from call to call of one jaxpr.

    The compiler may fuse the screened form in another way, which then rounds differently. So it
    takes the place of the program's own function only while the two are seen to give the same bits.
    """

    def __init__(self, jaxpr: ClosedJaxpr, trained: Sequence[bool]) -> None:
        """`trained` says of each argument whether it is a weight, in which no Inf is a mask."""
        jaxprs.check_steppable(jaxpr.jaxpr)
        self._jaxpr = private.without_dead_equations(jaxpr)
        self._trained = trained
        self._masks: frozenset[int] | None = None
        self._compiled = private.jit(partial(screened, self._jaxpr), static_argnums=0)
        self._calls = 0
        effects = [*filter(jaxprs.is_effect, jaxprs.equations_in(self._jaxpr.jaxpr))]
        #: Whether a call can be made a second time, if it then prints nothing.
        self.is_repeatable = all(map(jaxprs.is_print, effects))
        self.calls_back = jaxprs.calls_back(self._jaxpr.jaxpr)
        self._gives_same_bits = not (effects or self.calls_back)
        #: For each donated argument, whether the program's own run was seen to delete it.
        self.deletes: Sequence[bool] = ()

    @cached_property
    def only_sets_up(self) -> bool:
        """Whether the function makes its results of nothing but random keys."""
        return jaxprs.only_sets_up(self._jaxpr)

    @cached_property
    def takes_gradient(self) -> bool:
        """Whether the function differentiates anything."""
        equations = jaxprs.equations_in(self._jaxpr.jaxpr)
        return any("jvp" in private.transforms_of(equation) for equation in equations)

    def run(self, arguments: Sequence[Any]) -> list[Any] | None:
        """A call's results, or None if a NaN or an Inf may have mattered."""
        if self._masks is None:
            # Later weights are results of calls that were screened.
            if any(map(holds_inf, compress(arguments, self._trained))):
                return None
            self._masks = self._masks_among(arguments)
        results, is_fine = self._compiled(self._masks, *arguments)
        if is_fine:
            self._calls += 1
            return [*results]
        if (masks := self._masks_among(arguments)) <= self._masks:
            return None
        self._masks |= masks
        # That is another compiled form, of whose bits nothing is known.
        self._calls = 0
        return self.run(arguments)

    def _masks_among(self, arguments: Sequence[Any]) -> frozenset[int]:
        numbered = enumerate(zip(arguments, self._trained, strict=True))
        return frozenset(
            n for n, (value, is_trained) in numbered if not is_trained and holds_inf(value)
        )

    @property
    def stands_in(self) -> bool:
        """Whether the program can be given the results of the last `run`."""
        is_due = self._calls <= _FIRST_COMPARED or self._calls.bit_count() == 1
        return self._gives_same_bits and not is_due

    @property
    def has_stood_in(self) -> bool:
        """Whether it has been given those of any."""
        return self._gives_same_bits and self._calls > _FIRST_COMPARED + 1

    def compare(self, own: Sequence[Any], results: Sequence[Any]) -> Likeness:
        """Hold the program's own results against those of `run`."""
        are_equal, are_finite = map(bool, _compare([*own], [*results]))
        are_same = are_equal and [*map(_kind, own)] == [*map(_kind, results)]
        self._gives_same_bits &= are_same
        return Likeness(are_same, are_finite)


def _kind(value: Any) -> object:
    """What a later call is compiled for."""
    return jax.typeof(value), getattr(value, "format", None), getattr(value, "committed", None)


@private.jit
def _compare(own: list[Any], results: list[Any]) -> tuple[Any, Any]:
    pairs = [pair for pair in zip(own, results, strict=True) if pair[0].dtype != jax.dtypes.float0]
    equal = [(a == b).all() for a, b in pairs]
    finite = [(jnp.isfinite(a) | (a == b)).all() for a, b in pairs if jaxprs.is_float(a)]
    return jnp.stack([True, *equal]).all(), jnp.stack([True, *finite]).all()
