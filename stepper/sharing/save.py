"""Saves a call, both sides of a comparison, or a few nodes, to a folder."""

from __future__ import annotations

import platform
import shlex
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stepper.analysis.diff.calls import compare_calls
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report, Site
from stepper.closure import needs, reach
from stepper.engine.capabilities import WholeRun
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.errors import OpError, StepperError
from stepper.graph import Node, Role, Tensor, Value
from stepper.importers import FRAMEWORKS
from stepper.internal_errors import is_bug_in_kernel
from stepper.saving.folder import (
    ACTUAL,
    EXPECTED,
    INPUTS,
    MANIFEST,
    REFERENCE,
    REPORT,
    ROWS,
    VARIABLES,
    VERSION,
    Manifest,
    partial_note,
    save_values,
    write_json,
)
from stepper.saving.saver import Snapshot, TextFilter
from stepper.sharing.calls import (
    TrimmedCall,
    redactor_for,
    trimmed,
    values_from_zeroed_memory,
    without_path_warnings,
    zeroing_empty_memory,
)
from stepper.sharing.elements import Reads, ReadTracker
from stepper.sharing.load import saver_of
from stepper.sharing.text import Redactor
from stepper.sources import package_of
from stepper.text import abridged, printable
from stepper.values.archives import save_archive
from stepper.values.arrays import leaves
from stepper.values.checksums import file_digest
from stepper.values.dtypes import Array, is_text
from stepper.values.files import filling
from stepper.version import __version__

_SOURCES = (Role.PLACEHOLDER, Role.CONSTANT, Role.VARIABLE)


def save_call(run: Run, folder: Path) -> None:
    """Save a call with nothing left out, for another stepper process to open. Never share it.

    The call does not run at all, unless it has an op whose results must be stored.
    """
    ours = _without_injections(run)
    with filling(folder) as scratch, without_path_warnings():
        write_snapshot(
            _snapshot_of_call(TrimmedCall(ours, {}), lambda: check(ours), TextFilter()), scratch
        )


def save_and_tell(run: Run, folder: Path, report: Report, name: Path | None = None) -> str:
    """Save a call and its report for someone else to open, without any injections.

    Returns the message for the user, in which the folder is called `name` if that is given.
    """
    reference = report.against and report.against.reference
    runs = [_without_injections(each) for each in (run, reference) if each]
    redactor = redactor_for(runs, report)
    with filling(folder.expanduser()) as scratch, trimmed(runs, report, redactor) as calls:
        manifests = _write_calls(calls, report, redactor, scratch)
    verb = "check" if report.against is None else "diff"
    lines = [
        f"Saved the call. To see this again: stepper {verb} {shlex.quote(str(name or folder))}"
    ]
    if stored := [node for manifest in manifests for node in manifest.stored]:
        lines += [f"These cannot run elsewhere, so their results are stored: {abridged(stored)}."]
    if partial := [*dict.fromkeys(name for manifest in manifests for name in manifest.partial)]:
        lines += [partial_note(partial)]
    lines += dict.fromkeys(note for call in calls for note in call.notes)
    return printable("\n".join(lines))


def _write_calls(
    calls: Sequence[TrimmedCall], report: Report, redactor: Redactor, folder: Path
) -> list[Manifest]:
    """Write a call and its report. `diff` of two models has a second call, the reference's."""
    against, ours, theirs = report.against, calls[0].run, calls[1].run if calls[1:] else None

    def analyse() -> None:
        if against and theirs:
            with suppress(StepperError):
                compare_calls(theirs, ours, against.limits)
        else:
            check(ours)

    write_json(folder / REPORT, redactor.report(report).to_dict(), indent=1)
    snapshot, *others = (_snapshot_of_call(call, analyse, redactor) for call in calls)
    snapshot.results = _values_at(ours, report.site, {tensor.name for tensor in snapshot.masks})
    verdict_fields: dict[str, Any] = {"question": "check"}
    if against is not None:
        verdict_fields = {"question": "diff" if theirs else "whole_run", **against.limits._asdict()}
        save_values(folder / EXPECTED, _expected(calls, report))
    manifests = []
    for other in others:
        (folder / REFERENCE).mkdir()
        manifests.append(write_snapshot(other, folder / REFERENCE))
    return [write_snapshot(snapshot, folder, **verdict_fields), *manifests]


