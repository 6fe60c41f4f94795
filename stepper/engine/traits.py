"""The op traits seam: what the analyses know of an op, whichever framework it comes from.

Ops that do the same thing share one name, their kind: torch's `mm`, JAX's `dot_general` and ONNX's
`MatMul` are all `matmul`. An importer's `traits` module maps its op names to the kinds in `TRAITS`,
and gives each node its kind as `meaning`. An op with no row is taken to be capable of anything.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from stepper.graph import Node


@dataclass(frozen=True)
class Traits:
    """What holds for every op that has one meaning."""

    #: Each element of the result comes from the same element of each input.
    elementwise: bool = False
    #: It only moves, repeats or converts the elements of its first input.
    layout: bool = False
    #: It puts its inputs side by side.
    joins: bool = False
    #: It only picks from its inputs, at places that its attributes fix.
    selects: bool = False
    #: It is a derivative that jumps where its forward input crosses a bound.
    jumps: bool = False
    #: A graph uses it to test for NaN and Inf.
    guard: bool = False
    #: It compares two numbers. With itself, or with a written infinity, that is a guard too.
    compares: bool = False
    #: It picks the largest or the smallest, and a kernel may pass over a NaN there.
    picks_extreme: bool = False
    #: It leaves out the NaNs of its inputs on purpose.
    skips_nan: bool = False
    #: It gives the numbers of an input in another dtype.
    converts: bool = False
    #: It divides its first input by the root of a sum of that input's squares.
    normalises: bool = False
    #: The numbers that it takes leave the graph, to be printed, logged or stored.
    hands_over: bool = False
    #: It adds, so large terms can cancel and leave nothing but rounding.
    adds: bool = False
    #: It multiplies or adds up elements from different places, so an Inf that comes out is no mask.
    mixes: bool = False
    #: It averages, and needs at least this many elements for each result.
    averages: int = 0
    #: It picks from its first input by the others, along its attribute `axis`, `dim` or `axes`.
    looks_up: bool = False
    #: Each row of its indices is one place in the table, with a number for each axis.
    by_coordinates: bool = False
    #: It draws random numbers, and takes no more of its inputs than a shape.
    random: bool = False
    #: It takes only the shape of its first input.
    fills: bool = False
    #: It turns the rows of a table into maps from labels to the same numbers.
    labels: bool = False
    #: It looks its input up in a table whose keys are not in the graph.
    hides_keys: bool = False
    #: A NaN or an Inf in an input either shows in the result or is left out of it, as by `where`.
    #: So a program's call needs no test of this op's inputs. See `_PROPAGATING`.
    propagates: bool = False
    #: The inputs whose NaNs and Infs always show in the result, since no element is left out.
    shows: Literal["all", "first", "none"] = "none"
    #: Why it makes a NaN of finite numbers, and of infinite ones.
    nan: str = ""
    nan_of_inf: str = ""
    #: Why it makes an Inf. With a `pole`, that holds only when the operand in that place is 0.
    inf: str = ""
    pole: int | None = None
    #: Whether any other Inf that it makes is an overflow.
    overflows: bool = False
    #: Its gradient divides by a number that is 0 where its input is.
    steep_at_zero: bool = False


#: The squares of 16 million numbers of this size still add up to a finite float32.
SAFE_TO_SQUARE = 4e15
#: A number at or below this is a mask, which stands for -Inf. See `analysis.tolerance.is_mask`.
MASK = -1e9

_EACH = Traits(elementwise=True)
_GROWS = Traits(elementwise=True, overflows=True)
_DIVIDES = replace(_GROWS, nan="division by 0", inf="division by 0", pole=-1)
_SUMS = Traits(adds=True, overflows=True, nan_of_inf="adds Inf to -Inf, or multiplies it by 0")
_OUTSIDE = "{x} is outside the domain of {op}"
_GARBAGE = "its memory is not initialized"
_SINGULAR = "the matrix is singular, or nearly so"
_ROOT = "square root of a negative number"

_ROWS = {
    "add sub rsub": replace(_GROWS, adds=True, shows="all", nan_of_inf="Inf - Inf"),
    "mul": replace(_GROWS, shows="all", nan_of_inf="0 * Inf"),
    "div": replace(_DIVIDES, shows="first", nan="0 / 0", nan_of_inf="Inf / Inf"),
    "floordiv mod reciprocal": _DIVIDES,
    "square exp expm1 sinh cosh": _GROWS,
    "pow": replace(
        _GROWS, nan="a negative number to a fractional power", inf="0 to a negative power", pole=0
    ),
    "log log1p log2 log10": replace(_EACH, nan="log of a negative number", inf="log of 0"),
    "sqrt": replace(_EACH, shows="first", nan=_ROOT, steep_at_zero=True),
    "rsqrt": replace(_EACH, nan=_ROOT, inf="division by 0"),
    "acos asin acosh atanh": replace(_EACH, nan=_OUTSIDE, inf=_OUTSIDE),
    "neg": Traits(shows="first"),
    "slope": _EACH,
    "kinked_slope": replace(_EACH, jumps=True),
    "sum": replace(_SUMS, shows="first", mixes=True),
    "mean": replace(_SUMS, shows="first", mixes=True, averages=1),
    "variance": Traits(averages=2, overflows=True),
    "loss": Traits(averages=1, overflows=True),
    "label_loss": Traits(averages=1, looks_up=True),
    "matmul linear": replace(_SUMS, shows="all", mixes=True),
    "gemm conv": replace(_SUMS, mixes=True),
    "cross_entropy": Traits(mixes=True),
    "too_few": Traits(nan="the variance of too few elements"),
    "cholesky": Traits(nan="the matrix is not positive definite"),
    "solve slogdet": Traits(nan=_SINGULAR, inf=_SINGULAR),
    "softmax logsoftmax": Traits(nan_of_inf="a row {row}"),
    "layer_norm group_norm instance_norm batch_norm rms_norm": Traits(normalises=True),
    "native_group_norm cudnn_batch_norm lpnormalization": Traits(normalises=True),
    "rmsnormalization simplifiedlayernormalization": Traits(normalises=True),
    "cast": replace(_GROWS, layout=True, converts=True),
    "castlike copy": Traits(converts=True),
    "reshape transpose": Traits(layout=True, shows="first"),
    "identity squeeze unsqueeze expand dequantize": Traits(layout=True),
    "concat concatv2 cat": Traits(joins=True),
    "slice select split split_with_sizes unbind stack view": Traits(selects=True),
    "isnan isinf isposinf isneginf isfinite nan_to_num": Traits(guard=True),
    "nansum nanmean nanmedian nanquantile fmax fmin": Traits(skips_nan=True),
    "lt le gt ge eq ne": Traits(compares=True),
    "max min reducemax reducemin maxpool globalmaxpool": Traits(picks_extreme=True),
    "gather scatter": Traits(looks_up=True),
    "gather_nd scatter_nd": Traits(looks_up=True, by_coordinates=True),
    "empty": Traits(nan=_GARBAGE, inf=_GARBAGE),
    "full ones_like zeros_like new_ones new_zeros zero": Traits(fills=True),
    "random_normal random_uniform": Traits(random=True),
    "table_lookup": Traits(hides_keys=True),
    "print stringformat asstring encodepng store summary": Traits(hands_over=True),
    "zipmap": Traits(labels=True),
}
TRAITS = {kind: traits for kinds, traits in _ROWS.items() for kind in kinds.split()}
_UNKNOWN = Traits()
# These hold for every framework's kernels, compiled or not. Where kernels differ, as on whether
# `relu` keeps a NaN, and for ops that only one framework has, its importer keeps a list of its own.
_PROPAGATING = """
    add sub mul neg abs square sin cos sum mean cumsum matmul linear conv where
    identity reshape transpose squeeze unsqueeze expand concat cat stack slice split pad tile
