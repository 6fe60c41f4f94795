"""Runs one op with TensorFlow's own kernel: eagerly where it can, and else in a session."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from stepper.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    UnimplementedError,
    uninitialized,
)
from stepper.graph import Kernel, Value
from stepper.importers.tensorflow import private
from stepper.importers.tensorflow.private import context, execute
from stepper.importers.tensorflow.traits import Operation
from stepper.importers.tensorflow.values import Opaque, from_eager, numpy_dtype, to_eager

_ERRORS = {
    tf.errors.FailedPreconditionError: FailedPreconditionError,
    tf.errors.UnimplementedError: UnimplementedError,
}
_PLUMBING = re.compile(r"\{\{function_node [^}]*\}\}|\[\[.*?\]\]|\[Op:\w+\]( name: \S*)?")
_TRAILERS = re.compile(r"\n\s*(All kernels registered|Traceback \(most recent)|; attr=")


@contextmanager
def clean_errors() -> Iterator[None]:
    """Raise TensorFlow's errors as stepper's, with only the words that say what is wrong."""
    try:
        yield
    except tf.errors.OpError as error:
        reason = _TRAILERS.split(_PLUMBING.sub("", error.message))[0]
        raise _ERRORS.get(type(error), InvalidArgumentError)(" ".join(reason.split())) from error


def eager_kernel(op: Operation, *, wide: bool = False) -> Kernel:
    """A kernel for an op that uses no variable, which runs it eagerly: if `wide`, in float64."""
    run = _eager_call(op, wide=wide)
    dtypes = [_retyped(tensor.dtype.base_dtype, wide) for tensor in op.inputs]

    def compute(*values: Value) -> list[Value]:
        with context.eager_mode(), clean_errors():
            return [*map(from_eager, run([*map(to_eager, values, dtypes)]))]

    return compute


def resource_kernel(op: Operation, variables: Mapping[int, Any], *, updates: bool) -> Kernel:
    """An op on resource variables, given as their dtypes by their places among its inputs.

    It takes their values in place of their handles. If it `updates`, their new values come last.
    """
    run, dtypes = _eager_call(op), [tensor.dtype.base_dtype for tensor in op.inputs]

    def compute(*values: Value) -> list[Value]:
        with context.eager_mode(), clean_errors():
            inputs = [
                _scratch_variable(value, variables[place])
                if place in variables
                else to_eager(value, dtypes[place])
                for place, value in enumerate(values)
            ]
            outputs = [*map(from_eager, run(inputs))]
            if updates:
                outputs += [read_resource(inputs[place], variables[place]) for place in variables]
            return outputs

    return compute


def _retyped(dtype: Any, wide: bool) -> Any:
    return tf.float64 if wide and dtype.is_floating else dtype


def _eager_call(op: Operation, *, wide: bool = False) -> Callable[[list[Any]], Sequence[Any]]:
    @cache
    def signature() -> tuple[str, int, tuple[Any, ...] | None]:
        values = {attr.name: _eager_attr(op.get_attr(attr.name), wide) for attr in op.op_def.attr}
        attrs = tuple(item for pair in values.items() for item in pair)
        return op.type, len(op.outputs), attrs or None

    def run(inputs: list[Any]) -> Sequence[Any]:
        name, count, attrs = signature()
        return execute.quick_execute(name, count, inputs, attrs, context.context()) or ()

    return run


def _eager_attr(value: Any, wide: bool) -> Any:
    if isinstance(value, list):
        return [_eager_attr(item, wide) for item in value]
    if isinstance(value, tf.DType):
        return _retyped(value, wide).as_datatype_enum
    if isinstance(value, tf.compat.v1.NameAttrList):
        return value.name
    return execute.make_shape(value, "shape") if hasattr(value, "unknown_rank") else value


def _scratch_variable(value: Value, dtype: Any) -> Any:
    handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=None, shared_name=context.anonymous_name())
    if value is not None:
        write_resource(handle, value, dtype)
    return handle


def read_resource(handle: Any, dtype: Any) -> Value:
    """A resource variable's value, or None if it is uninitialized."""
    if not tf.raw_ops.VarIsInitializedOp(resource=handle):
        return None
    return from_eager(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))


def write_resource(handle: Any, value: Value, dtype: Any) -> None:
    """Set a resource variable, given its handle."""
    # The variable shares the array's memory, and copies it before it changes any.
    tf.raw_ops.AssignVariableOp(resource=handle, value=to_eager(value, dtype))


