"""The rows of `keras_fit`, with torch beneath."""

import os

os.environ["KERAS_BACKEND"] = "torch"

from benchmarks.keras_fit import rows  # noqa: F401
