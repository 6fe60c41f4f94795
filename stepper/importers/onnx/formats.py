"""Opens ONNX files, messages and onnxruntime's sessions."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from stepper.errors import StepperError
from stepper.importers.onnx.backend import OnnxBackend
from stepper.importers.onnx.files import Weights, read_model
from stepper.importers.onnx.runtime import Provider, Runtime
from stepper.importers.onnx.sessions import MODELS, open_session


def load(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    providers: Sequence[Provider] = (),
    custom_ops: Sequence[str | Path] = (),
) -> OnnxBackend:
    """A `ModelProto`, or the model of an `InferenceSession`."""
    if args is not None or kwargs is not None:
        raise StepperError("An ONNX model takes its inputs from a feed_dict, not from arguments.")
    if isinstance(model, onnxruntime.InferenceSession):
        if providers or custom_ops:
            raise StepperError("A session is stepped with its own providers and custom ops.")
        opened = MODELS.get(model) or open_session(model, None)
        if isinstance(opened, StepperError):
            raise opened
        return opened
    if not isinstance(model, onnx.ModelProto):
        raise StepperError(f"Cannot step a {type(model).__name__}. Give an onnx.ModelProto.")
    # Weights are read when first needed, by which time the owner may have changed them.
    private = onnx.ModelProto()
    private.CopyFrom(model)
    return OnnxBackend(private, Weights(), Runtime(providers, custom_ops))


def load_file(
    path: Path, *, providers: Sequence[Provider] = (), custom_ops: Sequence[str | Path] = ()
) -> OnnxBackend:
    """A .onnx file, to be computed by these execution providers and custom op libraries."""
    model, apart = read_model(path)
    return OnnxBackend(model, Weights(path, apart), Runtime(providers, custom_ops))
