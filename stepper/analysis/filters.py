"""Tensor filters: tests that pick tensors out of a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from stepper.errors import StepperError, suggestion
from stepper.graph import Tensor, Value
from stepper.values.arrays import all_finite, read_only


class Datum(NamedTuple):
    """What a tensor filter is told of the tensor that it tests."""

    node_name: str
    output_slot: int
    tensor_name: str
    op_type: str


TensorFilter: TypeAlias = Callable[[Datum, Any], object]


def has_inf_or_nan(datum: Datum | None, tensor: Any) -> bool:
    """The built-in tensor filter: true if the value `tensor` holds a NaN or an Inf.

    Every filter is also passed a `datum` with the tensor's name and op, which this one ignores.

    >>> st.has_inf_or_nan(None, np.array([1.0, np.inf]))
    True
    """
    return not all_finite(tensor)


class Filters:
    """The tensor filters that commands can name."""

    def __init__(self) -> None:
        self.by_name: dict[str, TensorFilter] = {"has_inf_or_nan": has_inf_or_nan}

    def add(self, name: str, function: TensorFilter) -> None:
        """Give a filter a name, in the place of any that has it."""
        if not callable(function):
            raise TypeError(f"The filter {name} is not callable.")
        self.by_name[name] = function

    def test(self, name: str) -> Callable[[Tensor, Value], bool]:
        """The named filter, as a test of a tensor and its value in numpy form."""
        if name not in self.by_name:
            raise StepperError(f"There is no filter named {name}.{suggestion(name, self.by_name)}")
        function = self.by_name[name]
        if function is has_inf_or_nan:
            # It needs no datum and no guard against writing, which cost more than it does.
            return lambda tensor, value: not all_finite(value)

        def passes(tensor: Tensor, value: Value) -> bool:
            datum = Datum(tensor.node.name, tensor.slot, tensor.name, tensor.node.op)
            try:
                return value is not None and bool(function(datum, read_only(value)))
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                raise StepperError(
                    f"The filter {name} failed on {tensor.name}: {reason}"
                ) from error

        return passes
