"""Writes down the primitives of a call that runs outside any `jit`, such as one of `jax.grad`.

To trace such a function would run its Python code twice, and would fail at an `if` on an array.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, set_current_trace
from jax.tree_util import keystr

from stepper.importers.jax import jaxprs, private
from stepper.importers.jax.signatures import (
    Argument,
    NamedJaxpr,
    arguments_at,
    closed_over,
    leaf_paths,
    renaming,
    results_at,
)
from stepper.internal_errors import forward, guard


class Recording(NamedTuple):
    """One call that has run."""

    returned: Any
    function: NamedJaxpr
    arguments: Sequence[Any]

    @property
    def shape(self) -> Hashable:
        """Equal for two recordings that differ only in their values."""
        jaxpr = self.function.jaxpr.jaxpr
        made = (variable for equation in jaxpr.eqns for variable in equation.outvars)
        variables = [*jaxpr.constvars, *jaxpr.invars, *made]
        number = {variable: n for n, variable in enumerate(variables)}.__getitem__
        equations = [
            (each.primitive, *each.params.items(), *map(number, each.invars)) for each in jaxpr.eqns
        ]
        return *(variable.aval for variable in variables), *equations, *map(number, jaxpr.outvars)


def record(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Recording:
    """Call a function once, for real."""
    leaves, paths = jax.tree.leaves((args, kwargs)), leaf_paths(function, args, kwargs)
    given = {path: leaf for path, leaf in zip(paths, leaves, strict=True) if is_result(leaf)}
    recorder = _Recorder()
    inputs = {recorder.note(value): value for value in given.values()}
    with set_current_trace(recorder):
        returned = forward(function, *args, **kwargs)
    results = {keystr(p): v for p, v in jax.tree.leaves_with_path(returned) if is_result(v)}
    outputs = [*map(recorder.variable_of, results.values())]
    numbers = {variable: v for variable, v in recorder.taken.items() if not variable.aval.ndim}
    others = {variable: v for variable, v in recorder.taken.items() if variable.aval.ndim}
    known = closed_over(function)
    signature = [
        *arguments_at([*given]),
        *(Argument(known.get(id(v), "input")) for v in others.values()),
    ]
    inputs |= others
    jaxpr = private.new_jaxpr([*numbers], [*inputs], outputs, recorder.equations)
    name, closed = getattr(function, "__name__", "call"), ClosedJaxpr(jaxpr, [*numbers.values()])
    recorded = renaming.get()(NamedJaxpr(name, closed, signature, results_at([*results])))
    return Recording(returned, recorded, [*inputs.values()])


def is_result(leaf: Any) -> bool:
    """Whether a leaf of what a function returned is one of its recording's outputs."""
    return isinstance(leaf, jax.Array)


class _Recorder(private.EvalTrace):  # type: ignore[misc]
    """JAX hands it each primitive that is to be computed."""

    def __init__(self) -> None:
        super().__init__()
        self.equations: list[JaxprEqn] = []
        #: The values that were used, and that are neither arguments nor made here.
        self.taken: dict[Var, Any] = {}
        self._variables: dict[int, tuple[Callable[[], Any], Var]] = {}

    def note(self, value: Any) -> Var:
        """A new variable for a value, which is not kept alive for that."""
        variable = Var(jax.typeof(value))
        if isinstance(value, jax.Array):
            self._variables[id(value)] = weakref.ref(value), variable
        return variable

    def variable_of(self, value: Any) -> Var:
        reference, variable = self._variables.get(id(value), (lambda: None, None))
        if variable is None or reference() is not value:
            self.taken[variable := self.note(value)] = value
        return variable

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        results = super().process_primitive(primitive, args, params)
        with guard:
            self._note_equation(primitive, args, params, results)
        return results

    def _note_equation(self, primitive: Any, args: Any, params: Any, results: Any) -> None:
        inputs = [*map(self.variable_of, args)]
        # What an effect gave is taken like any value from outside, so that it never runs again.
        if primitive.name not in jaxprs.EFFECTS:
            outputs = [*map(self.note, results if primitive.multiple_results else [results])]
            self.equations.append(private.new_equation(primitive, inputs, outputs, params))
        elif not results:
            # Only what a print takes matters. Its callback would make each recording a new shape.
            _, effects = primitive.abstract_eval(*(each.aval for each in inputs), **params)
            equation = private.new_equation(primitive, inputs, [], {})
            self.equations.append(equation.replace(effects=effects))

    def process_call(self, primitive: Any, function: Any, args: Any, params: Any, /) -> Any:
        with set_current_trace(self):
            return function.call_wrapped(*args)

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **how: Any) -> Any:
        return self.process_call(primitive, function, rest[-1], how)

    process_custom_vjp_call = process_custom_jvp_call
