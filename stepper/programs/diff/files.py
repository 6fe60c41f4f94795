"""Lets each of two programs see the files and folders that it would see if it ran alone.

Before a program first changes a path, what lies there is cloned for the other program, with hard
links. From then on each has its own version of the path, and of all below it. At each turn the
program that waits is paused, and the versions change places by renaming, so open files stay valid.

So the user's folders always hold all that one program alone would have left there by now. The
temporary folder holds only the other's versions, and nothing of the user's depends on it.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeAlias

import psutil  # type: ignore[import-untyped]

from stepper.errors import StepperError
from stepper.programs.diff.file_changes import Change
from stepper.programs.diff.signals import deferred
from stepper.programs.shared_state import ScratchFolder

REFERENCE, CANDIDATE = 0, 1

# A folder with this many changed entries gets versions as a whole, so that a turn stays quick.
_MANY_ENTRIES = 50


class _FileStamp(NamedTuple):
    """Enough of a file's status to tell whether it has changed."""

    inode: int
    size: int
    modified: int


#: What lies at a path: a file, a folder's entries by name, or nothing.
_Snapshot: TypeAlias = "_FileStamp | dict[str, _Snapshot] | None"


class _Versions(NamedTuple):
    """The reference's and the candidate's version of one path."""

    #: Where each is kept while its program waits.
    kept: tuple[Path, Path]
    #: What each was before either program changed it.
    original: tuple[_Snapshot, _Snapshot]


class _Swap(NamedTuple):
    """What lies at `path` goes to `outgoing`, and what lies at `incoming` takes its place."""

    path: Path
    incoming: Path
    outgoing: Path


