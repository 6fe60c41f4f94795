"""Opens any function that JAX can trace."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from stepper.errors import StepperError
from stepper.importers.jax import private
from stepper.importers.jax.backend import JaxBackend
from stepper.importers.jax.builder import JaxprBuilder
from stepper.importers.jax.locations import noting_locations
from stepper.importers.jax.signatures import (
    NamedJaxpr,
    arguments_at,
    closed_over,
    dotted,
    leaf_paths,
    renaming,
    results_at,
)
from stepper.internal_errors import is_for_the_program


def load(model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None) -> JaxBackend:
    """A function or a module. The arrays among its arguments are traced, and the rest are fixed."""
    if not callable(model):
        raise StepperError(f"Cannot step a {type(model).__name__}. Give a function or a module.")
    if isinstance(args, Mapping):
        raise StepperError("args is a tuple or one array. Arguments that have names go in kwargs.")
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    function, arguments = _traced(model, args, dict(kwargs or {}))
    function = renaming.get()(function)
    return JaxBackend(function, arguments, JaxprBuilder(function))


def load_file(path: Path) -> JaxBackend:
    """JAX has no file that holds a jaxpr."""
    raise StepperError(f"{path} is not a file that stepper opens.")


def _traced(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[NamedJaxpr, list[Any]]:
    while isinstance(model, partial):
        model, args, kwargs = model.func, (*model.args, *args), model.keywords | kwargs
    # A module of Flax NNX or Equinox holds its weights. Tracing a copy leaves it as it was.
    owner = getattr(model, "__self__", model)
    leaves, tree = jax.tree.flatten((owner, args, kwargs))
    paths = [f"model{keystr(path)}" for path, _ in jax.tree.leaves_with_path(owner)]
    paths += leaf_paths(model, args, kwargs)
    arrays = {n: _as_array(leaf, paths[n]) for n, leaf in enumerate(leaves) if _is_traced(leaf)}
    results: list[str] = []

    def call(traced: dict[int, Any]) -> list[Any]:
        copy, args, kwargs = tree.unflatten([traced.get(*each) for each in enumerate(leaves)])
        function = copy if owner is model else getattr(copy, model.__name__)
        returned = jax.tree.leaves_with_path(function(*args, **kwargs))
        found = {keystr(path): leaf for path, leaf in returned if _is_array(leaf)}
        results[:] = results_at([*found])
        return [*found.values()]

    name = getattr(model, "__name__", type(model).__name__)
    try:
        with noting_locations():
            staged = private.stage(private.jit(call), (arrays,), {})
    except Exception as error:
        if not is_for_the_program(error):
            raise
        raise StepperError(f"JAX cannot trace {name}: {type(error).__name__}: {error}") from error
    known = closed_over(model)
    constants = [known.get(id(value), "") for value in staged.jaxpr.consts]
    signature = arguments_at([paths[number] for number in arrays])
    return NamedJaxpr(name, staged.jaxpr, signature, results, constants), [*staged.arguments]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or hasattr(leaf, "__array__")


def _is_traced(leaf: Any) -> bool:
    return _is_array(leaf) and not isinstance(leaf, np.generic)


def _as_array(leaf: Any, path: str) -> Any:
    """Another framework's tensor becomes an array, so that a port can get the same arguments."""
    try:
        return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    except (TypeError, RuntimeError) as error:
        raise StepperError(f"Cannot give {dotted(path)} to JAX: {error}") from error
