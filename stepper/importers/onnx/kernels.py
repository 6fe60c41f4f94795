"""Computes a node as a model of its own: by onnxruntime, or else by ONNX's reference evaluator."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import FunctionProto, ModelProto, NodeProto, TypeProto, helper, numpy_helper

from stepper.errors import InvalidArgumentError, UnimplementedError
from stepper.graph import Value
from stepper.importers.onnx.private import NoKernel
from stepper.importers.onnx.types import dtype_of, type_key, type_of
from stepper.values.dtypes import is_text

# Types that onnxruntime's Python interface can neither take nor give.
_UNEXCHANGEABLE = re.compile(r"bfloat|float[468]_?e|int[24]\b|complex")
_MOST_SHAPES = 32
_TAKES_OPTIONAL = ("OptionalHasElement", "OptionalGetElement")
# onnxruntime's messages begin with a status code and a place in its C++ source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\[\w+InferenceError\] |\(op_type:\w+\): "
    r"|Non-zero status code returned while running \S+ node. Name:'[^']*' Status Message: "
    r"|\S+\.(?:cc|h|cpp):\d+ (?:(?:\S+ )*?\S*onnxruntime::.*?\)(?: const)?(?: \[with .*?\])? |\w+ )"
)


class Evaluator(NamedTuple):
    name: str
    run: Callable[[Sequence[Value]], Sequence[Value]]


@dataclass(eq=False)
class Kind:
    """An op with its attributes. Nodes of a kind share one evaluator for each set of types."""

    #: The node, with names that do not depend on where in the model it stands.
    proto: NodeProto
    #: Its inputs that are not left empty, then the outer values that its bodies read.
    inputs: Sequence[str]
    opsets: Mapping[str, int]
    functions: Sequence[FunctionProto] = ()
    _by_types: dict[Hashable, Evaluator | None] = field(default_factory=dict, init=False)
    _by_shapes: dict[Hashable, Evaluator] = field(default_factory=dict, init=False)

    def evaluate(self, values: Sequence[Value]) -> tuple[str, Sequence[Value]]:
        """The name of what computed the node's outputs, and the outputs."""
        types = tuple(map(type_key, values))
        failure = None
        if types not in self._by_types:
            try:
                self._by_types[types] = self._by_onnxruntime(values, shaped=False)
            except Exception:
                self._by_types[types] = None
        if evaluator := self._by_types[types]:
            try:
                return evaluator.name, evaluator.run(values)
            except Exception as error:
                failure = None if isinstance(error, NoKernel) else error
        # Some ops work only when the model declares its shapes. A real error comes again.
        try:
            return self._evaluate_for_shapes(values, types)
        except Exception as error:
            if failure is None and isinstance(error, UnimplementedError):
                raise
            raise InvalidArgumentError(plain_reason(failure or error)) from failure or error

    def _evaluate_for_shapes(
        self, values: Sequence[Value], types: Hashable
    ) -> tuple[str, Sequence[Value]]:
        key = (types, *(getattr(value, "shape", None) for value in values))
        if key not in self._by_shapes:
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes.clear()
            try:
                self._by_shapes[key] = self._by_onnxruntime(values, shaped=True)
            except Exception as refusal:
                self._by_shapes[key] = self._fall_back(values, refusal)
        try:
            outputs = self._by_shapes[key].run(values)
        except NoKernel as refusal:
            self._by_shapes[key] = self._fall_back(values, refusal)
            outputs = self._by_shapes[key].run(values)
        return self._by_shapes[key].name, outputs

    def _fall_back(self, values: Sequence[Value], refusal: Exception) -> Evaluator:
        # This check comes first, since the reference evaluator would quietly add float to int64.
        typed = onnx.shape_inference.infer_shapes(
            self._model(values, shaped=True), check_type=True, strict_mode=True
        )
        try:
            return self._by_reference(typed)
        except Exception as error:
            if any(map(_is_unexchangeable, values)):
                return Evaluator("onnxruntime", self._run_with_inputs_embedded)
            op = ".".join(filter(None, (self.proto.domain, self.proto.op_type)))
            raise UnimplementedError(
                f"neither onnxruntime nor onnx.reference can compute {op} "
                f"({plain_reason(refusal)}). Inject its outputs to go on."
            ) from error

    def _model(self, values: Sequence[Value], *, shaped: bool) -> ModelProto:
        arrays = [value for value in values if isinstance(value, np.ndarray)]
        element = type_of(arrays[0] if arrays else np.empty(0, np.float32)).tensor_type.elem_type
        types = [type_of(value, element, shaped=shaped) for value in values]
        if self.proto.op_type in _TAKES_OPTIONAL:
            types = [
                kind if kind.HasField("optional_type") else helper.make_optional_type_proto(kind)
                for kind in types
            ]
        graph = helper.make_graph(
            [self.proto],
            self.proto.op_type,
            [helper.make_value_info(*named) for named in zip(self.inputs, types, strict=True)],
            [onnx.ValueInfoProto(name=name) for name in self.proto.output if name],
        )
        opsets = [helper.make_opsetid(*opset) for opset in self.opsets.items()]
        return helper.make_model(
            graph, opset_imports=opsets, functions=self.functions, ir_version=10
        )

    def _by_onnxruntime(self, values: Sequence[Value], *, shaped: bool) -> Evaluator:
        if any(map(_is_unexchangeable, values)):
            raise TypeError("onnxruntime cannot take these types from Python")
        run, names = _runner(self._model(values, shaped=shaped)), self.inputs
        return Evaluator("onnxruntime", lambda inputs: run(dict(zip(names, inputs, strict=True))))

    def _run_with_inputs_embedded(self, values: Sequence[Value]) -> Sequence[Value]:
        """For ops that onnxruntime alone has, on types that it can read only from a model."""
        model = self._model(values, shaped=False)
        del model.graph.input[:]
        model.graph.initializer.extend(map(numpy_helper.from_array, values, self.inputs))
        return _runner(model)({})

    def _by_reference(self, model: ModelProto) -> Evaluator:
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(model)
        types = [output.type for output in model.graph.output]

        def run(values: Sequence[Value]) -> Sequence[Value]:
            # Some of its ops write to their inputs.
            feeds = dict(zip(self.inputs, deepcopy(list(values)), strict=True))
            with warnings.catch_warnings(action="ignore"):
                return [*map(_as_onnxruntime_would, evaluator.run(None, feeds), types)]

        return Evaluator("onnx.reference", run)


