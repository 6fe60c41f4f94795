"""Opens a call of Keras under its TensorFlow back end."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import tensorflow as tf
from keras import tree

from stepper.engine.backend import Backend
from stepper.importers.keras.calls import Call, declared_inputs, is_array
from stepper.importers.tensorflow.tracing import open_callable


def open_call(call: Call) -> Backend:
    """The graph that `tf.function` makes of a call."""
    if not call.args and (declared := declared_inputs(call.function)) is not None:
        specs = tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), declared)
        call = replace(call, args=(specs,))

    def function(*args: Any, **kwargs: Any) -> Any:
        return call.function(*args, **kwargs)

    function.__name__ = call.name
    inputs = call.inputs()
    names = [name for name, x in inputs.items() if is_array(x) or isinstance(x, tf.TensorSpec)]
    # A ragged or a sparse tensor is several inputs, which TensorFlow names.
    is_plain = len(tf.nest.flatten([*inputs.values()], expand_composites=True)) == len(inputs)
    # As in `fit`, no Python is converted.
    traced = tf.function(function, autograph=False)
    return open_callable(traced, call.args, call.kwargs, names if is_plain else ())
