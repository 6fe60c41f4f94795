"""Tells activations from gradients, and finds those of each kind that leave each module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stepper.analysis.modules.tree import Module, module_tree, with_inner_nodes
from stepper.closure import Closure, reach
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Tensor
from stepper.training import Training, find_phases, users_by_tensor


class DataFlow:
    """One call's nodes, those in bodies too, with the edges that cross into and out of bodies."""

    def __init__(self, closure: Closure) -> None:
        self.nodes = with_inner_nodes(closure.order)
        self.tree = module_tree(self.nodes)
        self.fetched = {target for target in closure.targets if isinstance(target, Tensor)}
        self.users = users_by_tensor(self.nodes)
        # A graph that a session may yet add to has no `training`, but each of its calls has phases.
        training = closure.graph.training or Training(phase=find_phases(self.nodes))
        self._parameters = training.parameters
        self._is_recording = closure.graph.is_recording
        self.backward = {node for node in self.nodes if training.phase.get(node) == "backward"}
        self.updating = {node for node in self.nodes if training.phase.get(node) == "update"}
        known = {t for each in self._parameters for t in (each.gradient, each.old_gradient) if t}
        #: The parameters' gradients in this call, as far as the importer knows which they are.
        self.weight_gradients = {t for node in self.nodes for t in node.outputs if t in known}

        weights = [weight.node for module in self.tree.walk() for weight in module.weights]
        self.has_weights = bool(weights)
        self._stored = self._stored_nodes()
        self._weighted = reach(weights, self._takers_of_numbers)
        sources = [n for n in self.nodes if n.role in (Role.PLACEHOLDER, Role.VARIABLE)]
        self._varying = reach([*sources, *weights], self._varying_with)
        if self.backward:
            self._stored |= {*filter(self._is_unused_weight, self.nodes)}

    def is_forward(self, node: Node) -> bool:
        """Whether a node is part of neither the backward pass nor the update."""
        return node not in self.backward and node not in self.updating

    def computes(self, node: Node) -> bool:
        """Whether a node does more than hand over an input, a constant or a variable."""
        return node not in self._stored and node.role is not Role.PLACEHOLDER

    def is_activation(self, tensor: Tensor) -> bool:
        """Whether the forward pass computes it from weights. A mask or a bias is no activation."""
        node = tensor.node
        return node in self._weighted and self.computes(node) and self.is_forward(node)

    def is_gradient(self, tensor: Tensor) -> bool:
        """Whether it is a gradient, and not the zeros or ones that one is built from."""
        node = tensor.node
        return tensor in self.weight_gradients or (node in self.backward and node in self._varying)

    def weights_without_gradient(self) -> set[Tensor]:
        """The trainable weights that a training step has no gradient for."""
        variables = (t for node in self.nodes if node.role is Role.VARIABLE for t in node.outputs)
        # The others may be another optimizer's, as a generator's are in its critic's step.
        stepped = [each.value for each in self._parameters if each.optimizer]
        weights = {tensor for tensor in stepped or variables if tensor.trainable}
        # Only a recording knows of every gradient. A traced graph leaves the doubtful ones out.
        if self.weight_gradients and self._is_recording:
            return weights - {p.value for p in self._parameters if p.gradient or p.old_gradient}
        updated = {state.tensor for node in self.nodes for state in node.updates}
        return weights - updated if self.backward and weights & updated else set()

    def _is_unused_weight(self, node: Node) -> bool:
        """Whether it names a weight that a script's first call only initializes."""
        is_idle = not (node in self._varying or any(self._users_of(node)))
        return (
            is_idle
            and node.op_kind == "identity"
            and self.weight_gradients.isdisjoint(node.outputs)
        )

    def _users_of(self, node: Node) -> Iterator[Node]:
        return (user for tensor in node.outputs for user in self.users.get(tensor, ()))

    def _varying_with(self, node: Node) -> Iterator[Node]:
        return (user for user in self._users_of(node) if not traits_of(user).fills)

    def _takers_of_numbers(self, node: Node) -> Iterator[Node]:
        """The nodes whose results follow from this one's numbers, not from its shape or signs."""
        for user in self._varying_with(node):
            if user.op_kind not in ("shape", "size") and not traits_of(user).compares:
                yield user
                for body in user.bodies:
                    yield from (tensor.node for tensor in body.inputs)

    def _stored_nodes(self) -> set[Node]:
        """Constants and variables, and what only reads, converts or reshapes them."""
        stored: set[Node] = set()
        for node in self.nodes:
            is_copy = len(node.inputs) == 1 or traits_of(node).layout
            if node.role in (Role.CONSTANT, Role.VARIABLE) or (
                is_copy and node.inputs and node.inputs[0].node in stored and not node.bodies
            ):
                stored.add(node)
        return stored


@dataclass
class ModuleBoundary:
    """The tensors that leave one module: its outputs, and its gradients."""

    #: What the rest of the forward pass takes from it, and what the call returns of it.
    passed_on: list[Tensor] = field(default_factory=list)
    returned: list[Tensor] = field(default_factory=list)
    #: The gradients of its weights, and those that it hands to the modules before it.
    of_weights: list[Tensor] = field(default_factory=list)
    passed_back: list[Tensor] = field(default_factory=list)

    @property
    def outputs(self) -> list[Tensor]:
        """What it passes on or, if it is the last, what it returns."""
        return self.passed_on or self.returned

    @property
    def gradients(self) -> list[Tensor]:
        """Those of its weights or, if it trains none, those of its inputs."""
        return self.of_weights or self.passed_back


def boundaries(flow: DataFlow) -> dict[Module, ModuleBoundary]:
    """The outputs and the gradients that leave each module."""
    found: dict[Module, ModuleBoundary] = defaultdict(ModuleBoundary)
    around = _modules_around(flow.tree)

    def left_for(node: Node, users: Iterable[Node]) -> list[Module]:
        """The modules that hold a node, but not all of these."""
        others = [around[user] for user in users]
        return [m for m in around[node] if any(m not in modules for modules in others)]

    for node in filter(flow.computes, flow.nodes):
        for tensor in node.outputs:
            users = flow.users.get(tensor, [])
            is_fetched = tensor in flow.fetched
            is_applied = is_fetched or any(user in flow.updating for user in users)
            is_of_weight = (
                tensor in flow.weight_gradients
                if flow.weight_gradients
                else node in flow.backward and is_applied
            )
            if is_of_weight:
                for module in around[node]:
                    found[module].of_weights.append(tensor)
            elif flow.is_forward(node):
                for module in left_for(node, filter(flow.is_forward, users)):
                    found[module].passed_on.append(tensor)
                for module in around[node] if is_fetched else ():
                    found[module].returned.append(tensor)
            elif flow.is_gradient(tensor):
                for module in left_for(node, filter(flow.backward.__contains__, users)):
                    found[module].passed_back += _own_share(tensor, module, around)
    return found


def _own_share(gradient: Tensor, module: Module, around: dict[Node, list[Module]]) -> list[Tensor]:
    """The part of a gradient that came through a module, and not round it by a residual."""
    node = gradient.node
    inside = [tensor for tensor in node.inputs if module in around.get(tensor.node, ())]
    return inside if node.op_kind == "add" and len(inside) < len(node.inputs) else [gradient]


def _modules_around(root: Module) -> dict[Node, list[Module]]:
    """The modules that hold each node, from the root down."""
    chains = {root: [root]}
    for module in root.walk():
        chains |= {child: [*chains[module], child] for child in module.children.values()}
    return {node: chain for module, chain in chains.items() for node in module.nodes}
