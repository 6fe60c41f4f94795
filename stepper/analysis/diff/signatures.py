"""Sets up two calls to be compared: pairs their inputs and outputs, and feeds both alike.

That includes the random numbers that they draw, and a second size for dynamic axes, since an
export may have its example's size baked in.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import networkx as nx
import numpy as np

from stepper.analysis.diff.sides import on_outputs, with_feeds
from stepper.analysis.report import Report, called
from stepper.analysis.tolerance import Tolerance, compare
from stepper.engine.backend import Backend
from stepper.engine.frame import Frame, Stop
from stepper.engine.run import Run
from stepper.engine.session import Session, value_for
from stepper.engine.traits import GENERATOR, traits_of
from stepper.errors import OpError, StepperError
from stepper.graph import Graph, Node, Tensor, Value, only_tensor
from stepper.values.arrays import leaves
from stepper.values.dtypes import Array, is_text

#: The attributes that change a distribution, each with the value that it has if it is not given.
_PARAMETERS = {"mean": 0.0, "scale": 1.0, "low": 0.0, "high": 1.0}
#: One axis of one input.
Axis: TypeAlias = tuple[Tensor, int]

# Inputs of more elements than this are halved rather than doubled.
_LARGE = 1 << 20
_MOST_SINGLE_DIMENSIONS = 4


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
    """Two outputs to compare. If only one is a table with class labels, its plain numbers."""
    tables = _table_behind(ours), _table_behind(theirs)
    return (ours, theirs) if tables[0] is not ours and tables[1] is not theirs else tables


def _table_behind(output: Tensor) -> Tensor:
    node = output.node
    while node.op_kind == "identity" and node.inputs:
        node = node.inputs[0].node
    return node.inputs[0] if traits_of(node).labels else output


def stored_feeds(backend: Backend, feed_dict: Mapping[Any, Any]) -> dict[Tensor, Value]:
    """The user's feeds, by tensor and in the framework's form."""
    feeds = ((only_tensor(backend.resolve(k)), v) for k, v in backend.expand_feeds(feed_dict))
    examples = backend.example_feeds
    return {t: value_for(backend, "feed", value, t, examples.get(t)) for t, value in feeds}


def start_with_same_feeds(sess: Session, call: Run, **how: Any) -> Run:
    """Start a call of the session's model, with the feeds of another model's `call`."""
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


# Random numbers


def is_random(node: Node) -> bool:
    """Whether a node may draw random numbers, itself or in a body."""
    has_stream = not all(state.is_variable for state in node.updates)
    return has_stream or GENERATOR in node.attrs or traits_of(node).random


def draws_of(call: Run, after_each: Stop | None = None) -> dict[Tensor, Value]:
    """The stored values of a call's draws that depend on nothing but a shape, in order.

    Only those can be handed to another run. Dropout's result would hide an error in its input.
    """
    nodes = (node for node in call.closure.order if node not in call.closure.cut)
    tensors = [node.outputs[0] for node in nodes if traits_of(node).random]
    if not tensors:
        return {}
    run = with_feeds(call, {}, tensors).trial(muted=True)
    # The comparison will meet any error too, and report it.
    with suppress(OpError):
        run.advance(after_each)
        return {tensor: run.root.value(tensor) for tensor in tensors}
    return {}


def shared_draws(reference: Run, candidate: Run) -> dict[Tensor, Value]:
    """For each draw of the candidate, the reference's next one of that distribution and shape."""
    waiting, shared, backend = defaultdict(list), {}, candidate.backend
    for tensor, stored in draws_of(reference).items():
        value = reference.backend.to_numpy(stored)
        waiting[_distribution(tensor.node), np.shape(value)].append(value)

    def share(frame: Frame, tensor: Tensor) -> None:
        # One draw can decide the shape of the next, as durations do in speech.
        if traits_of(tensor.node).random:
            own = frame.value(tensor)
            if values := waiting[_distribution(tensor.node), np.shape(backend.to_numpy(own))]:
                shared[tensor] = backend.from_numpy(values.pop(0), tensor, own)
                frame.substitute(tensor.node, tensor.slot, shared[tensor])

    if waiting:
        draws_of(candidate, on_outputs(share))
    return shared


def _distribution(node: Node) -> Hashable:
    return node.op_kind, *(node.attrs.get(*parameter) for parameter in _PARAMETERS.items())


def left_to_chance(node: Node) -> Report:
    """The verdict on outputs that differ where two sides could not be given the same draws."""
    report = Report.cannot_tell(
        f"node {called(node)} draws random numbers that the other side cannot be given, and the "
        "outputs differ. Turn its randomness off, or make its random numbers an input."
    )
    report.draws_random = True
    return report


# Other inputs


def with_second_size(
    first: Report,
    calls: Sequence[Run],
    compare: Callable[[Sequence[Run]], Report],
    chosen: Collection[Tensor | str],
) -> Report:
    """If `first` is an agreement, look for a finding at another size or with another flag.

    `calls` has the reference's call, and then the candidate's if there is one. `chosen` has the
    inputs and the named dimensions whose sizes are the user's own.
    """
    if not first.ok:
        return first
    arrays = [_fed_arrays(call) for call in calls]
    for tensor, value in _other_values(calls, arrays[0], chosen):
        report = _compare_on(calls, _fed_to_both(calls, tensor, value), compare)
        if report is not None and report.status == 1:
            shown = str(value.item()) if value.size == 1 else "each of its elements changed"
            report.summary += f"\nThey differ only on a second try, with {tensor.name}: {shown}."
            return report
    dimensions = _free_dimensions(calls, arrays, chosen)
    for axes, doubles in _resizings(dimensions, arrays):
        feeds = [{t: _resized(t, a, axes, doubles) for t, a in each.items()} for each in arrays]
        report = _compare_on(calls, feeds, compare)
        if report is not None and report.status != 2:
            report = first if report.ok else report
            resized = {tensor for tensor, _ in axes}
            report.second_size = {t.name: [*a.shape] for t, a in feeds[0].items() if t in resized}
            return report
    first.only_one_size = bool(dimensions) or None
    return first


