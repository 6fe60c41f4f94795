"""Keras on its JAX back end, where a call is a pure function of the model's variables.

Keras hands each step its variables as nested lists. This gives them their names.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any

import jax
import keras
from keras import tree

from stepper.engine.backend import Backend
from stepper.importers.jax import values
from stepper.importers.jax.formats import load
from stepper.importers.jax.host import HOST
from stepper.importers.jax.signatures import Argument, NamedJaxpr, renaming
from stepper.importers.keras import private
from stepper.importers.keras.calls import DATA, KerasCall, is_array, paths_of
from stepper.patches import Patch, patched


def open_call(call: KerasCall) -> Backend:
    """The graph of a call. A step that is given only a batch gets the model's present state."""
    return _open_step(call) if call.is_step else _open_stateless(call)


def _open_step(call: KerasCall) -> Backend:
    def step(state: Any, data: Any) -> Any:
        result, state_after = call.function(state, data)
        # A prediction returns only the part of the state that it can change.
        return result if call.method == "predict_step" else (result, state_after)

    step.__name__ = call.name
    present = tree.map_structure(lambda v: v.value, state_of(call.owner, call.method))
    with named(partial(name_step, call.owner, call.method)):
        return load(step, call.args if call.has_state else (present, *call.args))


def _open_stateless(call: KerasCall) -> Backend:
    variables, inputs = [*call.variables().values()], call.inputs()
    arrays = {name: value for name, value in inputs.items() if is_array(value)}

    def function(weights: list[Any], given: list[Any]) -> Any:
        with keras.StatelessScope([*zip(variables, weights, strict=True)]):
            return call.with_leaves([*(inputs | dict(zip(arrays, given, strict=True))).values()])

    def rename(traced: NamedJaxpr) -> NamedJaxpr:
        return traced._replace(arguments=[*as_arguments(variables), *map(Argument, arrays)])

    function.__name__ = call.name
    given = [*map(keras.ops.convert_to_tensor, arrays.values())]
    with named(rename):
        return load(function, ([variable.value for variable in variables], given))


def hooked() -> AbstractContextManager[None]:
    """Keep the patches in place for a `with` block."""
    return patched(PATCHES)


def state_of(model: Any, step: str) -> tuple[list[Any], ...]:
    """The variables that a step takes and returns, nested as it does."""
    state = [model.trainable_variables, model.non_trainable_variables]
    state += [model.optimizer.variables] if step == "train_step" else []
    return (*state, *([] if step == "predict_step" else [model.metrics_variables]))


@contextmanager
def named(rename: Callable[[NamedJaxpr], NamedJaxpr]) -> Iterator[None]:
    """Have the functions that are opened within a `with` block renamed."""
    token = renaming.set(rename)
    try:
        yield
    finally:
        renaming.reset(token)


def as_arguments(variables: Sequence[Any]) -> list[Argument]:
    """The arguments that stand for these variables."""
    return [
        Argument(name, True, variable.trainable, variable.name == "dynamic_scale")
        for name, variable in zip(paths_of(variables), variables, strict=True)
    ]


def name_step(model: Any, step: str, function: NamedJaxpr) -> NamedJaxpr:
    """Name a step's arguments and results. It takes the variables first, and returns them last."""
    variables = [variable for part in state_of(model, step) for variable in part]
    count = len(variables)
    shapes = [tuple(variable.shape) for variable in variables]
    if [kind.shape for kind in function.jaxpr.in_avals[:count]] != shapes:
        return function
    state = as_arguments(variables)
    data = [
        Argument(_batch_name(each.name)) if each.name.partition(".")[0] == "data" else each
        for each in function.arguments[count:]
    ]
    results, first = [*function.results], len(function.results) - count
    if first >= 0 and [kind.shape for kind in function.jaxpr.out_avals[first:]] == shapes:
        word = "output" if step == "predict_step" else "logs"
        own = [name.replace("output.0", word, 1) for name in results[:first]]
        results = [*own, *(f"{argument.name}/update" for argument in state)]
    return function._replace(arguments=[*state, *data], results=results)


def _batch_name(name: str) -> str:
    """`data.0.ids` is `x_ids`, as it is under the other back ends."""
    _, *keys = name.split(".")
    parts = {str(number): word for number, word in enumerate(DATA)}
    return "_".join([parts[keys[0]], *keys[1:]] if keys and keys[0] in parts else ["x", *keys])


def _naming(make: Callable[..., Any], kind: str) -> Callable[..., Any]:
    @wraps(make)
    def make_named(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = getattr(model, attribute := f"{kind}_function")
        result = make(model, *args, **kwargs)
        if (function := getattr(model, attribute)) is not before:
            setattr(model, attribute, named(partial(name_step, model, f"{kind}_step"))(function))
        return result

    return make_named


def _with_watched_steps(make: Callable[..., Any]) -> Callable[..., Any]:
    """A step is one call also where Keras does not compile it."""

    @wraps(make)
    def make_function(model: Any, step: Any, /, *args: Any, **kwargs: Any) -> Any:
        def jit(function: Any, **options: Any) -> Any:
            # Keras may have been imported before JAX was watched, or while it was last time.
            jitted = jax.jit(function, **options)
            return _keeping_state(model, jitted) if "donate_argnums" in options else jitted

        if model.run_eagerly or not model.jit_compile:
            step = _keeping_state(model, HOST.as_one_call(step))
        trainer = sys.modules[private.JAX_TRAINER]
        watched_jit = Patch(trainer, "jit", lambda original: jit, "hand over each step")
        with patched([] if keras.config.is_nnx_enabled() else [watched_jit]):
            return make(model, step, *args, **kwargs)

    return make_function


def _keeping_state(model: Any, step: Callable[..., Any]) -> Callable[..., Any]:
    """Keras empties a model's variables for a step, so one that never returns would lose them."""

    @wraps(step, updated=())
    def call(state: Any, *data: Any) -> Any:
        try:
            return step(state, *data)
        except SystemExit:
            if all(map(values.is_alive, jax.tree.leaves(state))):
                private.put_back(model, state)
            raise

    return call


PATCHES = [
    Patch(keras.Model, private.MAKE_FUNCTION, _with_watched_steps, "make each step one call"),
    *(
        Patch(keras.Model, f"make_{kind}_function", partial(_naming, kind=kind), "name variables")
        for kind in ("train", "test", "predict")
    ),
]
