"""Native tensors and nodes: the engine's, with operators, `eval` and `run`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepper import graph as engine
from stepper.build.dtypes import DTypeError
from stepper.build.graphs import Graph
from stepper.engine.session import BaseSession, get_default_session
from stepper.errors import StepperError
from stepper.kernels.op import Op
from stepper.values.dtypes import DType, kind_of

#: The ops behind Python's operators. They import this module, so `build/__init__.py` fills it in.
OPERATORS: dict[str, Callable[..., Tensor]] = {}


class TensorShape(tuple[int | None, ...]):
    """A static shape of known rank: a tuple of sizes, with None for an unknown size.

    >>> shape = st.placeholder(st.float32, [None, 3]).shape
    >>> shape, shape.ndims
    ((None, 3), 2)
    """

    __slots__ = ()

    @property
    def ndims(self) -> int:
        """The number of axes."""
        return len(self)

    def as_list(self) -> list[int | None]:
        """The sizes as a list.

        >>> st.placeholder(st.float32, [None, 3]).shape.as_list()
        [None, 3]
        """
        return list(self)


def _run(fetch: Any, feed_dict: Mapping[Any, Any] | None, session: BaseSession | None) -> Any:
    session = session or get_default_session()
    if session is None:
        raise StepperError(
            f"There is no default session to run {fetch.name} in. "
            "Pass session=, or use `with sess.as_default():`."
        )
    return session.run(fetch, feed_dict)


def _operator(function: str, name: str | None = None) -> Callable[..., Tensor]:
    return lambda *operands: OPERATORS[function](*operands, name=name)


def _reflected(function: str, name: str | None = None) -> Callable[..., Tensor]:
    return lambda right, left: OPERATORS[function](left, right, name=name)


class Operand:
    """What tensors and variables have in common. `==` is identity, so both can be keys."""

    __slots__ = ()
    # Makes `array + tensor` come here, instead of numpy looping over the array.
    __array_ufunc__ = None

    name: str
    node: Operation
    dtype: DType
    shape: TensorShape | None

    __add__, __radd__ = _operator("add", "add"), _reflected("add", "add")
    __sub__, __rsub__ = _operator("subtract", "sub"), _reflected("subtract", "sub")
    __mul__, __rmul__ = _operator("multiply", "mul"), _reflected("multiply", "mul")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _operator("mod", "mod"), _reflected("mod", "mod")
    __pow__, __rpow__ = _operator("pow", "pow"), _reflected("pow", "pow")
    __matmul__, __rmatmul__ = _operator("matmul", "matmul"), _reflected("matmul", "matmul")
    __and__, __rand__ = _operator("logical_and", "and"), _reflected("logical_and", "and")
    __or__, __ror__ = _operator("logical_or", "or"), _reflected("logical_or", "or")
    __xor__, __rxor__ = _operator("logical_xor", "xor"), _reflected("logical_xor", "xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("logical_not")

    def __getitem__(self, index: Any) -> Tensor:
        return OPERATORS["subscript"](self, index)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape or self.shape[0] is None:
            raise DTypeError(f"Cannot iterate over {self.name}: it has no known number of rows.")
        return (self[row] for row in range(self.shape[0]))

    def __bool__(self) -> bool:
        raise DTypeError(
            f"{self.name} has no value until it is run, so it is neither true nor false. "
            "Use `is not None` to see if it is there, or `where` to choose by its value."
        )

    @property
    def op(self) -> Operation:
        """The node that gives this value."""
        return self.node

    @property
    def graph(self) -> Graph:
        """The graph that it belongs to."""
        return self.node.graph

    def get_shape(self) -> TensorShape | None:
        """The static shape, or None if even the rank is unknown.

        >>> st.zeros([2, 3]).get_shape()
        (2, 3)
        """
        return self.shape

    def eval(
        self, feed_dict: Mapping[Any, Any] | None = None, session: BaseSession | None = None
    ) -> Any:
        """The value from one run of `session`, or of the default session, given `feed_dict`.

        >>> x = st.placeholder(st.int32)
        >>> print((x + 1).eval({x: 2}))
        3
        """
        return _run(self, feed_dict, session)


class Tensor(Operand, engine.Tensor):
    """An output of a node in a native graph. Ops return these, and its operators add nodes.

    >>> y = st.constant([1, 2, 3])[1:] * 10
    >>> print(y.name, y.shape, y.dtype, y.eval())
    mul:0 (2,) int32 [20 30]
    """

    __slots__ = ()

    node: Operation
    dtype: DType
    shape: TensorShape | None

    @property
    def indices(self) -> Tensor:
        """Where a sparse tensor has its values."""
        return OPERATORS["component"](self, "indices")

    @property
    def values(self) -> Tensor:
        """The values of a sparse tensor."""
        return OPERATORS["component"](self, "values")

    @property
    def dense_shape(self) -> Tensor:
        """The shape that a sparse tensor stands for."""
        return OPERATORS["component"](self, "dense_shape")


@dataclass(eq=False, repr=False, slots=True, kw_only=True)
class Operation(engine.Node):
    """A node in a native graph. Get one from a tensor's `op`, or from the graph.

    >>> node = st.add(1, 2, name="sum").op
    >>> node.name, node.type, [tensor.name for tensor in node.inputs]
    ('sum', 'Add', ['sum/x:0', 'sum/y:0'])
    """

    graph: Graph
    inputs: Sequence[Tensor] = ()
    outputs: list[Tensor] = field(default_factory=list)
    #: The `Op` that it was made from. Constants, placeholders and variables have none.
    definition: Op | None = None
    #: The attributes that are or hold tensors. Those tensors are the last of `inputs`.
    computed_attrs: Mapping[str, Any] = field(default_factory=dict)
    #: Makes the node's kernel for a given output dtype.
    bind: Callable[[DType], engine.Kernel] | None = None

    def wide_kernel(self) -> engine.Kernel | None:
        if self.bind and self.outputs and kind_of(self.outputs[0].dtype) == "f":
            return self.bind(np.dtype(np.float64))
        return self.compute

    @property
    def type(self) -> str:
        """The op's name, such as `MatMul`."""
        return self.op

    def run(
        self, feed_dict: Mapping[Any, Any] | None = None, session: BaseSession | None = None
    ) -> None:
        """Run this node in `session`, or in the default session, given `feed_dict`.

        >>> x = st.placeholder(st.int32)
        >>> st.print(x, output_stream=sys.stdout).run({x: 5})
        5
        """
        _run(self, feed_dict, session)