def run_in(
    session: Any,
    fetches: Sequence[Any] = (),
    feeds: Sequence[tuple[Any, Value]] = (),
    targets: Sequence[Operation] = (),
) -> list[Value]:
    """One run of a session, with stepper's errors and dtypes."""
    with clean_errors():
        values = private.run_session(session, fetches, feeds, targets)
    return [np.asarray(v, numpy_dtype(t.dtype)) for t, v in zip(fetches, values, strict=True)]


def seeded_kernel(op: Operation) -> Kernel:
    """A random op with a stream of its own. Eager ops with equal seeds would share one."""
    alone = cache(lambda: _SingleOpSession(*definition_of(op)))
    return lambda *values: alone().run(values)


def reference_kernel(op: Operation) -> Kernel:
    """An update of reference variables, which eager execution refuses.

    It takes their values in place of the references, and their new values come last.
    """
    definition = definition_of(op)

    def compute(*values: Value) -> list[Value]:
        # Only an assignment is given an uninitialized variable, and it replaces what is there.
        return _cached_single_op_session(*definition).run(
            [values[-1] if v is None else v for v in values]
        )

    return compute


def definition_of(op: Operation) -> tuple[bytes, tuple[Any, ...]]:
    """An op's `NodeDef` with no name or input of its own, and the types of its inputs."""
    attrs = op.node_def.attr
    public = {attr.name: attrs[attr.name] for attr in op.op_def.attr}
    node_def = tf.compat.v1.NodeDef(name="op", op=op.type, attr=public)
    return node_def.SerializeToString(deterministic=True), tuple(private.input_types(op))


class _SingleOpSession:
    """One op in a private session, with a scratch variable for each reference that it takes."""

    def __init__(self, serialized: bytes, input_types: Sequence[Any]) -> None:
        node_def = tf.compat.v1.NodeDef.FromString(serialized)
        with tf.Graph().as_default() as graph:
            self._fed = [tf.raw_ops.Placeholder(dtype=dtype.base_dtype) for dtype in input_types]
            variables = {
                place: tf.raw_ops.VariableV2(shape=None, dtype=dtype.base_dtype)
                for place, dtype in enumerate(input_types)
                if private.is_reference(dtype)
            }
            loads = [
                tf.raw_ops.Assign(ref=variable, value=self._fed[place], validate_shape=False)
                for place, variable in variables.items()
            ]
            inputs = [variables.get(place, fed) for place, fed in enumerate(self._fed)]
            with tf.control_dependencies(loads):
                op = private.op_maker(graph)(
                    node_def.op, inputs, input_types=input_types, attrs=dict(node_def.attr)
                )
            with tf.control_dependencies([op]):
                self._results = [*op.outputs, *map(tf.identity, variables.values())]
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        self._lock = threading.RLock()

    def run(self, values: Sequence[Value]) -> list[Value]:
        with self._lock:
            return run_in(self._session, self._results, [*zip(self._fed, values, strict=True)])


_cached_single_op_session = lru_cache(maxsize=64)(_SingleOpSession)


def forward(*values: Value) -> Sequence[Value]:
    """The kernel of an op that hands its inputs on."""
    return values


def is_initialized(value: Value) -> Sequence[Value]:
    """The kernel of an op that asks whether a variable has a value."""
    return (np.asarray(value is not None),)


class HandleKernel:
    """Wraps a kernel or a rule that only passes variables' handles on.

    A variable's tensor holds its value as the run began. The function gets a label in its place, so
    that a handle does not look like that stale value.
    """

    def __init__(
        self, function: Callable[..., Any], variables: Mapping[int, str], count: int | None = None
    ) -> None:
        """`variables` has names by their places. The function takes the first `count` values."""
        self.function, self.variables, self.count = function, variables, count
        self._handles = {place: Opaque(f"variable {name}") for place, name in variables.items()}

    def __call__(self, *values: Value) -> Any:
        return self.function(
            *(self._handles.get(*each) for each in enumerate(values[: self.count]))
        )


@dataclass(eq=False, slots=True)
class VariableKernel:
    """Wraps a kernel so that it gets variables' present values in the place of their handles."""

    kernel: Kernel
    count: int
    #: For each such input, the place of the value among the arguments, and the variable's name.
    sources: Mapping[int, tuple[int, str]]
    #: Whether the first may be uninitialized.
    takes_unset: bool

    def __call__(self, *arguments: Value) -> Sequence[Value]:
        values = list(arguments[: self.count])
        for place, (source, name) in self.sources.items():
            values[place] = arguments[source]
            if values[place] is None and (place or not self.takes_unset):
                raise uninitialized(name.removesuffix(":0"))
        return self.kernel(*values)
