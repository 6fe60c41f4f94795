"""Rewrites a jaxpr to say, beside its results, whether a NaN or an Inf may have mattered.

A NaN spreads by itself, so it is enough to look at the results, and at the inputs of the few
primitives that can hide one. What a `where` leaves out is never looked at. An Inf that was written
on purpose is a mask, and is followed element by element, so that it raises no alarm either.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import cached_property, partial, reduce
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from stepper.engine.traits import MASK
from stepper.importers.jax import jaxprs, private, traits
from stepper.importers.jax.jaxprs import is_float
from stepper.importers.jax.kernels import parts, where_running
from stepper.importers.jax.signatures import NamedJaxpr
from stepper.importers.jax.stats import StatsPlan
from stepper.importers.jax.values import holds_inf
from stepper.training import StepStats


class MaskedValue(NamedTuple):
    """A value and, if it may hold a mask, an array like it that is infinite just where that is."""

    value: Any
    mask: Any = None


def screened(
    closed: ClosedJaxpr, stats: StatsPlan | None, masks: Container[int], *arguments: Any
) -> tuple[list[Any], Any]:
    """A function's results, and a vector: 1 if all is well or else 0, and then what `stats` asks.

    `masks` has the positions of the arguments that hold an Inf. The numbers are in one vector so
    that a single sync fetches them all.
    """
    screen = _Screen()
    known: dict[Any, MaskedValue] = {}
    inputs = [_arriving(value, number in masks) for number, value in enumerate(arguments)]
    results = screen.leaving(screen.call(closed, inputs, known), inputs)
    numbers = stats.measure({atom: each.value for atom, each in known.items()}) if stats else []
    return results, jnp.stack([jnp.astype(n, jnp.float32) for n in [screen.verdict(), *numbers]])


def _arriving(value: Any, may_hold_mask: bool) -> MaskedValue:
    return MaskedValue(value, value if may_hold_mask else None)


class _Screen:
    """Traces a function, or the body of a loop or branch, with tests for NaN and Inf added."""

    def __init__(self) -> None:
        self._answers: list[Any] = []
        self._tests_for_finite: dict[int, Any] = {}

    def verdict(self) -> Any:
        """A traced boolean that is true if every test so far has passed."""
        return jnp.stack([True, *self._answers]).all()

    def call(
        self,
        closed: ClosedJaxpr,
        inputs: Sequence[MaskedValue],
        known: dict[Any, MaskedValue] | None = None,
    ) -> list[MaskedValue]:
        """Trace a jaxpr and return its results. `known` gets the value of each of its variables."""
        known = {} if known is None else known

        def read(atom: Any) -> MaskedValue:
            is_literal = isinstance(atom, Literal)
            return _arriving(atom.val, holds_inf(atom.val)) if is_literal else known[atom]

        jaxpr, constants = closed.jaxpr, [_arriving(c, holds_inf(c)) for c in closed.consts]
        known.update(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        for equation in jaxpr.eqns:
            outputs = self._apply(equation, [*map(read, equation.invars)])
            known.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)]

    def leaving(self, results: Sequence[MaskedValue], inputs: Sequence[MaskedValue]) -> list[Any]:
        """Test a function's results, and return their plain values. A loss holds no mask."""
        passed_through = {id(each) for each in inputs}
        for each in results:
            may_be_loss = not jnp.ndim(each.value) and id(each) not in passed_through
            self._look(MaskedValue(each.value) if may_be_loss else each)
        return [each.value for each in results]

    def _look(self, traced: MaskedValue, *, only_for_inf: bool = False) -> None:
        """Add a test that a value is finite wherever it holds no mask."""
        value, mask = traced
        if is_float(jax.typeof(value)):
            is_fine = ~jnp.isinf(value) if only_for_inf else jnp.isfinite(value)
            is_fine |= False if mask is None else jnp.isinf(value) & jnp.isinf(mask)
            self._answers.append(is_fine.all())

    def _apply(self, equation: JaxprEqn, inputs: list[MaskedValue]) -> Sequence[MaskedValue]:
        name, params = equation.primitive.name, equation.params
        if (inner := jaxprs.called_by(equation)) is not None:
            if name == "remat2" and params["differentiated"] and params["prevent_cse"]:
                # Without this the compiler would keep the values that `remat` is there to free.
                values = lax.optimization_barrier([each.value for each in inputs])
                inputs = [*map(MaskedValue, values, (each.mask for each in inputs))]
            return self.call(inner, inputs)
        if jaxprs.is_frame(equation):
            frame = {"scan": self._scan, "while": self._while, "cond": self._cond}[name]
            return frame(params, inputs)
        self._look_for_hidden(equation, inputs)
        if jaxprs.is_print(equation):
            return []
        outputs = private.bind(equation, [each.value for each in inputs], params)
        if name == "is_finite":
            self._tests_for_finite[id(outputs[0])] = outputs[0]
        elif name == "reduce_and" and id(inputs[0].value) in self._tests_for_finite:
            # The program may be about to skip a step whose gradients are spoiled.
            self._answers.append(outputs[0].all())
        return [*map(MaskedValue, outputs, _masks_after(equation, inputs, outputs))]

    def _look_for_hidden(self, equation: JaxprEqn, inputs: Sequence[MaskedValue]) -> None:
        """Test those of an equation's inputs in which it could hide a NaN or an Inf."""
        name = equation.primitive.name
        if traits.passes_on(name) or (name == "integer_pow" and equation.params["y"] > 0):
            return
        if name in traits.SHRINKING:
            self._look(MaskedValue(inputs[-1].value), only_for_inf=True)
        elif name in traits.SATURATING and is_float(equation.outvars[0].aval):
            for each in filter(_is_narrow, inputs):
                self._look(each, only_for_inf=True)
        elif name == "convert_element_type" and _is_truncation(equation):
            limits, value = jnp.iinfo(equation.outvars[0].aval.dtype), inputs[0].value
            value = jnp.astype(value, jnp.float32) if _is_narrow(inputs[0]) else value
            fits = (value > float(limits.min - 1)) & (value < float(limits.max + 1))
            self._answers.append(jnp.all(fits))
        elif not _is_guard(equation, inputs):
            for each in inputs:
                self._look(each)

    # Loops and branches. Past their edges, every Inf in a value that has a mask counts as one.

    def crossing(self, values: Sequence[MaskedValue], masked: Sequence[bool] = ()) -> list[Any]:
        """Test the masked values that enter or leave a body, and return the plain values."""
        for number, each in enumerate(values):
            if each.mask is not None or any(masked[number : number + 1]):
                self._look(each, only_for_inf=True)
        return [each.value for each in values]

    def _scan(self, params: Any, inputs: Sequence[MaskedValue]) -> list[MaskedValue]:
        sizes = private.scan_sizes(params)
        shared, first, sequences = parts(self.crossing(inputs), *sizes)
        body = _Body(params["jaxpr"], inputs, parts(inputs, *sizes)[1])

        def step(carried: list[Any], items: list[Any]) -> tuple[list[Any], Any]:
            outputs, is_fine = body(*shared, *carried, *items)
            return outputs[: len(carried)], (outputs[len(carried) :], is_fine)

        how = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, (rows, are_fine) = lax.scan(step, first, sequences, **how)
        self._answers.append(are_fine.all())
        return [*map(_arriving, [*last, *rows], body.gives_masks)]

    def _while(self, params: Any, inputs: Sequence[MaskedValue]) -> list[MaskedValue]:
        sizes = params["cond_nconsts"], params["body_nconsts"]
        for_test, shared, first = parts(self.crossing(inputs), *sizes)
        kinds = parts(inputs, *sizes)
        test = _Body(params["cond_jaxpr"], kinds[0] + kinds[2])
        body = _Body(params["body_jaxpr"], kinds[1] + kinds[2], kinds[2])

        def tested(carried: list[Any], is_fine: Any) -> tuple[list[Any], Any, Any]:
            (goes_on,), is_test_fine = test(*for_test, *carried)
            return carried, goes_on, is_fine & is_test_fine

        def step(state: tuple[list[Any], Any, Any]) -> tuple[list[Any], Any, Any]:
            carried, goes_on, was_fine = state
            outputs, is_fine = body(*shared, *carried)
            return tested(where_running(goes_on, outputs, carried), was_fine & is_fine)

        last, _, is_fine = lax.while_loop(lambda state: state[1].any(), step, tested(first, True))
        self._answers.append(is_fine)
        return [*map(_arriving, last, body.gives_masks)]

    def _cond(self, params: Any, inputs: Sequence[MaskedValue]) -> list[MaskedValue]:
        index, *operands = self.crossing(inputs)
        branches = [_Body(branch, inputs[1:]) for branch in params["branches"]]
        outputs, is_fine = lax.switch(index, branches, *operands)
        self._answers.append(is_fine)
        masks = map(all, zip(*(branch.gives_masks for branch in branches), strict=True))
        return [*map(_arriving, outputs, masks)]


