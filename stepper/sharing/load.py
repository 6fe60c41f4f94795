"""Opens a saved call, which anyone may have written."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, cast, get_type_hints
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from stepper.analysis.report import Report
from stepper.analysis.training.history import is_sound
from stepper.build import saved as native
from stepper.engine.backend import Backend
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import StepperError, UnimplementedError
from stepper.graph import Value
from stepper.importers import FRAMEWORKS, open_model
from stepper.saving.folder import (
    EXPECTED,
    INPUTS,
    MANIFEST,
    REFERENCE,
    REPORT,
    ROWS,
    VARIABLES,
    VERSION,
    DamagedError,
    Folder,
    Manifest,
    Versioned,
    partial_note,
)
from stepper.saving.saver import Saver, StartValues
from stepper.text import abridged, one_line

#: All that `extract` wrote for an ONNX model before there was a manifest.
_FIRST_EXTRACT = {INPUTS, "model.onnx"}


@dataclass
class SavedCall:
    """A folder that is open."""

    backend: Backend
    manifest: Manifest
    report: Report | None


def saver_of(framework: str) -> Saver:
    """What writes and reads the graphs of this kind."""
    if framework == "native":
        return native
    for each in FRAMEWORKS:
        if each.name == framework:
            return cast(Saver, each.module("saved"))
    raise StepperError(f"This stepper has no saved calls of the kind {framework!r:.40}.")


def is_saved_call(path: Path) -> bool:
    """Whether this is a folder that `save` or `extract` wrote, or what is left of one."""
    folder = Folder(path.expanduser())
    is_a_model = any(folder.has(each.marker) for each in FRAMEWORKS if each.marker)
    return folder.has(MANIFEST) or (folder.has(INPUTS) and not is_a_model)


def reference_side(path: Path) -> Path:
    """What a path stands for as the reference of `diff`. A saved comparison has one of its own."""
    if not is_saved_call(path):
        return path
    with _explained(path):
        if _manifest(folder := Folder(path.expanduser())).question != "diff":
            return path
        if not is_saved_call(inner := folder.inside(REFERENCE)):
            raise DamagedError(f"{REFERENCE} is missing")
    return inner


def open_backend(path: Path, tell: Callable[[str], None], **options: Any) -> Backend:
    """A model file or a saved call. `tell` is given what the user should know of the latter."""
    if not is_saved_call(path):
        return open_model(path, **options)
    return open_call(path, tell, **options).backend


def open_call(path: Path, tell: Callable[[str], None], **options: Any) -> SavedCall:
    """Open a folder, running none of its code. The options are those of `st.load`."""
    folder = Folder(path.expanduser())
    with _explained(path):
        listing = _manifest(folder)
        folder.verify(listing.files)
        whole = folder.arrays(EXPECTED) if listing.question == "whole_run" else {}
        start = StartValues(_inputs(folder), folder.arrays(VARIABLES), whole)
        read = saver_of(listing.framework).read
        for option in options.keys() - inspect.signature(read).parameters.keys():
            raise StepperError(f"the option {option} does not apply to this kind of call")
        backend, notes = read(folder, start, **options)
        Session(backend).start()
        report = _report(folder) if folder.has(REPORT) else None
    if report is not None and listing.question == "check":
        CHECKED[backend] = report
    if listing.stored and not options.get("custom_ops"):
        notes = [*notes, f"These nodes give their stored results: {abridged(listing.stored)}."]
    if listing.partial:
        notes = [*notes, partial_note(listing.partial)]
    for note in notes:
        tell(one_line(f"{path}: {note}"))
    return SavedCall(backend, listing, report)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn whatever a folder's contents can raise into one line."""
    try:
        yield
    except OSError as error:
        raise StepperError(f"Cannot open {path}: {error.strerror or error}.") from error
    except Exception as error:
        reason = one_line(f"{str(error).strip().partition(chr(10))[0].rstrip('.'):.300}")
        if isinstance(error, StepperError):
            raise StepperError(f"Cannot open {path}: {reason}.") from error
        if isinstance(error, LookupError):
            reason = f"it names something that it does not hold ({reason})"
        raise StepperError(f"{path} is damaged: {reason or type(error).__name__}.") from error


