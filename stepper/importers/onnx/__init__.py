"""ONNX models, with each node computed by onnxruntime."""

import onnxruntime  # noqa: F401
