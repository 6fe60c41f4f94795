"""TensorFlow's sessions, functions, Keras models and files, computed by its own kernels."""

from stepper.importers.tensorflow import startup  # noqa: F401
