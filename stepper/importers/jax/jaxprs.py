"""Questions about a jaxpr and its equations: what they call, and whether they have effects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from stepper.errors import StepperError
from stepper.importers.jax import private
from stepper.sources import belongs_to

# These only wrap a function, which is their one parameter that is a jaxpr.
_CALLS = (
    *("jit", "remat2", "call", "closed_call", "eval_jaxpr", "xla_metadata_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
)
# These functions of JAX's own write NaNs and Infs, and test for them, as a means to their end.
# Taken apart they would look like the user's guards and masks, so each is one node.
_KEPT_WHOLE = ("quantile", "nanquantile", "searchsorted", "slogdet", "fmax", "fmin")
#: The primitives that do something outside the program.
EFFECTS = ("debug_print", "debug_callback", "io_callback")


def op_of(equation: JaxprEqn) -> str:
    """An equation's primitive or, for a function that is kept whole, its name."""
    helper = helper_of(equation)
    is_whole = helper in _KEPT_WHOLE and "transpose" not in private.transforms_of(equation)
    return helper if is_whole else str(equation.primitive.name)


def helper_of(equation: JaxprEqn) -> str:
    """The name of the function of JAX's own that an equation calls, if it calls one."""
    if equation.primitive.name != "jit":
        return ""
    file = equation.params["jaxpr"].jaxpr.debug_info.func_filename
    return str(equation.params["name"]) if file and belongs_to(file, "jax") else ""


def called_by(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The function inside a nested `jit`, a `remat` or a custom derivative."""
    if op_of(equation) not in _CALLS:
        return None
    (inner,) = (p for p in equation.params.values() if isinstance(p, ClosedJaxpr | Jaxpr))
    return inner if isinstance(inner, ClosedJaxpr) else ClosedJaxpr(inner, ())


def is_frame(equation: JaxprEqn) -> bool:
    """Whether it is a loop or a branch. A branch by platform is settled when it is compiled."""
    is_by_platform = equation.params.get("branches_platforms") is not None
    return equation.primitive.name in ("scan", "while", "cond") and not is_by_platform


def is_print(equation: JaxprEqn) -> bool:
    """Whether it is an effect that gives nothing back, so that a replay can do without it."""
    return is_effect(equation) and not equation.outvars


def is_effect(equation: JaxprEqn) -> bool:
    """Whether it does something outside the program."""
    return equation.primitive.name in EFFECTS


def calls_back(jaxpr: Jaxpr) -> bool:
    """Whether it holds a `pure_callback`."""
    return any(equation.primitive.name == "pure_callback" for equation in equations_in(jaxpr))


def equations_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Its own equations and those of every function in it. One that is called twice counts once."""
    waiting, seen = [jaxpr], {jaxpr}
    for each in waiting:
        for equation in each.eqns:
            yield equation
            inner = [j for j in jaxprs_in_params(equation.params) if j not in seen]
            seen.update(inner)
            waiting += inner


def check_steppable(jaxpr: Jaxpr) -> None:
    """Raise a `StepperError` if stepping would not show all that a function does."""
    variables = [*jaxpr.constvars, *jaxpr.invars]
    for equation in equations_in(jaxpr):
        if equation.primitive.name == "shard_map":
            raise StepperError(
                "stepper cannot look inside pmap or shard_map. Use jax.jit, which shards by itself."
            )
        # A Pallas kernel is one node, and its references stay inside it.
        variables += equation.outvars if equation.primitive.ref_primitive else ()
    if any(isinstance(variable.aval, jax.ref.AbstractRef) for variable in variables):
        raise StepperError("stepper cannot step a function that uses jax.Ref, a mutable array.")


def is_key(kind: Any) -> bool:
    """Whether an array, or the type of one, holds random keys."""
    return hasattr(kind, "dtype") and jnp.issubdtype(kind.dtype, jax.dtypes.prng_key)


def is_float(kind: Any) -> bool:
    """Whether an array, or the type of one, can hold a NaN."""
    dtype = getattr(kind, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def only_sets_up(closed: ClosedJaxpr) -> bool:
    """Whether a jaxpr with no dead equations makes its results of nothing but random keys."""
    jaxpr = closed.jaxpr
    used = {v for equation in jaxpr.eqns for v in equation.invars if isinstance(v, Var)}
    given = [variable.aval for variable in used.intersection(jaxpr.invars)]
    has_data = not all(is_key(kind) or (kind.dtype, kind.shape[-1:]) == _OLD_KEY for kind in given)
    has_weights = any(is_float(v.aval) and v.aval.ndim for v in used.intersection(jaxpr.constvars))
    computes = any(equation.primitive.name in _WORK for equation in equations_in(jaxpr))
    return not (has_data or has_weights or computes)


# What `jax.random.PRNGKey` gives, and the primitives that no usual initializer needs.
_OLD_KEY = (jnp.uint32, (2,))
_WORK = ("dot_general", "conv_general_dilated", "scan", "while")
