"""Writes a call to a folder, whole or not at all."""

from __future__ import annotations

import platform
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepper.analysis.diff.calls import compare_calls
from stepper.analysis.diff.signatures import outputs_of
from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report, Site
from stepper.analysis.tolerance import Limits
from stepper.engine.backend import Backend
from stepper.engine.frame import Frame
from stepper.engine.parts import Part
from stepper.engine.run import Run
from stepper.errors import OpError, RecordedPathWarning, StepperError
from stepper.graph import Node, Role, Value
from stepper.importers import FRAMEWORKS
from stepper.saving import manifest
from stepper.sources import package_of
from stepper.values.archives import save_archive
from stepper.values.files import filling
from stepper.values.folders import digest_of, write_json
from stepper.version import __version__


@dataclass
class Compared:
    """What `diff` set a call beside: another call, or else its own whole run."""

    reference: Run | None
    limits: Limits


def check_savable(backend: Backend) -> None:
    """Refuse a kind of graph that cannot be saved."""
    if not backend.saved_as:
        raise StepperError("This kind of graph cannot be saved. `dump` saves its values.")


def save_call(
    run: Run, folder: Path, report: Report | None = None, compared: Compared | None = None
) -> list[str]:
    """Save a call as it began, without injections, in a new or empty folder.

    A `report` is that of `check` or, with `compared`, of `diff`. With none, the call does not
    run at all unless it has an op that cannot travel. Returns the names of such ops' nodes.
    """
    ours = _as_it_began(run)
    theirs = _as_it_began(compared.reference) if compared and compared.reference else None

    def rehearse() -> None:
        if compared and theirs:
            with suppress(StepperError):
                compare_calls(theirs, ours, compared.limits)
        else:
            check(ours)

    with filling(folder.expanduser()) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", RecordedPathWarning)
        stored, more = [], dict[str, Any]()
        if report is not None:
            write_json(scratch / manifest.REPORT, report.to_dict(), indent=1)
            save_archive(scratch / manifest.ACTUAL, _values_at(ours, report.site).items())
            more["question"] = "check"
        if compared is not None:
            more = {"question": "diff" if theirs else "whole_run", **compared.limits._asdict()}
            save_archive(scratch / manifest.EXPECTED, _expected(ours, theirs, report).items())
        if theirs is not None:
            (scratch / manifest.REFERENCE).mkdir()
            stored = write_part(_whole(theirs, rehearse), scratch / manifest.REFERENCE)
        return write_part(_whole(ours, rehearse), scratch, **more) + stored


def write_part(part: Part, folder: Path, **more: Any) -> list[str]:
    """Fill a folder with a part and, last, its manifest. Returns the stored nodes' names."""
    backend = part.backend
    check_savable(backend)
    stored = [node.name for node in manifest.saver_of(backend.saved_as).write(part, folder)]
    inputs = ((tensor.name, backend.to_numpy(value)) for tensor, value in part.feeds.items())
    save_archive(folder / manifest.INPUTS, inputs)
    if part.states:
        states = ((part.state_names[s], backend.to_numpy(v)) for s, v in part.states.items())
        save_archive(folder / manifest.VARIABLES, states)
    files = [p for p in sorted(folder.iterdir()) if p.is_file() and p.name != manifest.REPORT]
    digests = {file.name: digest_of(file) for file in files}
    listing = manifest.Manifest(
        manifest.VERSION, backend.saved_as, _libraries(part), digests, stored, **more
    )
    write_json(folder / manifest.MANIFEST, listing, indent=1)
    return stored


def _as_it_began(run: Run) -> Run:
    check_savable(run.backend)
    return run.trial(overrides={}, muted=True)


def _whole(run: Run, rehearse: Callable[[], None]) -> Part:
    closure, feeds = run.closure, run.context.feeds
    # A variable stays one although it is fed, since its updates apply to the stored value.
    nodes = [n for n in closure.order if n not in closure.cut or n.role is not Role.OP]
    unused = [t.node for t in closure.graph.inputs if t in feeds and t.node not in closure.position]
    inside = {*unused, *nodes}
    used = {t: value for t, value in feeds.items() if t in closure.tensors or t.node in inside}
    states = dict(run.root.journal.start)
    unread = [state for node in nodes for state in node.states if state not in states]
    states.update(zip(unread, run.backend.read(unread), strict=True))

    def replay_and_rehearse() -> None:
        with suppress(OpError):
            run.trial().advance()
        rehearse()

    return Part(
        run.backend,
        closure.graph,
        [*unused, *nodes],
        used,
        states,
        outputs_of(run),
        closure.targets,
        replay_and_rehearse,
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


def _expected(ours: Run, theirs: Run | None, report: Report | None) -> Mapping[str, Value]:
    if theirs is not None:
        name = report and report.reference and report.reference["node"]
        node = theirs.closure.graph.nodes.get(name or "")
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
