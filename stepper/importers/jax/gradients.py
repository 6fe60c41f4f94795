"""Finds the forward node of each node that is part of a gradient.

A jaxpr does not say. But the equations of a derivative have the origin of the equation that they
are the derivative of. Some of them run beside it, to work out its slope, and the rest run
backward, which JAX calls transposed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

from stepper.engine.traits import traits_of
from stepper.graph import Node, Role
from stepper.importers.jax.places import Place


def link_gradients(places: Mapping[Node, Place]) -> None:
    """Set `forward` on these nodes, which are in the order of the program."""
    forwards: dict[Hashable, list[Node]] = defaultdict(list)
    position = {node: number for number, node in enumerate(places)}
    reached = len(places)
    for node, place in places.items():
        candidates = forwards[place.origin]
        if "transpose" in place.transforms:
            node.forward = _by_input(node, candidates) or next(
                # A line in a Python loop makes many nodes. The backward pass takes them in turn.
                (each for each in reversed(candidates) if position[each] <= reached),
                candidates[-1] if candidates else None,
            )
            reached = position[node.forward] if node.forward else reached
        elif "jvp" in place.transforms and candidates and _is_slope(node, candidates[-1], places):
            node.forward = candidates[-1]
        else:
            candidates.append(node)
            reached = len(places)


def _by_input(node: Node, candidates: list[Node]) -> Node | None:
    """The candidate whose slope or result a backward node takes."""
    makers = (t.node.forward if t.node.forward in candidates else t.node for t in node.inputs)
    return min((m for m in makers if m in candidates), key=candidates.index, default=None)


def _is_slope(node: Node, forward: Node, places: Mapping[Node, Place]) -> bool:
    """Whether a node only works out the slope of the one before it that has the same origin."""
    traits = traits_of(forward)
    if node.op == forward.op or node.role is not Role.OP or traits.adds or traits.layout:
        return False
    users = (user for tensor in node.outputs for user in tensor.consumers if user in places)
    return all(
        user.bodies
        or "transpose" in places[user].transforms
        or places[user].origin == places[node].origin
        for user in users
    )
