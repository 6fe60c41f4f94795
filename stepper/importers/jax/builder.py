"""Turns a jaxpr into a graph. Nested functions are laid flat, and loops and branches get bodies."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from stepper.graph import Graph, Node, Role, Tensor
from stepper.importers.jax import jaxprs, private, traits
from stepper.importers.jax.kernels import RULES, EquationKernel
from stepper.importers.jax.locations import Location, link_gradients
from stepper.importers.jax.signatures import Argument, NamedJaxpr
from stepper.importers.jax.training import TrainingFinder
from stepper.importers.jax.values import given, tensor_for


class JaxprBuilder:
    """Builds `graph`, in which `arguments` has a tensor for each of the function's."""

    def __init__(self, function: NamedJaxpr, *, prints: bool = True) -> None:
        """With `prints` false, effects that return nothing, such as `debug.print`, do nothing."""
        jaxprs.check_steppable(function.jaxpr.jaxpr)
        self._prints = prints
        self._locations: dict[Node, Location] = {}
        #: For each tensor that the outermost jaxpr has itself, its variable or literal there.
        self.atoms: dict[Tensor, Any] = {}
        self._jaxpr = function.jaxpr
        self.graph = graph = Graph(function.name, sources_float=True)
        self.arguments = [*map(self._argument, function.arguments, function.jaxpr.in_avals)]
        graph.inputs = [t for t in self.arguments if t.node.role is Role.PLACEHOLDER]
        graph.outputs = self._inline(
            graph, function.jaxpr, self.arguments, Location(), function.constants
        )
        graph.output_aliases = dict(zip(function.results, graph.outputs, strict=True))
        for tensor in graph.outputs:
            location = self._locations.get(tensor.node, Location())
            is_loss = tensor.shape == () and "jvp" in location.transforms
            tensor.may_hold_mask = not is_loss
        for weight in (t for t in self.arguments if t.node.role is Role.VARIABLE):
            weight.node.module = next((user.module for user in weight.consumers if user.module), "")
        link_gradients(self._locations)
        pairs = zip(function.arguments, self.arguments, strict=True)
        scale = next((tensor for argument, tensor in pairs if argument.is_loss_scale), None)
        self.found = TrainingFinder(graph, self._locations, scale)
        # A step that skips its update has finite results, so its gradients count as results too.
        graph.targets += self.found.tested_gradients
        graph.training = self.found.training()

    def _argument(self, argument: Argument, kind: Any) -> Tensor:
        node = _placeholder(self.graph.unique_name(argument.name), kind)
        if argument.is_weight:
            node.op, node.outputs[0].trainable = "weight", argument.is_trained
            self.graph.add_variable(node)
        else:
            self.graph.add(node)
        return node.outputs[0]

    def _inline(
        self,
        graph: Graph,
        closed: ClosedJaxpr,
        inputs: Sequence[Tensor],
        location: Location,
        constant_names: Sequence[str] = (),
    ) -> list[Tensor]:
        """Add a function's equations to a graph, and return its outputs."""

        def tensor_of(atom: Any, at: Location) -> Tensor:
            if isinstance(atom, Literal):
                return self._constant(graph, atom.val, atom.aval, at)
            if atom not in tensors:
                value, name = constants[atom]
                tensors[atom] = self._constant(graph, value, atom.aval, at, name)
            return tensors[atom]

        jaxpr = closed.jaxpr
        tensors = dict(zip(jaxpr.invars, inputs, strict=True))
        named = zip_longest(closed.consts, constant_names, fillvalue="")
        constants = dict(zip(jaxpr.constvars, named, strict=True))
        for equation in jaxpr.eqns:
            at = location.inside(equation)
            taken = [tensor_of(atom, at) for atom in equation.invars]
            outputs = self._add(graph, equation, taken, at)
            tensors.update(zip(equation.outvars, outputs, strict=True))
            if closed is self._jaxpr:
                atoms = [*equation.invars, *equation.outvars]
                self.atoms.update(zip([*taken, *outputs], atoms, strict=True))
        return [tensor_of(atom, location) for atom in jaxpr.outvars]

    def _add(
        self, graph: Graph, equation: JaxprEqn, inputs: Sequence[Tensor], location: Location
    ) -> Sequence[Tensor]:
        if (inner := jaxprs.called_by(equation)) is not None:
            return self._inline(graph, inner, inputs, location)
        node = self._node(jaxprs.op_of(equation), location, [v.aval for v in equation.outvars])
        node.inputs, node.attrs = inputs, {**traits.attributes(equation), **node.attrs}
        node.meaning, node.computed_by = traits.meaning(equation), "JAX"
        self._locations[node] = location
        if jaxprs.is_frame(equation):
            node.bodies = self._bodies(node, equation, location)
            node.rule = partial(RULES[node.op], node)
        else:
            is_silent = jaxprs.is_print(equation) and not self._prints
            node.compute = (lambda *inputs: ()) if is_silent else EquationKernel(equation)
            node.role = Role.EFFECT if jaxprs.is_effect(equation) else Role.OP
        graph.add(node)
        if node.role is Role.EFFECT or any(body.targets for body in node.bodies):
            graph.targets.append(node)
        return node.outputs

    def _node(self, op: str, location: Location, kinds: Sequence[Any], name: str = "") -> Node:
        module, trace = location.module_and_trace
        path = ["gradients" if "transpose" in location.transforms else "", module, op]
        # Names are unique across all bodies, so that each means one thing at the prompt.
        name = self.graph.unique_name(name or "/".join(filter(None, path)).replace(" ", "_"))
        node = Node(name, op, trace=trace, module=module)
        node.outputs = [
            tensor_for(name if len(kinds) == 1 else f"{name}:{slot}", node, slot, kind)
            for slot, kind in enumerate(kinds)
        ]
        return node

    def _constant(
        self, graph: Graph, value: Any, kind: Any, at: Location, name: str = ""
    ) -> Tensor:
        node, values = self._node("const", at, [kind], name), (given(value, kind),)
        node.role, node.compute = Role.CONSTANT, lambda: values
        # `var` has a NaN ready for that case.
        node.meaning = "too_few" if "_var" in at.helpers else ""
        return graph.add(node).outputs[0]

    def _bodies(self, node: Node, equation: JaxprEqn, location: Location) -> list[Graph]:
        params, outer = equation.params, [tensor.name for tensor in node.inputs]
        body = partial(self._body, node, location)
        if node.op == "cond":
            return [
                body(f"branch_{n}", each, outer[1:]) for n, each in enumerate(params["branches"])
            ]
        if node.op == "scan":
            shared, carried = private.scan_sizes(params)
            return [body("body", params["jaxpr"], outer[:shared], carried)]
        for_test, for_body = params["cond_nconsts"], params["body_nconsts"]
        carried = len(node.outputs)
        return [
            body("test", params["cond_jaxpr"], outer[:for_test], carried),
            body("body", params["body_jaxpr"], outer[for_test : for_test + for_body], carried),
        ]

    def _body(
        self,
        node: Node,
        location: Location,
        name: str,
        closed: ClosedJaxpr,
        shared: Sequence[str],
        carried: int = 0,
    ) -> Graph:
        """The graph of a loop's or a branch's body.

        Its first inputs are outer values, named in `shared`. Then come the `carried` ones, and then
        one item of each sequence that is scanned.
        """
        body = Graph(f"{node.name}/{name}", sources_float=True)
        items = len(closed.in_avals) - len(shared) - carried
        names = [
            *shared,
            *(f"{node.name}/carry_{number}" for number in range(carried)),
            *(f"{node.name}/item_{number}" for number in range(items)),
        ]
        body.inputs = [
            body.add(_placeholder(body.unique_name(each), kind)).outputs[0]
            for each, kind in zip(names, closed.in_avals, strict=True)
        ]
        body.outputs = self._inline(body, closed, body.inputs, location)
        return body


def _placeholder(name: str, kind: Any) -> Node:
    node = Node(name, "placeholder", role=Role.PLACEHOLDER)
    node.outputs = [tensor_for(name, node, 0, kind)]
    return node
