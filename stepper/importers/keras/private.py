"""All that stepper uses of Keras that is not public. A test pins each name."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from keras.src import backend as backend
from keras.src.backend.common.name_scope import current_path
from keras.src.layers.layer import BackendLayer as BackendLayer
from keras.src.optimizers.base_optimizer import BaseOptimizer as BaseOptimizer
from keras.src.saving.saving_lib import load_model as load_model
from keras.src.trainers.compile_utils import (
    CompileLoss as CompileLoss,
    CompileMetrics as CompileMetrics,
)

#: The module that keeps, as `jit`, the `jax.jit` that it found as it was imported.
JAX_TRAINER = "keras.src.backend.jax.trainer"
#: The method by which a model under JAX makes a function of a step, which it may compile.
MAKE_FUNCTION = "_make_function"
#: The framework's own tensor behind a variable, whatever scope is open. None if it has none yet.
tensor_of = attrgetter("_value")
#: The variables that an optimizer was built for.
trained_by = attrgetter("_trainable_variables")
#: The functional model that a sequential one runs, or None if it does not know its input.
functional_of = attrgetter("_functional")


def build_for(model: Any, batch: Any) -> None:
    """Make the variables of a model, its loss, its metrics and its optimizer, as `fit` does."""
    model._symbolic_build(data_batch=batch)


def put_back(model: Any, state: Sequence[Any]) -> None:
    """Give a model under JAX the values that it has handed to a step of training or any other."""
    kinds = ["trainable", "non_trainable", *["optimizer"] * (len(state) == 4), "metrics"]
    model._jax_state = {f"{kind}_variables": part for kind, part in zip(kinds, state, strict=False)}
    model._jax_state_synced = False
    model.state_sync()


def layers_in(layer: Any) -> list[Any]:
    """A layer, and all those inside it."""
    return list(layer._flatten_layers())


def path_of(layer: Any) -> str:
    """A layer's path, as its variables have it, also if it has none or is yet to be built."""
    if layer.path:
        return str(layer.path)
    parent = current_path() if layer._parent_path is None else layer._parent_path
    return f"{parent}/{layer.name}".lstrip("/")


def is_in_a_model(operation: Any) -> bool:
    """Whether an operation was called on symbolic tensors, and so is part of a functional model."""
    return bool(operation._inbound_nodes)
