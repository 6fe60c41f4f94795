"""Imports TensorFlow, without its start-up log if the user's program has not imported it yet."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_native_log() -> Iterator[None]:
    """Drop what is written to standard error, which C++ does without going through Python."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _import_tensorflow() -> Any:
    if "tensorflow" in sys.modules or "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return importlib.import_module("tensorflow")
    # A kernel's failure is logged as well as raised, and stepper reports it in its own words.
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some lines are written before that level has been read.
    with without_native_log():
        return importlib.import_module("tensorflow")


_import_tensorflow()
