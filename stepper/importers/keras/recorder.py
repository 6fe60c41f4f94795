"""Records one call of a Keras model or method, or of any function that uses Keras."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from stepper.engine.formats import Recorded
from stepper.importers.keras.calls import KerasCall
from stepper.importers.keras.formats import explained


def can_record(thing: Any) -> bool:
    """The other back ends make graphs, so there a call is opened instead."""
    return bool(keras.backend.backend() == "torch")


def record(function: Any, args: Any, kwargs: Mapping[str, Any] | None, undo: bool) -> Recorded[Any]:
    """Call a function once. With `undo`, then put back the variables and the generators."""
    from stepper.importers.keras import on_torch

    call = KerasCall.of(function, args, kwargs)
    with explained(call):
        call.build()
    return on_torch.record(call, undo)
