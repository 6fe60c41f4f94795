"""Imports Keras on a back end that is installed, if the user's program has not imported it yet."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.util import find_spec
from unittest.mock import patch

BACK_ENDS = ("tensorflow", "jax", "torch")


def _import_keras() -> None:
    if "keras" in sys.modules:
        return
    installed = [*filter(find_spec, BACK_ENDS)]
    if "tensorflow" in installed and find_spec("keras"):
        # Keras imports it under any back end, and this keeps its start-up log off the screen.
        importlib.import_module("stepper.importers.tensorflow")
    # Keras's own choice is TensorFlow, whether or not that is there.
    if installed and "tensorflow" not in installed and not os.environ.get("KERAS_BACKEND"):
        with patch.dict(os.environ, KERAS_BACKEND=installed[0]):
            importlib.import_module("keras")


_import_keras()
