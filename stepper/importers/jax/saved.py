"""Saves a JAX call as `graph.json` and `stored.npz`, and opens it again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial, reduce
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from stepper.errors import StepperError
from stepper.graph import Kernel, Node, Role, Tensor, Value
from stepper.importers.jax import private, values
from stepper.importers.jax.backend import JaxValues
from stepper.importers.jax.kernels import RULES, EquationKernel
from stepper.saving.codec import KernelRecord, OpCodec
from stepper.saving.folder import GRAPH, Folder
from stepper.saving.graph_file import GraphFile, GraphReader
from stepper.saving.kernels import returning
from stepper.saving.literals import NotALiteralError, from_literal, refuse, to_literal
from stepper.saving.saver import OpenedFolder, ReplayBackend, Snapshot, StartValues

GRAPH_FILE = GRAPH
HAS_WEIGHTS = False

# The primitives that a saved call may run. Callbacks and foreign calls are not among them.
_PRIMITIVES = {
    each.name: each
    for each in (
        *vars(lax).values(),
        *vars(lax.linalg).values(),
        *(each for name, each in vars(primitives).items() if name.startswith(("random_", "add_"))),
        *private.MORE_PRIMITIVES,
    )
    if isinstance(each, Primitive) and each.name not in ("infeed", "outfeed")
}
# These hold a jaxpr that their name implies, so the public function makes it again.
_SCATTERS = {
    f"scatter-{how}": getattr(lax, f"scatter_{how}") for how in ("add", "sub", "mul", "min", "max")
}
_CLASSES = {
    cls.__name__: cls
    for cls in (
        lax.ConvDimensionNumbers,
        lax.GatherDimensionNumbers,
        lax.GatherScatterMode,
        lax.Precision,
        lax.ScatterDimensionNumbers,
    )
}
# These parameters are enums of integers, which JSON keeps as plain numbers.
_NUMBERED = {"fft_type": lax.FftType, "rounding_method": lax.RoundingMethod}
# The parameters that came after JAX 0.10: the version, the primitives, and the value that keeps
# their old meaning. A record leaves that value out, so that it is the same under every version.
_LATER_PARAMS = (
    ((0, 11, 0), "top_k", "is_stable", True),
    ((0, 11, 1), "reduce_max reduce_min", "out_sharding", None),
    ((0, 12, 0), "erfc", "accuracy", None),
    ((0, 12, 1), "gather scatter " + " ".join(_SCATTERS), "out_sharding", None),
    ((0, 12, 1), "random_bits random_gamma random_split", "out_sharding", None),
    ((0, 12, 1), "random_bits", "num_streams", 1),
)
# The primitives that came after JAX 0.10 and that jax.numpy uses, for a version that lacks them.
_LATER_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "log2": jnp.log2,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": lambda x, *factors: reduce(lambda total, f: total * x + f, reversed(factors)),
    "sinpi": lambda x: jnp.sin(jnp.pi * x),
    "cospi": lambda x: jnp.cos(jnp.pi * x),
}


class JaxRecord(KernelRecord):
    """What computes a JAX node. A `frame` is a loop, branch or call, and a `print` does nothing."""

    kind: Literal["primitive", "frame", "identity", "print", "constant", "stored"]
    params: dict[str, Any] = {}  # noqa: RUF012
    #: JAX's option `jax_threefry_partitionable`, which changes the random numbers.
    is_partitionable: bool = True


class SavedJaxBackend(ReplayBackend, JaxValues):
    """A JAX call that was opened from a folder."""


def write(snapshot: Snapshot, folder: Path) -> Sequence[Node]:
    """Write a JAX graph. See `Saver.write`."""
    return _JaxCodec().write(snapshot, folder)


def read(folder: Folder, start: StartValues) -> OpenedFolder:
    """Open a JAX graph. See `Saver.read`."""
    graphs = GraphReader(folder.json(GRAPH, GraphFile[JaxRecord, str]))
    for tensor, generator in graphs.descriptions.items():
        if generator:
            values.note_generator(tensor, generator)
    backend = SavedJaxBackend(graphs.graph)
    backend.begin_with(start, graphs.states)
    backend.starts = {
        state: values.stored(value, state.tensor)
        for state, value in backend.starts.items()
        if state.tensor
    }
    _JaxCodec().read(folder, graphs.kernels)
    return OpenedFolder(backend)


class _JaxCodec(OpCodec[JaxRecord]):
    record_type = JaxRecord

    def describe(self, tensor: Tensor) -> str | None:
        return values.generator_of(tensor)

    def to_stored(self, value: Value) -> Value:
        return values.to_numpy(value)

    def from_stored(self, node: Node, results: list[Value]) -> list[Value]:
        return [*map(values.stored, results, node.outputs)]

    def can_encode(self, node: Node) -> bool:
        with suppress(NotALiteralError):
            return node.op_kind == "identity" or bool(_record_of(node.compute))
        return False

    def encode(self, node: Node, snapshot: Snapshot) -> JaxRecord:
        if node.rule is not None:
            return JaxRecord("frame")
        if node.role is Role.EFFECT:
            if node.outputs:
                raise StepperError(f"{node.name} cannot be saved: it calls into the program.")
            return JaxRecord("print")
        return JaxRecord("identity") if node.op_kind == "identity" else _record_of(node.compute)

    def decode(self, node: Node, record: JaxRecord) -> None:
        match record.kind:
            case "frame":
                node.rule = partial(RULES[node.op], node)
            case "identity":
                node.compute = lambda *inputs: inputs
            case "print":
                node.compute = returning()
            case _:
                types = (jax.ShapeDtypeStruct(t.shape, t.dtype) for t in node.inputs)
                node.compute = EquationKernel(_equation_of(node.op, record, types))


def _record_of(kernel: Kernel | None) -> JaxRecord:
    """The record of a primitive's kernel. Raises `NotALiteralError` if a folder may not run it."""
    equation = kernel.equation if isinstance(kernel, EquationKernel) else refuse(kernel)
    name = equation.primitive.name
    if name not in _PRIMITIVES:
        refuse(equation.primitive)
    implied = ("update_jaxpr", "update_consts") if name in _SCATTERS else ()
    params = {k: to_literal(v, _literal) for k, v in equation.params.items() if k not in implied}
    for _, param, usual in _later_params(name):
        if param in params and params[param] == usual:
            del params[param]
    return JaxRecord(
        "primitive", params=params, is_partitionable=private.is_partitionable(equation)
    )