class FileVersions:
    """In the process of `diff`, keeps the files of the program whose turn it is in place."""

    def __init__(self) -> None:
        #: The program whose turn it is.
        self.turn = REFERENCE
        self._began = time.time()
        self._names_at_start = {*Path.cwd().glob("*")}
        #: None of these paths lies within another.
        self._versions: dict[Path, _Versions] = {}
        #: The inodes that the versions have in common until one is written.
        self._linked: set[int] = set()
        self._appended: set[Path] = set()
        self._rewritten: set[Path] = set()
        #: The paths that had been changed, with no report, by the time they were cloned.
        self._cloned_late: set[Path] = set()
        self._changed_entries: Counter[Path] = Counter()
        self._scratch: list[ScratchFolder] = []
        self._numbers = count()
        self._groups = _ProcessGroups()

    def give_turn(self, side: int, group: int) -> None:
        """Let only one program's process group run, with its versions in place."""
        with deferred():
            if side != self.turn:
                self._groups.pause()
                self._put_in_place(side)
            self._groups.resume(group)

    def forget(self, group: int) -> None:
        """Note that a program's processes have ended."""
        self._groups.forget(group)

    def prepare(self, path: Path, change: Change) -> None:
        """Keep the other program from seeing a change that is about to be made."""
        if change == "create" and os.path.lexists(path):
            return
        if change != "create":
            (self._appended if change == "append" else self._rewritten).add(path)
        with _naming(path), deferred():
            if not self._has_versions(path):
                self._split(self._root_for(path))
            if change in ("write", "append"):
                self._unlink_from_clone(path)

    def shared_path_in(self, message: str) -> str | None:
        """A path in an error message that has changed with no report, and so for both programs."""
        quoted = [text for _, text in re.findall(r"""(?<!\w)(['"])(.+?)\1""", message)]
        for word in quoted + re.findall(r"""[^\s'"`:;,<>()\[\]]+""", message):
            with suppress(OSError, ValueError):
                path = Path(os.path.realpath(word))
                if self._is_shared(path):
                    return str(word)
        return None

    def close(self) -> None:
        """Leave the candidate's files, and those changes that only the reference has made."""
        with ExitStack() as stack:
            stack.enter_context(deferred())
            stack.callback(self._groups.close)
            for scratch in self._scratch:
                stack.callback(scratch.remove)
            self._put_in_place(CANDIDATE)
            taken = self._merge()
        # Two names for one file would let a later run overwrite its own backup.
        for file in _files_in(taken):
            self._unlink_from_clone(file)

    def _put_in_place(self, side: int) -> None:
        if side != self.turn:
            versions = self._versions.items()
            _swap([_Swap(path, each.kept[side], each.kept[1 - side]) for path, each in versions])
            self.turn = side

    def _has_versions(self, path: Path) -> bool:
        return any(each in self._versions for each in (path, *path.parents))

    def _is_shared(self, path: Path) -> bool:
        if self._has_versions(path):
            return not self._cloned_late.isdisjoint((path, *path.parents))
        if not os.path.lexists(path):
            return any(
                each in self._names_at_start and not os.path.lexists(each)
                for each in (path, *path.parents)
            )
        holds_versions = any(path in each.parents for each in self._versions)
        return path.lstat().st_mtime >= self._began and not holds_versions

    # Cloning

    def _root_for(self, path: Path) -> Path:
        """The path itself, or the folder around it that had better get the versions."""
        while not os.path.lexists(path.parent):
            path = path.parent
        self._changed_entries[path.parent] += 1
        is_crowded = self._changed_entries[path.parent] == _MANY_ENTRIES
        is_free = is_crowded and self._can_move(path.parent) and _is_writable(path.parent.parent)
        return path.parent if is_free else path

    def _can_move(self, path: Path) -> bool:
        """False for a mount point, and for a folder around one that `diff` or a program is in."""
        in_use = [Path.cwd(), Path(tempfile.gettempdir()).resolve(), *self._groups.paused_in()]
        in_use += [scratch.path.resolve() for scratch in self._scratch]
        return not (os.path.ismount(path) or any(each.is_relative_to(path) for each in in_use))

    def _split(self, path: Path) -> None:
        """Give each program a version of a path that has none."""
        if _is_folder(path) and not self._can_move(path):
            scratch = {each.path for each in self._scratch}
            for entry in {*path.iterdir()} - self._versions.keys() - scratch:
                self._split(entry)
        elif _is_writable(path.parent):
            if os.path.lexists(path) and self._is_shared(path):
                self._cloned_late.add(path)
            folder, number = self._scratch_for(path), next(self._numbers)
            kept = folder / f"{number}.reference", folder / f"{number}.candidate"
            within: list[tuple[Path, Path]] = []
            original = self._clone(path, kept[1 - self.turn], within)
            for inner, clone in within:
                _move(self._versions.pop(inner).kept[1 - self.turn], clone)
            self._versions[path] = _Versions(kept, original)

    def _clone(
        self, path: Path, clone: Path, within: list[tuple[Path, Path]]
    ) -> tuple[_Snapshot, _Snapshot]:
        """Clone a tree, and return `_Versions.original` for it.

        Paths in it that have versions already are added to `within`, with their place in the clone.
        """
        if path in self._versions:
            within.append((path, clone))
            return self._versions[path].original
        if _is_folder(path):
            clone.mkdir()
            names = {*os.listdir(path), *(p.name for p in self._versions if p.parent == path)}
            pairs = {name: self._clone(path / name, clone / name, within) for name in names}
            shutil.copystat(path, clone)
            theirs, ours = (
                {name: pair[side] for name, pair in pairs.items() if pair[side] is not None}
                for side in (REFERENCE, CANDIDATE)
            )
            return theirs, ours
        if os.path.lexists(path):
            # What has just been written with no report is likely to be written so again.
            if (status := path.lstat()).st_mtime < self._began or not path.is_file():
                with suppress(OSError):
                    os.link(path, clone, follow_symlinks=False)
                    self._linked.add(status.st_ino)
            if not os.path.lexists(clone):
                shutil.copy2(path, clone, follow_symlinks=False)
        own, other = _snapshot(path), _snapshot(clone)
        return (own, other) if self.turn == REFERENCE else (other, own)

    def _unlink_from_clone(self, path: Path) -> None:
        """Replace a file by a copy, if the other program's version is a hard link to it."""
        if not os.path.isfile(path):
            return
        if (status := path.lstat()).st_nlink > 1 and status.st_ino in self._linked:
            with ExitStack() as undo:
                copy = _beside(path, "copy")
                undo.callback(copy.unlink, missing_ok=True)
                shutil.copy2(path, copy, follow_symlinks=False)
                copy.replace(path)

    def _scratch_for(self, path: Path) -> Path:
        """A folder that a path can be renamed into, out of the programs' way if there is one."""
        for scratch in self._scratch:
            if _can_rename(scratch.path, path.parent):
                return scratch.path
        places = (Path(tempfile.gettempdir()), Path.cwd().parent, Path.cwd(), path.parent)
        place = next(p for p in places if _is_writable(p) and _can_rename(p, path.parent))
        self._scratch.append(ScratchFolder(place))
        return self._scratch[-1].path

    # The end

    def _merge(self) -> list[Path]:
        """With the candidate's versions in place, take the reference's changes. Returns where."""
        taken: dict[Path, Path] = {}
        dropped: dict[Path, Path] = {}

        def choose(path: Path, kept: Path, original: Iterable[_Snapshot]) -> None:
            their_original, our_original = original
            theirs, ours = _snapshot(kept), _snapshot(path)
            if theirs in (their_original, ours):
                return
            if isinstance(theirs, dict) and isinstance(ours, dict):
                folders = [each if isinstance(each, dict) else {} for each in original]
                for name in theirs | ours:
                    choose(path / name, kept / name, [each.get(name) for each in folders])
            elif ours is None or ours == our_original:
                taken[path] = kept
            elif self._is_log(path) and kept.is_file() and path.is_file():
                with path.open("rb") as added, kept.open("ab") as log:
                    added.seek(our_original.size if isinstance(our_original, _FileStamp) else 0)
                    shutil.copyfileobj(added, log)
                taken[path] = kept
            else:
                dropped[path] = kept

        for path, versions in self._versions.items():
            with _naming(path):
                choose(path, versions.kept[REFERENCE], versions.original)
        # The reference may have moved a file of the user's to a name that the candidate wrote.
        replaced = [*_files_in(path for path in taken if not self._is_log(path))]
        for path, kept in dropped.items():
            if any(_starts_with(file, old) for file in _files_in([kept]) for old in replaced):
                taken[_beside(path, "reference")] = kept
        _swap([_Swap(path, kept, _beside(kept, "replaced")) for path, kept in taken.items()])
        return [*taken]

    def _is_log(self, path: Path) -> bool:
        """Whether the programs have done nothing to a path but append to it."""
        return path in self._appended and self._rewritten.isdisjoint((path, *path.parents))


