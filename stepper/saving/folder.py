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
    """All that is read of a manifest before it is known to be one that this stepper can read."""

    version: Annotated[int, Meta(ge=1)]


class Manifest(Versioned, omit_defaults=True, forbid_unknown_fields=True):
    framework: str
    libraries: dict[str, str]
    #: The SHA-256 of each file, but for this one and the report.
    files: dict[str, str]
    #: The nodes that give the results that they had, since their ops cannot travel.
    stored: list[str]
    #: The inputs and constants that have zeros wherever the call does not read them.
    partial: tuple[str, ...] = ()
    #: What the report answers, if there is one. `whole_run` is `diff` of one model.
    question: Literal["check", "diff", "whole_run"] | None = None
    rtol: Limit = None
    atol: Limit = None


def partial_note(names: Sequence[str]) -> str:
    """What to tell whoever saves or opens a call that has such inputs."""
    return f"It has only the elements of {abridged([*names])} that the call reads. The rest are 0."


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
    """A folder that someone else may have written."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, name: str) -> bool:
        """Whether there is anything of this name."""
        return (self.path / name).is_symlink() or (self.path / name).exists()

    def inside(self, name: str) -> Path:
        """The path of this name, which no link may lead out of the folder."""
        path = self.path / name
        if path.resolve().parent != self.path.resolve():
            raise StepperError(f"{name} leads outside the folder")
        return path

    def file(self, name: str) -> Path:
        """The path of a regular file in the folder, which no command may now write over."""
        if not (path := self.inside(name)).is_file():
            raise DamagedError(f"{name} is missing")
        protect(path, "a part of the saved call that is open")
        return path

    def verify(self, digests: Mapping[str, str]) -> None:
        """Refuse files that are not those that were saved."""
        for name, digest in digests.items():
            if file_digest(self.file(name)) != digest:
                raise DamagedError(f"{name} is cut off, or has changed since it was saved")

    def json(self, name: str, kind: type[T]) -> T:
        """A JSON file, which must be of this type throughout."""
        data = self.file(name).read_bytes()
        try:
            return msgspec.convert(json.loads(data), kind, str_keys=True)
        except msgspec.ValidationError as error:
            raise DamagedError(f"in {name}, {error}") from error
        except (ValueError, RecursionError) as error:
            raise DamagedError(f"{name} is cut off, or is not JSON") from error

    def arrays(self, name: str) -> dict[str, Value]:
        """An archive's values. One that would have been empty is not written."""
        if not self.has(name):
            return {}
        path = self.file(name)
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size:
                raise DamagedError(f"{name} is compressed, which no saved archive is")
        return dict(Archive(path))
