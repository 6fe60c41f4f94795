"""Sets two models' inputs and outputs beside each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.tolerance import Tolerance, compare
from stepper.engine.backend import Backend
from stepper.engine.run import Run
from stepper.engine.session import Session, value_for
from stepper.engine.traits import traits_of
from stepper.errors import StepperError
from stepper.graph import Graph, Tensor, Value, only_tensor
from stepper.values.arrays import leaves


def pair_up(
    reference: Graph, theirs: Sequence[Tensor], candidate: Graph, ours: Sequence[Tensor]
) -> dict[Tensor, Tensor]:
    """The reference's input or output for each of the candidate's: by name, or else by position."""
    spare, pairs = dict.fromkeys(theirs), {}
    # An export keeps a name, though perhaps not TensorFlow's `:0`. Its nodes' names are new.
    by_name = {tensor.name: tensor for tensor in theirs}
    by_any_name = {n: t for t, names in _names(reference, theirs[::-1]).items() for n in names}
    for tensor, names in _names(candidate, ours).items():
        namesakes = (
            by_name.get(tensor.name),
            *map(by_name.get, names),
            by_any_name.get(tensor.name),
        )
        namesake = next((t for t in namesakes if t is not None and t in spare), None)
        if namesake is not None:
            pairs[tensor] = namesake
            del spare[namesake]
    return pairs | dict(zip([t for t in ours if t not in pairs], spare, strict=False))


def _names(graph: Graph, tensors: Sequence[Tensor]) -> dict[Tensor, list[str]]:
    """`Graph.names_of` for many tensors, in one pass over the signature."""
    names = {t: [t.name] if t.slot else [t.name, t.node.name] for t in tensors}
    for alias, tensor in (*graph.input_aliases.items(), *graph.output_aliases.items()):
        names.get(tensor, []).insert(0, alias)
    return names


def pair_inputs(reference: Graph, candidate: Graph) -> dict[Tensor, Tensor]:
    """The reference's input for each of the candidate's."""
    return pair_up(reference, reference.placeholders(), candidate, candidate.placeholders())


def missing_inputs(reference: Run, candidate: Run) -> list[Tensor]:
    """The inputs that the reference's outputs depend on, and that the candidate does not have."""
    paired = set(pair_inputs(reference.closure.graph, candidate.closure.graph).values())
    return [tensor for tensor in reference.closure.placeholders() if tensor not in paired]


def outputs_of(call: Run) -> list[Tensor]:
    """The tensors that a call fetches."""
    return [*dict.fromkeys(fetch for fetch in leaves(call.fetches) if isinstance(fetch, Tensor))]


def pair_outputs(reference: Run, candidate: Run) -> dict[Tensor, Tensor]:
    """The reference's output for each of the candidate's."""
    graphs = reference.closure.graph, candidate.closure.graph
    return pair_up(graphs[0], outputs_of(reference), graphs[1], outputs_of(candidate))


def without_labels(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Two outputs or, if just one is a table with labels put on its columns, the plain tables."""
    tables = _table_behind(ours), _table_behind(theirs)
    return (ours, theirs) if tables[0] is not ours and tables[1] is not theirs else tables


def _table_behind(output: Tensor) -> Tensor:
    node = output.node
    while node.word == "identity" and node.inputs:
        node = node.inputs[0].node
    return node.inputs[0] if traits_of(node).labels else output


def stored_feeds(backend: Backend, feed_dict: Mapping[Any, Any]) -> dict[Tensor, Value]:
    """The user's feeds, by tensor and in the framework's form."""
    feeds = ((only_tensor(backend.resolve(k)), v) for k, v in backend.expand_feeds(feed_dict))
    examples = backend.example_feeds
    return {t: value_for(backend, "feed", value, t, examples.get(t)) for t, value in feeds}


def start_beside(sess: Session, call: Run, **how: Any) -> Run:
    """A call of another model, with the same feeds as this one."""
    return feed_both(call, sess.start(**how), {}, keeps_own=False)[1]


def feed_both(
    reference: Run, candidate: Run, given: Mapping[Tensor, Value], *, keeps_own: bool
) -> tuple[Run, Run]:
    """Both calls with the reference's `given` feeds, and with each other's where they have none.

    Unless the candidate `keeps_own`, it takes all that the reference has.
    """
    reference = with_feeds(reference, given)
    pairs = pair_inputs(reference.closure.graph, candidate.closure.graph)
    kept = candidate.context.feeds if keeps_own else {}
    fed = {ours: theirs for ours, theirs in pairs.items() if theirs in reference.context.feeds}
    shared = {ours: theirs for ours, theirs in fed.items() if theirs in given or ours not in kept}
    candidate = share_inputs(reference, candidate, shared)
    lent = {pairs[t]: t for t in pairs.keys() - fed.keys() if t in candidate.context.feeds}
    reference = share_inputs(candidate, reference, lent)
    for tensor in candidate.closure.placeholders():
        if tensor not in candidate.root.given:
            if tensor in pairs:
                raise StepperError(f"The input {pairs[tensor].name} is not fed.")
            raise StepperError(f"The input {tensor.name} has no counterpart in the other model.")
    return reference, candidate


def differing_inputs(reference: Run, candidate: Run) -> dict[Tensor, Tensor]:
    """The inputs that two calls have other values for, beyond what a narrower dtype explains."""
    differing = {}
    for ours, theirs in pair_inputs(reference.closure.graph, candidate.closure.graph).items():
        if ours in candidate.context.feeds and theirs in reference.context.feeds:
            stored = reference.context.feeds[theirs], candidate.context.feeds[ours]
            is_same_framework = type(reference.backend) is type(candidate.backend)
            if is_same_framework and candidate.backend.largest_difference(*stored) == 0:
                continue
            values = reference.backend.to_numpy(stored[0]), candidate.backend.to_numpy(stored[1])
            rounding = Tolerance(*(limit / 10 for limit in Tolerance.of(values)))
            if compare(*values, rounding).excess > 1:
                differing[ours] = theirs
    return differing


def share_inputs(source: Run, call: Run, pairs: dict[Tensor, Tensor]) -> Run:
    """A call that has another model's feeds for some inputs. `pairs` maps its own to those."""
    values = {own: source.backend.to_numpy(source.context.feeds[t]) for own, t in pairs.items()}
    return with_feeds(call, {t: value_for(call.backend, "feed", v, t) for t, v in values.items()})
