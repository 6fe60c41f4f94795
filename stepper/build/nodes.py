"""Adding a node to a graph, and the nodes that only order others: `no_op` and `group`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from stepper.build.dtypes import DTypeError
from stepper.build.scopes import (
    NativeBuilder,
    builder_for,
    control_dependencies,
    graph_elements,
    op_scope,
)
from stepper.build.tensor import Operation, Tensor, TensorShape
from stepper.errors import StepperError
from stepper.graph import Form, Kernel, Role
from stepper.kernels.op import Op
from stepper.kernels.shapes import Sizes
from stepper.values.arrays import leaves, map_nested
from stepper.values.dtypes import Array, DType, dtype_name, kind_of

_KIND_NAMES = {
    "b": "bool",
    "i": "integer",
    "u": "integer",
    "f": "float",
    "c": "complex",
    "O": "string",
}


def new_node(builder: NativeBuilder, type: str, name: str | None, **fields: Any) -> Operation:
    """A node in the current scopes. The caller gives it outputs and adds it to the graph."""
    return Operation(
        builder.node_name(type if name is None else name),
        type,
        graph=builder.graph,
        control_inputs=builder.control_inputs,
        module=(builder.forward or builder).module,
        forward=builder.forward,
        trace=builder.stacks.capture(),
        **fields,
    )


def add_output(node: Operation, dtype: DType, shape: Sizes | None, form: Form = "dense") -> Tensor:
    """Give a node that is being built its next output."""
    slot = len(node.outputs)
    static = None if shape is None else TensorShape(shape)
    declared = node.role in (Role.PLACEHOLDER, Role.VARIABLE)
    tensor = Tensor(f"{node.name}:{slot}", node, slot, dtype, static, declared, form)
    node.outputs.append(tensor)
    return tensor


def emit(op: Op, *inputs: Tensor, name: str | None = None, **attrs: Any) -> Tensor:
    """Add a node that has one output and no state, and return that output."""
    return add_node(op, inputs, attrs, name).outputs[0]


def add_node(
    op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any], name: str | None, **fields: Any
) -> Operation:
    """Add a node. It has as many outputs as its op gives shapes, or as an attribute `num` says.

    An attribute may be or hold integer tensors. They become inputs, read each time the node runs.
    """
    builder = builder_for(inputs, attrs)
    _check_inputs(op, inputs)
    computed = {key: value for key, value in attrs.items() if [*graph_elements([value])]}
    fixed = {key: value for key, value in attrs.items() if key not in computed}
    gives = attrs.get("dtype", op.gives)
    dtype = inputs[gives].dtype if isinstance(gives, int) else gives
    bind = binder(op, fixed, computed, len(inputs))
    node = new_node(
        builder,
        op.type,
        name,
        inputs=(*inputs, *graph_elements(computed.values())),
        compute=bind(dtype),
        bind=bind,
        attrs=fixed,
        computed_attrs=computed,
        definition=op,
        meaning=op.meaning,
        **fields,
    )
    shapes = _infer_shapes(op, inputs, fixed, computed)
    if not isinstance(shapes, list):
        shapes = [shapes] * attrs.get("num", 1)
    for shape in shapes:
        add_output(node, dtype, shape, op.form or inputs[0].form)
    builder.graph.add(node)
    return node


def binder(
    op: Op, fixed: Mapping[str, Any], computed: dict[str, Any], own_inputs: int
) -> Callable[[DType], Kernel]:
    """A function from an output dtype to a node's kernel.

    `fixed` has the attributes that are Python values, and `computed` those that hold tensors. The
    kernel gets the values of those tensors after its first `own_inputs` arguments.
    """
    if computed:
        return partial(_kernel_with_computed_attrs, op, fixed, computed, own_inputs)
    return partial(op.bind, fixed)


def check_kind(what: str, tensor: Tensor, kinds: str) -> None:
    """Raise an error unless the tensor's dtype is of one of these numpy kinds."""
    if kind_of(tensor.dtype) not in kinds:
        allowed = " or ".join(dict.fromkeys(_KIND_NAMES[kind] for kind in kinds))
        raise DTypeError(
            f"{what} takes {allowed} tensors, but {tensor.name} is {dtype_name(tensor.dtype)}."
        )


def _check_inputs(op: Op, inputs: Sequence[Tensor]) -> None:
    for tensor in inputs:
        if tensor.form != "dense" and not op.any_form:
            raise StepperError(
                f"{op.type} takes dense tensors, but {tensor.name} is {tensor.form}."
            )
    if inputs:
        check_kind(op.type, inputs[0], op.takes)


def _kernel_with_computed_attrs(
    op: Op, fixed: Mapping[str, Any], computed: dict[str, Any], start: int, dtype: DType
) -> Kernel:
    """A kernel that fills in the attributes in `computed` from its arguments at `start` onward."""
    end = start + len([*graph_elements(computed.values())])

    def compute(*arguments: Any) -> Sequence[Any]:
        values = map(_python_integers, arguments[start:end])
        attrs = map_nested(
            lambda leaf: next(values) if isinstance(leaf, Tensor) else leaf, computed
        )
        return op.bind({**fixed, **attrs}, dtype)(*arguments[:start], *arguments[end:])

    return compute


def _python_integers(integers: Array) -> Any:
    return tuple(integers.tolist()) if integers.ndim else int(integers)


def _infer_shapes(
    op: Op, inputs: Sequence[Tensor], fixed: Mapping[str, Any], computed: dict[str, Any]
) -> Any:
    """The static shape of a node's output, or a list for several. None means unknown."""
    if computed.keys() - {"shape"}:
        return None
    # In a shape, None already stands for what is not known.
    partly = map_nested(lambda size: None if isinstance(size, Tensor) else size, computed)
    try:
        return op.shape(*(tensor.shape for tensor in inputs), **fixed, **partly)
    except ValueError:
        return None


def no_op(name: str | None = None) -> Operation:
    """A node called `name` that does nothing but wait for its control dependencies.

    >>> with st.control_dependencies([st.print("first", output_stream=sys.stdout)]):
    ...     st.no_op().run()
    first
    """
    builder = builder_for()
    node = new_node(builder, "NoOp", name, compute=lambda: ())
    builder.graph.add(node)
    return node


def group(*inputs: Any, name: str | None = None) -> Operation:
    """A node called `name` that runs all of `inputs`, which are nodes or tensors.

    >>> a, b = st.Variable(0), st.Variable(0)
    >>> st.group(a.assign(1), b.assign(2)).run()
    >>> print(a.eval(), b.eval())
    1 2
    """
    with op_scope(name, "group_deps", inputs) as scope, control_dependencies(leaves(inputs)):
        return no_op(scope)
