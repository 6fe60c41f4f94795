"""What `graph.json` says of JAX's kernels, and which primitives a saved call may name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial, reduce
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from stepper.errors import StepperError
from stepper.importers.jax import private
from stepper.saving.folder import Record
from stepper.saving.literals import from_literal, refuse, to_literal

# Those that only compute. A callback or a foreign call is in neither module.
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


class KernelRecord(Record):
    """What computes a node.

    `stored.npz` has the value of a `constant`, and the results of a `stored` op by its inputs.
    """

    kind: Literal["primitive", "frame", "identity", "print", "constant", "stored"]
    params: dict[str, Any] = {}  # noqa: RUF012
    #: JAX's option `jax_threefry_partitionable`, which changes the random numbers.
    is_partitionable: bool = True
    entry: str = ""


def record_of(equation: JaxprEqn) -> KernelRecord:
    """An equation's record. Raises `NotALiteralError` if it cannot have one."""
    name = equation.primitive.name
    if name not in _PRIMITIVES:
        refuse(equation.primitive)
    implied = ("update_jaxpr", "update_consts") if name in _SCATTERS else ()
    params = {k: to_literal(v, _literal) for k, v in equation.params.items() if k not in implied}
    for _, param, usual in _later_params(name):
        if param in params and params[param] == usual:
            del params[param]
    return KernelRecord("primitive", params, private.is_partitionable(equation))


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


def equation_of(op: str, record: KernelRecord, inputs: Iterable[Any]) -> JaxprEqn:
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
