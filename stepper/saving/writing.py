"""Writes a call to a folder, whole or not at all."""

from __future__ import annotations

import platform
import shlex
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stepper.analysis.diff.calls import compare_calls
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report, Site
from stepper.engine.frame import Frame
from stepper.engine.parts import Part
from stepper.engine.run import Run
from stepper.errors import OpError, RecordedPathWarning, StepperError
from stepper.graph import Node, Role, Tensor, Value
from stepper.importers import FRAMEWORKS
from stepper.saving import manifest
from stepper.sources import package_of
from stepper.text import abridged, printable
from stepper.values.archives import save_archive
from stepper.values.arrays import is_opaque, leaves
from stepper.values.files import filling
from stepper.values.folders import digest_of, write_json
from stepper.version import __version__

_SOURCES = (Role.PLACEHOLDER, Role.CONSTANT, Role.VARIABLE)


def save_call(run: Run, folder: Path, report: Report | None = None) -> list[str]:
    """Save a call as it began, without injections, in a new or empty folder.

    With no `report`, the call does not run at all unless it has an op that cannot travel.
    Returns the names of such ops' nodes, whose results are stored.
    """
    against = None if report is None else report.against
    ours = as_it_began(run)
    theirs = as_it_began(against.reference) if against and against.reference else None

    def analyse() -> None:
        if against and theirs:
            with suppress(StepperError):
                compare_calls(theirs, ours, against.limits)
        else:
            check(ours)

    with filling(folder.expanduser()) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", RecordedPathWarning)
        part, stored, more = _whole(ours, analyse), [], dict[str, Any]()
        if report is not None:
            write_json(scratch / manifest.REPORT, report.to_dict(), indent=1)
            part.results, more["question"] = _values_at(ours, report.site), "check"
        if report is not None and against is not None:
            more = {"question": "diff" if theirs else "whole_run", **against.limits._asdict()}
            _save_values(scratch / manifest.EXPECTED, _expected(ours, theirs, report))
        if theirs is not None:
            (scratch / manifest.REFERENCE).mkdir()
            stored = write_part(_whole(theirs, analyse), scratch / manifest.REFERENCE)
        return write_part(part, scratch, **more) + stored


def save_and_tell(run: Run, folder: Path, report: Report, name: Path | None = None) -> str:
    """Save a call with its report, and return what to tell the user, who knows it by `name`."""
    stored = save_call(run, folder, report)
    verb = "check" if report.against is None else "diff"
    lines = [
        f"Saved the call. To see this again: stepper {verb} {shlex.quote(str(name or folder))}"
    ]
    if stored:
        lines += [f"These cannot run elsewhere, so their results are stored: {abridged(stored)}."]
    return printable("\n".join(lines))


def write_part(part: Part, folder: Path, **more: Any) -> list[str]:
    """Fill a folder with a part and, last, its manifest. Returns the stored nodes' names."""
    backend = part.backend
    stored = [node.name for node in manifest.saver_of(backend.saved_as).write(part, folder)]
    inputs = ((tensor.name, backend.to_numpy(value)) for tensor, value in part.feeds.items())
    save_archive(folder / manifest.INPUTS, inputs)
    states = {part.state_names[s]: backend.to_numpy(value) for s, value in part.states.items()}
    arrays = {name: v for name, v in states.items() if isinstance(v, np.ndarray | np.generic)}
    _save_values(folder / manifest.VARIABLES, arrays)
    _save_values(folder / manifest.ACTUAL, part.results)
    files = [p for p in sorted(folder.iterdir()) if p.is_file() and p.name != manifest.REPORT]
    digests = {file.name: digest_of(file) for file in files}
    listing = manifest.Manifest(
        manifest.VERSION, backend.saved_as, _libraries(part), digests, stored, **more
    )
    write_json(folder / manifest.MANIFEST, listing, indent=1)
    return stored


def _save_values(path: Path, values: Mapping[str, Value]) -> None:
    if plain := [(name, value) for name, value in values.items() if not is_opaque(value)]:
        save_archive(path, plain)


def as_it_began(run: Run) -> Run:
    """A copy of a call that has no injection, and repeats no effect."""
    return run.trial(overrides={}, muted=True)


def _whole(run: Run, analyse: Callable[[], None]) -> Part:
    closure, feeds = run.closure, run.context.feeds
    # A variable stays one although it is fed, since its updates apply to the stored value.
    nodes = [n for n in closure.order if n not in closure.cut or n.role in _SOURCES]
    unused = [t.node for t in closure.graph.inputs if t in feeds and t.node not in closure.position]
    inside = {*unused, *nodes}
    used = {t: value for t, value in feeds.items() if t in closure.tensors or t.node in inside}
    states = dict(run.root.journal.start)
    unread = [state for node in nodes for state in node.states if state not in states]
    states.update(zip(unread, run.backend.read(unread), strict=True))

    return Part(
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
    )


def _values_at(run: Run, site: Site | None) -> dict[str, Value]:
    """A call's outputs and what one node took and gave, as far as the call gets."""
    values, outputs, trial = {}, set(outputs_of(run)), run.trial()

    def note(frame: Frame, node: Node) -> None:
        is_site = Site(frame.path, node) == site
        for tensor in (*node.inputs, *node.outputs) if is_site else node.outputs:
            if is_site or tensor in outputs:
                values[tensor.name] = run.backend.to_numpy(frame.value(tensor))

    try:
        trial.advance(note)
    except OpError as error:
        frame = trial.frames[-1]
        for tensor in filter(frame.has_value, error.op.inputs):
            values[tensor.name] = run.backend.to_numpy(frame.value(tensor))
    return values


def _expected(ours: Run, theirs: Run | None, report: Report) -> Mapping[str, Value]:
    if theirs is not None:
        name = (report.reference or {}).get("node", "")
        node = theirs.closure.graph.nodes.get(name)
        return _values_at(theirs, Site((), node) if node else None)
    with suppress(StepperError):
        whole = map(ours.backend.to_numpy, ours.backend.run_whole(ours.context.feeds))
        return {t.name: value for t, value in zip(ours.backend.graph.outputs, whole, strict=True)}
    return {}


def _libraries(part: Part) -> dict[str, str]:
    own = (p for each in FRAMEWORKS if each.name == part.backend.saved_as for p in each.packages)
    files = {line.file for node in part.all_nodes for line in node.trace}
    names = ["numpy", *own, *sorted(map(package_of, files))]
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    found = {name: str(version) for name, version in versions.items() if version}
    return {"stepper": __version__, "python": platform.python_version(), **found}
