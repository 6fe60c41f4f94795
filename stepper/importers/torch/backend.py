"""The backend of a PyTorch model, whose variables are the user's own parameters and buffers."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch

from stepper.engine.capabilities import WholeRun
from stepper.errors import StepperError
from stepper.graph import Role, State, Tensor, Value
from stepper.importers.torch.gradients import differentiable, gradients_of
from stepper.importers.torch.isolation import explained
from stepper.importers.torch.kernels import VariableStore
from stepper.importers.torch.models import ModelGraph, TorchModel
from stepper.importers.torch.values import TorchValues
from stepper.interrupts import despite_interrupts


class TorchBackend(TorchValues, WholeRun):
    """A module or an exported program, whose runs read and update the user's own tensors."""

    def __init__(self, model: TorchModel, built: ModelGraph, backward: bool) -> None:
        super().__init__(built.graph, built.examples)
        self._model = model
        self._backward = backward
        self._stores = built.stores
        self._variables = built.variables
        self._updated = [*{state for node in self.graph.nodes.values() for state in node.updates}]
        self._inputs = dict(zip(model.inputs, self.graph.inputs, strict=True))
        for name, tensor in self._inputs.items():
            if (example := model.inputs[name]) is not None:
                try:
                    self.example_feeds[tensor] = self.from_numpy(example, tensor)
                except StepperError as error:
                    raise StepperError(f"Cannot feed {name}: {error}.") from error

    def resolve(self, key: Any) -> Any:
        """A parameter or buffer of the model stands for its variable."""
        if isinstance(key, torch.Tensor):
            for name, state in self._variables.items():
                if self._model.tensor(name) is key:
                    return state.tensor
        return super().resolve(key)

    def home(self, state: State) -> Hashable:
        store = self._stores[state]
        return id(store.tensor()) if isinstance(store, VariableStore) else store

    def read(self, states: Sequence[State]) -> Sequence[Value]:
        return [self._stores[state].read() for state in states]

    def write(self, values: Mapping[State, Value]) -> None:
        for state, value in values.items():
            self._stores[state].write(value)

    @contextmanager
    def restored(self) -> Iterator[Self]:
        """Afterwards, put back every variable and generator that the graph can update."""
        before = dict(zip(self._updated, self.read(self._updated), strict=True))
        try:
            yield self
        finally:
            despite_interrupts(lambda: self.write(before))

    def run_whole(self, feeds: Mapping[Tensor, Value]) -> Sequence[Value]:
        model, feeds = self._model, {**self.example_feeds, **feeds}
        for tensor in self.graph.inputs:
            if tensor not in feeds:
                raise StepperError(f"You must feed a value for placeholder {tensor.name}")
        for tensor in feeds:
            if tensor.node.role not in (Role.PLACEHOLDER, Role.VARIABLE):
                raise StepperError(f"PyTorch's own run cannot be fed the tensor {tensor.name}.")
        mode = differentiable() if self._backward else torch.no_grad()
        with explained(f"{model.name} failed"), self.restored(), model.isolated(), mode:
            # The call may alter its inputs and variables, so it gets copies of those that it can.
            sources = {
                name: _leaf(_clone(feeds[tensor]), model.inputs[name])
                for name, tensor in self._inputs.items()
            }
            variables = {}
            for name, state in self._variables.items():
                fed = None if state.tensor is None else feeds.get(state.tensor)
                value = self._stores[state].read() if fed is None else fed.clone()
                variables[name] = _leaf(value, model.tensor(name))
            inputs, sources = list(sources.values()), variables | sources
            results = model.call(variables, inputs)
            if self._backward:
                results += gradients_of(results, sources).values()
        return [r.detach() if isinstance(r, torch.Tensor) else r for r in results]


def _clone(value: Value) -> Value:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _leaf(value: Value, original: Value) -> Value:
    """`value`, requiring grad if the original does."""
    return value.requires_grad_() if getattr(original, "requires_grad", False) else value