def _later_params(op: str) -> list[tuple[tuple[int, ...], str, Any]]:
    return [(since, name, usual) for since, ops, name, usual in _LATER_PARAMS if op in ops.split()]


def _literal(value: Any) -> Any:
    if _CLASSES.get(name := type(value).__name__) is type(value):
        return {name: value.name if isinstance(value, Enum) else to_literal(tuple(value))}
    if isinstance(value, Primitive) and value.name in _PRIMITIVES:
        return {"primitive": value.name}
    if private.is_generator(value):
        return {"generator": value.name}
    # A saved call runs on one device.
    return None if isinstance(value, jax.sharding.Sharding) else refuse(value)


def _instance(cls: Any, content: Any) -> Any:
    return cls[content] if issubclass(cls, Enum) else cls(*from_literal(content))


_READERS: dict[str, Callable[[Any], Any]] = {
    **{name: partial(_instance, cls) for name, cls in _CLASSES.items()},
    "primitive": _PRIMITIVES.__getitem__,
    "generator": private.GENERATORS.__getitem__,
}


def _equation_of(op: str, record: JaxRecord, inputs: Iterable[Any]) -> JaxprEqn:
    """The equation that a record stands for under this JAX, given the types of its inputs."""
    if op not in _PRIMITIVES and op in _LATER_PRIMITIVES:
        return jax.make_jaxpr(private.jit(_LATER_PRIMITIVES[op]))(*inputs).eqns[-1]
    if op not in _PRIMITIVES:
        raise StepperError(
            f"{op!r:.80} is not a primitive of JAX {jax.__version__} that only computes"
        )
    params = {name: from_literal(value, _READERS) for name, value in record.params.items()}
    params |= {name: enum(params[name]) for name, enum in _NUMBERED.items() if name in params}
    added = {key: usual for since, key, usual in _later_params(op) if since <= jax.__version_info__}
    with jax.threefry_partitionable(record.is_partitionable):
        if op in _SCATTERS:
            return jax.make_jaxpr(partial(_SCATTERS[op], **params))(*inputs).eqns[-1]
        return private.new_equation(_PRIMITIVES[op], (), (), added | params)
