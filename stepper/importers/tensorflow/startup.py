"""Imports TensorFlow, without its start-up log if the user's program has not imported it yet."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any


def import_quietly(module: str) -> Any:
    if "tensorflow" in sys.modules or "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return importlib.import_module(module)
    # A kernel's failure is logged as well as raised, and stepper reports it in its own words.
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some lines are written by C++ before it has read that level.
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return importlib.import_module(module)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


tf = import_quietly("tensorflow")