class _Body:
    """A body as a function that gives its outputs, and whether all was well in it."""

    def __init__(
        self,
        closed: ClosedJaxpr,
        inputs: Sequence[MaskedValue],
        carried: Sequence[MaskedValue] = (),
    ) -> None:
        self._closed = closed
        self._takes_masks = [each.mask is not None for each in inputs]
        self._carries_masks = [each.mask is not None for each in carried]
        #: For each output, once it has been traced, whether any Inf in it is a mask.
        self.gives_masks: list[bool] = []

    def __call__(self, *values: Any) -> tuple[list[Any], Any]:
        screen = _Screen()
        outputs = screen.call(self._closed, [*map(_arriving, values, self._takes_masks)])
        self.gives_masks = [each.mask is not None for each in outputs]
        return screen.crossing(outputs, self._carries_masks), screen.verdict()


def _is_narrow(traced: MaskedValue) -> bool:
    kind = jax.typeof(traced.value)
    return is_float(kind) and jnp.finfo(kind.dtype).maxexp < 128


def _is_truncation(cast: JaxprEqn) -> bool:
    given, made = cast.invars[0].aval.dtype, cast.outvars[0].aval.dtype
    return bool(jnp.issubdtype(given, jnp.floating) and jnp.issubdtype(made, jnp.integer))