def _manifest(folder: Folder) -> Manifest:
    if {path.name for path in folder.path.glob("[!.]*")} - {"weights"} == _FIRST_EXTRACT:
        return Manifest(VERSION, "onnx", {}, {}, [])
    if [path.name for path in folder.path.glob("[!.]*")] == [INPUTS]:
        raise StepperError(f"it holds no graph. Give {INPUTS} to a model with --feeds")
    if (version := folder.json(MANIFEST, Versioned).version) > VERSION:
        raise StepperError(
            f"it is of version {version}, and this stepper reads up to version {VERSION}. "
            "Upgrade stepper"
        )
    return folder.json(MANIFEST, Manifest)


def _inputs(folder: Folder) -> dict[str, Value]:
    inputs = folder.arrays(INPUTS)
    for name, is_saved in folder.arrays(ROWS).items():
        rows = inputs[name]
        inputs[name] = np.zeros((len(is_saved), *rows.shape[1:]), rows.dtype)
        inputs[name][is_saved] = rows
    return inputs


def _report(folder: Folder) -> Report:
    data, types = folder.json(REPORT, dict[str, Any]), get_type_hints(Report)
    names = [field.name for field in fields(Report) if field.repr and field.name in data]
    try:
        report = Report(**{name: msgspec.convert(data[name], types[name]) for name in names})
        if report.history is not None and not is_sound(report.history):
            raise ValueError
        str(report)
    except (ValueError, TypeError, LookupError) as error:
        raise DamagedError(f"{REPORT} is not a report") from error
    return report


#: The report of `check` that each open call was saved with.
CHECKED: WeakKeyDictionary[Backend, Report] = WeakKeyDictionary()


def is_as_saved(run: Run) -> bool:
    """Whether a run has its backend's own feeds and fetches, and no injection."""
    feeds, own, graph = run.context.feeds, run.backend.example_feeds, run.backend.graph
    return (
        all(own.get(tensor) is value for tensor, value in feeds.items())
        and not any(run.context.overrides.values())
        and {*run.closure.targets} == {*graph.outputs, *graph.targets}
    )


def with_saved_check(run: Run, fresh: Report) -> Report:
    """What `check` has found of a run, in the light of what it found when that was saved."""
    saved = CHECKED.get(run.backend)
    return merge_with_saved(fresh, saved) if saved is not None and is_as_saved(run) else fresh


def merge_with_saved(fresh: Report, saved: Report) -> Report:
    """The verdict of a replay, with all that only the program's own run could tell.

    A fault that was seen and does not show here is not gone, so that is never clean.
    """
    if saved.run and saved.differing_inputs and fresh.kind == saved.kind == "mismatch":
        # Only the programs' own runs could tell where their data began to differ.
        return replace(saved, site=fresh.site if fresh.node == saved.node else None)
    if (fresh.kind, fresh.node) == (saved.kind, saved.node):
        lacking = (f.name for f in fields(Report) if getattr(fresh, f.name) in (None, [], {}))
        return replace(fresh, **{name: getattr(saved, name) for name in lacking})
    if saved.kind == "cannot_tell" and saved.made_up:
        return replace(saved, site=fresh.site if fresh.node == saved.node else None)
    if saved.stepped or (saved.real_results and saved.node is None):
        # It showed only in the program's own run, so no replay could give it.
        return replace(saved) if fresh.ok else replace(fresh, when_saved=saved.summary)
    if isinstance(fresh.error, UnimplementedError):
        fresh = Report.cannot_tell(f"the node {fresh.node} fails: {fresh.cause}")
    elif fresh.ok and saved.status == 1:
        fresh = Report.cannot_tell(
            "the fault does not show in this replay. It may depend on the device, on the versions "
            "of the libraries, or on an op that is not deterministic."
        )
    return replace(fresh, when_saved=saved.summary, made_up=saved.made_up)