def _is_unexchangeable(value: Value) -> bool:
    if isinstance(value, list):
        return any(map(_is_unexchangeable, value[:1]))
    return isinstance(value, np.ndarray) and bool(_UNEXCHANGEABLE.search(value.dtype.name))


def _as_onnxruntime_would(value: Value, kind: TypeProto) -> Value:
    """The reference evaluator is loose with dtypes, and gives scalars for arrays with no axes."""
    if isinstance(value, list):
        return [_as_onnxruntime_would(item, kind) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(object if is_text(array.dtype) else dtype_of(kind) or array.dtype, "C")


def _runner(model: ModelProto) -> Callable[[Mapping[str, Value]], Sequence[Value]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Dozens of sessions are alive. They share one arena, and their threads spin only in a run.
    _share_an_arena()
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False
    session = open_session(model.SerializeToString(), options)
    if any(_UNEXCHANGEABLE.search(output.type) for output in session.get_outputs()):
        raise TypeError("onnxruntime cannot hand this output to Python")
    # The base class's `run`, since a script that is being debugged has this one replaced.
    run = super(onnxruntime.InferenceSession, session).run
    return partial(run, [output.name for output in model.graph.output])


@cache
def _share_an_arena() -> None:
    """Without one, every big output is fresh pages from the system, which takes half the time."""
    arena, ordinary = (
        onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR,
        onnxruntime.OrtMemType.DEFAULT,
    )
    memory = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, ordinary)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def open_session(
    model: bytes | str, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    # Errors come back as exceptions, so they need no logging.
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def plain_reason(error: Exception) -> str:
    return " ".join(_NOISE.sub("", str(error)).split()) or type(error).__name__
