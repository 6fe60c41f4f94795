"""Takes a command line's files to a worker that has no disk in common with this process."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from stepper.cli.data_sets.models import Models
from stepper.cli.feeds import names_a_file


class Parcel(NamedTuple):
    """A file or a folder, with the files beside it that it needs."""

    name: str
    #: By their paths from the folder that holds it.
    contents: dict[str, bytes]

    @classmethod
    def of(cls, path: Path, beside: Iterable[str] = ()) -> Parcel:
        """Read them all."""
        path = path.expanduser().absolute()
        own = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        names = [*(file.relative_to(path.parent).as_posix() for file in own), *beside]
        return cls(path.name, {name: (path.parent / name).read_bytes() for name in names})

    def unpack(self, folder: Path) -> Path:
        """Write it in a new folder inside this one, and return its path there."""
        home = Path(tempfile.mkdtemp(dir=folder))
        for name, data in self.contents.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_bytes(data)
        return home / self.name


class PackedOptions:
    """A command line's options, with every file that they name but the folder of feeds."""

    def __init__(self, models: Models) -> None:
        self._options = options = models.options
        self._models = {
            name: Parcel.of(path, sess.backend.weight_files())
            for (name, path), sess in zip(models.paths.items(), models.sessions, strict=True)
        }
        self._feeds = [_split_off_file(feed) for feed in options.feed]
        self._libraries = [_file_or_text(library) for library in options.custom_ops or ()]

    def unpack(self, folder: Path) -> Namespace:
        """The options, with their files now in this folder."""

        def text(part: str | Parcel) -> str:
            return part if isinstance(part, str) else str(part.unpack(folder))

        changed = {name: parcel.unpack(folder) for name, parcel in self._models.items()}
        options = Namespace(**vars(self._options) | changed)
        options.feed = [start + text(rest) for start, rest in self._feeds]
        options.custom_ops = [*map(text, self._libraries)]
        return options


def _file_or_text(text: str) -> str | Parcel:
    return Parcel.of(Path(text.strip())) if names_a_file(text.strip()) else text


def _split_off_file(feed: str) -> tuple[str, str | Parcel]:
    """`NAME=` and its file, if it has one. Either may hold an equals sign itself."""
    for at in (at + 1 for at, character in enumerate(feed) if character == "="):
        if isinstance(rest := _file_or_text(feed[at:]), Parcel):
            return feed[:at], rest
    return "", feed
