"""Stage 4, word: says what differs between the two sides of a `Divergence`.

Each rule in `_CAUSES` knows one kind of difference, and the first that applies gives the cause.
Where it can, a rule proves its cause: it makes the change, and sees the two sides agree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice, permutations, product, zip_longest
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.judge import accumulated_errors, gap_of
from stepper.analysis.diff.layouts import numbers
from stepper.analysis.diff.locate import NarrowPositions, wrong_step_of_fused_node
from stepper.analysis.diff.match import Match, Matching
from stepper.analysis.diff.search import Divergence
from stepper.analysis.diff.sides import Side, is_same_op, is_weight
from stepper.analysis.diff.signatures import is_random
from stepper.analysis.diff.weights import (
    ConstantPair,
    changed_weight,
    constants_of,
    own_name,
    shown,
)
from stepper.analysis.report import Compared, Report, Site, about, called
from stepper.analysis.tolerance import ROUNDING_SHARE, compare
from stepper.closure import reach
from stepper.engine.traits import GENERATOR, settings_of, traits_of
from stepper.graph import Graph, Node, Tensor
from stepper.text import abridged
from stepper.values.dtypes import is_float

_MOST_TRIALS = 64


class Cause(NamedTuple):
    """The candidate's node to name, the reference's node for it, and what differs."""

    node: Node
    counterpart: Node
    text: str
    weight: str | None = None
    #: False if the fault lies somewhere in the stretch, and perhaps not at this very node.
    is_pinned: bool = True
    #: Whether it is a loop's own setting, such as its trip count, and no part of its body.
    is_loop_setting: bool = False


def report_of(fault: Divergence, cause: Cause | None) -> Report:
    """The finding for a fault, and for what `cause_of` gave."""
    matching, wrong, expected = fault.matching, fault.ours, fault.matching.expected(fault.match)
    if cause is None and (step := wrong_step_of_fused_node(fault)):
        (wrong, expected), fused = step, fault.theirs.node
        cause = Cause(wrong.node, fused, f"it is unlike the same step inside {fused.name}")
    cause = cause or stretch_of(fault)
    tensor = wrong if cause.node is wrong.node else None
    report = Report.parting(cause.node, cause.counterpart, cause.text, tensor)
    report.weight = cause.weight
    nodes = with_neighbours(fault)
    if not cause.is_pinned and max(len(nodes), len(fault.counterparts)) > 1:
        report.stretch = [*dict.fromkeys(node.name for node in nodes)]
        report.reference_stretch = [*dict.fromkeys(node.name for node in fault.counterparts)]
    actual, tolerance = matching.value(wrong), matching.tolerance(Match(wrong, fault.theirs))
    report.local_gap = gap_of(wrong.name, expected, actual, tolerance)
    report.compared = Compared(report.local_gap, expected, actual)
    return report


def cause_of(fault: Divergence) -> Cause | None:
    """What differs, if a rule in `_CAUSES` can tell."""
    return next(filter(None, (rule(fault) for rule in _CAUSES)), None)


def unshared_draw(fault: Divergence, cause: Cause | None) -> Node | None:
    """A random node of a fault that may be no more than the two sides' other random numbers."""
    sides = fault.nodes, fault.counterparts
    ours, theirs = (next(filter(is_random, nodes), None) for nodes in sides)
    if ours and theirs:
        return ours if cause is None else None
    # Numbers that are computed from a key, as JAX's are, cannot follow a generator's.
    other_side = fault.counterparts if ours else fault.nodes
    return (ours or theirs) if any(map(_draws_from_a_key, other_side)) else None


def _draws_from_a_key(node: Node) -> bool:
    inner = (each for body in node.bodies for each in body.all_nodes())
    return any(each.op_kind == "random_bits" for each in (node, *inner))


