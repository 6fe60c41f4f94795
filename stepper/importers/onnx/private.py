"""All that stepper uses of onnxruntime that is not public. A test pins each name."""

from __future__ import annotations

from typing import Any

from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

__all__ = ["NoKernel", "model_of"]


def model_of(session: Any) -> str | bytes:
    """The path or the bytes that an `InferenceSession` was made from."""
    return str(session._model_path) if session._model_path else bytes(session._model_bytes or b"")
