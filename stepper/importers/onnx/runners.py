"""Other runtimes, which take a whole ONNX model and give its outputs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from onnx import ModelProto

from stepper.errors import RunnerError, StepperError, import_extra
from stepper.graph import Value
from stepper.text import counted
from stepper.values.arrays import map_nested


@dataclass
class OtherRuntime:
    """A function from a model and its feeds to its outputs, and what a report calls it."""

    name: str
    function: Callable[[ModelProto, dict[str, Value]], Any]

    @classmethod
    def of(cls, runner: Any) -> OtherRuntime:
        """The runtime of this name, or the user's own function."""
        if callable(runner):
            return cls("the runner", runner)
        if str(runner).lower() != "openvino":
            raise StepperError(f'A runner is a function or "openvino", not {runner!r:.60}.')
        _import_openvino()
        return cls("OpenVINO", _run_in_openvino)

    def run(self, model: ModelProto, feeds: Mapping[str, Value]) -> Sequence[Value]:
        """A model's outputs. The function gets copies, and may go on using what it returns."""
        names = [output.name for output in model.graph.output]
        try:
            results = self.function(model, {name: _copied(v) for name, v in feeds.items()})
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            raise RunnerError(self.name, reason) from error
        if not isinstance(results, list | tuple) or len(results) != len(names):
            is_list = isinstance(results, list | tuple)
            given = f"a list of {len(results)}" if is_list else f"a {type(results).__name__}"
            wanted = f"a list of the model's {counted(len(names), 'output')}"
            raise StepperError(f"The runner must return {wanted}, not {given}.")
        return [*map(_copied, results)]


def _copied(value: Value) -> Value:
    return map_nested(lambda leaf: leaf if np.isscalar(leaf) else np.array(leaf), value)


def _import_openvino() -> ModuleType:
    """Importing it would report to its makers over the network, if it found their package."""
    is_blocked = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
    try:
        return import_extra("openvino", "openvino")
    finally:
        if is_blocked:
            del sys.modules["openvino_telemetry"]


def _run_in_openvino(model: ModelProto, feeds: dict[str, Value]) -> list[Value]:
    core = _import_openvino().Core()
    # By default it computes a float32 model in 16 bits, on processors that have them.
    options = {"EXECUTION_MODE_HINT": "ACCURACY"}
    compiled = core.compile_model(core.read_model(model.SerializeToString(), b""), "CPU", options)
    # It leaves out the inputs that nothing needs, and may give a tensor several names.
    used = {port: feeds[name] for port in compiled.inputs for name in port.names & feeds.keys()}
    # onnxruntime's int64 is numpy's `longlong`, which OpenVINO knows only by its other name.
    used = {port: a.view(a.dtype.name) if a.dtype.kind in "iu" else a for port, a in used.items()}
    return [*compiled(used).to_tuple()]
