"""What goes around an op's kernel or rule, so that it takes variables as the engine gives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepper.errors import uninitialized
from stepper.graph import Kernel, Value
from stepper.importers.tensorflow.values import Opaque


def forward(*values: Value) -> Sequence[Value]:
    """The kernel of an op that hands its inputs on."""
    return values


def is_initialized(value: Value) -> Sequence[Value]:
    """The kernel of an op that asks whether a variable has a value."""
    return (np.asarray(value is not None),)


class Naming:
    """A variable's tensor holds its value as the run began, which a handle must not seem to be."""

    def __init__(
        self, function: Callable[..., Any], variables: Mapping[int, str], count: int | None = None
    ) -> None:
        """`variables` has names by their places. The function takes the first `count` values."""
        self.function, self.variables, self.count = function, variables, count
        self._handles = {place: Opaque(f"variable {name}") for place, name in variables.items()}

    def __call__(self, *values: Value) -> Any:
        return self.function(
            *(self._handles.get(*each) for each in enumerate(values[: self.count]))
        )


@dataclass(eq=False, slots=True)
class Reading:
    """Gives a kernel variables' values in the place of some of its `count` inputs."""

    kernel: Kernel
    count: int
    #: For each such input, the place of the value among the arguments, and the variable's name.
    sources: Mapping[int, tuple[int, str]]
    #: Whether the first may be uninitialized.
    takes_unset: bool

    def __call__(self, *arguments: Value) -> Sequence[Value]:
        values = list(arguments[: self.count])
        for place, (source, name) in self.sources.items():
            values[place] = arguments[source]
            if values[place] is None and (place or not self.takes_unset):
                raise uninitialized(name.removesuffix(":0"))
        return self.kernel(*values)
