"""Takes out of a call what someone else must not see: unread data, freed memory and source."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stepper.analysis.report import Report
from stepper.closure import Closure, needs, reach
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.engine.schedule import Schedule
from stepper.engine.traits import traits_of
from stepper.errors import OpError, RecordedPathWarning
from stepper.graph import Element, Graph, Node, Role, Tensor, Value
from stepper.patches import replaced
from stepper.saving.kernels import ZeroedMemory
from stepper.saving.saver import with_body_nodes
from stepper.sharing.elements import Reads, elements_read, masked, picks
from stepper.sharing.text import Redactor
from stepper.sources import SourceLine
from stepper.text import abridged
from stepper.values.arrays import largest_difference, leaves, shape_text
from stepper.values.dtypes import Array, is_text

T = TypeVar("T")

#: A constant of no more elements is a shape or a setting, which other inputs may need the rest of.
_LARGEST_SETTING = 16
#: A table with fewer rows is not taken for a data set.
_FEWEST_EXAMPLES = 50


class TrimmedCall(NamedTuple):
    """A call that computes what the original did, without the elements that it never reads."""

    run: Run
    #: For each tensor that is only partly there, a mask of the elements that are.
    masks: Mapping[Tensor, Array]
    #: What to tell the user of any data set that had to stay whole.
    notes: Sequence[str] = ()


@contextmanager
def trimmed(runs: Sequence[Run], report: Report, redactor: Redactor) -> Iterator[list[TrimmedCall]]:
    """Trim a call, or both sides of a comparison. Their graphs are restored after the block."""
    blamed = _blamed(report)
    with ExitStack() as undo, without_path_warnings():
        for run in runs:
            undo.enter_context(zeroing_empty_memory(run, blamed))
        runs = [undo.enter_context(_starting_from_batch(run, blamed)) for run in runs]
        sources = [_data_sources(run) for run in runs]
        reads = [elements_read(run, each) for run, each in zip(runs, sources, strict=True)]
        if len(runs) == 2:
            _keep_what_either_reads(runs, sources, reads)
        calls = []
        for run, values, read in zip(runs, sources, reads, strict=True):
            new = {
                tensor: read.trim(run.backend, tensor, value, tensor.node.name in blamed)
                for tensor, value in values.items()
                if tensor in read.masks
            }
            new |= _redacted_messages(run, redactor)
            for tensor in new.keys() - run.context.feeds.keys():
                undo.enter_context(replaced(tensor.node, "compute", partial(tuple, [new[tensor]])))
            feeds = {t: new.get(t, value) for t, value in run.context.feeds.items()}
            notes = whole_table_notes(values, read.masks)
            calls.append(TrimmedCall(run.trial(feeds=feeds), read.masks, notes))
        yield calls


def without_path_warnings() -> AbstractContextManager[object]:
    """A `with` block in which a replay does not warn that Python might have taken another path."""
    return warnings.catch_warnings(action="ignore", category=RecordedPathWarning)


def _blamed(report: Report) -> set[str]:
    """The names of the nodes that a report holds responsible."""

    def nodes_in(value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            yield from [value["node"]] if isinstance(value.get("node"), str) else ()
            value = [*value.values()]
        for item in value if isinstance(value, list) else ():
            yield from nodes_in(item)

    return {*nodes_in(report.to_dict()), *report.masks, *report.stretch, *report.reference_stretch}


def _downstream(nodes: Iterable[Node]) -> set[Node]:
    return reach(nodes, lambda node: [user for t in node.outputs for user in t.consumers])


def _size(tensor: Tensor) -> int:
    return math.prod(size for size in tensor.shape or () if isinstance(size, int))


# Uninitialized memory


@contextmanager
def zeroing_empty_memory(run: Run, blamed: Collection[str] = ()) -> Iterator[None]:
    """Make ops such as `empty` give zeros, but for the NaNs and Infs of a `blamed` one."""
    with ExitStack() as undo:
        for node in with_body_nodes(run.closure.order):
            if node.op_kind == "empty" and node.compute is not None:
                blank = partial(
                    masked,
                    run.backend,
                    node.outputs[0],
                    mask=False,
                    keeps_faults=node.name in blamed,
                )
                undo.enter_context(replaced(node, "compute", ZeroedMemory(node.compute, blank)))
        yield


def values_from_zeroed_memory(run: Run, tensors: Iterable[Tensor]) -> dict[Tensor, Value]:
    """Recompute the tensors that depend on uninitialized memory, as if it held zeros."""
    after = _downstream(node for node in run.root.done if node.op_kind == "empty")
    wanted = {t for t in tensors if t.node in after and t not in run.root.given}
    values: dict[Tensor, Value] = {}

    def collect(frame: Frame, node: Node) -> bool:
        values.update((t, frame.value(t)) for t in node.outputs if t in wanted)
        return len(values) == len(wanted)

    if wanted:
        with zeroing_empty_memory(run), without_path_warnings(), suppress(OpError):
            trial = run.trial(muted=True)
            for tensor in wanted:
                trial.advance(collect, tensor.node)
    lost = wanted - values.keys()
    return values | {t: masked(run.backend, t, run.root.value(t), False) for t in lost}


# Data


def _setup_nodes(graph: Graph) -> set[Node]:
    """The ops that a recording ran before its call began, such as those that made the batch."""
    if not graph.is_recording:
        return set()
    ops = [node for node in graph.nodes.values() if node.role in (Role.OP, Role.EFFECT)]
    setup = set(ops).difference(graph.targets)
    # A program with no modules shows where its call begins only by taking the first batch.
    for position, node in enumerate(ops):
        if node.module or any(tensor.node.role is Role.VARIABLE for tensor in node.inputs):
            break
        if _takes_a_batch(node):
            return setup.union(ops[:position])
    return setup


def _takes_a_batch(node: Node) -> bool:
    """Whether a node takes a few rows of a long table."""
    if not (picks(node) and node.inputs and node.outputs):
        return False
    table, batch = node.inputs[0], node.outputs[0]
    (rows, *row), taken = table.shape or (0,), [*(batch.shape or ())]
    is_long = isinstance(rows, int) and rows >= _FEWEST_EXAMPLES
    return is_long and row in (taken, taken[1:]) and 2 * _size(batch) <= _size(table)


@contextmanager
def _starting_from_batch(run: Run, blamed: Collection[str]) -> Iterator[Run]:
    """A recorded call without the ops that made its batch from a data set, and fed that batch."""
    closure, graph = run.closure, run.closure.graph
    affected = _downstream(node for node in closure.order if node.name in blamed)
    setup = _setup_nodes(graph).intersection(closure.order) - affected - closure.cut
    # A weight that was made there has a node of its own name, and is kept whole.
    setup = {node for node in setup if node.op != "identity"}
    if not setup:
        yield run
        return
    # What the program printed or kept as it set up is no part of the call.
    inputs = (tensor for tensor in run.context.feeds if tensor.node not in affected)
    made = (tensor for node in setup for tensor in node.outputs)
    dropped = {*inputs, *setup, *made} - {*leaves(run.fetches)}
    with ExitStack() as undo:
        undo.enter_context(replaced(graph, "targets", _without(graph.targets, dropped)))
        for node in closure.order:
            if not setup.isdisjoint(node.control_inputs):
                undo.enter_context(
                    replaced(node, "control_inputs", _without(node.control_inputs, setup))
                )
        targets = _without(closure.targets, dropped)
        feeds = {**run.context.feeds, **_batch(run, setup, targets)}
        needed = Closure(graph, targets, feeds).tensors
        feeds = {tensor: value for tensor, value in feeds.items() if tensor in needed}
        plan = Schedule(Closure(graph, targets, feeds))
        yield Run(replace(run.context, feeds=feeds), plan, run.fetches, run.root.journal.start)


def _batch(run: Run, setup: set[Node], targets: Sequence[Element]) -> dict[Tensor, Value]:
    """The setup's results to feed in its place: those cut from larger data, or indexed later."""

    def narrows(node: Node) -> bool:
        return any(_size(t) < max(map(_size, node.inputs), default=0) for t in node.outputs)

    def collect(frame: Frame, node: Node) -> None:
        values.update((tensor, frame.value(tensor)) for tensor in node.outputs if tensor in wanted)

    after, values = _downstream(filter(narrows, setup)), dict[Tensor, Value]()
    made = (tensor for node in setup for tensor in node.outputs)
    wanted = {
        tensor for tensor in made if tensor.node in after or any(map(picks, tensor.consumers))
    }
    wanted &= Closure(run.closure.graph, targets, run.closure.fed | wanted).tensors
    if wanted:
        with suppress(OpError):
            run.trial(muted=True).advance(collect)
    return values