"""
TRAITS |= {w: replace(TRAITS.get(w, _UNKNOWN), propagates=True) for w in _PROPAGATING.split()}


def traits_named(kind: str) -> Traits:
    """The traits of the ops that have this meaning."""
    return TRAITS.get(kind, _UNKNOWN)


def traits_of(node: Node) -> Traits:
    """The traits of a node's op. A loop, branch or call has none."""
    return _UNKNOWN if node.bodies else traits_named(node.op_kind)


def by_name(names_by_kind: dict[str, str]) -> dict[str, str]:
    """Inverts a table from each kind to its ops' names, which have spaces between them."""
    return {name: kind for kind, names in names_by_kind.items() for name in names.split()}


# The attributes that frameworks share under different names, and the defaults that they agree on.
_SETTINGS = by_name(
    {
        "alpha": "negative_slope",
        "axis": "axes dim",
        "dropout": "dropout_p",
        "epsilon": "eps",
        "num_heads": "q_num_heads",
        "training": "is_training training_mode use_input_stats",
    }
)
#: The attribute in which a recorded random op has a checksum of its generator's state.
GENERATOR = "generator_state"
_DEFAULTS: dict[str, dict[str, Any]] = {
    "batch_norm": {"epsilon": 1e-5},
    "conv": {"auto_pad": "NOTSET"},
    "group_norm": {"epsilon": 1e-5},
    "instance_norm": {"epsilon": 1e-5},
    "layer_norm": {"epsilon": 1e-5},
    "leaky_relu": {"alpha": 0.01},
}


def setting_name(attribute: str) -> str:
    """The name that all frameworks' attributes of this meaning go by."""
    return _SETTINGS.get(attribute, attribute)


def settings_of(node: Node) -> dict[str, Any]:
    """A node's attributes by their shared names, with the defaults that are known."""
    own = {setting_name(name): value for name, value in node.attrs.items()}
    return {**_DEFAULTS.get(node.op_kind, {}), **own}
