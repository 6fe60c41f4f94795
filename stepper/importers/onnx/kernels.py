"""Computes a node as a model of its own: by onnxruntime, or else by ONNX's reference evaluator."""

from __future__ import annotations

import secrets
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np
import onnx
import onnxruntime
from onnx import FunctionProto, ModelProto, NodeProto, TypeProto, helper

from stepper.errors import InvalidArgumentError, UnimplementedError
from stepper.graph import Value
from stepper.importers.onnx.control_flow import subgraphs
from stepper.importers.onnx.private import NoKernel
from stepper.importers.onnx.runtime import Runtime, plain_reason
from stepper.importers.onnx.types import dtype_of, type_key, type_of
from stepper.values.arrays import all_finite
from stepper.values.dtypes import Array, DType, is_float, is_integer, is_text, widened
from stepper.version import version_numbers

#: The name of what computed a node's outputs, and the outputs.
Computed: TypeAlias = tuple[str, Sequence[Value]]
Evaluator: TypeAlias = Callable[[Sequence[Value]], Computed]

_REFERENCE = "onnx.reference"
_MOST_SHAPES = 32
_TAKES_OPTIONAL = ("OptionalHasElement", "OptionalGetElement")
_HALF_TYPES = ("float16", "bfloat16")
#: Ops that mean something else for an input of another type.
_BOUND_TO_TYPES = ("BitCast", "Cast", "CastLike", "Pack", "QuantizeLinear", "Unpack")
_RANDOM_OPS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
#: All of an input that decides how many numbers are drawn: a shape, or a ratio or a switch.
InputSpec: TypeAlias = tuple[tuple[int, ...], DType, object]
#: The earlier draws, as their inputs and how many times in a row those came.
Draws: TypeAlias = tuple[tuple[tuple[InputSpec, ...], int], ...]
#: Takes a node's inputs, its attributes and its first output's dtype. Gives inputs that mean the
#: same, and that the reference evaluator gets right.
Workaround: TypeAlias = Callable[[list[Array], Mapping[str, Any], DType | None], list[Array]]
#: Why the call that this thread last stepped would crash the process, if it would.
WOULD_CRASH: ContextVar[str] = ContextVar("would_crash", default="")
_LOOKS_FOR_ZERO = version_numbers(onnxruntime.__version__) >= (1, 26)


@dataclass(eq=False)
class OnnxKernel:
    """Computes one op with its attributes. Equal nodes share it, and so share its sessions."""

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
        """An evaluator for what onnxruntime refuses: its float32 kernel, or the reference one."""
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
        """The reference evaluator's float64 outputs, with NaNs and Infs where onnxruntime has.

        The reference's pools drop a NaN, and its `Resize` turns an Inf into many NaNs. So if an
        input holds either, onnxruntime's float32 kernel says where they go.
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


# Random ops


def is_random(proto: NodeProto) -> bool:
    """Whether a node may draw random numbers."""
    may_train = proto.op_type == "Dropout" and any(proto.input[2:])
    return not proto.domain and (proto.op_type in _RANDOM_OPS or may_train)


class RandomStream:
    """Makes a random op pure: its numbers follow from its seed and its earlier draws.

    onnxruntime's generator cannot be wound back, so a new one is wound forward instead.
    """

    def __init__(self, kernel: OnnxKernel) -> None:
        if not any(attribute.name == "seed" for attribute in kernel.proto.attribute):
            seed = secrets.randbelow(1 << 24)
            is_dropout = kernel.proto.op_type == "Dropout"
            kernel.proto.attribute.append(
                helper.make_attribute("seed", seed if is_dropout else 1.0 * seed)
            )
        self._kernel = replace(kernel, has_state=True)
        self._draws: Draws | None = ()

    def evaluate(self, arguments: Sequence[Value]) -> tuple[str, Sequence[Value]]:
        """Takes the node's inputs and its draws so far. Gives its outputs and its draws after."""
        *inputs, draws = arguments
        draws, position, self._draws = draws or (), self._draws, None
        if draws != position:
            self._kernel = replace(self._kernel)
            for outlines, times in draws:
                for _ in range(times):
                    self._kernel.evaluate([np.full(s, fill, dtype) for s, dtype, fill in outlines])
        name, outputs = self._kernel.evaluate(inputs)
        outline = tuple((x.shape, x.dtype, 0 if x.ndim else x.item()) for x in inputs)
        if draws and draws[-1][0] == outline:
            self._draws = (*draws[:-1], (outline, draws[-1][1] + 1))
        else:
            self._draws = (*draws, (outline, 1))
        return name, [*outputs, self._draws]


# ONNX's reference evaluator, for nodes that onnxruntime has no kernel for


