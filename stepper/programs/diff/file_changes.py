"""Has each of `diff`'s programs report a change of a file before it makes the change."""

from __future__ import annotations

import glob
import os
import re
import shlex
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias, cast

from stepper.patches import Patch, around, patched

#: To `write` or `append` changes a file in place. To `replace` is to rename or delete what has
#: that name, with all that it holds, or to give the name to something else.
Change: TypeAlias = Literal["write", "append", "create", "replace"]


def _native(module: str, name: str, change: Change, paths_of: Callable[..., Any]) -> Patch:
    """A patch for a function that changes files in native code, of which Python hears nothing."""

    def call(reporter: FileChangeReporter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for path in paths_of(*args, **kwargs):
            reporter.report(path, change)
        return function(*args, **kwargs)

    return Patch(module, name, around(call), "give each of diff's programs its own files")


_GFILE = "tensorflow.python.lib.io._pywrap_file_io"

PATCHES = [
    _native("torch", "save", "write", lambda obj=None, f=None, *a, **k: [f]),
    _native("torch.jit", "save", "write", lambda m=None, f=None, *a, **k: [f]),
    *(
        _native(module, "save_file", "write", lambda data=None, filename=None, *a, **k: [filename])
        for module in (f"safetensors.{kind}" for kind in ("torch", "numpy", "flax", "tensorflow"))
    ),
    _native(
        "h5py",
        "File.__init__",
        "write",
        lambda self, name=None, mode="r", *a, **k: [] if mode == "r" else [name],
    ),
    _native(_GFILE, "CreateDir", "create", lambda path, *a: [path]),
    _native(_GFILE, "RecursivelyCreateDir", "create", lambda path, *a: [path]),
    _native(_GFILE, "DeleteFile", "replace", lambda path, *a: [path]),
    _native(_GFILE, "DeleteRecursively", "replace", lambda path, *a: [path]),
    _native(_GFILE, "RenameFile", "replace", lambda source, target, *a: [source, target]),
]


@contextmanager
def next_report(reports: socket.socket) -> Iterator[tuple[Path, Change]]:
    """In the process of `diff`, receive a report. Its sender waits until the `with` block ends."""
    message, (waiting,), _, _ = socket.recv_fds(reports, 1 << 16, 1)
    change, _, path = os.fsdecode(message).partition(" ")
    try:
        yield Path(path), cast(Change, change)
    finally:
        with suppress(BrokenPipeError):
            os.write(waiting, b".")
        os.close(waiting)


def _taken_by(command: str, folder: str) -> Iterator[Path]:
    """The paths that `rm` and `mv` take in a shell command, since a shell reports nothing."""
    calls = r"(?:^|[;&|(\n])\s*(?:\S*/)?(rm|mv)\s(.*?)(?=[;&|\n]|\d*[<>]|$)"
    for program, arguments in re.findall(calls, command):
        paths: list[Path] = []
        for word in shlex.split(os.path.expandvars(arguments), comments=True):
            pattern = os.path.join(folder, os.path.expanduser(word))
            paths += map(Path, glob.glob(pattern) or [pattern]) if word else ()
        if program == "mv" and paths and os.path.isdir(paths[-1]):
            target = paths.pop()
            paths += [target / path.name for path in paths]
        yield from paths


class FileChangeReporter:
    """Tells `diff` of each change, and waits until the other program is safe from it.

    Each report is one datagram, with a pipe for the answer. So threads, signal handlers and forks
    may all report at once.
    """

    def __init__(self, reports: socket.socket, own_folders: list[Path]) -> None:
        self._reports = reports
        # A download or a compiled kernel in the user's cache serves both programs.
        shared = [*own_folders, *map(Path, ("/dev", "/proc", "/sys", "~/.cache"))]
        folders = (Path(os.path.expanduser(each)).resolve() for each in shared)
        self._shared = [each for each in folders if not Path.cwd().is_relative_to(each)]
        self._for_life = ExitStack()

    def install(self) -> None:
        """Report for the rest of the process's life."""
        sys.addaudithook(self._on_event)
        self._for_life.enter_context(patched(PATCHES, self))

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        # Names that are relative to an open folder are left out. `rmtree` reports the whole tree.
        match event, args:
            case "open", (path, _, flags) if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
                self.report(path, "append" if flags & os.O_APPEND else "write")
            case "os.truncate", (path, _):
                self.report(path, "write")
            case ("os.mkdir", (path, _, -1)) | ("os.symlink", (_, path, -1)):
                self.report(path, "create")
            case "os.link", (_, path, _, -1):
                self.report(path, "create")
            case ("os.remove", (path, -1)) | ("shutil.rmtree", (path, None)):
                self.report(path, "replace")
            case "os.rmdir", (path, -1):
                # `os.removedirs` tries each parent, however much it holds.
                with suppress(OSError):
                    if not os.listdir(path):
                        self.report(path, "replace")
            case "os.rename", (source, target, -1, -1):
                self.report(source, "replace")
                self.report(target, "replace")
            case "os.system", (command,):
                self._on_command(os.fsdecode(command))
            case "subprocess.Popen", (_, [*arguments], folder, _):
                words = [*map(os.fsdecode, arguments)]
                is_shell = len(words) > 2 and words[0].endswith("sh") and words[1] == "-c"
                command = words[2] if is_shell else shlex.join(words)
                self._on_command(command, os.fsdecode(folder or ""))

    def _on_command(self, command: str, folder: str = "") -> None:
        # An unclosed quote is for the shell to refuse.
        with suppress(ValueError):
            for path in _taken_by(command, folder):
                self.report(path, "replace")

    def report(self, name: Any, change: Change) -> None:
        """Report a change that this program is about to make."""
        if not isinstance(name, str | bytes | os.PathLike):
            return
        # `diff` may have been killed, and a bad name is for the call itself to refuse.
        with suppress(OSError, ValueError), ExitStack() as stack:
            path = Path(os.fsdecode(name))
            if change in ("write", "append"):
                path = Path(os.path.realpath(path))
                if path.exists() and not path.is_file():
                    return
            else:
                path = Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))
            if "__pycache__" in path.parts or any(map(path.is_relative_to, self._shared)):
                return
            reader, writer = os.pipe()
            stack.callback(os.close, reader)
            try:
                socket.send_fds(self._reports, [os.fsencode(f"{change} {path}")], [writer])
            finally:
                os.close(writer)
            os.read(reader, 1)