def write_snapshot(snapshot: Snapshot, folder: Path, **verdict_fields: Any) -> Manifest:
    """Fill a folder with a snapshot's graph and values and, last, their manifest."""
    backend, saver = snapshot.backend, saver_of(snapshot.backend.saved_as)
    stored = [node.name for node in saver.write(snapshot, folder)]
    # An ONNX model runs on its inputs as they are in the file.
    rows = {} if saver.HAS_WEIGHTS else _rows_read(snapshot)
    inputs = ((tensor.name, backend.to_numpy(value)) for tensor, value in snapshot.feeds.items())
    save_archive(folder / INPUTS, ((n, v[rows[n]] if n in rows else v) for n, v in inputs))
    save_values(folder / ROWS, rows)
    states = {
        snapshot.state_names[s]: backend.to_numpy(value) for s, value in snapshot.states.items()
    }
    arrays = {name: v for name, v in states.items() if isinstance(v, np.ndarray | np.generic)}
    save_values(folder / VARIABLES, arrays)
    save_values(folder / ACTUAL, snapshot.results)
    files = [p for p in sorted(folder.iterdir()) if p.is_file() and p.name != REPORT]
    digests = {file.name: file_digest(file) for file in files}
    partial = tuple(
        t.name for t in snapshot.masks if t in snapshot.feeds or t.node.role is Role.CONSTANT
    )
    manifest = Manifest(
        VERSION, backend.saved_as, _libraries(snapshot), digests, stored, partial, **verdict_fields
    )
    write_json(folder / MANIFEST, manifest, indent=1)
    return manifest


def _rows_read(snapshot: Snapshot) -> dict[str, Array]:
    """For each numeric input of which at most half the rows are needed, a flag for each row."""
    rows = {}
    for tensor, mask in snapshot.masks.items():
        if tensor in snapshot.feeds and tensor.dtype is not None and not is_text(tensor.dtype):
            array = snapshot.backend.to_numpy(snapshot.feeds[tensor])
            others = tuple(range(1, mask.ndim))
            # Those that are not read may have the NaN that the report is about.
            flags = mask.any(others) | (array != 0).any(others)
            if 2 * flags.sum() <= len(flags):
                rows[tensor.name] = flags
    return rows


def _without_injections(run: Run) -> Run:
    """A copy of a call that has no injection, and that does not print or write again."""
    return run.trial(overrides={}, muted=True)


def _snapshot_of_call(
    call: TrimmedCall, analyse: Callable[[], object], text_filter: TextFilter
) -> Snapshot:
    run = call.run
    closure, feeds = run.closure, run.context.feeds
    # A variable stays one although it is fed, since its updates apply to the stored value.
    nodes = [n for n in closure.order if n not in closure.cut or n.role in _SOURCES]
    unused = [t.node for t in closure.graph.inputs if t in feeds and t.node not in closure.position]
    inside = {*unused, *nodes}
    used = {t: value for t, value in feeds.items() if t in closure.tensors or t.node in inside}
    states = dict(run.root.journal.start)
    unread = [state for node in nodes for state in node.states if state not in states]
    states.update(zip(unread, run.backend.read(unread), strict=True))

    return Snapshot(
        run.backend,
        closure.graph,
        [*unused, *nodes],
        used,
        states,
        [fetch for fetch in leaves(run.fetches) if isinstance(fetch, Tensor)],
        closure.targets,
        run.context.effects,
        lambda: _values_at(run, None),
        analyse,
        text_filter=text_filter,
        masks=call.masks,
    )


def _values_at(run: Run, site: Site | None, left_out: Container[str] = ()) -> dict[str, Value]:
    """Run a call for its outputs and one node's inputs and outputs, by name, up to any error."""
    values, outputs, trial = {}, set(outputs_of(run)), run.trial()

    def note(frame: Frame, node: Node) -> None:
        is_site = Site(frame.path, node) == site
        for tensor in (*node.inputs, *node.outputs) if is_site else node.outputs:
            if tensor in outputs or (is_site and not _is_workspace(tensor)):
                values[tensor.name] = run.backend.to_numpy(frame.value(tensor))

    try:
        trial.advance(note)
    except OpError as error:
        frame = trial.frames[-1]
        for tensor in filter(frame.has_value, error.op.inputs):
            if not _is_workspace(tensor):
                values[tensor.name] = run.backend.to_numpy(frame.value(tensor))
    # A table is among the inputs or the constants already, where it may take less room.
    return {name: value for name, value in values.items() if name not in left_out}


def _is_workspace(tensor: Tensor) -> bool:
    """Whether a tensor is an op's scratch space for its gradient, and so partly uninitialized."""
    node = tensor.node
    is_extra = tensor.slot > 0 and node.forward is None
    return is_extra and all(user.forward is node for user in tensor.consumers)


def _expected(calls: Sequence[TrimmedCall], report: Report) -> Mapping[str, Value]:
    """The values for `expected.npz`: the reference's, or those of the framework's own run."""
    ours = calls[0].run
    for theirs, masks, _ in calls[1:]:
        name = (report.reference or {}).get("node", "")
        node = theirs.closure.graph.nodes.get(name)
        return _values_at(theirs, Site((), node) if node else None, {t.name for t in masks})
    with suppress(StepperError):
        whole = map(ours.backend.to_numpy, WholeRun.of(ours.backend).run_whole(ours.context.feeds))
        return {t.name: value for t, value in zip(ours.backend.graph.outputs, whole, strict=True)}
    return {}


