"""The definition of a native op: its numpy kernel, its gradient, and its output's type."""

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
    """The forward node, as a gradient function sees it. Those functions call it `n`."""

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
    """The gradient function of an op that passes no gradient on, and raises no error."""
    return ()


#: Ops by their `type`, which is how a saved call names them. Of two with one type, the first wins.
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
    #: The output's dtype, or the index of an input to take it from. A `dtype` attribute wins.
    gives: DType | int = 0
    #: Whether inputs are broadcast, so that their gradients must be summed back to their shapes.
    broadcasts: bool = False
    #: Whether the kernel returns the engine's tuple of results itself, rather than one array.
    packed: bool = False
    #: Whether inputs may be sparse or ragged.
    any_form: bool = False
    #: The output's form. None is that of the first input.
    form: Form | None = "dense"
    #: Its key in `engine.traits`, if that is not `type` in lower case.
    meaning: str = ""

    def __post_init__(self) -> None:
        OPS.setdefault(self.type, self)

    def bind(self, attrs: Mapping[str, Any], dtype: DType | None) -> Kernel:
        """The engine's kernel for one node, given its attributes and its output dtype."""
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