def _swap(swaps: list[_Swap]) -> None:
    """Make all the swaps, or none.

    Nothing leaves its folder until all that comes in has arrived. So if this process is killed,
    the worst that becomes of a file is a longer name.
    """
    with ExitStack() as undo:

        def move(source: Path, target: Path) -> None:
            if _move(source, target):
                undo.callback(_move, target, source)

        leaving = []
        for path, incoming, outgoing in swaps:
            with _naming(path):
                if os.path.lexists(path):
                    leaving.append((aside := _beside(path, "stepper"), outgoing))
                    move(path, aside)
                move(incoming, path)
        for aside, outgoing in leaving:
            with _naming(aside):
                move(aside, outgoing)
        undo.pop_all()


def _move(source: Path, target: Path) -> bool:
    """Rename a file or a folder, if there is one."""
    if exists := os.path.lexists(source):
        # A command may have removed the folder.
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    return exists


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"Cannot give each program its own version of {path}: {error.strerror or error}."
        raise StepperError(reason) from error


def _beside(path: Path, suffix: str) -> Path:
    """A name that is free, such as `model.pt.reference` or else `model.pt.reference2`."""
    names = (path.with_name(f"{path.name[:200]}.{suffix}{n if n > 1 else ''}") for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _can_rename(folder: Path, other: Path) -> bool:
    """Whether two folders are on one mount. Linux checks that before it looks for the file."""
    try:
        os.rename(_beside(folder / "none", "stepper"), _beside(other / "none", "stepper"))
    except OSError as error:
        if error.errno == errno.EXDEV:
            return False
    return folder.stat().st_dev == other.stat().st_dev


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not path.is_symlink()


def _is_writable(folder: Path) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _snapshot(path: Path) -> _Snapshot:
    if _is_folder(path):
        return {entry.name: _snapshot(entry) for entry in path.iterdir()}
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return _FileStamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _files_in(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if _is_folder(path):
            yield from _files_in([*path.iterdir()])
        elif path.is_file() and not path.is_symlink():
            yield path


def _starts_with(file: Path, other: Path) -> bool:
    """Whether a file holds all of another, which is not empty, and perhaps more after that."""
    if not 0 < other.stat().st_size <= file.stat().st_size:
        return False
    with file.open("rb") as whole, other.open("rb") as part:
        return all(whole.read(len(chunk)) == chunk for chunk in iter(part.read1, b""))


# When its input ends, this kills the process groups of the last line.
_WATCHDOG = (
    'trap "" HUP INT TERM USR1 USR2; exec 3<&0; '
    "(while read line <&3; do last=$line; done; for g in $last; do kill -s KILL -- -$g; done) &"
)


class _ProcessGroups:
    """Pauses the program that waits, since its threads and workers would see the other's files.

    If `diff` is killed, a shell in the background kills that program, for the same reason.
    """

    def __init__(self) -> None:
        self._running: int | None = None
        self._paused: set[int] = set()
        reader, writer = os.pipe()
        self._watchdog = open(writer, "w", buffering=1)  # noqa: SIM115
        subprocess.run(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=reader,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(reader)

    def pause(self) -> None:
        group, self._running = self._running, None
        if group is not None:
            self._note_paused(self._paused | {group})
            with suppress(ProcessLookupError, PermissionError, psutil.Error):
                os.killpg(group, signal.SIGSTOP)
                while psutil.Process(group).status() == psutil.STATUS_RUNNING:
                    time.sleep(0.0001)

    def resume(self, group: int) -> None:
        self._running = group
        if group in self._paused:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGCONT)
            self._note_paused(self._paused - {group})

    def paused_in(self) -> Iterator[Path]:
        """The current folder of the program that waits."""
        for group in self._paused:
            with suppress(psutil.Error):
                yield Path(psutil.Process(group).cwd())

    def forget(self, group: int) -> None:
        self._running = None if self._running == group else self._running
        self._note_paused(self._paused - {group})

    def close(self) -> None:
        self._watchdog.close()

    def _note_paused(self, groups: set[int]) -> None:
        self._paused = groups
        print(*groups, file=self._watchdog)
