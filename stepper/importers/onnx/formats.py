"""Opens ONNX files, messages and onnxruntime's sessions."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from stepper.errors import StepperError
from stepper.importers.onnx.backend import OnnxBackend
from stepper.importers.onnx.files import parse_model, read_model
from stepper.importers.onnx.private import model_of


def load(model: Any, args: Any = None, kwargs: Any = None) -> OnnxBackend:
    """A `ModelProto`, or the model of an `InferenceSession`."""
    if args is not None or kwargs is not None:
        raise StepperError("An ONNX model takes its inputs from a feed_dict, not from arguments.")
    if isinstance(model, onnxruntime.InferenceSession):
        if isinstance(source := model_of(model), str):
            return load_file(Path(source))
        return OnnxBackend(parse_model(source, "The session's model"))
    if not isinstance(model, onnx.ModelProto):
        raise StepperError(f"Cannot step a {type(model).__name__}. Give an onnx.ModelProto.")
    # Weights are read when first needed, by which time the owner may have changed them.
    private = onnx.ModelProto()
    private.CopyFrom(model)
    return OnnxBackend(private)


def load_file(path: Path) -> OnnxBackend:
    model, apart = read_model(path)
    return OnnxBackend(model, path, apart)