def _without(items: Iterable[T], left_out: Container[object]) -> list[T]:
    return [item for item in items if item not in left_out]


def _data_sources(run: Run) -> dict[Tensor, Value]:
    """A call's inputs and large constants, but no weights: no variable or ONNX constant."""
    constants = {
        node.outputs[0]: node.compute()[0]
        for node in ([] if run.backend.saved_as == "onnx" else with_body_nodes(run.closure.order))
        if node.role is Role.CONSTANT and node.compute and _size(node.outputs[0]) > _LARGEST_SETTING
    }
    feeds = run.context.feeds.items()
    return constants | {t: value for t, value in feeds if t.node.role is not Role.VARIABLE}


def _keep_what_either_reads(
    runs: Sequence[Run],
    sources: Sequence[dict[Tensor, Value]],
    reads: Sequence[Reads],
) -> None:
    """Widen the masks, so that two sides that had the same table still have the same one."""
    masks = [each.masks for each in reads]
    for ours, theirs in ((0, 1), (1, 0)):
        partly_read = [tensor for tensor in sources[ours] if tensor in masks[ours]]
        for tensor, (other, value) in product(partly_read, sources[theirs].items()):
            mask = masks[ours].get(tensor)
            if mask is None or runs[theirs].backend.shape_of(value) != mask.shape:
                continue
            array = runs[ours].backend.to_numpy(sources[ours][tensor])
            is_same = not largest_difference(array, runs[theirs].backend.to_numpy(value))
            if is_same or tensor.name == other.name:
                masks[ours][tensor] = mask | masks[theirs].get(other, True)
                fillers = {tensor in reads[ours].needing_ones, other in reads[theirs].needing_ones}
                if masks[ours][tensor].all() or len(fillers) > 1:
                    del masks[ours][tensor]


