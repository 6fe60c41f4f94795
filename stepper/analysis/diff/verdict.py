"""From the first wrong tensor to the report: which node it is, and what about it differs."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from stepper.analysis.diff.alignment import data_inputs, weight_behind
from stepper.analysis.diff.blame import FaultSearch, Suspect, behind, closest_layout
from stepper.analysis.diff.pairing import layouts, numbers, value_of
from stepper.analysis.report import Gap, Report, Site, about, called, gap_text
from stepper.analysis.tolerance import Tolerance, compare, compare_arrays
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Tensor, Value
from stepper.text import abridged
from stepper.values.arrays import describe
from stepper.values.dtypes import Array


def verdict(search: FaultSearch, suspect: Suspect) -> tuple[Report, Node]:
    """The report, and the reference's node that it names."""
    pairing = search.pairing
    suspect, ours, theirs = _narrowed(search, suspect)
    node, counterpart = suspect.ours.node, suspect.theirs.node
    changed = _changed_weight(search, ours, theirs)
    if changed is not None:
        node, counterpart, weight, cause = changed
    elif len(ours) > 1:
        cause = (
            f"the fault is in these {len(ours)} nodes, between which nothing pairs: {_names(ours)}"
        )
    elif _is_extra(search, suspect):
        cause = "the reference has no such step"
    elif len(_computing(theirs)) > 1:
        cause = _other_input(search, node, counterpart) or (
            f"it does the work of {_names(theirs)}, but its op, attributes or weights do not fit"
        )
    else:
        cause = _unlike(search, node, counterpart) if theirs else ""
    tensor = suspect.ours if node is suspect.ours.node else None
    summary = f"The models part at node {called(node)}."
    report = Report.at(Site((), node), "mismatch", summary, tensor)
    report.reference, report.cause = about(counterpart), cause or None
    report.weight = None if changed is None else weight.name
    actual = value_of(pairing.run, suspect.ours)
    tolerance = pairing.tolerance(suspect.theirs, suspect.ours)
    report.local_gap = gap_of(suspect.ours.name, suspect.expected, actual, tolerance)
    return report, counterpart


def _narrowed(search: FaultSearch, suspect: Suspect) -> tuple[Suspect, list[Node], list[Node]]:
    """The stretch of each model that ends at the suspect and has no pairs inside, at its least."""
    pairing = search.pairing
    stretch = behind([suspect.ours], pairing.unpaired - search.accounted_for) | {suspect.ours}
    theirs = behind([suspect.theirs], search.missing - search.accounted_for) | {suspect.theirs}
    # The first node that has a twin is wrong in itself.
    for twin in search.twins(stretch):
        if twin.theirs in theirs:
            return twin, [twin.ours.node], [twin.theirs.node]
    if len(stretch) > 1 and (part := _wrong_part(search, suspect, stretch)) is not None:
        return part, [part.ours.node], []
    ours = {tensor.node for tensor in stretch if tensor.node.role is not Role.PLACEHOLDER}
    counterparts = pairing.reference.run.closure.sorted({tensor.node for tensor in theirs})
    return suspect, pairing.run.closure.sorted(ours), counterparts


def _is_extra(search: FaultSearch, suspect: Suspect) -> bool:
    """Whether the right value is simply the node's own input."""
    ours, theirs, _ = suspect
    pairing = search.pairing
    inputs = (pairing.pairs[t].tensors[0] for t in ours.node.inputs if t in pairing.pairs)
    return ours not in pairing.mismatched and theirs in inputs


def _names(nodes: list[Node]) -> str:
    return abridged([node.name for node in nodes])


def _computing(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if not traits_of(node).layout]


def _wrong_part(search: FaultSearch, suspect: Suspect, stretch: set[Tensor]) -> Suspect | None:
    """Where the reference has one fused node, compare the stretch with the values inside it."""
    pairing, fused = search.pairing, suspect.theirs.node
    reference = pairing.reference.run
    parts = reference.backend.inner_values(fused, reference.root.arguments(fused))
    arrays = {t: a for t in stretch if (a := numbers(value_of(pairing.run, t))) is not None}
    tolerance = pairing.tolerance(suspect.theirs, suspect.ours)

    def is_inside(array: Array) -> bool:
        # One framework masks with -Inf, another with the lowest number.
        options = (o for _, part in parts for o in layouts(part, array.shape))
        floored = (
            (np.maximum(o, np.float32(-6e4)), np.maximum(array, np.float32(-6e4))) for o in options
        )
        return any(compare_arrays(*pair, tolerance).excess <= 1 for pair in floored)

    right = {tensor for tensor, array in arrays.items() if is_inside(array)}
    for tensor in search.in_order(behind([suspect.ours], arrays.keys() - right)):
        array = arrays[tensor]
        alike = [p for word, p in parts if word.endswith(tensor.node.word) and p.size == array.size]
        if alike and right.intersection(tensor.node.inputs):
            return Suspect(tensor, suspect.theirs, closest_layout(alike[-1], array))
    return None