def _computing(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that do more than change a layout or, if none does, all but the identities."""
    moving = [node for node in nodes if node.op_kind != "identity"]
    return [node for node in nodes if not traits_of(node).layout] or moving or list(nodes)


def _names(nodes: Sequence[Node]) -> str:
    return abridged([*dict.fromkeys(node.name for node in nodes)])


def _corresponding(fault: Divergence) -> list[tuple[Node, Node]]:
    """The nodes that certainly stand for each other: the only ones, or the only ones of an op."""
    matching = fault.matching
    ours, theirs = _computing(fault.nodes), _computing(fault.counterparts)
    if len(ours) == len(theirs) == 1:
        return [(ours[0], theirs[0])]
    alike = [(a, b) for a, b in product(ours[:64], theirs[:64]) if a.op_kind == b.op_kind]
    words = [node.op_kind for node, _ in alike]
    return [
        (a, b) for a, b in alike if words.count(a.op_kind) == 1 or matching.has_same_inputs(a, b)
    ]


# Modes and attributes


def _training_mode(fault: Divergence) -> Cause | None:
    """Only one side draws random numbers or uses batch statistics, or their generators differ."""
    matching = fault.matching

    def sign_of_training(nodes: list[Node], owner: str) -> tuple[Node, str] | None:
        for node in nodes:
            draws = is_random(node) and not node.bodies
            mode = f"the {owner} is in training mode: {node.name}"
            if draws and ("dropout" in node.op_kind or settings_of(node).get("dropout")):
                return node, f"{mode} drops elements at random"
            if draws:
                return node, f"{node.name} in the {owner} draws random numbers"
            if "norm" in node.op_kind and settings_of(node).get("training"):
                return node, f"{mode} uses the statistics of the batch"
        return None

    ours = sign_of_training(fault.nodes, "candidate")
    theirs = sign_of_training(fault.counterparts, "reference")
    if ours and theirs:
        return _other_draws(matching, ours[0], theirs[0])
    if ours:
        return Cause(ours[0], fault.theirs.node, ours[1])
    return theirs and stretch_of(fault)._replace(counterpart=theirs[0], text=theirs[1])


def _other_draws(matching: Matching, node: Node, other: Node) -> Cause | None:
    if GENERATOR not in node.attrs or GENERATOR not in other.attrs:
        return None
    if node.attrs[GENERATOR] == other.attrs[GENERATOR]:
        return None
    starts = {
        next(n.attrs[GENERATOR] for n in side.closure.graph.nodes.values() if GENERATOR in n.attrs)
        for side in (matching, matching.reference)
    }
    if len(starts) == 1:
        why = "the generators began alike, but one run drew more before this"
    else:
        why = "the generators differed at the start: the runs are unseeded, or have other seeds"
    return Cause(node, other, f"it draws random numbers, and {why}")


def _changed_attribute(fault: Divergence) -> Cause | None:
    """Corresponding nodes have other attributes."""
    matching = fault.matching
    for node, other in _corresponding(fault):
        mine, right = _settings(matching, node), _settings(matching.reference, other)
        if matching.is_same_framework and node.op == other.op:
            names = [*mine | right]
        elif node.op_kind == other.op_kind:
            # Two frameworks have different defaults, and attributes that the other lacks.
            names = [name for name in mine if name in right]
        else:
            names = [name for name in mine if name in right and name in ("epsilon", "num_heads")]
        changes = [
            f"{own_name(node, name)} is {_setting(node, name)}, not {_setting(other, name, True)}"
            for name in names
            if mine.get(name) != right.get(name)
        ]
        if changes:
            text = f"its attribute {', '.join(changes)}"
            return Cause(node, other, text, is_loop_setting=bool(node.bodies))
    return None


def _settings(side: Side, node: Node) -> dict[str, str]:
    """A node's attributes by their shared names, written so that equal ones read the same."""
    settings = {name: value for name, value in settings_of(node).items() if value is not None}
    if node.bodies:
        # The rest describes how the bodies are laid out, which can differ between equal loops.
        settings = {name: value for name, value in settings.items() if "direction" in name}
    first = side.array(node.inputs[0]) if "axis" in settings and node.inputs else None
    if first is not None and first.ndim:
        settings["axis"] = sorted(np.ravel(settings["axis"]).astype(int) % first.ndim)
    return {name: shown(value) for name, value in settings.items()}


def _setting(node: Node, shared: str, with_default: bool = False) -> str:
    name = own_name(node, shared)
    return shown((settings_of(node) if with_default else {}).get(shared, node.attrs.get(name)))


def _changed_heads(fault: Divergence) -> Cause | None:
    """The two sides split attention into other numbers of heads."""
    matching = fault.matching

    def heads(side: Side, nodes: list[Node]) -> tuple[Node, int] | None:
        # The reshape that splits the heads is some changes of layout before the attention.
        later = reach(nodes[-1:], lambda n: consumers(side, n) if traits_of(n).layout else ())
        for node in (*nodes, *side.closure.sorted(later)):
            if count := settings_of(node).get("num_heads"):
                return node, count
            # Where attention is written out, the heads are the second of four axes.
            is_attention = node.op_kind == "softmax" or "attention" in node.op_kind
            array = side.array(node.outputs[0]) if is_attention else None
            if array is not None and array.ndim == 4:
                return node, array.shape[1]
        return None

    def consumers(side: Side, node: Node) -> list[Node]:
        return [later for later in side.closure.successors[node] if later in side.run.root.done]

    ours, theirs = heads(matching, fault.nodes), heads(matching.reference, fault.counterparts)
    if not (ours and theirs) or ours[1] == theirs[1]:
        return None
    change = f"num_heads is {ours[1]}, not {theirs[1]}"
    if ours[0] in fault.nodes and "num_heads" in settings_of(ours[0]):
        return Cause(ours[0], theirs[0], f"its attribute {change}")
    # A batch that is laid out along the heads' axis is a fault of another kind.
    shapes = [
        np.shape(s.value(n.outputs[0]))
        for s, (n, _) in ((matching, ours), (matching.reference, theirs))
    ]
    is_split = shapes[0][0] == shapes[1][0] and shapes[0][-2] == shapes[1][-2]
    return stretch_of(fault)._replace(text=change) if is_split else None


# Weights


def _proved_constant(fault: Divergence) -> Cause | None:
    """A constant that makes one stretch give the other's result when it takes the other's value."""
    matching = fault.matching
    reference, tolerance = matching.reference, matching.tolerance(fault.match)
    # A step that changes nothing on these inputs may have been meant.
    no_ops = [t.node for t in reference.equals(fault.theirs)[1:8] if t.node.inputs]
    theirs = list(constants_of(reference, [*dict.fromkeys([*fault.counterparts, *no_ops])]))
    around = (tensor.node for tensor in (*fault.before, *fault.after))
    nodes, end = [*dict.fromkeys([*fault.nodes, *around])], [fault.ours, *fault.after][-1]
    ours = list(constants_of(matching, nodes))
    changes = (ConstantPair(*pair) for pair in product(ours, theirs))
    plausible = (
        change for change in changes if change.are_interchangeable() and not change.are_equal()
    )
    actual = matching.value(end)
    for change in islice(plausible, _MOST_TRIALS):
        mine, right = change
        if mine.tensor is not None:
            result = matching.result(nodes, {mine.tensor: change.expected}, end)
            goal, start = matching.expected(fault.match), actual
        elif right.tensor is not None and fault.counterparts:
            changed = {right.tensor: mine.array.reshape(right.array.shape)}
            result = reference.result(fault.counterparts, changed, fault.theirs)
            goal, start = actual, matching.expected(fault.match)
        else:
            continue
        to_goal, to_start = (compare(value, result, tolerance).excess for value in (goal, start))
        if to_goal <= 1 and 4 * to_goal < to_start:
            is_count = bool(mine.node.bodies) and not is_float(mine.array.dtype)
            # A constant that several of the nodes take does not single out one of them.
            is_pinned = sum(mine.tensor in node.inputs for node in nodes) <= 1
            return _cause_at(change)._replace(is_pinned=is_pinned, is_loop_setting=is_count)
    return None


def _transposed_weight(fault: Divergence) -> Cause | None:
    """A square weight that makes the two sides agree when it is transposed."""
    matching = fault.matching
    tolerance = matching.tolerance(fault.match)
    for node, name, array, tensor, _ in islice(constants_of(matching, fault.nodes), _MOST_TRIALS):
        if tensor is not None and array.ndim == 2 and len(array) == len(array.T) > 1:
            result = matching.result(fault.nodes, {tensor: array.T}, fault.ours)
            if compare(matching.expected(fault.match), result, tolerance).excess <= 1:
                text = f"the weight {name} is the wrong way round: transposed, it agrees"
                return Cause(node, stretch_of(fault).counterpart, text, name)
    return None


def _changed_weight(fault: Divergence) -> Cause | None:
    """A weight that differs between corresponding nodes, though it is not all that does."""
    matching = fault.matching
    steps, their_steps = len(_computing(fault.nodes)), len(_computing(fault.counterparts))
    for node, other in _corresponding(fault):
        change = changed_weight(matching, node, other)
        # Folding nodes together, or splitting one, changes a weight all over, and rightly so.
        if change and (steps == their_steps or np.mean(change.expected != change.ours.array) < 0.5):
            return _cause_at(change)
    return None


def _cause_at(change: ConstantPair) -> Cause:
    ours, theirs = change
    return Cause(ours.node, theirs.node, str(change), ours.name if ours.is_weight else None)


# Ops and wiring


def _other_steps(fault: Divergence) -> Cause | None:
    """A step that only the candidate has, or a last step that only the reference has."""
    matching = fault.matching
    ours, theirs = _computing(fault.nodes), _computing(fault.counterparts)
    if not theirs:
        text = "the reference has no such step"
        text += f" as these {len(ours)} nodes: {_names(ours)}" if len(ours) > 1 else ""
        return Cause(ours[-1], fault.theirs.node, text, is_pinned=len(ours) == 1)
    actual, tolerance = matching.value(fault.ours), matching.tolerance(fault.match)
    for at, node in reversed([*enumerate(theirs[:-1])][-8:]):
        value = matching.reference.value(node.outputs[0])
        if numbers(value) is not None and compare(value, actual, tolerance).excess <= 1:
            later = theirs[at + 1 :]
            return Cause(
                ours[-1], later[0], f"after it, the reference goes on with {_names(later)}"
            )
    return None


def _other_inputs(fault: Divergence) -> Cause | None:
    """The same op takes other tensors, or the same two in the other order."""
    matching = fault.matching
    ours, other = _computing(fault.nodes), _computing(fault.counterparts)[-1]
    node, reference = ours[-1], matching.reference
    if len(ours) > 1 or node.op_kind != other.op_kind or len(node.inputs) != len(other.inputs):
        return None

    unequal = [each for each in map(Match, node.inputs, other.inputs) if not matching.holds(each)]
    crossed = (Match(a.ours, b.theirs) for a, b in permutations(unequal, 2))
    if len(unequal) == 2 and all(map(matching.holds, crossed)):
        return Cause(node, other, "its operands are swapped")
    for mine, right, *_ in unequal:
        is_known = is_weight(mine) or (
            mine in matching.matches and not matching.is_rearranged(mine)
        )
        if is_known and right in reference.sizes:
            taken = mine.name
            # Two graphs may use one name for different tensors.
            if taken == right.name and (equal := matching.counterpart(mine)):
                taken = f"the value of the reference's {equal.name}"
            return Cause(node, other, f"it takes {taken} where the reference takes {right.name}")
    return None


def _other_op(fault: Divergence) -> Cause | None:
    """One node on each side, with another op."""
    matching = fault.matching
    ours, theirs = _computing(fault.nodes), _computing(fault.counterparts)
    if len(ours) > 1 or len(theirs) > 1:
        return None
    (node,), (other,) = ours, theirs
    # Two frameworks have different names for the same op.
    if node.op != other.op and matching.is_same_framework:
        text = f"it is {node.op} where the reference has {other.op}"
        is_alone = len(with_neighbours(fault)) == len(fault.nodes)
        return Cause(node, other, text, is_pinned=is_alone)
    return None


#: The rules that can name a cause, the most specific first.
_CAUSES: tuple[Callable[[Divergence], Cause | None], ...] = (
    _training_mode,
    _proved_constant,
    _transposed_weight,
    _changed_heads,
    _changed_attribute,
    _changed_weight,
    _other_steps,
    _other_inputs,
    _other_op,
)


def with_neighbours(fault: Divergence) -> list[Node]:
    """A fault's nodes, with the steps beside them that could as well be the wrong ones.

    Such a step may wrongly change nothing, and a wrong layout may have begun earlier.
    """
    matching = fault.matching
    no_ops = {tensor.node.op_kind for tensor in matching.reference.equals(fault.theirs)[1:]}
    after = (
        t.node for t in fault.after if t.node.op_kind not in no_ops and not traits_of(t.node).layout
    )
    only_moves = all(traits_of(node).layout for node in fault.nodes)
    before = (t.node for t in fault.before if only_moves or not traits_of(t.node).layout)
    nodes = {*before, *fault.nodes, *after}
    return matching.closure.sorted(nodes)


def stretch_of(fault: Divergence) -> Cause:
    """A cause that gives only the place: the last wrong node that the reference has no copy of."""
    ours, theirs = _computing(fault.nodes), _computing(fault.counterparts)
    unlike = [node for node in ours if not any(is_same_op(node, other) for other in theirs[-64:])]
    if len(ours) > 1:
        text = (
            f"the fault is in these {len(ours)} nodes, between which nothing pairs: {_names(ours)}"
        )
    elif len(theirs) > 1:
        text = f"it does the work of {_names(theirs)}, but its op, attributes or weights do not fit"
    else:
        text = ""
    return Cause((unlike or ours)[-1], theirs[-1], text, is_pinned=False)


# Findings that no `Divergence` stands behind


def report_of_narrow_positions(matching: Matching, positions: NarrowPositions) -> Report:
    """The finding that positions are computed in a narrower dtype than the reference's."""
    first, rounded = positions.first, positions.rounded
    cause = (
        f"it is computed in {rounded.ours.dtype}, where the reference keeps {rounded.theirs.dtype}"
    )
    counterpart = matching.counterpart(first) or rounded.theirs
    return Report.parting(first.node, counterpart.node, cause, first)


def report_of_error_growth(matching: Matching) -> Report:
    """The finding for outputs that differ with no wrong node: where the error grows most."""
    errors = accumulated_errors(matching)
    # Growth counts from a dtype's own rounding, or a cast would always be the worst.
    worst = max(errors, key=lambda error: error.after / max(error.before, ROUNDING_SHARE))
    node = worst.tensor.node
    summary = (
        "No single node is wrong, but the outputs differ. "
        f"The error grows most at node {called(node)}."
    )
    report = Report.at(Site((), node), "mismatch", summary, worst.tensor)
    report.reference = about(worst.theirs.node)
    report.cause = (
        f"the error goes from {worst.before:.2g} to {worst.after:.2g} times the tolerance"
    )
    return report


# Writes to a slice


class _Write(NamedTuple):
    tensor: Tensor
    #: Its offset in the memory, and then its strides.
    place: list[int]


def at_the_write(report: Report, reference: Graph) -> Report:
    """Move a finding from a tensor that was written to in slices, to the write that differs.

    After `h[:, :3] *= 2`, a recording puts `h` together where it is next read. That node is on an
    innocent line, and can only be wrong if a write went to other elements.
    """
    if report.site is None or not (ours := _writes_in(report.site.node)):
        return report
    if (counterpart := reference.nodes.get((report.reference or {}).get("node", ""))) is None:
        return report
    theirs = _writes_in(counterpart)
    unlike = (pair for pair in zip_longest(ours, theirs) if not _is_same_place(*pair))
    mine, right = next(unlike, (None, None))
    cause = ""
    if mine and right:
        shapes = [list(write.tensor.shape or ()) for write in (mine, right)]
        cause = "it writes to a part of shape {}, where the reference writes to {}".format(*shapes)
        cause = (
            "it writes to other elements than the reference" if shapes[0] == shapes[1] else cause
        )
    node = (mine or ours[-1]).tensor.node
    moved = Report.parting(node, right.tensor.node if right else counterpart, cause)
    moved.output_gap, moved.local_gap = report.output_gap, report.local_gap
    moved.compared, moved.paired, moved.unpaired = report.compared, report.paired, report.unpaired
    return moved


def _writes_in(node: Node) -> list[_Write]:
    """If a node puts a tensor together, what was written over its first value, in order."""
    places = node.attrs.get("places", ()) if node.op_kind == "view" else ()
    return [*map(_Write, node.inputs, places)][1:]


def _is_same_place(ours: _Write | None, theirs: _Write | None) -> bool:
    if ours is None or theirs is None:
        return False
    return (ours.place, ours.tensor.shape) == (theirs.place, theirs.tensor.shape)
