"""Finds the losses, gradients, new weights and loss scale in the graph of a JAX function.

JAX has no parameters and no optimizers, only arrays that go in and come out. But each equation
says whether it was differentiated (`jvp`) or is part of a backward pass (`transpose`), and the rest
follows from how values flow. What that leaves in doubt is left out.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import networkx as nx
import numpy as np

from stepper.closure import reach
from stepper.graph import Graph, Node, Role, Tensor
from stepper.importers.jax.jaxprs import is_float
from stepper.importers.jax.locations import Location
from stepper.training import Parameter, Training, find_phases


class TrainingFinder:
    """Works out `Training` for a graph whose nodes have their `forward` nodes already."""

    def __init__(
        self, graph: Graph, locations: Mapping[Node, Location], loss_scale: Tensor | None
    ) -> None:
        """`locations` has every equation's node in order. `loss_scale` is given if it is known."""
        self._graph = graph
        self._backward = [node for node, at in locations.items() if "transpose" in at.transforms]
        self._is_backward = set(self._backward).__contains__
        #: The nodes of the forward and the backward passes, as against those of the update.
        self._in_passes = {node for node, at in locations.items() if "jvp" in at.transforms}
        self._in_passes.update(self._backward)
        #: The gradients in `isfinite(gradient).all()`, by which a program skips a bad step.
        self.tested_gradients = self._find_tested_gradients()
        self.loss_scale = loss_scale or self._find_loss_scale()
        self.losses = self._find_losses()
        #: Their gradients are as the backward pass gives them, still times any loss scale.
        self.parameters = self._find_parameters()

    def training(self) -> Training | None:
        """None if the function takes no gradient."""
        if not (self._backward or self.loss_scale):
            return None
        parameters = self.parameters
        if self.loss_scale is not None:
            # The optimizer takes them unscaled, as a rule inside the branch that skips the step.
            parameters = [Parameter(each.value, each.new_value) for each in parameters]
        phases = find_phases(self._graph.all_nodes())
        return Training(self.losses, self.loss_scale, parameters, phases)

    # The loss scale

    def _find_tested_gradients(self) -> list[Tensor]:
        nodes = self._graph.nodes.values()
        makers = (
            node
            for node in nodes
            if any(map(self._is_backward, [node, *(n for b in node.bodies for n in b.all_nodes())]))
        )
        gradients = reach((tensor for node in makers for tensor in node.outputs), _made_from)
        return [
            node.inputs[0]
            for node in nodes
            if node.op == "is_finite"
            and node.inputs[0] in gradients
            and any(user.op == "reduce_and" for user in node.outputs[0].consumers)
        ]

    def _find_loss_scale(self) -> Tensor | None:
        """In a step that tests its gradients, the scalar that the backward pass multiplies by."""
        if not self.tested_gradients:
            return None
        factors = [*self._scalar_factors()]
        # Float16 is always scaled. In a wider type, a factor may just weigh one term of the loss.
        if not any(tensor.dtype == "float16" for node in self._backward for tensor in node.outputs):
            nodes = self._graph.nodes.values()
            divisors = {_uncast(node.inputs[1]) for node in nodes if node.op == "div"}
            factors = [factor for factor in factors if factor in divisors]
        given = (factor for factor in factors if factor.node.role is not Role.CONSTANT)
        return next(given, None) or next(filter(_is_above_one, factors), None)

    def _scalar_factors(self) -> Iterator[Tensor]:
        """The numbers that the backward pass multiplies by, and that no array has gone into."""
        graph = self._graph
        arrays = (t for node in graph.nodes.values() for t in node.outputs if t.shape != ())
        from_arrays = reach(arrays, _made_from)
        for factor in (t for node in self._backward if node.op == "mul" for t in node.inputs):
            # A body's input has the name of the outer value that it stands for.
            outer = graph.tensors.get(_uncast(factor).name)
            if outer and outer not in from_arrays and not self._is_backward(outer.node):
                yield outer

    # The losses

    def _find_losses(self) -> list[Tensor]:
        """The differentiated scalars from which nothing else is differentiated."""
        differentiated = {node.forward for node in self._backward if node.forward}

        def earlier(node: Node) -> Iterator[Node]:
            return (tensor.node for tensor in node.inputs if self._is_forward(tensor.node))

        inner = reach((each for node in differentiated for each in earlier(node)), earlier)
        last = [n for n in self._graph.nodes.values() if n in differentiated and n not in inner]
        scalars = (t for node in last for t in node.outputs if t.shape == () and is_float(t))
        return [*dict.fromkeys(self._unscaled(self._total(scalar)) for scalar in scalars)]

    def _is_forward(self, node: Node) -> bool:
        return node in self._in_passes and not self._is_backward(node)

    def _total(self, term: Tensor) -> Tensor:
        """The sum that a term of a loss goes into. A sum leaves no node in the backward pass."""
        while sums := [user for user in term.consumers if self._adds_scalars(user)]:
            term = sums[0].outputs[0]
        return term

    def _adds_scalars(self, node: Node) -> bool:
        is_sum = node.op in ("add", "sub") and node.outputs[0].shape == ()
        return is_sum and self._is_forward(node) and node.forward is None

    def _unscaled(self, loss: Tensor) -> Tensor:
        if self.loss_scale is None or loss.node.op != "mul":
            return loss
        # A scale that is a literal is a new constant wherever it is used.
        is_literal = self.loss_scale.node.role is Role.CONSTANT
        factors = [
            tensor
            for tensor in loss.node.inputs
            if _uncast(tensor) is not self.loss_scale
            and not (is_literal and _uncast(tensor).node.role is Role.CONSTANT)
        ]
        return factors[0] if len(factors) == 1 else loss

    # The parameters

    def _find_parameters(self) -> list[Parameter]:
        if not self._backward:
            return []
        graph = self._graph
        nodes = graph.nodes.values()
        gradients = {t for node in nodes if self._is_backward(node) for t in node.outputs}
        in_passes = (t for node in nodes if node in self._in_passes for t in node.inputs)
        used = {_uncast(tensor) for tensor in in_passes}
        candidates = [
            tensor
            for node in nodes
            if node.role in (Role.PLACEHOLDER, Role.VARIABLE)
            for tensor in node.outputs
            if tensor in used and is_float(tensor)
        ]
        flow = _float_flow(node for node in graph.all_nodes() if node not in self._in_passes)
        found = _updated(candidates, gradients, {*graph.outputs}, flow)
        returned = {name: t for name, t in graph.output_aliases.items() if t in gradients}
        found = _with_returned_gradient(candidates, returned) | found
        return [found[tensor] for tensor in candidates if tensor in found]


