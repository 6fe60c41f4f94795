"""Which of a recorded call's values are results, beyond those that are marked as such."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch

from stepper.engine.traits import traits_of
from stepper.graph import Node, Tensor
from stepper.importers.torch.recording.events import current
from stepper.importers.torch.recording.screen import Screen
from stepper.importers.torch.recording.values import Values

_MASKING = ("nan_to_num", "where", "masked_fill", "gather", "scatter")


def tested_by(read: Node) -> list[Tensor]:
    """The floats that the truth value which Python read is a test of, such as `isfinite`."""
    tested: list[Tensor] = []
    waiting, seen = (
        [t for t in read.inputs if t.dtype == bool and t.shape == ()],
        set[Node](),
    )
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


def as_used(gradients: Sequence[Tensor], nodes: Sequence[Node]) -> list[Tensor]:
    """The gradients that a program was handed or, if it masks one, what it makes of that one."""
    if not gradients:
        return []
    # Each gradient, by itself and by its forms in other shapes and dtypes.
    forms = {gradient: gradient for gradient in gradients}
    masked: dict[Tensor, Tensor] = {}
    for node in nodes:
        for tensor in filter(forms.__contains__, node.inputs):
            if node.word in _MASKING or traits_of(node).skips_nan:
                masked[forms[tensor]] = node.outputs[0]
            elif traits_of(node).layout or traits_of(node).selects:
                forms |= dict.fromkeys(node.outputs, forms[tensor])
    used = [masked.get(gradient, gradient) for gradient in gradients]
    for tensor in used:
        tensor.may_hold_mask = False
    return used


def kept_for_later(values: Values, nodes: Sequence[Node]) -> list[Tensor]:
    """These nodes' finite values that the program has kept and not used, as its predictions.

    A NaN that one of these hides would leave no sign for a later call to find.
    """
    unused = set(nodes) - {tensor.node for node in values.nodes for tensor in node.inputs}
    kept = []
    for key, memory in values.memories.items():
        for layout, tensor in memory.views.items() if memory.arrival is None else ():
            real = current((key, *layout)) if layout and tensor.node in unused else None
            if real is not None:
                screen = Screen()
                screen.look(real)
                kept += [tensor] if screen.is_finite else []
    return kept


def excuse(values: Values, excused: WeakSet[Any], scale: Tensor | None) -> set[Tensor]:
    """The tensors that follow from an earlier skipped step, and that nothing is trained by."""
    unnamed = ((key(), m) for key, m in values.memories.items() if key not in values.named_by_key)
    memories = {owner: m for owner, m in unnamed if isinstance(owner, torch.UntypedStorage)}
    sources = {t for owner, memory in memories.items() if owner in excused for t in memory.sources}
    after, scaled = set(sources), set(filter(None, [scale]))
    for node in values.nodes if sources or scale else ():
        for tensors in (after, scaled):
            tensors.update(node.outputs if not tensors.isdisjoint(node.inputs) else ())
    for owner, memory in memories.items():
        if any(t in after or t in scaled for _, t in memory.pieces):
            excused.add(owner)
    return {tensor for tensor in after if tensor.may_hold_mask}
