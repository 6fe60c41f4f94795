"""Gradients, built as ordinary nodes by walking a graph backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from stepper.build.arrays import ones_like, zeros_like
from stepper.build.math import add_n
from stepper.build.nodes import add_node, check_kind, emit
from stepper.build.operands import constant, convert_like, convert_to_tensor
from stepper.build.scopes import builder_for, graph_elements, op_scope
from stepper.build.tensor import Operation, Tensor
from stepper.build.variables import Variable
from stepper.closure import reach
from stepper.errors import StepperError
from stepper.kernels.math import BROADCAST_LIKE, SUM_LIKE
from stepper.kernels.op import FLOATS, INEXACT, Forward, Op
from stepper.values.dtypes import kind_of


def gradients(
    ys: Any, xs: Any, grad_ys: Any = None, name: str = "gradients", *, stop_gradients: Any = None
) -> list[Tensor | None]:
    """Add the nodes that compute the gradient of the sum of `ys` with respect to each of `xs`.

    Returns a list with a tensor for each of `xs`, or None for one that `ys` do not depend on.

    Args:
        ys: A tensor, or a list of them.
        xs: A tensor or a variable, or a list of them.
        grad_ys: The incoming gradient of each of `ys`. By default it is all ones.
        name: The name scope of the new nodes.
        stop_gradients: Tensors that count as constants, so that no gradient flows through them.

    >>> x, unused = st.constant(3.0), st.constant(1.0)
    >>> dx, none = st.gradients(x * x, [x, unused])
    >>> print(dx.eval(), none)
    6.0 None
    """
    builder = builder_for(ys, xs, grad_ys, stop_gradients)
    with op_scope(name, values=[ys, xs]):
        targets = [*map(convert_to_tensor, _listed(ys))]
        sources = [*map(_source, _listed(xs))]
        stops = set() if stop_gradients is None else {*map(_source, _listed(stop_gradients))}
        seeds = [None] * len(targets) if grad_ys is None else _listed(grad_ys)
        if len(seeds) != len(targets):
            raise StepperError(f"There are {len(targets)} ys, but {len(seeds)} grad_ys.")
        nodes, live = _differentiable_path(sources, targets, stops)
        terms: dict[Tensor, list[Tensor]] = defaultdict(list)
        for y, seed in zip(targets, seeds, strict=True):
            if y in live:
                with builder.using(forward=y.node):
                    terms[y].append(_initial_gradient(y, seed))

        def total(tensor: Tensor) -> Tensor | None:
            if len(terms[tensor]) > 1:
                with builder.using(forward=tensor.node):
                    terms[tensor] = [add_n(terms[tensor])]
            return next(iter(terms[tensor]), None)

        for node in reversed(nodes):
            incoming = [None if tensor in stops else total(tensor) for tensor in node.outputs]
            if any(g is not None for g in incoming):
                with op_scope(f"{node.name}_grad"), builder.using(forward=node):
                    for tensor, g in _backward(node, incoming, live):
                        terms[tensor].append(g)
        return [*map(total, sources)]


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _source(x: Any) -> Tensor:
    """The tensor to differentiate by. For a variable, it is the one that all its reads take."""
    if isinstance(x, Variable):
        return x.as_element()
    if not isinstance(x, Tensor):
        raise StepperError(f"A gradient is taken for a tensor or a variable, not {x!r:.60}.")
    return x


def _initial_gradient(y: Tensor, seed: Any) -> Tensor:
    if seed is None:
        return ones_like(y, name="grad_ys")
    return emit(BROADCAST_LIKE, convert_like(y, seed, "seed"), y, name="grad_ys")


def _differentiable_path(
    sources: Iterable[Tensor], targets: Iterable[Tensor], stops: set[Tensor]
) -> tuple[list[Operation], set[Tensor]]:
    """The nodes between sources and targets, in order, and the tensors that get a gradient."""
    upstream = reach(targets, lambda tensor: () if tensor in stops else tensor.node.inputs)
    live = {tensor for tensor in sources if kind_of(tensor.dtype) in INEXACT}
    nodes = []
    for node in sorted({tensor.node for tensor in upstream}, key=attrgetter("rank")):
        if not live.isdisjoint(node.inputs):
            nodes.append(node)
            live.update(t for t in node.outputs if kind_of(t.dtype) in INEXACT and t not in stops)
    return nodes, live


def _backward(
    node: Operation, incoming: Sequence[Tensor | None], live: set[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Add a node's gradient nodes, and return each of its inputs in `live` with its gradient."""
    op = node.definition
    if op is None or op.gradient is None:
        raise StepperError(f"{node.name} ({node.op}) has no gradient. Use stop_gradient.")
    for tensor in (*node.outputs, *filter(live.__contains__, node.inputs)):
        check_kind("gradients", tensor, FLOATS)
    gs = [zeros_like(y) if g is None else g for y, g in zip(node.outputs, incoming, strict=True)]

    def emit_for_rule(op: Op, *inputs: Any, **attrs: Any) -> Any:
        tensors = [x if isinstance(x, Tensor) else constant(x, gs[0].dtype) for x in inputs]
        outputs = add_node(op, tensors, attrs, None).outputs
        return outputs if "num" in attrs else outputs[0]

    count = len(node.inputs) - len([*graph_elements(node.computed_attrs.values())])
    attrs = {**node.attrs, **node.computed_attrs}
    found = op.gradient(Forward(node.inputs[:count], node.outputs[0], attrs, emit_for_rule), *gs)
    return [
        (x, emit(SUM_LIKE, g, x) if op.broadcasts else g)
        for x, g in zip(node.inputs, found, strict=False)
        if g is not None and x in live
    ]