def _float_flow(nodes: Iterable[Node]) -> nx.DiGraph[Tensor]:
    """An edge from each float tensor to those computed from it, also into and out of branches."""
    edges: list[tuple[Tensor, Tensor]] = []
    for node in nodes:
        if node.op == "cond" and node.bodies:
            for body in node.bodies:
                edges += zip(node.inputs[1:], body.inputs, strict=True)
                edges += zip(body.outputs, node.outputs, strict=True)
        else:
            edges += ((given, made) for given in node.inputs for made in node.outputs)
    return nx.DiGraph([edge for edge in edges if all(map(is_float, edge))])


def _updated(
    weights: Sequence[Tensor],
    gradients: set[Tensor],
    outputs: set[Tensor],
    flow: nx.DiGraph[Tensor],
) -> dict[Tensor, Parameter]:
    """The weights for which the function returns a new value that is made with a gradient."""
    # Other weights' gradients get to a new value too, but only through a norm or the like.
    same_size = nx.subgraph_view(flow, filter_edge=lambda a, b: _size(a) == _size(b))
    new_values = outputs & reach([t for t in gradients if t in flow], flow.successors)
    claims = []
    for weight in filter(flow.has_node, weights):
        if not (results := _nearest(weight, new_values, same_size)):
            continue
        new_value = results[0][1]
        sources = _nearest(new_value, gradients, nx.reverse_view(same_size))
        # Several gradients are those of micro-batches, unless a norm has this size too.
        if len(sources) == 1 or (sources and _size(weight) == 1):
            steps, gradient = sources[0]
            claims.append((steps, Parameter(weight, new_value, gradient)))
    # A moving average of a weight follows the same gradient, but from further off.
    by_gradient: dict[Tensor | None, Parameter] = {}
    for _, parameter in sorted(claims, key=lambda claim: claim[0]):
        by_gradient.setdefault(parameter.gradient, parameter)
    return {parameter.value: parameter for parameter in by_gradient.values()}


def _nearest(
    start: Tensor, wanted: set[Tensor], flow: nx.DiGraph[Tensor]
) -> list[tuple[int, Tensor]]:
    """The wanted tensors of the same shape that `start` leads to, nearest first, with distances."""
    layers = enumerate(nx.bfs_layers(flow, [start]))
    return [(n, t) for n, layer in layers for t in layer if t in wanted and t.shape == start.shape]


def _with_returned_gradient(
    arguments: Sequence[Tensor], returned: Mapping[str, Tensor]
) -> dict[Tensor, Parameter]:
    """The arguments whose gradients are among the results, at the same path of a pytree."""
    by_path = defaultdict(list)
    for argument in arguments:
        by_path[tuple(argument.name.split(".")[1:]), argument.shape].append(argument)
    found = {}
    for name, gradient in returned.items():
        keys = tuple(name.split("."))
        paths = (keys[start:] for start in range(1, len(keys) + 1))
        owners = next(filter(None, (by_path.get((p, gradient.shape)) for p in paths)), [])
        if len(owners) == 1:
            found[owners[0]] = Parameter(owners[0], gradient=gradient)
    return found


def _size(tensor: Tensor) -> int:
    return math.prod(int(size or 0) for size in tensor.shape or ())


def _uncast(tensor: Tensor) -> Tensor:
    return _uncast(tensor.node.inputs[0]) if tensor.node.op_kind in ("cast", "identity") else tensor


def _is_above_one(constant: Tensor) -> bool:
    assert constant.node.compute is not None
    return bool(np.abs(constant.node.compute()[0]) > 1)


def _made_from(tensor: Tensor) -> list[Tensor]:
    return [output for node in tensor.consumers for output in node.outputs]
