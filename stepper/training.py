"""What stepper knows of a training step, as plain data that is the same for every framework.

`Training` says which parts of a graph are the losses, the gradients and the updates. An importer
fills it once, as `graph.training`. `StepStats` holds the few numbers that are measured of every
step, also of those that never become a graph.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from stepper.closure import reach
from stepper.graph import Node, Role, Tensor

#: `data` is what no variable leads to, such as the batch and its masks. `update` is all that is
#: done with the finished gradients: unscaling, clipping and the optimizer's step.
Phase: TypeAlias = Literal["data", "forward", "backward", "update"]


@dataclass(eq=False)
class OptimizerState:
    """One tensor that an optimizer keeps for a parameter, such as Adam's `exp_avg`."""

    #: None if this step creates it.
    value: Tensor | None = None
    #: None if this step leaves it as it was.
    new_value: Tensor | None = None


@dataclass(eq=False)
class Parameter:
    """A weight, or an input whose gradient the program asks for, and what one step does to it."""

    #: Its value when the step begins. This tensor's name is the parameter's.
    value: Tensor
    #: None if the step leaves it as it was.
    new_value: Tensor | None = None
    #: Its gradient as the optimizer takes it, or None if it gets none.
    gradient: Tensor | None = None
    #: A gradient that it had before the step began, which the backward pass adds to.
    old_gradient: Tensor | None = None
    #: The name of the optimizer that steps it here, such as `AdamW`, or "" if none is known to.
    optimizer: str = ""
    #: That optimizer's settings as JSON values, such as `{"lr": 0.001}`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    state: dict[str, OptimizerState] = field(default_factory=dict)


@dataclass(eq=False)
class Training:
    """The parts of a graph that computes gradients or applies them.

    Its tensors belong to the outermost graph, and never to the body of a loop or a branch.
    """

    #: The scalars that a backward pass starts from, one for each micro-batch.
    losses: list[Tensor] = field(default_factory=list)
    #: In a step that is skipped if its gradients overflow, what the loss is multiplied by.
    loss_scale: Tensor | None = None
    parameters: list[Parameter] = field(default_factory=list)
    #: The phase of every node, also of those in bodies, as `find_phases` gives it.
    phase: Mapping[Node, Phase] = field(default_factory=dict)


def find_phases(nodes: Iterable[Node]) -> dict[Node, Phase]:
    """The phase of each node, worked out from which nodes have a `forward` node.

    Pass `graph.all_nodes()`, so that the nodes in bodies are among them.
    """
    phases: dict[Node, Phase] = dict.fromkeys(nodes, "data")
    users = users_by_tensor(phases)

    def users_of(node: Node) -> Iterator[Node]:
        return (user for tensor in node.outputs for user in users.get(tensor, ()))

    def users_and_bodies(node: Node) -> Iterator[Node]:
        for user in users_of(node):
            yield user
            yield from (tensor.node for body in user.bodies for tensor in body.inputs)

    variables = [
        node
        for node in phases
        if node.role is Role.VARIABLE or any(tensor.trainable for tensor in node.outputs)
    ]
    gradients = [node for node in phases if node.forward is not None]
    # A gradient may feed a later forward pass, as it does in a gradient penalty.
    differentiated = {node.forward for node in gradients}
    later = reach(gradients, lambda node: (u for u in users_of(node) if u not in differentiated))
    earlier = reach(gradients, lambda node: (tensor.node for tensor in node.inputs))
    for node in reach(variables, users_and_bodies):
        phases[node] = "forward"
    # A node that only adds up gradients has no `forward`, but lies between nodes that have.
    for node in later:
        phases[node] = "backward" if node in earlier else "update"
    return phases


def users_by_tensor(nodes: Iterable[Node]) -> dict[Tensor, list[Node]]:
    """Which of these nodes take each tensor. A loop, branch or call takes its bodies' outputs."""
    users = defaultdict(list)
    for node in nodes:
        for tensor in (*node.inputs, *(t for body in node.bodies for t in body.outputs)):
            users[tensor].append(node)
    return dict(users)


class UnnamedGroup(Protocol):
    """A group of weights whose name is costly to find, and so is asked for only to be shown."""

    @property
    def is_gone(self) -> bool:
        """Whether the program has let go of the weights, so that their history can go too."""


#: Weights that are measured together, as a rule a module's own. A string is the module's path.
WeightGroup: TypeAlias = str | UnnamedGroup


@dataclass(slots=True)
class StepStats:
    """One training step's loss and L2 norms, with any loss scale taken off."""

    loss: float | None = None
    #: The norms of the weights before the update, and of their gradients before any clipping.
    weight_norms: dict[WeightGroup, float] = field(default_factory=dict)
    gradient_norms: dict[WeightGroup, float] = field(default_factory=dict)
    #: Whether a loss scaler skipped the update.
    is_skipped: bool = False
    #: Whether some steps since the first that was measured have not been.
    follows_a_gap: bool = False
    #: Finds the names of all the `UnnamedGroup`s measured so far, in the order to show them in.
    #: Every step of a program gives the same function.
    find_names: Callable[[], Mapping[Any, str]] = dict

    def fill(
        self, loss: float | None, norms: Iterable[tuple[str, float, float]], scale: float | None
    ) -> None:
        """Take the loss, and each parameter's module, weight norm and gradient norm.

        The gradient norms are still multiplied by `scale`, if the step has a loss scale.
        """
        weights: dict[WeightGroup, float] = {}
        gradients: dict[WeightGroup, float] = {}
        for module, weight, gradient in norms:
            weights[module] = math.hypot(weights.get(module, 0), weight)
            gradients[module] = math.hypot(gradients.get(module, 0), gradient / (scale or 1))
        self.loss, self.weight_norms = loss, weights
        self.is_skipped = scale is not None and not all(map(math.isfinite, gradients.values()))
        # An overflow that the scaler skips is the scale's doing, and says nothing of size.
        self.gradient_norms = {
            module: norm
            for module, norm in gradients.items()
            if math.isfinite(norm) or not self.is_skipped
        }

    @property
    def is_empty(self) -> bool:
        """Whether nothing has been measured."""
        return self.loss is None and not (self.weight_norms or self.gradient_norms)
