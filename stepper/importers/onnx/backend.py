"""The backend of an ONNX model: its feeds, its whole runs, and its other capabilities."""

from __future__ import annotations

import weakref
from collections.abc import Container, Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from uuid import uuid4

import numpy as np
import onnx
from onnxruntime import GraphOptimizationLevel

from stepper.closure import Closure
from stepper.engine.backend import Backend
from stepper.engine.capabilities import (
    ConversionRules,
    Cuts,
    MixedModel,
    MixedPrecision,
    Quantisation,
    QuantisedOp,
    SideFiles,
)
from stepper.graph import Node, Tensor, Value
from stepper.importers.onnx.files import Weights, read_model, read_test_data
from stepper.importers.onnx.mixed_precision import conversion_rules, save_mixed
from stepper.importers.onnx.reader import ModelReader
from stepper.importers.onnx.runners import (
    OtherRuntime,
    run_optimised,
    run_optimised_cut,
    run_session,
)
from stepper.importers.onnx.runtime import Runtime
from stepper.importers.onnx.traits import float_name, quantised_op
from stepper.importers.onnx.types import declare, fit, type_of
from stepper.importers.onnx.writer import write_model
from stepper.saving.saver import Snapshot
from stepper.values.dtypes import DType


class OnnxBackend(Backend, Cuts, MixedPrecision, Quantisation, SideFiles):
    """One open ONNX model. `session` is the program's own for it, if there is one."""

    text = str
    saved_as = "onnx"
    other_runtime: OtherRuntime | None = None
    mixed_suffix = ".onnx"
    _optimisation = GraphOptimizationLevel.ORT_ENABLE_ALL

    def __init__(
        self, model: onnx.ModelProto, weights: Weights, runtime: Runtime, session: Any = None
    ) -> None:
        self.weights = weights
        self.reader = ModelReader(model, weights, runtime)
        self._session = None if session is None else weakref.ref(session)
        self._key = uuid4()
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
        if self.other_runtime is None and all(t.node not in self.reader.protos for t in feeds):
            return self._run_optimised({t.name: value for t, value in feeds.items()})
        closure = Closure(self.graph, self.graph.outputs, feeds)
        nodes = [node for node in closure.order if node not in closure.cut]
        outputs = dict.fromkeys(self.graph.outputs)
        results = dict(zip(outputs, self.run_cut(nodes, feeds, outputs), strict=True))
        return [results[tensor] for tensor in self.graph.outputs]

    def run_cut(
        self, nodes: Sequence[Node], feeds: Mapping[Tensor, Value], outputs: Mapping[Tensor, Value]
    ) -> Sequence[Value]:
        part = Snapshot(self, self.graph, nodes, feeds, {}, [*outputs], [*outputs])
        part.results = {t.name: value for t, value in outputs.items() if value is not None}
        named = {t.name: value for t, value in feeds.items()}
        with TemporaryDirectory(prefix="stepper-") as folder:
            path = Path(folder, "cut.onnx")
            write_model(self.reader, part, path)
            if self.other_runtime is None:
                return run_optimised_cut(self.reader.runtime, path, named)
            model = onnx.load(path)
        return self.other_runtime.run(model, named)

    def with_runtime(self, runner: Any) -> Self:
        backend = copy(self)
        backend.other_runtime = OtherRuntime.of(runner)
        backend.whole_run_name = backend.other_runtime.name
        return backend

    def weight_files(self) -> Sequence[str]:
        return self.weights.locations

    def read_test_data(self, folder: Path) -> dict[Tensor, Value]:
        return read_test_data(folder, self.graph.inputs, self.reader.types)

    def _run_optimised(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        if self._session is not None and (session := self._session()) is not None:
            return run_session(lambda: session, feeds, "the whole model")
        # A random op's draws depend on the session's earlier runs.
        draws = any(node.states for node in self.graph.nodes.values())
        path, model = self.weights.model_path, self.reader.model
        source = partial(str, path) if path else model.SerializeToString
        key = None if draws else self._key
        return run_optimised(self.reader.runtime, source, feeds, self._optimisation, key)

    def conversion_rules(self, dtype: DType, floats: Container[Tensor]) -> ConversionRules:
        return conversion_rules(self.reader, dtype, floats)

    def save_mixed(self, mixed: MixedModel, path: Path, weights: Path) -> Self:
        save_mixed(self.reader, mixed, path, weights)
        model, apart = read_model(path)
        written = type(self)(model, Weights(path, apart), self.reader.runtime)
        # The levels above only suit a model to this CPU, and they crash on some valid float16 ones.
        written._optimisation = GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        return written

    def quantised_op(self, node: Node) -> QuantisedOp | None:
        proto = self.reader.protos.get(node)
        return None if proto is None else quantised_op(node, proto)

    def float_name(self, node: Node) -> str:
        return float_name(node)
