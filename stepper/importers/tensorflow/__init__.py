"""TensorFlow's sessions, functions, Keras models and files, computed by its own kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepper.errors import StepperError
from stepper.importers.tensorflow.startup import tf as tf

# isort: split
from stepper.importers.tensorflow.files import load_file as load_file
from stepper.importers.tensorflow.sessions import SessionRuntime
from stepper.importers.tensorflow.tracing import open_callable
from stepper.runtime import Runtime


def load(model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None) -> Runtime:
    """A v1 session, a `tf.function`, a concrete function or a Keras model."""
    if isinstance(model, tf.compat.v1.Session | tf.compat.v1.InteractiveSession):
        if args is not None or kwargs:
            raise StepperError("A session takes no arguments. Give fetches and a feed_dict.")
        return SessionRuntime(model)
    if not callable(model):
        raise StepperError(
            f"Cannot step a {type(model).__name__}. Give a tf.compat.v1.Session, a tf.function, "
            "a concrete function or a Keras model."
        )
    return open_callable(model, args, kwargs or {})
