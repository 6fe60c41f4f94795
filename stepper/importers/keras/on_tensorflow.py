"""Opens a call of Keras under its TensorFlow back end."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import tensorflow as tf
from keras import tree

from stepper.engine.backend import Backend
from stepper.importers.keras.calls import KerasCall, declared_inputs, is_array
from stepper.importers.tensorflow.formats import open_callable


def open_call(call: KerasCall) -> Backend:
    """The graph that `tf.function` makes of a call."""
    if not call.args and (declared := declared_inputs(call.function)) is not None:
        specs = tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), declared)
        call = replace(call, args=(specs,))

    inputs = call.inputs()
    # Flat, since TensorFlow and Keras do not take every structure's leaves in the same order.
    tensors = {name: value for name, value in inputs.items() if _is_traced(value)}

    def function(*given: Any) -> Any:
        return call.with_leaves([*(inputs | dict(zip(tensors, given, strict=True))).values()])

    function.__name__, args = call.name, tuple(tensors.values())
    # A ragged or a sparse tensor is several inputs, which TensorFlow names.
    is_plain = len(tf.nest.flatten(args, expand_composites=True)) == len(args)
    # As in `fit`, no Python is converted.
    return open_callable(tf.function(function, autograph=False), args, {}, [*tensors] * is_plain)


def _is_traced(value: Any) -> bool:
    return is_array(value) or tf.is_tensor(value) or isinstance(value, tf.TypeSpec)
