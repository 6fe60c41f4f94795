"""Opens a call of Keras under its JAX back end, as a pure function of its variables."""

from __future__ import annotations

from functools import partial
from typing import Any

import keras
from keras import tree

from stepper.engine.backend import Backend
from stepper.importers.jax.formats import load
from stepper.importers.jax.signatures import Argument, Function
from stepper.importers.keras.calls import Call, is_array
from stepper.importers.keras.jax_hooks import as_arguments, name_step, named, state_of


def open_call(call: Call) -> Backend:
    """The graph of a call. A step that is given only a batch gets the model's present state."""
    return _open_step(call) if call.is_step else _open_stateless(call)


def _open_step(call: Call) -> Backend:
    def step(state: Any, data: Any) -> Any:
        result, state_after = call.function(state, data)
        # A prediction returns only the part of the state that it can change.
        return result if call.method == "predict_step" else (result, state_after)

    step.__name__ = call.name
    present = tree.map_structure(lambda v: v.value, state_of(call.owner, call.method))
    with named(partial(name_step, call.owner, call.method)):
        return load(step, call.args if call.has_state else (present, *call.args))


def _open_stateless(call: Call) -> Backend:
    variables, inputs = [*call.variables().values()], call.inputs()
    arrays = {name: value for name, value in inputs.items() if is_array(value)}

    def function(weights: list[Any], given: list[Any]) -> Any:
        with keras.StatelessScope([*zip(variables, weights, strict=True)]):
            return call.with_leaves([*(inputs | dict(zip(arrays, given, strict=True))).values()])

    def rename(traced: Function) -> Function:
        return traced._replace(arguments=[*as_arguments(variables), *map(Argument, arrays)])

    function.__name__ = call.name
    given = [*map(keras.ops.convert_to_tensor, arrays.values())]
    with named(rename):
        return load(function, ([variable.value for variable in variables], given))