def fixed_axes(reference: Graph, candidate: Graph) -> list[str]:
    """In words, each axis of an input that is dynamic in one model and fixed in the other."""
    return [
        f"the {who} fixes axis {axis} of {ours.name} at {size}"
        for ours, theirs in pair_inputs(reference, candidate).items()
        for axis, sizes in enumerate(zip(theirs.shape or (), ours.shape or (), strict=False))
        for who, size, other in (("reference", *sizes), ("candidate", *sizes[::-1]))
        if isinstance(size, int) and not isinstance(other, int)
    ]


def _compare_on(
    calls: Sequence[Run],
    feeds: Sequence[Mapping[Tensor, Array]],
    compare: Callable[[Sequence[Run]], Report],
) -> Report | None:
    """The report with other feeds for each call, or None if the reference does not take them."""
    try:
        others = [
            with_feeds(call, stored_feeds(call.backend, each))
            for call, each in zip(calls, feeds, strict=True)
        ]
        others[0].trial(muted=True).advance()
    except StepperError:
        return None
    return compare(others)


def _other_values(
    calls: Sequence[Run], arrays: Mapping[Tensor, Array], chosen: Collection[Tensor | str]
) -> Iterator[tuple[Tensor, Array]]:
    """Another value for each flag of the reference, and for each input that only it has.

    The candidate may have the first value baked in. Inputs that the user chose stay as they are.
    """
    if len(calls) == 1:
        return
    missing = missing_inputs(*calls)
    pairs = pair_inputs(*(call.closure.graph for call in calls))
    kept = {*chosen, *(theirs for ours, theirs in pairs.items() if ours in chosen)}
    for tensor, array in arrays.items():
        if tensor in kept or is_text(array.dtype):
            continue
        if array.dtype.kind == "b" and (array.size == 1 or tensor in missing):
            yield tensor, np.asarray(~array)
        elif tensor in missing:
            yield tensor, np.asarray(array + 1, array.dtype)


def _fed_to_both(calls: Sequence[Run], theirs: Tensor, value: Array) -> list[dict[Tensor, Array]]:
    """Each call's feeds that give an input of the reference, and its counterpart, a value."""
    pairs = pair_inputs(*(call.closure.graph for call in calls))
    return [{theirs: value}, {ours: value for ours, other in pairs.items() if other is theirs}]


def _fed_arrays(call: Run) -> dict[Tensor, Array]:
    feeds = call.context.feeds
    values = {t: call.backend.to_numpy(feeds[t]) for t in call.closure.placeholders() if t in feeds}
    return {t: value for t, value in values.items() if isinstance(value, np.ndarray)}


def _free_dimensions(
    calls: Sequence[Run], arrays: Sequence[dict[Tensor, Array]], chosen: Collection[Tensor | str]
) -> list[set[Axis]]:
    """Each set of axes that must keep one size, if no model and no feed of the user's fixes it."""
    ties: nx.Graph[object] = nx.Graph()
    for side, inputs in enumerate(arrays):
        for tensor, array in inputs.items():
            for axis, size in enumerate(tensor.shape or [None] * array.ndim):
                names = re.findall(r"[^\W\d][\w.]*", size) if isinstance(size, str) else []
                is_chosen = tensor in chosen or any(name in chosen for name in names)
                if isinstance(size, int) or is_chosen or not array.size:
                    ties.add_edge((tensor, axis), "fixed")
                # Dimensions with no name are taken to agree along the same axis.
                shared = [] if isinstance(size, int) else names or [str(axis)]
                ties.add_edges_from(((tensor, axis), f"{side} {name}") for name in shared)
    graphs = [call.closure.graph for call in calls]
    for ours, theirs in pair_inputs(*graphs).items() if len(graphs) == 2 else ():
        if ours in arrays[1] and theirs in arrays[0]:
            ties.add_edges_from(((ours, a), (theirs, a)) for a in range(arrays[0][theirs].ndim))
    free = (each for each in nx.connected_components(ties) if "fixed" not in each)
    return [{axis for axis in each if isinstance(axis, tuple)} for each in free]


def _resizings(
    dimensions: Sequence[set[Axis]], arrays: Sequence[dict[Tensor, Array]]
) -> Iterator[tuple[set[Axis], bool]]:
    """The axes to resize and whether to double them, the most telling first.

    Doubling and halving keep the sums and multiples that sizes often have to be of each other.
    """
    if dimensions:
        every = set().union(*dimensions)
        is_small = sum(array.size for array in arrays[0].values()) <= _LARGE
        yield from ((every, is_small), (every, not is_small))
        yield from ((axes, True) for axes in dimensions[:_MOST_SINGLE_DIMENSIONS] if axes != every)


def _resized(tensor: Tensor, array: Array, axes: Collection[Axis], doubles: bool) -> Array:
    """An input made of its own elements, in their order, so that ids and masks stay valid."""
    for axis, size in enumerate(array.shape):
        if (tensor, axis) in axes:
            # Even repeats would leave a mean as it was.
            repeats = np.random.default_rng(0).integers(size, size=size)
            doubled = np.sort(np.concatenate([np.arange(size), repeats]))
            array = array.take(doubled if doubles or size == 1 else np.arange(size // 2), axis)
    return array
