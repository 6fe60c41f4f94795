"""An ONNX model's feeds and whole run."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from stepper.engine.numpy_backend import NumpyBackend
from stepper.errors import StepperError
from stepper.graph import Tensor, Value
from stepper.importers.onnx.reader import ModelReader
from stepper.importers.onnx.runtime import Runtime, plain_reason, runner_of
from stepper.importers.onnx.types import declare, fit, type_of
from stepper.importers.onnx.weights import Weights


class OnnxBackend(NumpyBackend):
    """One open ONNX model. `session` is the program's own for it, if there is one."""

    text = str
    saved_as = "onnx"

    def __init__(
        self, model: onnx.ModelProto, weights: Weights, runtime: Runtime, session: Any = None
    ) -> None:
        self.weights = weights
        self.reader = ModelReader(model, weights, runtime)
        self._session = None if session is None else weakref.ref(session)
        super().__init__(self.reader.graph)

    def from_numpy(self, value: Any, tensor: Tensor, like: Value = None) -> Value:
        if tensor.dtype is None and like is None and tensor in self.reader.inferred_types:
            self.reader.types[tensor] = self.reader.inferred_types[tensor]
            declare(tensor, self.reader.types[tensor])
            tensor.shape = None
        if tensor.form != "dense":
            return fit(value, self.reader.types[tensor])
        if isinstance(like, list | dict):
            return fit(value, type_of(like))
        admitted = super().from_numpy(value, tensor, like)
        if tensor.dtype is None and like is None and admitted.dtype == np.float64:
            # Nothing says what the type is, and Python's and numpy's default is seldom a model's.
            return admitted.astype(np.float32)
        return admitted

    def run_whole(self, feeds: Mapping[Tensor, Value]) -> Sequence[Value]:
        try:
            return runner_of(self._whole_session())({t.name: v for t, v in feeds.items()})
        except Exception as error:
            reason = plain_reason(error)
            raise StepperError(f"onnxruntime cannot run the whole model: {reason}") from error

    def _whole_session(self) -> Any:
        if self._session is not None and (session := self._session()) is not None:
            return session
        path, runtime = self.weights.model_path, self.reader.runtime
        source = str(path) if path else self.reader.model.SerializeToString()
        return runtime.open(source, runtime.options())
