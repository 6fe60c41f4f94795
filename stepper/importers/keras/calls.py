"""One call of a Keras layer, or of one of its methods, in the terms of any back end."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
from keras import tree

from stepper.errors import StepperError
from stepper.importers.keras import private
from stepper.sources import positional_names
from stepper.text import unique

STEPS = ("train_step", "test_step", "predict_step")
DATA = ("x", "y", "sample_weight")
_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
# Where a back end needs a size that nothing gives: that of a batch, and that of any other axis.
_BATCH, _LENGTH = 2, 32


@dataclass
class KerasCall:
    """A layer, a loss, a bound method or a function that uses Keras, and what it is called with."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Mapping[str, Any] | None) -> Self:
        """To Keras, a list or a dict is the one argument that holds a model's several inputs."""
        if not callable(function):
            raise StepperError(
                f"Cannot step a {type(function).__name__}. Give a Keras model, a layer or a method."
            )
        args = () if args is None else args if isinstance(args, tuple) else (args,)
        call = cls(function, args, dict(kwargs or {}))
        if call.method in _LOOPS and call.owner is not function:
            raise StepperError(
                f"{call.method} is no single call. Give the model, or its train_step, or run the "
                "whole script with: stepper check SCRIPT"
            )
        if call.is_step and len(args) > 1 and not call.has_state:
            call.args = (args,)
        return call

    @property
    def owner(self) -> Any:
        """The object that holds the variables."""
        return self.function.__self__ if inspect.ismethod(self.function) else self.function

    @property
    def method(self) -> str:
        """The name of the method or the plain function. A layer or a loss has none."""
        if isinstance(self.function, keras.Operation | keras.Loss):
            return ""
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    @property
    def name(self) -> str:
        return self.method or str(self.owner.name)

    @property
    def is_step(self) -> bool:
        """Whether it is what a model does with one batch of `fit`, `evaluate` or `predict`."""
        return self.method in STEPS and isinstance(self.owner, keras.Model)

    @property
    def has_state(self) -> bool:
        """Whether it is a step that is given the model's variables, as Keras does under JAX."""
        if not self.is_step or keras.backend.backend() != "jax" or len(self.args) != 2:
            return False
        state = self.args[0]
        return isinstance(state, tuple) and all(isinstance(part, list) for part in state)

    def build(self) -> None:
        """Have Keras make the variables that the call needs, so that the call does not."""
        if self.is_step and self.args:
            if self.method != "predict_step" and not self.owner.compiled:
                raise StepperError(f"Call compile() before {self.method}.")
            private.build_for(self.owner, self.args[-1])
        elif isinstance(self.function, keras.Layer) and not self.function.built:
            args, kwargs = tree.map_structure(_symbolic, (self.args, self.kwargs))
            private.backend.compute_output_spec(self.function, *args, **kwargs)

    def inputs(self) -> dict[str, Any]:
        """The leaves of the arguments in order, each by a name. A model's inputs have their own."""
        target = self.function.call if isinstance(self.function, keras.Layer) else self.function
        words = positional_names(target, len(self.args))
        parts = [*zip(words, self.args, strict=True), *sorted(self.kwargs.items())]
        if self.is_step and self.args and isinstance(self.args[-1], tuple):
            parts[len(self.args) - 1 : len(self.args)] = zip(DATA, self.args[-1], strict=False)
        names = [name for word, value in parts for name in _paths(value, word)]
        if self.args and (declared := declared_inputs(self.function)) is not None:
            own = names_of(self.args[0] if isinstance(self.args[0], Mapping) else declared)
            if len(own) == len(tree.flatten(self.args[0])):
                names[: len(own)] = own
        taken: set[str] = set()
        leaves = tree.flatten((self.args, self.kwargs))
        return {unique(name, taken): leaf for name, leaf in zip(names, leaves, strict=True)}

    def variables(self) -> dict[str, Any]:
        """By name, the weights and the seeds and, for a method, the metrics and the optimizer's."""
        owner = self.owner
        found = [*getattr(owner, "variables", ())]
        if self.method:
            found += getattr(owner, "metrics_variables", ())
            found += getattr(getattr(owner, "optimizer", None), "variables", ())
        found = [*{id(variable): variable for variable in found}.values()]
        return dict(zip(paths_of(found), found, strict=True))

    def with_leaves(self, leaves: Sequence[Any]) -> Any:
        """Make the call, with these in the places of its arguments' leaves."""
        args, kwargs = tree.pack_sequence_as((self.args, self.kwargs), leaves)
        return self.function(*args, **kwargs)


def paths_of(variables: Sequence[Any]) -> list[str]:
    """A name for each variable: its path, which Keras does not always keep unique."""
    taken: set[str] = set()
    return [unique(variable.path, taken) for variable in variables]


def _paths(value: Any, *prefix: str) -> list[str]:
    return ["_".join(map(str, (*prefix, *path))) for path, _ in tree.flatten_with_path(value)]


def is_array(value: Any) -> bool:
    """Whether it is numpy's array, or any framework's tensor."""
    return hasattr(value, "__array__") and hasattr(value, "shape")


def _symbolic(value: Any) -> Any:
    if not is_array(value):
        return value
    return keras.KerasTensor(tuple(value.shape), keras.backend.standardize_dtype(value.dtype))


def declared_inputs(model: Any) -> Any:
    """The symbolic inputs of a functional or a sequential model, nested as it takes them."""
    if isinstance(model, keras.Sequential):
        model = private.functional_of(model)
    return model.input if isinstance(model, keras.Function) else None


def names_of(inputs: Any) -> list[str]:
    """The names of a model's symbolic inputs. Those in a dict go by their keys."""
    if isinstance(inputs, Mapping):
        return _paths(inputs)
    return [tensor.name for tensor in tree.flatten(inputs)]


def zeros_for(inputs: Any, shapes: Mapping[str, Sequence[int]]) -> Any:
    """Tensors for symbolic inputs. `shapes` has those of some, and the rest follow these."""
    sizes = {axis: size for shape in shapes.values() for axis, size in enumerate(shape)}
    zeros = []
    for name, tensor in zip(names_of(inputs), tree.flatten(inputs), strict=True):
        if tensor.dtype == "string" or tensor.sparse or tensor.ragged:
            raise StepperError(f"The input {name} needs KERAS_BACKEND=tensorflow.")
        own = sizes | dict(enumerate(shapes.get(name, ())))
        shape = [
            own.get(axis, _LENGTH if axis else _BATCH) if size is None else size
            for axis, size in enumerate(tensor.shape)
        ]
        zeros.append(keras.ops.zeros(shape, tensor.dtype))
    return tree.pack_sequence_as(inputs, zeros)
