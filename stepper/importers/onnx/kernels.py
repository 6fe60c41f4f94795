"""Computes a node as a model of its own: by onnxruntime, or else by ONNX's reference evaluator."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx
from onnx import FunctionProto, ModelProto, NodeProto, TypeProto, helper

from stepper.errors import InvalidArgumentError, UnimplementedError
from stepper.graph import Value
from stepper.importers.onnx.functions import subgraphs
from stepper.importers.onnx.private import NoKernel
from stepper.importers.onnx.reference import reference_evaluator
from stepper.importers.onnx.runtime import Runtime, plain_reason
from stepper.importers.onnx.traps import safe_to_divide
from stepper.importers.onnx.types import dtype_of, type_key, type_of
from stepper.values.arrays import all_finite
from stepper.values.dtypes import Array, DType, widened

#: The name of what computed a node's outputs, and the outputs.
Computed: TypeAlias = tuple[str, Sequence[Value]]
Evaluator: TypeAlias = Callable[[Sequence[Value]], Computed]

_REFERENCE = "onnx.reference"
_MOST_SHAPES = 32
_TAKES_OPTIONAL = ("OptionalHasElement", "OptionalGetElement")
_HALF_TYPES = ("float16", "bfloat16")
#: Ops that mean something else for an input of another type.
_BOUND_TO_TYPES = ("BitCast", "Cast", "CastLike", "Pack", "QuantizeLinear", "Unpack")


@dataclass(eq=False)
class Kind:
    """An op with its attributes. Nodes of a kind share one evaluator for each set of types."""

    #: The node, with names that do not depend on where in the model it stands.
    proto: NodeProto
    #: Its inputs that are not left empty, then the outer values that its bodies read.
    inputs: Sequence[str]
    opsets: Mapping[str, int]
    runtime: Runtime
    functions: Sequence[FunctionProto] = ()
    #: Whether a run depends on those before it, as a random op's does.
    has_state: bool = False
    _by_types: dict[Hashable, Evaluator | None] = field(default_factory=dict, init=False)
    _by_shapes: dict[Hashable, Evaluator] = field(default_factory=dict, init=False)

    def evaluate(self, values: Sequence[Value]) -> Computed:
        """Compute the node, or raise an `OpError` that says why it cannot be."""
        if self.proto.op_type in ("Div", "Mod") and not self.proto.domain:
            values = safe_to_divide(self.proto.op_type, values)
        types = tuple(map(type_key, values))
        failure = None
        if types not in self._by_types:
            try:
                self._by_types[types] = self._by_onnxruntime(self._model(values, shaped=False))
            except Exception:
                self._by_types[types] = None
        if evaluator := self._by_types[types]:
            try:
                return evaluator(values)
            except Exception as error:
                failure = None if isinstance(error, NoKernel) else error
        # Some ops work only when the model declares its shapes. A real error comes again.
        try:
            return self._evaluate_for_shapes(values, types)
        except Exception as error:
            if failure is None and isinstance(error, UnimplementedError):
                raise
            raise InvalidArgumentError(plain_reason(failure or error)) from failure or error

    def evaluate_declared(
        self, values: Sequence[Value], declared: Sequence[TypeProto | None]
    ) -> Computed:
        """Have onnxruntime compute the node, for inputs that are declared to have these types."""
        model = self._model(values, shaped=True)
        for formal, kind in zip(model.graph.input, declared, strict=True):
            if kind is not None:
                formal.type.CopyFrom(kind)
        key = tuple(formal.SerializeToString() for formal in model.graph.input)
        return self._remembered(key, lambda: self._by_onnxruntime(model))(values)

    def _remembered(self, key: Hashable, make: Callable[[], Evaluator]) -> Evaluator:
        if key not in self._by_shapes:
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes.clear()
            self._by_shapes[key] = make()
        return self._by_shapes[key]

    def _evaluate_for_shapes(self, values: Sequence[Value], types: Hashable) -> Computed:
        def make() -> Evaluator:
            try:
                return self._by_onnxruntime(self._model(values, shaped=True))
            except Exception as refusal:
                return self._fall_back(values, refusal)

        key = (types, *(getattr(value, "shape", None) for value in values))
        try:
            return self._remembered(key, make)(values)
        except NoKernel as refusal:
            self._by_shapes[key] = self._fall_back(values, refusal)
            return self._by_shapes[key](values)

    def _fall_back(self, values: Sequence[Value], refusal: Exception) -> Evaluator:
        typed = self._typed_model(values)
        half = next((value.dtype for value in values if _is_half(value)), None)
        if half is not None and self._can_retype():
            return self._in_float32([dtype_of(output.type) for output in typed.graph.output], half)
        try:
            run = reference_evaluator(typed)
        except UnimplementedError:
            raise
        except Exception as error:
            op = ".".join(filter(None, (self.proto.domain, self.proto.op_type)))
            advice = (
                "Give its library with --custom-ops, or inject" if self.proto.domain else "Inject"
            )
            raise UnimplementedError(
                f"neither onnxruntime nor onnx.reference can compute {op} "
                f"({plain_reason(refusal)}). {advice} its outputs to go on."
            ) from error
        return lambda inputs: (_REFERENCE, self._with_true_nonfinites(inputs, run(inputs)))

    def _with_true_nonfinites(
        self, values: Sequence[Value], outputs: Sequence[Value]
    ) -> Sequence[Value]:
        """The reference evaluator's pools drop a NaN, and its `Resize` turns an Inf into many NaNs.

        So where float64 inputs hold either, onnxruntime's float32 kernel says where they go.
        """
        if (
            all(all_finite(value) for value in values if _is_double(value))
            or not self._can_retype()
        ):
            return outputs
        with np.errstate(all="ignore"):
            narrow = [value.astype(np.float32) if _is_double(value) else value for value in values]
        try:
            _, checks = self._by_onnxruntime(self._model(narrow, shaped=True))(narrow)
        except Exception:
            return outputs
        return [
            np.where(np.isfinite(ours) & np.isfinite(check), ours, check)
            if _is_double(ours) and ours.shape == check.shape
            else ours
            for ours, check in zip(outputs, checks, strict=True)
        ]

    def _typed_model(self, values: Sequence[Value]) -> ModelProto:
        # With checks, since the reference evaluator would quietly add float to int64.
        model = self._model(values, shaped=True)
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)

    def _can_retype(self) -> bool:
        op = self.proto.op_type
        holds_tensors = op.startswith(("Sequence", "Optional")) or op == "SplitToSequence"
        return not (op in _BOUND_TO_TYPES or holds_tensors or any(subgraphs(self.proto)))

    def _in_float32(self, dtypes: Sequence[DType | None], half: DType) -> Evaluator:
        """Compute in float32 and round once, as half-precision hardware does."""

        def rounded(output: Array, dtype: DType | None) -> Array:
            # Inference does not know the ops of other domains.
            guess = half if output.dtype == np.float32 else output.dtype
            with np.errstate(all="ignore"):
                return output.astype(guess if dtype is None else dtype, copy=False)

        def run(values: Sequence[Value]) -> Computed:
            wide = [widened(value) if _is_half(value) else value for value in values]
            try:
                name, outputs = self.evaluate(wide)
            except InvalidArgumentError as error:
                # The float32 kernel is only a stand-in, and may lack a case that the op allows.
                try:
                    name, outputs = _REFERENCE, reference_evaluator(self._typed_model(wide))(wide)
                except Exception:
                    raise error from error.__cause__
            return f"{name}, in float32", [*map(rounded, outputs, dtypes)]

        return run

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

    def _by_onnxruntime(self, model: ModelProto) -> Evaluator:
        run = self.runtime.runner(model, has_state=self.has_state)
        name, names = self.runtime.name, self.inputs
        return lambda inputs: (name, run(dict(zip(names, inputs, strict=True))))


def _is_half(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in _HALF_TYPES


def _is_double(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float64
