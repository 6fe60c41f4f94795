"""From a guilty tensor to the report: which node it is, and what about it differs."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from stepper.analysis.blame import Inquiry, Suspect, behind
from stepper.analysis.pairing import layouts, numbers, value_of, weight_behind
from stepper.analysis.report import Report, Site, called
from stepper.analysis.tolerance import Tolerance, compare, compare_arrays
from stepper.graph import Node, Role, Tensor, Value
from stepper.run import Run
from stepper.text import abridged, counted
from stepper.values import Array, describe


def verdict(inquiry: Inquiry, suspect: Suspect) -> tuple[Report, Node]:
    """The report, and the reference's node that it names."""
    pairing = inquiry.pairing
    ours = inquiry.in_order(
        behind([suspect.ours], pairing.unpaired - inquiry.vouched) | {suspect.ours}
    )
    theirs = behind([suspect.theirs], inquiry.missing - inquiry.vouched) | {suspect.theirs}
    # Of a stretch with no pairs inside, the first node that has a twin is wrong in itself.
    twin = next((each for each in inquiry.twins(ours) if each.theirs in theirs), None)
    if twin is not None:
        suspect, ours, theirs = twin, [twin.ours], {twin.theirs}
    nodes = list(dict.fromkeys(t.node for t in ours if t.node.role is not Role.PLACEHOLDER))
    changed = _changed_weight(inquiry, nodes, {tensor.node for tensor in theirs})
    node, counterpart = changed[:2] if changed else (suspect.ours.node, suspect.theirs.node)
    summary = f"The models part at node {called(node)}."
    report = Report.at(
        Site((), node), "mismatch", summary, suspect.ours if node is suspect.ours.node else None
    )
    report.reference = about(counterpart)
    if changed:
        report.weight, report.cause = changed[2].name, changed[3]
    elif len(nodes) > 1:
        names = abridged([each.name for each in nodes])
        report.cause = (
            f"the fault is in these {len(nodes)} nodes, between which nothing pairs: {names}"
        )
    else:
        report.cause = _unlike(inquiry, node, counterpart)
    tolerance = pairing.tolerance(suspect.theirs, suspect.ours)
    actual = value_of(pairing.run, suspect.ours)
    gap = how_far(suspect.expected, actual, tolerance)
    report.notes.append(f"On the reference's own inputs, {suspect.ours.name} {gap}.")
    return report, counterpart


def about(node: Node) -> dict[str, str]:
    facts = {
        "node": node.name,
        "op": node.op,
        "module": node.module,
        "source": str(node.source or ""),
    }
    return {key: text for key, text in facts.items() if text}


def how_far(expected: Value, actual: Value, tolerance: Tolerance) -> str:
    difference, left, right = (
        compare(expected, actual, tolerance),
        numbers(expected),
        numbers(actual),
    )
    if difference.where is None:
        return f"is {describe(actual)}, not {describe(expected)}"
    text = f"differs in {counted(difference.elements, 'element')}"
    if left is None or right is None:
        return text
    index = difference.where
    if not index:
        return f"is {right[()]!s}, not {left[()]!s}"
    return f"{text} of {left.size:,}; {list(index)} is {right[index]!s}, not {left[index]!s}"


def _weights(
    run: Run, nodes: Iterable[Node], also: set[Tensor]
) -> list[tuple[Node, Tensor, Array]]:
    """Each node's weights as it takes them. In a body, they are among the inputs in `also`."""
    found = []
    for node in nodes:
        for tensor in node.inputs:
            is_input = tensor in also and tensor.node.role is Role.PLACEHOLDER
            weight = tensor if is_input else weight_behind(tensor)
            array = None if weight is None else numbers(value_of(run, tensor))
            if weight is not None and array is not None:
                found.append((node, weight, array))
    return found


def _changed_weight(
    inquiry: Inquiry, nodes: list[Node], counterparts: set[Node]
) -> tuple[Node, Node, Tensor, str] | None:
    """The node that uses a changed weight, its counterpart, the weight, and the change."""
    pairing = inquiry.pairing
    reference = pairing.reference.run
    ours = _weights(pairing.run, nodes, pairing.unpaired)
    theirs = _weights(reference, reference.closure.sorted(counterparts), inquiry.missing)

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
            change = how_far(expected, array, tolerance(expected, array))
            return node, counterpart, weight, f"the weight {weight.name} {change}"
    return None


def _unlike(inquiry: Inquiry, node: Node, other: Node) -> str | None:
    if not all(state.is_variable for state in node.updates):
        return "it draws random numbers"
    if node.op != other.op:
        return (
            None
            if node.word == other.word
            else f"it is {node.op} where the reference has {other.op}"
        )
    changes = [
        f"{name} is {node.attrs.get(name, 'unset')}, not {other.attrs.get(name, 'unset')}"
        for name in {**node.attrs, **other.attrs}
        if repr(node.attrs.get(name)) != repr(other.attrs.get(name))
    ]
    if changes:
        return f"its attribute {', '.join(changes)}"
    ours = [value_of(inquiry.pairing.run, tensor) for tensor in node.inputs]
    theirs = [value_of(inquiry.pairing.reference.run, tensor) for tensor in other.inputs]
    if len(ours) == len(theirs) == 2:
        crossed = zip(theirs, reversed(ours), strict=True)
        if all(compare(a, b, Tolerance.of([a, b])).excess <= 1 for a, b in crossed):
            return "its operands are swapped"
    return None