def _is_guard(equation: JaxprEqn, inputs: Sequence[MaskedValue]) -> bool:
    """Whether it is `isnan` or `isinf`, which JAX writes as comparisons."""
    if equation.primitive.name not in ("eq", "ne"):
        return False
    has_written_inf = any(each.mask is not None and not jnp.ndim(each.mask) for each in inputs)
    return inputs[0] is inputs[1] or has_written_inf


def _is_stand_in_for_mask(value: Any) -> bool:
    """Whether it is a written number such as -1e9, which is meant to be -Inf in float16."""
    return not isinstance(value, jax.Array) and not np.ndim(value) and np.real(value) <= MASK


def _masks_after(equation: JaxprEqn, inputs: Sequence[MaskedValue], outputs: Sequence[Any]) -> Any:
    """For each output, where the masks among an equation's inputs have gone."""
    name, masks = equation.primitive.name, [each.mask for each in inputs if each.mask is not None]
    if name == "convert_element_type" and _is_stand_in_for_mask(inputs[0].value):
        return outputs
    if not (masks and all(map(is_float, outputs))):
        return [None] * len(outputs)
    if name in traits.MOVING:
        moved = [
            mask if mask is not None else jnp.zeros_like(v) if is_float(jax.typeof(v)) else v
            for v, mask in inputs
        ]
        return private.bind(equation, moved, equation.params)
    # The larger of a mask and a number is that number, which may be an overflow.
    if name in traits.KEEPING_MASKS or (name in ("max", "min") and len(masks) == len(inputs)):
        is_masked = reduce(jnp.logical_or, map(jnp.isinf, masks))
        return [jnp.where(is_masked, outputs[0], 0)]
    return [None] * len(outputs)


# The screened form is held against the program's own on so many calls, and then ever more seldom.
_FIRST_COMPARED = 4
# Where measuring a call takes a run of its own, so many are all measured, and then one in so many.
_MEASURED_IN_FULL, _MEASURED_STRIDE = 64, 32


class Agreement(NamedTuple):
    """Whether the program's own results have the screened form's bits, and no other NaN or Inf."""

    are_same: bool
    are_as_finite: bool


