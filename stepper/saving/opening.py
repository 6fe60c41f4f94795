"""Opens a saved call, which anyone may have written."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast, get_type_hints

import msgspec
import numpy as np

from stepper.analysis.report import Report
from stepper.analysis.training.history import is_sound
from stepper.build import saved as native
from stepper.engine.backend import Backend
from stepper.engine.parts import Saver, Start
from stepper.engine.session import Session
from stepper.errors import StepperError
from stepper.graph import Value
from stepper.importers import FRAMEWORKS, open_model
from stepper.saving.manifest import (
    EXPECTED,
    INPUTS,
    MANIFEST,
    REFERENCE,
    REPORT,
    ROWS,
    VARIABLES,
    VERSION,
    Manifest,
    Versioned,
    partial_note,
)
from stepper.saving.verdicts import CHECKED
from stepper.text import abridged, one_line
from stepper.values.folders import DamagedError, Folder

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
        start = Start(_inputs(folder), folder.arrays(VARIABLES), whole)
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
