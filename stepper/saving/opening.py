"""Opens a saved call, which anyone may have written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from stepper.analysis.report import Report
from stepper.engine.backend import Backend
from stepper.engine.parts import Start
from stepper.engine.session import Session
from stepper.errors import StepperError
from stepper.saving import manifest
from stepper.saving.manifest import Manifest
from stepper.text import abridged, one_line
from stepper.values.folders import DamagedError, Folder


@dataclass
class SavedCall:
    """A folder that is open."""

    path: Path
    backend: Backend
    manifest: Manifest
    report: Report | None
    #: How the call differs here from where it was saved, in a sentence each.
    notes: list[str]

    def reference(self) -> SavedCall | None:
        """The other side, if it is a comparison that was saved."""
        if self.manifest.question != "diff":
            return None
        with _explained(self.path):
            path = Folder(self.path).inside(manifest.REFERENCE)
            if not is_saved_call(path):
                raise DamagedError(f"{manifest.REFERENCE} is missing")
        return open_call(path)


def is_saved_call(path: Path) -> bool:
    """Whether this is a folder that `save` or `extract` wrote, or what is left of one."""
    return path.is_dir() and any(map(Folder(path).has, (manifest.MANIFEST, manifest.INPUTS)))


def open_call(path: Path, **options: Any) -> SavedCall:
    """Open a folder, running none of its code. The options are those of `st.load`."""
    folder = Folder(path)
    with _explained(path):
        listing = _manifest(folder)
        folder.verify(listing.files)
        start = Start(folder.arrays(manifest.INPUTS), folder.arrays(manifest.VARIABLES))
        for option in options:
            raise StepperError(f"the option {option} does not apply to this kind of call")
        backend, notes = manifest.saver_of(listing.framework).read(folder, start)
        Session(backend).start()
        report = _report(folder) if folder.has(manifest.REPORT) else None
    notes = [*notes]
    if listing.stored:
        notes += [
            "These nodes give the results that they had when it was saved, as their ops cannot "
            f"travel: {one_line(abridged(listing.stored))}."
        ]
    return SavedCall(path, backend, listing, report, notes)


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
    if (version := folder.json(manifest.MANIFEST, manifest.Versioned).version) > manifest.VERSION:
        raise StepperError(
            f"it is of version {version}, and this stepper reads up to version {manifest.VERSION}. "
            "Upgrade stepper"
        )
    return folder.json(manifest.MANIFEST, Manifest)


def _report(folder: Folder) -> Report:
    data, types = folder.json(manifest.REPORT, dict[str, Any]), get_type_hints(Report)
    names = [field.name for field in fields(Report) if field.repr and field.name in data]
    try:
        report = Report(**{name: msgspec.convert(data[name], types[name]) for name in names})
        str(report)
    except (ValueError, TypeError, LookupError) as error:
        raise DamagedError(f"{manifest.REPORT} is not a report") from error
    return report
