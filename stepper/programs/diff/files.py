"""Gives each of two programs its own version of a file that both write.

A program announces a write before it makes it. Once both have a version of one path, that of the
program whose turn it is lies at the path, and the other is kept in a temporary folder. They change
places by renaming, so a file that is open stays its program's.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, TypeAlias

from stepper.patches import Patch, around, patched
from stepper.programs.shared_state import ScratchFolder

#: What a program is about to do with a path. To `take` a file is to delete or rename it.
Use: TypeAlias = Literal["read", "write", "append", "take"]

REFERENCE, CANDIDATE = 0, 1


def _native_writer(module: str, name: str, path_of: Callable[..., Any]) -> Patch:
    """A patch for a function that opens its file in native code, of which Python hears nothing."""

    def write(reporter: FileUseReporter, writer: Any, /, *args: Any, **kwargs: Any) -> Any:
        reporter.announce(path_of(*args, **kwargs), "write", follows_link=True)
        return writer(*args, **kwargs)

    return Patch(module, name, around(write), "give each of diff's programs its own file")


PATCHES = [
    _native_writer("torch", "save", lambda obj=None, f=None, *args, **kwargs: f),
    _native_writer("torch.jit", "save", lambda m=None, f=None, *args, **kwargs: f),
    *(
        _native_writer(module, "save_file", lambda data=None, filename=None, *a, **k: filename)
        for module in (f"safetensors.{kind}" for kind in ("torch", "numpy", "flax", "tensorflow"))
    ),
    _native_writer(
        "h5py",
        "File.__init__",
        lambda self, name=None, mode="r", *args, **kwargs: name if mode == "w" else None,
    ),
]


class FileUseReporter:
    """In a program's process, tells `diff` of each use of a file, and waits until it is in place.

    So a thread that opens a file out of turn waits for its program's next turn.
    """

    def __init__(self, connection: Connection, began: float, ignored_folder: Path) -> None:
        self._connection = connection
        self._ignored = str(ignored_folder)
        self._pid = os.getpid()
        self._began = began
        self._unanswered = 0
        self._for_life = ExitStack()
        # A signal handler may save a file while another is being announced.
        self._lock = threading.RLock()

    def install(self) -> None:
        """Report for the rest of the process's life, but no read of a file older than `diff`."""
        sys.addaudithook(self._on_event)
        self._for_life.enter_context(patched(PATCHES, self))

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = args
            if flags & os.O_APPEND:
                self.announce(path, "append", follows_link=True)
            elif flags & (os.O_TRUNC | os.O_EXCL):
                self.announce(path, "write", follows_link=True)
            elif not self._is_unchanged(path):
                self.announce(path, "read", follows_link=True)
        # A name that is relative to an open folder, as in `rmtree`, cannot be resolved here.
        elif event == "os.remove" and args[1] == -1:
            self.announce(args[0], "take")
        elif event == "os.rename" and args[2:] == (-1, -1):
            self.announce(args[0], "take")
            self.announce(args[1], "write")
        elif event in ("os.link", "os.symlink") and args[-1] == -1:
            self.announce(args[1], "write")

    def _is_unchanged(self, path: Any) -> bool:
        with suppress(OSError, ValueError):
            return os.stat(path).st_ctime < self._began
        return False

    def announce(self, name: Any, use: Use, *, follows_link: bool = False) -> None:
        """Report a use of a path, and wait until this program's version lies there."""
        if os.getpid() != self._pid or not isinstance(name, str | bytes | os.PathLike):
            return
        # The connection is closed as the process ends, and a bad name is for the call to refuse.
        with suppress(EOFError, OSError, ValueError), self._lock:
            given = Path(os.fsdecode(name))
            path = Path(os.path.realpath(given if follows_link else given.parent))
            path = path if follows_link else path / given.name
            is_special = follows_link and path.exists() and not path.is_file()
            if is_special or "__pycache__" in path.parts or path.is_relative_to(self._ignored):
                return
            self._connection.send((path, use))
            self._unanswered += 1
            while self._unanswered:
                if self._connection.poll(0.1):
                    self._connection.recv_bytes()
                    self._unanswered -= 1


@dataclass
class _Written:
    """A path that a program has written."""

    #: The program whose version lies at the path.
    holder: int
    #: Where each program's version is kept out of turn. The other's starts as the user's own file.
    kept: tuple[Path, Path]
    #: The inode that the first writer left there.
    inode: int | None = None
    #: What each program has done with it.
    uses: tuple[set[Use], set[Use]] = field(default_factory=lambda: (set(), set()))
    #: How long the user's own file was.
    size: int = 0