def elements_read_so_far(run: Run) -> Reads:
    """What a call that is stopped part way reads of its inputs, and of the data that it made."""
    sources, setup = _data_sources(run), _setup_nodes(run.closure.graph)
    # A weight that was made there has a node of its own name, and is kept whole.
    weights = reach((node for node in setup if node.op == "identity"), needs)
    made = [tensor for node in setup - weights for tensor in node.outputs]
    with without_path_warnings():
        reads = elements_read(run, [*sources, *made])
    # A body has its own tensor for a table that it is handed.
    by_id = {id(sources[t]): reads.masks[t] for t in reads.masks.keys() & sources.keys()}
    handed = (item for frame in run.frames[1:] for item in frame.feeds.items())
    reads.masks.update((tensor, by_id[id(value)]) for tensor, value in handed if id(value) in by_id)
    return reads


def whole_table_notes(tensors: Iterable[Tensor], masks: Container[Tensor]) -> list[str]:
    """Tells the user of any data set among these tensors that has to be written whole."""

    def is_data_set(tensor: Tensor) -> bool:
        rows = (tensor.shape or (0,))[0]
        if not (isinstance(rows, int) and rows >= _FEWEST_EXAMPLES):
            return False
        later = _downstream([tensor.node])
        return any(_takes_a_batch(node) and node.inputs[0].node in later for node in later)

    data = (t for t in tensors if t.node.role is not Role.VARIABLE and t not in masks)
    if names := [f"{t.name} {shape_text(t.shape)}" for t in data if is_data_set(t)]:
        return [f"It has all of {abridged(names)}, since the call computes with the whole table."]
    return []


# Text


def redactor_for(
    runs: Sequence[Run], report: Report | None, named: Iterable[Node] = ()
) -> Redactor:
    """A redactor that keeps only the source lines of the model, the fault and `named` nodes."""
    blamed = {node.name for node in named} | (set() if report is None else _blamed(report))
    nodes = [node for run in runs for node in with_body_nodes(run.closure.order)]
    shown = {line for run in runs for line in _lines_shown(run, blamed)}
    names = [text for node in nodes for text in (node.name, node.op, node.module)]
    names += [tensor.name for node in nodes for tensor in node.outputs]
    return Redactor({line for node in nodes for line in node.trace}, shown, names)


def _lines_shown(run: Run, blamed: Collection[str]) -> Iterator[SourceLine]:
    """The lines of the model and of the fault. Those that only made an input are not among them."""
    graph, nodes = run.closure.graph, with_body_nodes(run.closure.order)
    affected = _downstream(node for node in nodes if node.name in blamed and node.role is Role.OP)
    if graph.is_recording:
        # Any tensor that an eager program has made is an input of the recording.
        starts = [node for node in nodes if node.role is Role.VARIABLE or node.module]
    else:
        starts = [node for node in nodes if node.role not in (Role.OP, Role.CONSTANT)]
    for node in affected | (_downstream(starts) - _setup_nodes(graph)):
        # What only hands a function's results back has the line that called the function.
        only_returns = node.op_kind in ("identity", "noop") and node.name not in blamed
        if node.role is Role.OP and not only_returns:
            yield from (each.source for each in (node, node.forward) if each and each.source)


def _redacted_messages(run: Run, redactor: Redactor) -> dict[Tensor, Value]:
    """Redacted values for the text constants that no result depends on, such as messages."""

    def only_quotes(node: Node) -> bool:
        is_stored = node.role is Role.EFFECT and all(
            tensor.node.role is Role.CONSTANT for tensor in node.inputs
        )
        return is_stored or traits_of(node).hands_over or not (node.outputs or node.updates)

    new = {}
    for node in with_body_nodes(run.closure.order):
        for tensor in node.outputs if node.role is Role.CONSTANT and node.compute else ():
            is_quoted = tensor.consumers and all(map(only_quotes, tensor.consumers))
            if is_quoted and tensor.dtype is not None and is_text(tensor.dtype):
                assert node.compute is not None
                texts = np.asarray(run.backend.to_numpy(node.compute()[0]), object).tolist()
                new[tensor] = run.backend.from_numpy(redactor.apply(texts), tensor)
    return new