def reference_evaluator(model: ModelProto) -> Callable[[Sequence[Value]], Sequence[Value]]:
    """Computes a model of one node, whose outputs have their types, from its inputs in order."""
    from onnx.reference import ReferenceEvaluator

    node = model.graph.node[0]
    if node.op_type == "Attention" and onnx.__version__ == "1.19.0":
        raise UnimplementedError(
            "this onnxruntime cannot compute Attention, and onnx 1.19.0 gets grouped heads and "
            "cached keys wrong. Install onnx 1.19.1, or inject its outputs to go on."
        )
    names = [each.name for each in model.graph.input]
    types = [output.type for output in model.graph.output]
    attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    workaround = _WORKAROUNDS.get(node.op_type)
    if node.op_type == "PRelu" and model.opset_import[0].version < 7:
        workaround = _align_to_channels
    elif attrs.get("broadcast") and node.op_type != "Gemm":
        # Aligned, the inputs broadcast as they do today.
        workaround = _align_to_axis
        del node.attribute[:]
    evaluator = ReferenceEvaluator(model)

    def run(values: Sequence[Value]) -> Sequence[Value]:
        # Some of its ops write to their inputs.
        inputs = deepcopy(list(values))
        with warnings.catch_warnings(action="ignore"):
            inputs = workaround(inputs, attrs, dtype_of(types[0])) if workaround else inputs
            outputs = evaluator.run(None, dict(zip(names, inputs, strict=True)))
            return [*map(_as_onnxruntime_would, outputs, types)]

    return run


def _as_onnxruntime_would(value: Value, kind: TypeProto) -> Value:
    """A result of the reference evaluator as an array of the dtype that the model declares."""
    if isinstance(value, list):
        return [_as_onnxruntime_would(item, kind) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(object if is_text(array.dtype) else dtype_of(kind) or array.dtype, "C")


def _align_to_axis(inputs: list[Array], attrs: Mapping[str, Any], _: DType | None) -> list[Array]:
    """Before opset 7, `axis` says where the second input's shape begins in the first's."""
    if "axis" not in attrs or inputs[1].size == 1:
        return inputs
    first, second = inputs
    after = first.ndim - attrs["axis"] % first.ndim - second.ndim
    if after < 0:
        raise ValueError(f"{second.shape} does not fit {first.shape} from axis {attrs['axis']}")
    return [first, second.reshape(second.shape + (1,) * after)]


def _align_to_channels(
    inputs: list[Array], _: Mapping[str, Any], dtype: DType | None
) -> list[Array]:
    """Before opset 7, `PRelu` has a slope for each channel."""
    return _align_to_axis(inputs, {"axis": 1}, dtype) if inputs[1].ndim == 1 else inputs


def _saturate(inputs: list[Array], attrs: Mapping[str, Any], dtype: DType | None) -> list[Array]:
    """Clip `QuantizeLinear`'s input, as the reference goes by int32 and flips a huge one's sign."""
    x, scale, *rest = inputs
    if dtype is None or not is_integer(dtype) or not is_float(x.dtype):
        return inputs
    steps, axis = np.abs(widened(scale)), attrs.get("axis", 1)
    if block := attrs.get("block_size"):
        steps = steps.take(np.arange(x.shape[axis]) // block, axis)
    elif steps.size > 1:
        steps = steps.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    # Far outside every quantised type, and far inside int32.
    limit = steps * (1 << 20)
    clipped = np.clip(widened(x), -limit, limit).reshape(x.shape)
    return [clipped, widened(scale), *rest]


_WORKAROUNDS: dict[str, Workaround] = {"QuantizeLinear": _saturate}


# Integer division


def safe_to_divide(op: str, values: Sequence[Value]) -> Sequence[Value]:
    """Inputs for an integer `Div` or `Mod` that cannot crash the process, or else an error.

    The processor traps on a divisor of 0, and on the lowest integer divided by -1.
    """
    if len(values) != 2 or not all(np.asarray(value).dtype.kind in "iu" for value in values):
        return values
    dividend, divisor = values
    if not _LOOKS_FOR_ZERO and dividend.size and not divisor.all():
        _refuse(f"Integer {'division' if op == 'Div' else 'modulo'} by zero")
    if dividend.dtype not in ("i4", "i8") or not (divisor == -1).any():
        return values
    if op == "Mod":
        return [dividend, np.where(divisor == -1, np.ones_like(divisor), divisor)]
    lowest = np.iinfo(dividend.dtype).min
    if ((dividend == lowest) & (divisor == -1)).any():
        _refuse(f"{lowest} / -1 does not fit {dividend.dtype}")
    return values


def _refuse(reason: str) -> NoReturn:
    WOULD_CRASH.set(reason)
    raise InvalidArgumentError(reason)
