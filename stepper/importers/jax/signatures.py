"""The names of a function's arguments and results, and which of the arguments are weights."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jax.tree_util import keystr

from stepper.sources import positional_names

_KEYS = re.compile(r"""\['([^']*)'\]|\["([^"]*)"\]|\[(?:<flat index )?([^]>]*)>?\]|\.?([^.[]+)""")
# JAX has no variables, so only these usual names tell a model's weights from its data.
_HOLDS_WEIGHTS = re.compile(
    r"(\w+_)?(params|parameters|weights|variables|state|batch_stats)|model|module|self|optimizer"
)
_TRAINED = re.compile(
    r".*\.(params\..*|kernel|weights?|embedding)|trainable_variables\..*|params\.(.*\.)?[wWb]?\d*"
)


class Argument(NamedTuple):
    """One array among a function's arguments."""

    name: str
    is_weight: bool = False
    #: Whether it is surely a weight that training changes, in which an Inf is no mask.
    is_trained: bool = False
    #: Whether the loss is multiplied by it, and a step whose gradients overflow is skipped.
    is_loss_scale: bool = False


class NamedJaxpr(NamedTuple):
    """A jaxpr, with a name for each of its inputs and outputs, and for some of its constants."""

    name: str
    jaxpr: ClosedJaxpr
    arguments: Sequence[Argument]
    results: Sequence[str]
    constants: Sequence[str] = ()


#: Gives a function better names than JAX has. A library sets it while it makes its call.
renaming: ContextVar[Callable[[NamedJaxpr], NamedJaxpr]] = ContextVar(
    "renaming", default=lambda function: function
)


def dotted(path: str) -> str:
    """A leaf's path as JAX writes it, such as `p['dense'][0]`, as a name: `p.dense.0`."""
    keys = ("".join(found) for found in _KEYS.findall(path))
    name = ".".join(keys).replace(" ", "_")
    # Flax NNX keeps each array in a box, and sorts a model's boxes into states.
    return re.sub(r"\.states\.\d+|\.(raw_)?value$", "", name)


def arguments_at(paths: Sequence[str]) -> list[Argument]:
    """The arguments whose leaves have these paths.

    Weights are the trees that have a usual name for that or, if none has, the first of several.
    """
    names = [dotted(path) or f"arg_{number}" for number, path in enumerate(paths)]
    roots = [*dict.fromkeys(name.partition(".")[0] for name in names)]
    holders = [*filter(_HOLDS_WEIGHTS.fullmatch, roots)] or (roots[:1] if roots[1:] else [])
    holds = tuple(f"{root}." for root in holders)
    return [
        Argument(name, is_weight, is_weight and bool(_TRAINED.fullmatch(name)))
        for name in names
        for is_weight in [name.startswith(holds)]
    ]


def results_at(paths: Sequence[str]) -> list[str]:
    """The names of the results whose leaves have these paths: `output`, `output.0` and so on."""
    return [dotted(f"output{path.removeprefix('result')}") for path in paths]


def of_jitted(jaxpr: ClosedJaxpr) -> NamedJaxpr:
    """A function with the names that `jax.jit` has noted."""
    notes = jaxpr.jaxpr.debug_info
    arguments = arguments_at(notes.safe_arg_names(len(jaxpr.in_avals)))
    results = results_at(notes.safe_result_paths(len(jaxpr.out_avals)))
    return renaming.get()(NamedJaxpr(notes.func_name, jaxpr, arguments, results))


def closed_over(function: Any) -> dict[int, str]:
    """The names of the arrays that a function takes from outside, by their ids."""
    outside: dict[str, Any] = {}
    with suppress(TypeError, ValueError):
        found = inspect.getclosurevars(inspect.unwrap(function))
        outside = {**found.globals, **found.nonlocals}
    return {
        id(leaf): dotted(name + keystr(path))
        for name, value in outside.items()
        for path, leaf in jax.tree.leaves_with_path(value)
    }


def leaf_paths(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
    """The path of each leaf of `(args, kwargs)`, from the name of its argument on."""
    named = [
        *zip(positional_names(function, len(args)), args, strict=True),
        *sorted(kwargs.items()),
    ]
    return [name + keystr(path) for name, v in named for path, _ in jax.tree.leaves_with_path(v)]
