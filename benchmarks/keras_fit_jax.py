"""The rows of `keras_fit`, with jax beneath."""

import os

os.environ["KERAS_BACKEND"] = "jax"

from benchmarks.keras_fit import rows  # noqa: F401
