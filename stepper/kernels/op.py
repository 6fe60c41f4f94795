"""What an op is: one row that holds its kernel, its gradient and its static types."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stepper.graph import Form, Kernel
from stepper.kernels import shapes
from stepper.values.dtypes import DType, is_numpys_own, widened

#: A tensor of a graph that is being built. It has Python's operators, which add nodes.
Symbol: TypeAlias = Any

# Sets of numpy's dtype kinds.
BOOLS = "b"
INTEGERS = "iu"
FLOATS = "f"
INEXACT = "fc"
REALS = "iuf"
NUMBERS = "iufc"
TEXT = "O"
ANYTHING = BOOLS + NUMBERS + TEXT


class Forward(NamedTuple):
    """A node, as the rule for its gradient sees it."""

    inputs: Sequence[Symbol]
    out: Symbol
    attrs: Mapping[str, Any]
    #: `emit(op, *inputs, **attrs)` adds a node and gives its output, or a list of several.
    emit: Callable[..., Symbol]

    @property
    def x(self) -> Symbol:
        """The first input."""
        return self.inputs[0]

    @property
    def y(self) -> Symbol:
        """The second input."""
        return self.inputs[1]


#: Takes a node and the gradient of each of its outputs. Gives the gradient of each input, in
#: order; an input that gets None, or lies past the end, has none.
Gradient: TypeAlias = Callable[..., Sequence[Symbol]]


def no_gradient(node: Forward, *gradients: Symbol) -> Sequence[Symbol]:
    """The rule of an op that gradients stop at without an error."""
    return ()


#: The first op of each type. A saved call names its ops so.
OPS: dict[str, Op] = {}


@dataclass(frozen=True)
class Op:
    """One kind of native node: how to compute it, differentiate it and infer its type."""

    type: str
    #: Takes the inputs, then the values of any states, then the attributes by keyword.
    kernel: Callable[..., Any]
    #: None makes it an error to differentiate through the op.
    gradient: Gradient | None = None
    _: KW_ONLY
    #: Takes the inputs' static shapes and the attributes. Gives a list for several outputs.
    shape: Callable[..., Any] = shapes.of_first
    #: The kinds of dtype that the first input may have.
    takes: str = ANYTHING
    #: The output's dtype, or the input that has it. An attribute named `dtype` comes first.
    gives: DType | int = 0
    #: Whether inputs are broadcast, so that their gradients must be summed back to their shapes.
    broadcasts: bool = False
    #: Whether the kernel returns the engine's tuple of results itself, rather than one array.
    packed: bool = False
    #: Whether inputs may be sparse or ragged.
    any_form: bool = False
    #: The output's form. None is that of the first input.
    form: Form | None = "dense"
    meaning: str = ""

    def __post_init__(self) -> None:
        OPS.setdefault(self.type, self)

    def bind(self, attrs: Mapping[str, Any], dtype: DType | None) -> Kernel:
        """The kernel of one node."""
        kernel = partial(self.kernel, **attrs) if attrs else self.kernel
        if self.packed:
            return kernel
        if dtype is not None and not is_numpys_own(dtype):
            # numpy would add up in bfloat16, where hardware adds in float32 and rounds once.
            return lambda *inputs: (np.asarray(kernel(*map(_in_float32, inputs)), dtype, "C"),)
        if isinstance(kernel, np.ufunc) and dtype != np.dtype(object):
            # A ufunc keeps its inputs' order and dtype, so there is nothing to put right.
            return (lambda x: (kernel(x),)) if kernel.nin == 1 else (lambda x, y: (kernel(x, y),))
        return lambda *inputs: (np.asarray(kernel(*inputs), dtype, "C"),)


def _in_float32(value: Any) -> Any:
    return widened(value) if isinstance(value, np.ndarray) else value


def elementwise(
    type: str, kernel: Callable[..., Any], gradient: Gradient | None = None, **fields: Any
) -> Op:
    """An op of several inputs that are broadcast against each other."""
    return Op(type, kernel, gradient, shape=shapes.broadcast, broadcasts=True, **fields)


def linear(
    type: str, kernel: Callable[..., Any], transpose: Callable[..., Any], **fields: Any
) -> tuple[Op, Op]:
    """An op that is linear in its first input, such as `Sum`, and its gradient op, `SumGrad`.

    `transpose` is the kernel of the gradient op. It takes the output's gradient, and then the op's
    inputs and attributes. Each of the two ops is the other's gradient.
    """
    op: Op = Op(type, kernel, lambda n, g: [n.emit(grad, g, *n.inputs, **n.attrs)], **fields)
    grad: Op = Op(
        f"{type.removesuffix('V2')}Grad",
        transpose,
        lambda n, g: [n.emit(op, g, *n.inputs[2:], **n.attrs)],
        shape=shapes.of_second,
    )
    return op, grad