class FileVersions:
    """In the process of `diff`, puts the right version of each file in place."""

    def __init__(self) -> None:
        #: The program whose turn it is.
        self.turn = REFERENCE
        self.began = time.time()
        self._written: dict[Path, _Written] = {}
        #: Those of which each program has its own version.
        self._split: dict[Path, _Written] = {}
        self._written_this_turn: set[Path] = set()
        self._scratch: dict[int, ScratchFolder] = {}

    def give_turn(self, side: int) -> None:
        """Put one program's versions in place."""
        if side == self.turn:
            return
        for path in self._written_this_turn:
            self._written[path].inode = _inode(path)
        self._written_this_turn.clear()
        self.turn = side
        for path, file in self._split.items():
            if not self._is_in_split_folder(path):
                _bring(path, file, side)

    def prepare(self, path: Path, use: Use) -> None:
        """Make ready for what the program whose turn it is has announced."""
        side, file = self.turn, self._written.get(path)
        if self._is_in_split_folder(path) or (file is None and use == "read"):
            return
        if file is None:
            file = self._written[path] = self._first_write(path)
        if file.holder != side:
            own = file.kept[side]
            if _inode(path) != file.inode:
                # This program has made it, in a way that was not announced.
                file.holder = side
            elif use == "read" and not os.path.lexists(own):
                # What only one has made, such as a download, serves both.
                return
            elif use == "take" and not os.path.lexists(own) and not path.is_dir():
                # It may have seen that the file exists.
                with suppress(FileNotFoundError):
                    shutil.copy2(path, own, follow_symlinks=False)
            _bring(path, file, side)
            self._split[path] = file
        file.uses[side].add(use)
        self._written_this_turn.add(path)

    def close(self) -> None:
        """Leave the files as if the reference had run first, and then the candidate."""
        for path, file in self._split.items():
            if not self._is_in_split_folder(path):
                _settle(path, file)
        for scratch in self._scratch.values():
            scratch.remove()

    def _first_write(self, path: Path) -> _Written:
        folder, number = self._scratch_beside(path), len(self._written)
        file = _Written(self.turn, (folder / f"{number}.reference", folder / f"{number}.candidate"))
        if path.is_file() and path.lstat().st_mtime < self.began:
            file.size = path.stat().st_size
            shutil.copy2(path, file.kept[1 - self.turn], follow_symlinks=False)
        return file

    def _scratch_beside(self, path: Path) -> Path:
        """A folder on the same disk, and out of the programs' way if there is such a place."""
        nearest = next(each for each in path.parents if each.exists())
        if (device := nearest.stat().st_dev) not in self._scratch:
            places = (Path(tempfile.gettempdir()), Path.cwd(), nearest)
            place = next(each for each in places if each.stat().st_dev == device)
            self._scratch[device] = ScratchFolder(place)
        return self._scratch[device].path

    def _is_in_split_folder(self, path: Path) -> bool:
        return not self._split.keys().isdisjoint(path.parents)


def _bring(path: Path, file: _Written, side: int) -> None:
    """Put one program's version at the path, which may be no file at all."""
    if file.holder == side:
        return
    outgoing, incoming = file.kept[file.holder], file.kept[side]
    if os.path.lexists(path):
        _keep(path, outgoing, is_replaced=incoming.is_file())
    if os.path.lexists(incoming):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(incoming, path)
    file.holder = side


def _keep(path: Path, kept: Path, *, is_replaced: bool) -> None:
    if is_replaced:
        # A link leaves no moment with no file, in which a data loader's worker might look for it.
        with suppress(OSError):
            os.link(path, kept, follow_symlinks=False)
            return
    shutil.move(path, kept)


def _settle(path: Path, file: _Written) -> None:
    changes = file.uses[CANDIDATE] - {"read"}
    _bring(path, file, REFERENCE if changes <= {"append"} else CANDIDATE)
    if changes == {"append"} and file.kept[CANDIDATE].is_file():
        with file.kept[CANDIDATE].open("rb") as added, path.open("ab") as log:
            added.seek(file.size)
            shutil.copyfileobj(added, log)


def _inode(path: Path) -> int | None:
    return path.lstat().st_ino if os.path.lexists(path) else None
