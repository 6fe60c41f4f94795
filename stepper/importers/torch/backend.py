"""The backend of a PyTorch model, whose variables are the user's own parameters and buffers."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, Self

import torch

from stepper.engine.numpy_backend import NumpyBackend
from stepper.errors import StepperError
from stepper.graph import Node, Role, State, Tensor, Value
from stepper.importers.torch.builder import Builder
from stepper.importers.torch.gradients import differentiable, gradients_of
from stepper.importers.torch.isolation import explained
from stepper.importers.torch.models import Model
from stepper.importers.torch.parts import parts_of
from stepper.importers.torch.program import Program
from stepper.importers.torch.tensors import (
    check_ranges,
    from_numpy,
    is_finite,
    largest_difference,
    to_numpy,
)
from stepper.values.arrays import map_nested


class TorchBackend(NumpyBackend):
    text = str

    def __init__(self, model: Model, program: Program) -> None:
        builder = Builder(model, program)
        super().__init__(builder.graph)
        self._model = model
        self._backward = program.backward
        self._stores = builder.stores
        self._examples = builder.examples
        self._variables = builder.variables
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

    def to_numpy(self, value: Value) -> Value:
        return to_numpy(value)

    def from_numpy(self, value: Any, tensor: Tensor, like: Value = None) -> Value:
        plain = map_nested(lambda v: to_numpy(v) if isinstance(v, torch.Tensor) else v, value)
        # A tensor that an analysis made has no example, so the value that it replaces is one.
        array, example = super().from_numpy(plain, tensor), self._examples.get(tensor, like)
        check_ranges(array.shape, example)
        return from_numpy(array, example)

    def all_finite(self, value: Value) -> bool:
        if not isinstance(value, torch.Tensor):
            return super().all_finite(to_numpy(value))
        return is_finite(value)

    def largest_difference(self, first: Value, second: Value) -> float:
        if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
            return super().largest_difference(to_numpy(first), to_numpy(second))
        return largest_difference(first, second)

    def compute_wide(
        self, node: Node, arguments: Sequence[Value], known: Mapping[int, Value]
    ) -> Sequence[Value]:
        assert node.compute is not None
        wide = [
            v.double() if torch.is_tensor(v) and v.is_floating_point() else v for v in arguments
        ]
        for position, array in known.items():
            wide[position] = torch.empty_like(wide[position]).copy_(torch.from_numpy(array))
        return [*map(to_numpy, node.compute(*wide))]

    def spill(self, value: Value, file: IO[bytes]) -> None:
        # Plain pickle cannot read back float8 or the wide unsigned types.
        try:
            torch.save(value, file)
        except RuntimeError as error:
            raise OSError(errno.EIO, "torch could not write it") from error

    def unspill(self, file: IO[bytes]) -> Value:
        return torch.load(file, weights_only=True)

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
            self.write(before)

    def inner_values(self, node: Node, arguments: Sequence[Value]) -> list[tuple[str, Value]]:
        return [] if node.compute is None else parts_of(partial(node.compute, *arguments))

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