class ScreenedFunction:
    """The compiled, screened form of one jaxpr, and what is known of it from earlier calls.

    The compiler may fuse it in another way, which then rounds differently. So it takes the place of
    the program's own function only while the two are seen to give the same bits.
    """

    def __init__(self, function: NamedJaxpr) -> None:
        jaxprs.check_steppable(function.jaxpr.jaxpr)
        self._function = function
        self._jaxpr = private.without_dead_equations(function.jaxpr)
        # No Inf in a weight is a mask.
        self._trained = [argument.is_trained for argument in function.arguments]
        self._masks: frozenset[int] | None = None
        #: Whether the norms are left out of the form that screens, since they change its bits.
        self._measures_apart = False
        self._calls_measured_apart = 0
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

    @cached_property
    def _stats(self) -> StatsPlan | None:
        return StatsPlan.of(self._function, self._jaxpr) if self.takes_gradient else None

    @cached_property
    def _compiled(self) -> Any:
        return private.jit(partial(screened, self._jaxpr), static_argnums=(0, 1))

    def run(self, arguments: Sequence[Any], stats: StepStats) -> list[Any] | None:
        """A call's results, or None if a NaN or an Inf may have mattered. It fills `stats`."""
        if self._masks is None:
            # Later weights are results of calls that were screened.
            if any(map(holds_inf, compress(arguments, self._trained))):
                return None
            self._masks = self._masks_among(arguments)
        results, is_fine = self._run(arguments, None if self._measures_apart else stats)
        if self._measures_apart and (self._is_due_for_measuring(stats) or not is_fine):
            self._run(arguments, stats)
        if is_fine:
            self._calls += 1
            return [*results]
        if (masks := self._masks_among(arguments)) <= self._masks:
            return None
        self._masks |= masks
        # That is another compiled form, of whose bits nothing is known.
        self._calls = 0
        return self.run(arguments, stats)

    def _run(self, arguments: Sequence[Any], stats: StepStats | None) -> tuple[Any, bool]:
        """A call's results and whether all is well. With `stats`, the norms are taken too."""
        plan = None if stats is None else self._stats
        results, vector = self._compiled(plan, self._masks, *arguments)
        is_fine, *numbers = np.asarray(vector).tolist()
        if plan is not None and stats is not None:
            plan.read(numbers, stats)
        return results, bool(is_fine)

    def _is_due_for_measuring(self, stats: StepStats) -> bool:
        """Count a call whose measuring would take a run of its own. Of many such, few are run."""
        self._calls_measured_apart += 1
        stats.follows_a_gap = self._calls_measured_apart > _MEASURED_IN_FULL
        return not (stats.follows_a_gap and self._calls_measured_apart % _MEASURED_STRIDE)

    def measure(self, arguments: Sequence[Any], stats: StepStats, *, is_skipped: bool) -> None:
        """Run a training step only to fill `stats`. Of many skipped calls, few are run."""
        if not is_skipped:
            self._calls_measured_apart = 0
        can_measure = self.is_repeatable and not self.calls_back and self._stats is not None
        if can_measure and self._is_due_for_measuring(stats):
            self.run(arguments, stats)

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
        """Whether the program has been given this form's results in any call."""
        return self._gives_same_bits and self._calls > _FIRST_COMPARED + 1

    def compare(self, own: Sequence[Any], results: Sequence[Any]) -> Agreement:
        """Compare the program's own results with those of `run`, and remember if they differ."""
        are_equal, are_finite = map(bool, _compare([*own], [*results]))
        are_same = are_equal and [*map(_kind, own)] == [*map(_kind, results)]
        if self._gives_same_bits and not are_same:
            is_untried = not (self._measures_apart or self.has_stood_in)
            may_be_the_norms = is_untried and self._stats is not None
            # A gradient whose norm is taken may be fused in another way, so try without them.
            self._gives_same_bits = self._measures_apart = may_be_the_norms
            self._calls = 0
        return Agreement(are_same, are_finite)


def _kind(value: Any) -> object:
    """An array's type and placement. A later call with others would be compiled again."""
    return jax.typeof(value), getattr(value, "format", None), getattr(value, "committed", None)


@private.jit
def _compare(own: list[Any], results: list[Any]) -> tuple[Any, Any]:
    pairs = [pair for pair in zip(own, results, strict=True) if pair[0].dtype != jax.dtypes.float0]
    equal = [(a == b).all() for a, b in pairs]
    finite = [(jnp.isfinite(a) | (a == b)).all() for a, b in pairs if jaxprs.is_float(a)]
    return jnp.stack([True, *equal]).all(), jnp.stack([True, *finite]).all()