def _libraries(snapshot: Snapshot) -> dict[str, str]:
    """The versions of Python and of the libraries that made the call."""
    own = (
        p for each in FRAMEWORKS if each.name == snapshot.backend.saved_as for p in each.packages
    )
    files = {line.file for node in snapshot.all_nodes for line in node.trace}
    names = ["numpy", *own, *sorted(map(package_of, files))]
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    found = {name: str(version) for name, version in versions.items() if version}
    return {"stepper": __version__, "python": platform.python_version(), **found}


# A few nodes, for the command `extract`


def nodes_between(frame: Frame, first: Node, last: Node) -> list[Node]:
    """Two nodes and all that lie on a path from the first to the last, in running order."""
    closure = frame.closure
    if last not in closure.position:
        raise StepperError(f"{first.name} and {last.name} are not in the same body.")
    after = reach([first], closure.successors.__getitem__)
    if last not in after:
        raise StepperError(f"{last.name} does not follow from {first.name}.")
    if first.role is not Role.OP:
        raise StepperError(f"{first.name} computes nothing, so there is nothing to extract.")
    return closure.sorted(reach([last], lambda node: after.intersection(needs(node))))


def inputs_of(nodes: list[Node]) -> list[Tensor]:
    """The tensors that these nodes take from nodes that are not among them."""
    inside = set(nodes)
    return [*dict.fromkeys(t for node in nodes for t in node.inputs if t.node not in inside)]


def extract(run: Run, frame: Frame, nodes: list[Node], folder: Path) -> list[Path]:
    """Save some nodes with their current inputs, which must be computed already.

    Returns the paths of the inputs' file and the graph's.
    """
    saver = saver_of(run.backend.saved_as)
    tensors = dict.fromkeys(t for node in nodes for t in (*node.inputs, *node.outputs))
    values = {tensor: frame.value(tensor) for tensor in tensors if frame.has_value(tensor)}
    values |= values_from_zeroed_memory(run, values)
    fed = [
        tensor
        for tensor in inputs_of(nodes)
        if not saver.HAS_WEIGHTS or tensor.node.role is not Role.CONSTANT or tensor in frame.given
    ]
    reads = _elements_read(frame, nodes, fed, values)
    values |= {t: reads.trim(run.backend, t, values[t]) for t in reads.masks}
    snapshot = _snapshot_of_nodes(frame, nodes, fed, values)
    snapshot.masks, snapshot.text_filter = reads.masks, redactor_for([run], None, nodes)
    with filling(folder) as scratch, zeroing_empty_memory(run):
        write_snapshot(snapshot, scratch)
    return [folder / INPUTS, folder / saver.GRAPH_FILE]


def _elements_read(
    frame: Frame, nodes: list[Node], fed: list[Tensor], values: Mapping[Tensor, Value]
) -> Reads:
    """What the nodes read of the `fed` tensors."""
    tracker = ReadTracker(frame.context.backend)
    for tensor in fed:
        if tensor.node.role is not Role.VARIABLE:
            tracker.follow(tensor, values[tensor])
    for node in nodes:
        if node in frame.done and not any(tensor in frame.given for tensor in node.outputs):
            results = [values[tensor] for tensor in node.outputs]
            tracker.note(node, _arguments(frame, node, values), results, True)
        else:
            tracker.note_not_run(node, [*map(values.get, node.inputs)])
    tracker.read_whole(map(values.get, nodes[-1].outputs))
    return tracker.reads()


def _arguments(frame: Frame, node: Node, values: Mapping[Tensor, Value]) -> list[Value]:
    return [*(values[t] for t in node.inputs), *frame.arguments(node)[len(node.inputs) :]]


def _snapshot_of_nodes(
    frame: Frame, nodes: list[Node], fed: list[Tensor], values: Mapping[Tensor, Value]
) -> Snapshot:
    backend, last = frame.context.backend, nodes[-1]
    # What follows a node that fails cannot run.
    ready = [node for node in nodes if all(map(frame.has_value, node.inputs))]
    states = {state: frame.state(state) for node in nodes for state in node.states}
    for node in reversed(ready):
        states.update(zip(node.states, frame.arguments(node)[len(node.inputs) :], strict=False))

    def replay() -> None:
        for node in ready:
            if node.compute is not None and node.role is Role.OP:
                arguments = _arguments(frame, node, values)
                try:
                    node.compute(*arguments)
                except Exception as error:
                    if is_bug_in_kernel(error):
                        raise

    feeds = {tensor: values[tensor] for tensor in fed}
    results = {t.name: backend.to_numpy(values[t]) for t in last.outputs if t in values}
    graph, effects = frame.closure.graph, frame.context.effects
    return Snapshot(
        backend, graph, nodes, feeds, states, last.outputs, nodes, effects, replay, results=results
    )
