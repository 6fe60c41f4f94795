"""Writes files and folders atomically, and never over a file that stepper has read as an input."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stepper.errors import StepperError
from stepper.interrupts import despite_interrupts

#: The files that this process has opened as inputs, each with what it is to the user.
_inputs: dict[Path, str] = {}


def protect(path: Path, what: str) -> None:
    """Refuse from now on to write over a file. `what` says what it is, such as "the model"."""
    _inputs[Path(os.path.realpath(path.expanduser()))] = what


def _check_replaceable(path: Path) -> None:
    if not path.is_file():
        raise StepperError(f"Cannot write {path}: it is not a regular file.")
    for opened, what in list(_inputs.items()):
        if opened.exists() and opened.samefile(path):
            raise StepperError(f"Cannot write {path}: it is {what}. Name another file.")
    # A rename asks only for the folder's permission.
    if not os.access(path, os.W_OK):
        raise StepperError(f"Cannot write {path}: it is read-only.")


@contextmanager
def _scratch_folder(parent: Path, target: Path) -> Iterator[Path]:
    """A private folder on the same disk as `target`, so that a rename can finish the work."""
    try:
        with tempfile.TemporaryDirectory(dir=parent, prefix=".stepper-") as folder:
            yield Path(folder)
    except OSError as error:
        raise StepperError(f"Cannot write {target}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file to write. After the block it replaces `path`, and keeps its permissions."""
    path = path.expanduser()
    if os.path.exists(path):
        _check_replaceable(path)
    real = Path(os.path.realpath(path))
    with _scratch_folder(real.parent, path) as scratch:
        with (part := scratch / real.name).open("wb") as file:
            yield file
        if real.exists():
            _copy_permissions(real, part)
        os.replace(part, real)


def check_writable(path: Path) -> None:
    """Raise now any error that `replacing` would raise later, before long work is done."""
    if os.path.exists(path):
        _check_replaceable(path)
    with _scratch_folder(Path(os.path.realpath(path)).parent, path):
        pass


def _copy_permissions(old: Path, new: Path) -> None:
    if sys.platform != "win32":
        # Only root may give a file away, but a member of its group may keep that.
        with suppress(OSError):
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
    shutil.copymode(old, new)


def check_fillable(folder: Path) -> None:
    """Raise an error unless a folder is empty, or does not exist and can be made."""
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise StepperError(f"{folder} already exists. Name a new or empty folder.")
    with _scratch_folder(_nearest(folder), folder):
        pass


def _nearest(folder: Path) -> Path:
    return next(each for each in (folder, *folder.absolute().parents) if each.exists())


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A scratch folder to write in. After the block, its files move to a new or empty `folder`."""
    check_fillable(folder)
    with _scratch_folder(_nearest(folder), folder) as scratch:
        (whole := scratch / "whole").mkdir()
        yield whole
        if folder.exists() and any(each.name != scratch.name for each in folder.iterdir()):
            raise StepperError(f"{folder} already exists. Name a new or empty folder.")

        def move() -> None:
            if not folder.exists():
                folder.parent.mkdir(parents=True, exist_ok=True)
                whole.rename(folder)
            # One that is there may be someone's current folder, so it stays.
            for file in sorted(whole.glob("*")):
                file.rename(folder / file.name)

        despite_interrupts(move)
