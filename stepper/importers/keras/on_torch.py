"""Opens a call of Keras under its torch back end, by recording it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import torch
from keras import tree

from stepper.engine.backend import Backend
from stepper.engine.formats import Recorded
from stepper.graph import Value
from stepper.importers.keras import private
from stepper.importers.keras.calls import Call, is_array
from stepper.importers.torch.backend import TorchBackend
from stepper.importers.torch.gradients import record_model
from stepper.importers.torch.models import Model
from stepper.importers.torch.recording import functions
from stepper.importers.torch.tape.backend import RecordedBackend


def open_call(call: Call) -> Backend:
    """A layer's graph takes other inputs too. A method's replays the one call, and undoes it."""
    if call.method:
        backend, error = record(call, undo=True)
        if error is not None:
            raise error
        return backend
    model = _KerasModel(call)
    with model.isolated():
        return TorchBackend(model, record_model(model, backward=False), backward=False)


def record(call: Call, undo: bool) -> Recorded[RecordedBackend]:
    """Make a call once, for real. With `undo`, then put back all that it changed."""

    def function(**inputs: Any) -> Any:
        return call.with_leaves([*inputs.values()])

    function.__name__ = call.name
    return functions.record(function, None, _inputs(call), undo)


def _inputs(call: Call) -> dict[str, Any]:
    convert = keras.ops.convert_to_tensor
    return {name: convert(x) if is_array(x) else x for name, x in call.inputs().items()}


class _KerasModel(Model):
    """A layer, as torch's importer takes a module."""

    def __init__(self, call: Call) -> None:
        inputs = _inputs(call)
        self._call, self._leaves = call, [*inputs.values()]
        self._variables = call.variables()
        super().__init__(
            call.name,
            [(name, self.tensor(name)) for name in self._variables],
            {name: leaf for name, leaf in inputs.items() if isinstance(leaf, torch.Tensor)},
        )
        layers = private.layers_in(call.owner) if isinstance(call.owner, keras.Layer) else ()
        self.module_paths = {id(layer): private.path_of(layer) for layer in layers}

    def tensor(self, variable: str) -> torch.Tensor:
        tensor: torch.Tensor = private.tensor_of(self._variables[variable])
        return tensor

    def module_of(self, variable: str) -> str:
        return variable.rpartition("/")[0]

    def call(self, variables: dict[str, torch.Tensor], inputs: Sequence[Value]) -> list[Value]:
        given = iter(inputs)
        leaves = [next(given) if isinstance(each, torch.Tensor) else each for each in self._leaves]
        mapping = [(self._variables[name], value) for name, value in variables.items()]
        with keras.StatelessScope(mapping) as scope:
            results = tree.flatten(self._call.with_leaves(leaves))
        variables.update(
            {name: scope.get_current_value(self._variables[name]) for name in variables}
        )
        return [result for result in results if isinstance(result, torch.Tensor)]
