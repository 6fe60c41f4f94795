"""What JAX's primitives mean."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from stepper.engine.traits import by_name, traits_named
from stepper.importers.jax import private
from stepper.importers.jax.jaxprs import op_of

_MEANINGS = by_name(
    {
        "add": "add_any",
        "cast": "convert_element_type",
        "concat": "concatenate",
        "conv": "conv_general_dilated",
        "exp": "exp2 exp2m1",
        "expand": "broadcast_in_dim",
        "gather_nd": "gather",
        "identity": "copy copy_p device_put name reshard sharding_constraint stop_gradient",
        "isfinite": "is_finite",
        "log1p": "log2p1",
        "matmul": "dot_general",
        "maxpool": "reduce_window_max",
        "mod": "rem",
        "nanmedian": "nanquantile",
        "print": "debug_print",
        "python": "debug_callback io_callback",
        "reducemax": "reduce_max",
        "reducemin": "reduce_min",
        "sigmoid": "logistic",
        "solve": "custom_linear_solve triangular_solve",
        "square": "one_minus_square",
        "sum": "reduce_sum",
        "where": "select_n",
    }
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: These only move or pick elements, those of their float inputs.
MOVING = _names("""
    broadcast_in_dim reshape squeeze transpose rev slice dynamic_slice dynamic_update_slice gather
    scatter concatenate stack unstack split pad tile select_n copy copy_p device_put name reshard
    sharding_constraint stop_gradient optimization_barrier
    """)
#: These pass a NaN or an Inf on under XLA, besides the ops that do so in every framework.
_PASSING_ON = MOVING | _names("""
    tan floor ceil round conj complex fft reduce_window_sum scatter-add select_and_scatter_add
    is_finite
    """)
#: These pass a NaN on. An overflow they may hide, but give the right result for it: float32
#: overflows so far out that they are flat there. Narrower types do not.
SATURATING = _names("""
    exp exp2 expm1 tanh logistic erf erfc sign max min clamp reduce_max reduce_min reduce_window_max
    reduce_window_min convert_element_type
    """)
#: These pass a NaN on, and can make an overflow look like any other number.
SHRINKING = _names("div log log1p log2 sqrt rsqrt cbrt integer_pow")
#: An Inf that is a mask stays one through these, element by element.
KEEPING_MASKS = _names("add sub mul div neg abs convert_element_type")


def passes_on(primitive: str) -> bool:
    """Whether a NaN or an Inf that goes in shows in the result, is left out, or is tested for."""
    return primitive in _PASSING_ON or traits_named(_MEANINGS.get(primitive, primitive)).propagates


def meaning(equation: JaxprEqn) -> str:
    """The name under which `engine.traits` knows an equation's primitive."""
    name = op_of(equation)
    if name == "integer_pow":
        return "square" if equation.params["y"] == 2 else "pow"
    return _MEANINGS.get(name, name)


def attributes(equation: JaxprEqn) -> dict[str, Any]:
    """The parameters that say what a primitive does, as plain values."""
    if equation.primitive.name == "jit":
        return {}
    attrs = {
        name: plain
        for name, value in equation.params.items()
        if (plain := _plain(value)) is not None and name not in _ONLY_FOR_THE_COMPILER
    }
    if equation.primitive.name == "gather":
        attrs["axes"] = [*equation.params["dimension_numbers"].start_index_map]
    if equation.primitive.name == "scan":
        attrs["num_consts"], attrs["num_carry"] = private.scan_sizes(equation.params)
    return attrs


_ONLY_FOR_THE_COMPILER = ("weak_type", "unroll", "linear")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        items = [*map(_plain, value)]
        return None if None in items else items
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, Enum):
        return value.name
    return value if isinstance(value, bool | int | float | str) else None
