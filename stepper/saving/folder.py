"""A saved call's folder: its files' names, the manifest `call.json`, and safe reading."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.text import abridged
from stepper.values.archives import Archive, save_archive
from stepper.values.arrays import is_opaque
from stepper.values.checksums import file_digest
from stepper.values.files import protect

T = TypeVar("T")

VERSION = 2

MANIFEST, REPORT = "call.json", "report.json"
INPUTS, VARIABLES = "inputs.npz", "variables.npz"
#: For an input of which `inputs.npz` has only some rows, a flag for each row of the whole.
ROWS = "rows.npz"
GRAPH = "graph.json"
#: The values that a graph holds: its constants, and the results of ops that cannot run elsewhere.
STORED = "stored.npz"
ACTUAL, EXPECTED = "actual.npz", "expected.npz"
#: The folder, within that of a comparison, that is the other side's saved call.
REFERENCE = "reference"

Limit = Annotated[float, Meta(ge=0)] | None


class Versioned(Struct):
    """A manifest's version, which is read first, since a newer one may have other fields."""

    version: Annotated[int, Meta(ge=1)]


class Manifest(Versioned, omit_defaults=True, forbid_unknown_fields=True):
    """`call.json`, which says what a saved call is and lists its files."""

    framework: str
    libraries: dict[str, str]
    #: The SHA-256 of each file, but for this one and the report.
    files: dict[str, str]
    #: The nodes that give stored results, since their ops cannot run from a folder.
    stored: list[str]
    #: The inputs and constants that have zeros, or ones, wherever the call does not read them.
    partial: tuple[str, ...] = ()
    #: The command that made the report, if there is one. `whole_run` is `diff` of one model.
    question: Literal["check", "diff", "whole_run"] | None = None
    rtol: Limit = None
    atol: Limit = None


def partial_note(names: Sequence[str]) -> str:
    """Tells the user that these inputs were saved without their unread elements."""
    tensors = abridged([*names])
    return f"It has only the elements of {tensors} that the call reads. The rest are 0 or 1."


class Record(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """An object in a saved call's JSON."""


class DamagedError(ValueError):
    """A folder is not as stepper writes one. The message follows "FOLDER is damaged:"."""


def write_json(path: Path, data: Any, indent: int | None = None) -> None:
    """Write plain values and structs. With no `indent`, there is no line end for git to convert."""
    path.write_text(json.dumps(msgspec.to_builtins(data), indent=indent, allow_nan=False))


def save_values(path: Path, values: Mapping[str, Value]) -> None:
    """Write an archive of those values that numpy can hold, or no file if there are none."""
    if plain := [(name, value) for name, value in values.items() if not is_opaque(value)]:
        save_archive(path, plain)


class Folder:
    """Reads a saved call's files, which anyone may have written, and nothing outside them."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, name: str) -> bool:
        """Whether the folder has a file, a folder or a link of this name."""
        return (self.path / name).is_symlink() or (self.path / name).exists()

    def inside(self, name: str) -> Path:
        """The path of an entry. A name or a link that leads out of the folder is refused."""
        path = self.path / name
        if path.resolve().parent != self.path.resolve():
            raise StepperError(f"{name} leads outside the folder")
        return path

    def file(self, name: str) -> Path:
        """The path of a regular file in the folder, which from now on no command may overwrite."""
        if not (path := self.inside(name)).is_file():
            raise DamagedError(f"{name} is missing")
        protect(path, "a part of the saved call that is open")
        return path

    def verify(self, digests: Mapping[str, str]) -> None:
        """Raise `DamagedError` unless each file has the SHA-256 that it was saved with."""
        for name, digest in digests.items():
            if file_digest(self.file(name)) != digest:
                raise DamagedError(f"{name} is cut off, or has changed since it was saved")

    def json(self, name: str, kind: type[T]) -> T:
        """Read a JSON file, and check all of it against a type."""
        data = self.file(name).read_bytes()
        try:
            return msgspec.convert(json.loads(data), kind, str_keys=True)
        except msgspec.ValidationError as error:
            raise DamagedError(f"in {name}, {error}") from error
        except (ValueError, RecursionError) as error:
            raise DamagedError(f"{name} is cut off, or is not JSON") from error

    def arrays(self, name: str) -> dict[str, Value]:
        """An archive's values by name. A missing file is an empty archive."""
        if not self.has(name):
            return {}
        path = self.file(name)
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size:
                raise DamagedError(f"{name} is compressed, which no saved archive is")
        return dict(Archive(path))
