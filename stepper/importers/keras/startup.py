"""Imports Keras on a back end that is installed, if the user's program has not imported it yet."""

from __future__ import annotations

import importlib
import json
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

BACK_ENDS = ("tensorflow", "jax", "torch")


def chosen_back_end() -> str:
    """The back end that Keras would take, from the environment or from its `keras.json`."""
    settings = {}
    with suppress(OSError, ValueError):
        home = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser()
        settings = json.loads((home / "keras.json").read_bytes())
    return os.environ.get("KERAS_BACKEND") or str(settings.get("backend", "tensorflow"))


def _import_keras() -> None:
    if "keras" in sys.modules:
        return
    installed = [*filter(find_spec, BACK_ENDS)]
    if "tensorflow" in installed and find_spec("keras"):
        # Keras imports it under any back end, and this keeps its start-up log off the screen.
        importlib.import_module("stepper.importers.tensorflow")
    # Keras's default is TensorFlow, whether or not that is there.
    if installed and "tensorflow" not in installed and chosen_back_end() == "tensorflow":
        with patch.dict(os.environ, KERAS_BACKEND=installed[0]):
            importlib.import_module("keras")


_import_keras()
