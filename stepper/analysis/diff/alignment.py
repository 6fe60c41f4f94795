"""Finds a candidate's tensors among a reference's by place, where the two are wired alike."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher

from stepper.closure import Closure
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Tensor

# Matching two sequences can take quadratic time.
_MOST_MATCHED = 3000


def weight_behind(tensor: Tensor) -> Tensor | None:
    """The weight or constant that a tensor is, but for casts and changes of layout."""
    # A weight has a few such steps at most, while a long chain of them would be slow to walk.
    for _ in range(8):
        if tensor.node.role in (Role.CONSTANT, Role.VARIABLE):
            return tensor
        if not traits_of(tensor.node).layout or not tensor.node.inputs:
            break
        tensor = tensor.node.inputs[0]
    return None


def is_weight(tensor: Tensor) -> bool:
    """Whether a tensor is a weight or a constant, perhaps cast or in another layout."""
    return weight_behind(tensor) is not None


def is_data(tensor: Tensor) -> bool:
    """Whether a tensor is no weight, and no memory that has yet to be filled."""
    return tensor.node.word != "empty" and not is_weight(tensor)


def data_inputs(node: Node) -> list[Tensor]:
    """A node's inputs without its weights and constants."""
    return [*filter(is_data, node.inputs)]


def is_same_op(ours: Node, theirs: Node) -> bool:
    """Whether two nodes give the same results on the same inputs."""
    ops = [(n.op, len(n.inputs), sorted(map(repr, n.attrs.items()))) for n in (ours, theirs)]
    return ops[0] == ops[1] and ours.role is Role.OP and not ours.bodies


def align(reference: Closure, candidate: Closure) -> dict[Tensor, Tensor]:
    """The reference's tensor for each of the candidate's that has the same neighbours.

    Names are one guess at what is what, and the order of the ops is another. A guess counts only
    where a tensor's inputs and consumers are matched too, so a name that has come to mean
    something else is passed over.
    """
    theirs, ours = _nodes(reference), _nodes(candidate)
    named = {tensor.name: tensor for node in theirs for tensor in node.outputs}
    by_name = {t: named[t.name] for node in ours for t in node.outputs if t.name in named}
    guesses = (_by_order(theirs, ours), by_name)
    confirmed = [_confirmed(guess, reference, candidate) for guess in guesses]
    # Where the two disagree, names win unless they fit fewer tensors.
    weaker, stronger = sorted(confirmed, key=len)
    return weaker | stronger


def _nodes(closure: Closure) -> list[Node]:
    return [n for n in closure.order if n.outputs and is_data(n.outputs[0])]


def _by_order(theirs: Sequence[Node], ours: Sequence[Node]) -> dict[Tensor, Tensor]:
    stretches = [(theirs, ours)]
    if len(theirs) != len(ours) and max(len(theirs), len(ours)) <= _MOST_MATCHED:
        words = ([node.word for node in nodes] for nodes in (theirs, ours))
        blocks = SequenceMatcher(None, next(words), next(words), autojunk=False).get_opcodes()
        stretches = [(theirs[a:b], ours[c:d]) for _, a, b, c, d in blocks]
    pairs = (
        p
        for left, right in stretches
        if len(left) == len(right)
        for p in zip(left, right, strict=True)
    )
    return {o: t for their, our in pairs for t, o in zip(their.outputs, our.outputs, strict=False)}


def _confirmed(
    guess: Mapping[Tensor, Tensor], reference: Closure, candidate: Closure
) -> dict[Tensor, Tensor]:
    def made_from(closure: Closure, tensor: Tensor) -> list[Tensor]:
        return [t for node in tensor.consumers if node in closure.position for t in node.outputs]

    def have_same_ops(tensors: Iterable[Tensor]) -> bool:
        return all(tensor.node.word == guess[tensor].node.word for tensor in tensors)

    def fits(ours: Tensor, theirs: Tensor) -> bool:
        inputs, later = data_inputs(ours.node), made_from(candidate, ours)
        if {*map(guess.get, inputs)} != {*data_inputs(theirs.node)}:
            return False
        if {*map(guess.get, later)} != {*made_from(reference, theirs)}:
            return False
        # Any two chains are wired alike, also where one has split an op in two.
        computed = (tensor for tensor in inputs if tensor.node.role is Role.OP)
        return ours.node.role is Role.PLACEHOLDER or (
            have_same_ops(later) and (have_same_ops([ours]) or have_same_ops(computed))
        )

    return {ours: theirs for ours, theirs in guess.items() if fits(ours, theirs)}
