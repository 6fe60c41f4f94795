"""Opens a saved call, which anyone may have written, and compares its verdict with a replay's."""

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
#: The report of `check` that each open call was saved with.
CHECKED: WeakKeyDictionary[Backend, Report] = WeakKeyDictionary()


@dataclass
class SavedCall:
    """A saved call that has been opened, with the report that it was saved with, if any."""

    backend: Backend
    manifest: Manifest
    report: Report | None


def saver_of(framework: str) -> Saver:
    """The module that writes and reads a framework's graphs."""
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
    """What to open if a path is `diff`'s reference: for a saved `diff`, its inner folder."""
    if not is_saved_call(path):
        return path
    with _errors_in_one_line(path):
        if _manifest(folder := Folder(path.expanduser())).question != "diff":
            return path
        if not is_saved_call(inner := folder.inside(REFERENCE)):
            raise DamagedError(f"{REFERENCE} is missing")
    return inner


def open_backend(path: Path, tell: Callable[[str], None], **options: Any) -> Backend:
    """Open a model file or a saved call. `tell` gets any notes on a saved call, for the user."""
    if not is_saved_call(path):
        return open_model(path, **options)
    return open_call(path, tell, **options).backend


def open_call(path: Path, tell: Callable[[str], None], **options: Any) -> SavedCall:
    """Open a folder, running none of its code. The options are those of `st.load`."""
    folder = Folder(path.expanduser())
    with _errors_in_one_line(path):
        manifest = _manifest(folder)
        folder.verify(manifest.files)
        whole = folder.arrays(EXPECTED) if manifest.question == "whole_run" else {}
        start = StartValues(_inputs(folder), folder.arrays(VARIABLES), whole)
        read = saver_of(manifest.framework).read
        for option in options.keys() - inspect.signature(read).parameters.keys():
            raise StepperError(f"the option {option} does not apply to this kind of call")
        backend, notes = read(folder, start, **options)
        Session(backend).start()
        report = _report(folder) if folder.has(REPORT) else None
    if report is not None and manifest.question == "check":
        CHECKED[backend] = report
    if manifest.stored and not options.get("custom_ops"):
        notes = [*notes, f"These nodes give their stored results: {abridged(manifest.stored)}."]
    if manifest.partial:
        notes = [*notes, partial_note(manifest.partial)]
    for note in notes:
        tell(one_line(f"{path}: {note}"))
    return SavedCall(backend, manifest, report)


@contextmanager
def _errors_in_one_line(path: Path) -> Iterator[None]:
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
    """The inputs by name, with zeros for any rows that were not saved."""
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


# The verdict of a replay, and the one that was saved


def _is_as_saved(run: Run) -> bool:
    """Whether a run has its backend's own feeds and fetches, and no injection."""
    feeds, own, graph = run.context.feeds, run.backend.example_feeds, run.backend.graph
    return (
        all(own.get(tensor) is value for tensor, value in feeds.items())
        and not any(run.context.overrides.values())
        and {*run.closure.targets} == {*graph.outputs, *graph.targets}
    )


def with_saved_check(run: Run, fresh: Report) -> Report:
    """The report of `check` on a run, merged with the saved one if it replays a folder."""
    saved = CHECKED.get(run.backend)
    return merge_with_saved(fresh, saved) if saved is not None and _is_as_saved(run) else fresh


def merge_with_saved(fresh: Report, saved: Report) -> Report:
    """A replay's report, plus the facts that only the original program's run could give.

    If the saved fault does not show in the replay, the verdict is "cannot tell", never "clean".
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