def gap_of(name: str, expected: Value, actual: Value, tolerance: Tolerance) -> Gap:
    """How the tensor of this name differs from the value that it should have."""
    difference, left, right = (
        compare(expected, actual, tolerance),
        numbers(expected),
        numbers(actual),
    )
    if (index := difference.where) is None:
        return Gap(tensor=name, expected=describe(expected), actual=describe(actual))
    gap = Gap(tensor=name, elements=difference.elements)
    if left is not None and right is not None:
        gap |= Gap(
            of=left.size, index=[*index], expected=str(left[index]), actual=str(right[index])
        )
    return gap


def _weights(
    run: Run, nodes: Iterable[Node], also: set[Tensor]
) -> list[tuple[Node, Tensor, Array]]:
    """Each node's weights as it takes them. In a body, they are among the inputs in `also`."""
    found = []
    for node in nodes:
        for tensor in () if node.bodies else node.inputs:
            is_input = tensor in also and tensor.node.role is Role.PLACEHOLDER
            weight = tensor if is_input else weight_behind(tensor)
            array = None if weight is None else numbers(value_of(run, tensor))
            if weight is not None and array is not None:
                found.append((node, weight, array))
    return found


def _changed_weight(
    search: FaultSearch, nodes: list[Node], counterparts: list[Node]
) -> tuple[Node, Node, Tensor, str] | None:
    """The node that uses a changed weight, its counterpart, the weight, and the change."""
    pairing = search.pairing
    reference = pairing.reference.run
    ours = _weights(pairing.run, nodes, pairing.unpaired)
    theirs = _weights(reference, counterparts, search.missing)

    def tolerance(first: Array, second: Array) -> Tolerance:
        # A weight is not computed, so only its storage can have rounded it.
        return Tolerance(Tolerance.of([first, second]).rtol / 10, 0.0)

    def equal(first: Array, second: Array) -> bool:
        options = layouts(first, second.shape)
        return any(compare_arrays(o, second, tolerance(first, second)).excess <= 1 for o in options)

    lacking = [each for each in theirs if not any(equal(each[2], array) for *_, array in ours)]
    for node, weight, array in sorted(ours, key=lambda each: -each[2].size):
        others = [each for each in lacking if each[2].size == array.size]
        if others and not any(equal(other, array) for *_, other in theirs):
            options = (
                (n, layout) for n, _, other in others for layout in layouts(other, array.shape)
            )
            counterpart, expected = min(options, key=lambda o: np.count_nonzero(o[1] != array))
            # Folding nodes together changes a weight all over, and rightly so.
            is_folded = len(_computing(counterparts)) > len(_computing(nodes))
            if is_folded and np.count_nonzero(expected != array) > array.size / 2:
                continue
            change = gap_text(gap_of(weight.name, expected, array, tolerance(expected, array)))
            if np.mean(expected != array) > 0.5 and np.isin(array, expected).mean() > 0.5:
                change = "differs, and is laid out in another order"
            return node, counterpart, weight, f"the weight {weight.name} {change}"
    return None


def _unlike(search: FaultSearch, node: Node, other: Node) -> str:
    if not all(state.is_variable for state in node.updates):
        return "it draws random numbers"
    pairing = search.pairing
    # Two frameworks have different names for the same op, and different attributes.
    same_framework = type(pairing.run.backend) is type(pairing.reference.run.backend)
    if node.op != other.op and same_framework:
        return f"it is {node.op} where the reference has {other.op}"
    names = (
        [*{**node.attrs, **other.attrs}]
        if same_framework
        else [n for n in node.attrs if n in other.attrs]
    )
    settings = ((name, _setting(node, name), _setting(other, name)) for name in names)
    changes = [f"{name} is {mine}, not {right}" for name, mine, right in settings if mine != right]
    if changes:
        return f"its attribute {', '.join(changes)}"
    ours = [value_of(search.pairing.run, tensor) for tensor in node.inputs]
    theirs = [value_of(search.pairing.reference.run, tensor) for tensor in other.inputs]
    if len(ours) == len(theirs) == 2:
        crossed = zip(theirs, reversed(ours), strict=True)
        if all(compare(a, b, Tolerance.of([a, b])).excess <= 1 for a, b in crossed):
            return "its operands are swapped"
    return ""


def _other_input(search: FaultSearch, node: Node, other: Node) -> str:
    """Says so if the node has the reference's op, but takes one of its earlier tensors."""
    for mine, right in zip(data_inputs(node), data_inputs(other), strict=False):
        if node.op == other.op and mine in search.pairing.pairs and right in search.missing:
            return f"it takes {mine.name} where the reference takes {right.name}"
    return ""


def _setting(node: Node, name: str) -> str:
    value = node.attrs.get(name, "unset")
    return f"{value:.7g}" if isinstance(value, float) else str(value)
