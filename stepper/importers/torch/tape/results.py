"""Finds what matters in a recorded graph: its results, and its losses, gradients and updates.

A *result* is a value that leaves the call, so that a NaN in it is a finding. Most are marked on the
tape. The functions here find those that only the graph shows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch

from stepper.engine.traits import traits_of
from stepper.graph import Graph, Node, Tensor
from stepper.importers.torch.screen import Screen
from stepper.importers.torch.tape.events import current_value
from stepper.importers.torch.tape.memory import TapeMemory
from stepper.importers.torch.tape.recording import ProgramNames
from stepper.training import OptimizerState, Parameter, Training, find_phases

_MASKING = ("nan_to_num", "where", "masked_fill", "gather", "scatter")


def values_tested_by(read: Node) -> list[Tensor]:
    """If Python read a test such as `x.isfinite().all()` or `x != x`, the tensors tested."""
    tested: list[Tensor] = []
    waiting, seen = [t for t in read.inputs if t.dtype == bool and t.shape == ()], set[Node]()
    for tensor in waiting:
        node = tensor.node
        is_test = traits_of(node).guard or (
            traits_of(node).compares and len({*node.inputs}) < len(node.inputs)
        )
        if node not in seen and len(seen) < 16:
            seen.add(node)
            tested += node.inputs[:1] if is_test else ()
            waiting += [earlier for earlier in node.inputs if earlier.dtype == bool]
    return tested


def gradients_as_used(gradients: Sequence[Tensor], nodes: Sequence[Node]) -> list[Tensor]:
    """The gradients that `autograd.grad` returned, as the program goes on to use them.

    If it removes one's NaNs, as with `nan_to_num`, the cleaned gradient is the result in its place.
    """
    if not gradients:
        return []
    # From each reshaped or sliced form of a gradient to that gradient.
    forms = {gradient: gradient for gradient in gradients}
    masked: dict[Tensor, Tensor] = {}
    for node in nodes:
        for tensor in filter(forms.__contains__, node.inputs):
            if node.op_kind in _MASKING or traits_of(node).skips_nan:
                masked[forms[tensor]] = node.outputs[0]
            elif traits_of(node).layout or traits_of(node).selects:
                forms |= dict.fromkeys(node.outputs, forms[tensor])
    used = [masked.get(gradient, gradient) for gradient in gradients]
    for tensor in used:
        tensor.may_hold_mask = False
    return used


def retained_finite_values(memory: TapeMemory, nodes: Sequence[Node]) -> list[Tensor]:
    """These nodes' finite outputs that the program still holds and no op has used.

    They count as results, as a list of predictions does. An op may have hidden a NaN on the way
    to one, as `argmax` can, and a later call would see only the finite value.
    """
    unused = set(nodes) - {tensor.node for node in memory.nodes for tensor in node.inputs}
    retained = []
    for key, storage in memory.storages.items():
        for layout, tensor in storage.views.items() if storage.external is None else ():
            real = current_value((key, *layout)) if layout and tensor.node in unused else None
            if real is not None and Screen.of([real]).is_finite:
                retained.append(tensor)
    return retained


def from_skipped_steps(
    memory: TapeMemory, overflows: WeakSet[Any], scale: Tensor | None
) -> set[Tensor]:
    """The tensors that follow from a step that a loss scaler skipped, and that train nothing.

    A logged gradient norm is one. They are no results, since their NaNs are the scale's doing.
    `overflows` has the storages that hold such values from earlier calls, and is added to.
    """
    unnamed = ((key(), s) for key, s in memory.storages.items() if key not in memory.named_by_key)
    storages = {real: state for real, state in unnamed if isinstance(real, torch.UntypedStorage)}
    sources = {t for real, state in storages.items() if real in overflows for t in state.sources}
    after, scaled = set(sources), set(filter(None, [scale]))
    for node in memory.nodes if sources or scale else ():
        for tensors in (after, scaled):
            tensors.update(node.outputs if not tensors.isdisjoint(node.inputs) else ())
    for real, state in storages.items():
        if any(tensor in after or tensor in scaled for _, tensor in state.pieces):
            overflows.add(real)
    return {tensor for tensor in after if tensor.may_hold_mask}


def find_training(
    graph: Graph, memory: TapeMemory, names: ProgramNames, loss_scale: Tensor | None
) -> Training | None:
    """The losses and parameters of a finished graph, or None if it has no gradient or update."""
    nodes = graph.nodes.values()
    has_gradients = any(node.forward for node in nodes) or any(n.owner for n in names.tensors)
    if not (has_gradients or names.settings or loss_scale):
        return None

    def in_graph(tensor: Tensor | None) -> Tensor | None:
        # A node that nothing needs was left out, and its tensors got no names.
        return tensor if tensor is not None and tensor.name else None

    weights = [n.name for n in names.tensors if n.kind == "parameter" and n.name in memory.starts]
    parameters: dict[str, Parameter] = {}
    for name in dict.fromkeys([*weights, *(named.owner for named in names.tensors)]):
        if isinstance(value := graph.find(name), Tensor):
            optimizer, settings = names.settings.get(name, ("", {}))
            new_value = in_graph(memory.ends.get(name)) if name in memory.starts else None
            parameters[name] = Parameter(value, new_value, optimizer=optimizer, settings=settings)
    for named in names.tensors:
        if (parameter := parameters.get(named.owner)) is None:
            continue
        start, end = in_graph(memory.starts.get(named.name)), in_graph(memory.ends.get(named.name))
        if named.kind == "gradient":
            parameter.gradient = end
            parameter.old_gradient = in_graph(memory.old_gradients.get(named.name))
        elif start or end:
            parameter.state[named.key] = OptimizerState(start, end)
    # Autograd starts from `ones_like(loss)`, also under `torch.func.grad`, where no hook sees it.
    seeds = (node for node in nodes if node.op_kind == "ones_like")
    losses = [seed.inputs[0] for seed in seeds if any(n.forward for n in seed.outputs[0].consumers)]
    return Training(losses, loss_scale, [*parameters.values()], find_phases(nodes))
