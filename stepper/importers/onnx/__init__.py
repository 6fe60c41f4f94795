"""ONNX models, with each node computed by onnxruntime."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from stepper.errors import StepperError
from stepper.importers.onnx.runtime import OnnxRuntime


def load(model: Any, args: Any = None, kwargs: Any = None) -> OnnxRuntime:
    """A `ModelProto`, or the model of an `InferenceSession`."""
    if args is not None or kwargs is not None:
        raise StepperError("An ONNX model takes its inputs from a feed_dict, not from arguments.")
    if isinstance(model, onnxruntime.InferenceSession):
        if model._model_path:
            return load_file(Path(model._model_path))
        return OnnxRuntime(_parse(model._model_bytes or b"", "The session's model"))
    if not isinstance(model, onnx.ModelProto):
        raise StepperError(f"Cannot step a {type(model).__name__}. Give an onnx.ModelProto.")
    # Weights are read when first needed, by which time the owner may have changed them.
    private = onnx.ModelProto()
    private.CopyFrom(model)
    return OnnxRuntime(private)


def load_file(path: Path) -> OnnxRuntime:
    return OnnxRuntime(_parse(path.read_bytes(), str(path)), path)


def _parse(data: bytes, what: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        if data.startswith(b"version https://git-lfs"):
            raise StepperError(f"{what} is a Git LFS pointer. Run: git lfs pull") from error
        raise StepperError(f"{what} is not an ONNX model, or it is cut off.") from error
    if not model.HasField("graph") or not model.opset_import:
        raise StepperError(f"{what} is not an ONNX model, or it is cut off.")
    return model
