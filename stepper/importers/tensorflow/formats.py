"""Opens TensorFlow's sessions, functions, Keras models and files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from stepper.engine.backend import Backend
from stepper.errors import StepperError
from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.files import load_file as load_file
from stepper.importers.tensorflow.sessions import SessionBackend
from stepper.importers.tensorflow.tracing import open_callable


def load(model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None) -> Backend:
    """A v1 session, a function of TensorFlow ops, a concrete function or a `tf.Module`."""
    if isinstance(model, private.Monitored):
        model = private.session_within(model)
    if isinstance(model, tf.compat.v1.Session | tf.compat.v1.InteractiveSession):
        if args is not None or kwargs:
            raise StepperError("A session takes no arguments. Give fetches and a feed_dict.")
        return SessionBackend(model)
    if not callable(model):
        raise StepperError(
            f"Cannot step a {type(model).__name__}. Give a tf.compat.v1.Session, a tf.function, "
            "a concrete function or a Keras model."
        )
    return open_callable(model, args, kwargs or {})
