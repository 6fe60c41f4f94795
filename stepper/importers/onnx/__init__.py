"""ONNX models, with each node computed by onnxruntime."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from stepper.errors import StepperError
from stepper.importers.onnx.files import parse_model, read_model
from stepper.importers.onnx.runtime import OnnxRuntime


def load(model: Any, args: Any = None, kwargs: Any = None) -> OnnxRuntime:
    """A `ModelProto`, or the model of an `InferenceSession`."""
    if args is not None or kwargs is not None:
        raise StepperError("An ONNX model takes its inputs from a feed_dict, not from arguments.")
    if isinstance(model, onnxruntime.InferenceSession):
        if model._model_path:
            return load_file(Path(model._model_path))
        return OnnxRuntime(parse_model(model._model_bytes or b"", "The session's model"))
    if not isinstance(model, onnx.ModelProto):
        raise StepperError(f"Cannot step a {type(model).__name__}. Give an onnx.ModelProto.")
    # Weights are read when first needed, by which time the owner may have changed them.
    private = onnx.ModelProto()
    private.CopyFrom(model)
    return OnnxRuntime(private)


def load_file(path: Path) -> OnnxRuntime:
    model, apart = read_model(path)
    return OnnxRuntime(model, path, apart)
