"""Narrows a fault down where one node of the reference stands for many of the candidate's."""

from __future__ import annotations

from stepper.analysis.diff.layouts import closest_layout, layouts, with_masks_of
from stepper.analysis.diff.pairing import Pairing
from stepper.analysis.diff.search import Fault
from stepper.analysis.diff.sides import behind
from stepper.analysis.tolerance import compare_arrays
from stepper.values.dtypes import Array


def wrong_part(pairing: Pairing, fault: Fault) -> Fault | None:
    """The first tensor of the stretch that is unlike its step inside the reference's fused node."""
    reference, fused = pairing.reference, fault.theirs.node
    if len(fault.nodes) < 2 or not fault.counterparts or fault.theirs in reference.run.root.given:
        return None
    parts = reference.backend.inner_values(fused, reference.run.root.arguments(fused))
    tensors = (tensor for node in fault.nodes for tensor in node.outputs if parts)
    arrays = {t: array for t in tensors if (array := pairing.array(t)) is not None}
    tolerance = pairing.tolerance(fault.theirs, fault.ours)

    def is_inside(array: Array) -> bool:
        options = (option for _, part in parts for option in layouts(part, array.shape))
        unmasked = (with_masks_of(array, option) for option in options)
        return any(compare_arrays(option, array, tolerance).excess <= 1 for option in unmasked)

    right = {tensor for tensor, array in arrays.items() if is_inside(array)}
    for tensor in pairing.in_order(behind([fault.ours], arrays.keys() - right) & arrays.keys()):
        array = arrays[tensor]
        alike = [p for word, p in parts if word.endswith(tensor.node.word) and p.size == array.size]
        if alike and right.intersection(tensor.node.inputs):
            expected = closest_layout(alike[-1], array)
            return Fault(tensor, fault.theirs, expected, [tensor.node], [fused])
    return None
