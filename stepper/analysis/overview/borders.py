"""The tensors that leave each module: its outputs, and its gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from stepper.analysis.modules import Module
from stepper.analysis.overview.flow import Flow, is_named_gradient
from stepper.graph import Node, Tensor


@dataclass
class Border:
    """What leaves one module."""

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


def borders(flow: Flow) -> dict[Module, Border]:
    """Each module's border."""
    found: dict[Module, Border] = defaultdict(Border)
    around = _modules_around(flow.tree)
    has_names = any(map(is_named_gradient, flow.nodes))

    def left_for(node: Node, users: Iterable[Node]) -> list[Module]:
        """The modules that hold a node, but not all of these."""
        others = [around[user] for user in users]
        return [m for m in around[node] if any(m not in modules for modules in others)]

    for node in filter(flow.computes, flow.nodes):
        for tensor in node.outputs:
            users = flow.users.get(tensor, [])
            is_fetched = tensor in flow.fetched
            is_applied = is_fetched or any(user in flow.updating for user in users)
            if is_named_gradient(node) if has_names else (node in flow.backward and is_applied):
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
    """A sum with what came round the module, as over a residual connection, is not its own."""
    node = gradient.node
    inside = [tensor for tensor in node.inputs if module in around.get(tensor.node, ())]
    return inside if node.word == "add" and len(inside) < len(node.inputs) else [gradient]


def _modules_around(root: Module) -> dict[Node, list[Module]]:
    """The modules that hold each node, from the root down."""
    chains = {root: [root]}
    for module in root.walk():
        chains |= {child: [*chains[module], child] for child in module.children.values()}
    return {node: chain for module, chain in chains.items() for node in module.nodes}
