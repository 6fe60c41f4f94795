"""The processes that a program starts: having stepper load in them, finding and ending them."""

from __future__ import annotations

import inspect
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]

from stepper.patches import Patch, around, patched
from stepper.programs.shared_state import SharedState

_STARTUP = str(Path(__file__).with_name("startup"))
_PYTHON = r"\bpython[\d.]*(?:\.exe)?\b"
# The options, and the shell's words, by which a Python does not run startup/sitecustomize.py.
_UNWATCHABLE = re.compile(
    rf"{_PYTHON}[\"']?(?: +-[WX] *\S+| +-[^\Wcm]+)* +-[^\WcmWX]*[EIS]"
    rf"|(?:\bPYTHONPATH=(?!\S*\$\{{?PYTHONPATH)|\benv +-i\b).*{_PYTHON}"
)
# multiprocessing's own servers, which leave by themselves once the program has.
_SERVER = re.compile(r"from multiprocessing\.(resource_tracker|forkserver) import main")


def _before_command(shared: SharedState, command: Any) -> None:
    # The program may have set its own PYTHONPATH since.
    os.environ.update(_variables(shared, os.environ))
    words = [command] if isinstance(command, str | bytes | os.PathLike) else command
    if _UNWATCHABLE.search(text := " ".join(map(os.fsdecode, words))):
        shared.note_unseen(
            f"`{text:.200}` starts a Python that ignores PYTHONPATH, so it was not watched. "
            "Check its script separately."
        )


def _popen(shared: SharedState, popen: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(popen).bind(*args, **kwargs)
    if isinstance(call.arguments["args"], Iterator):
        call.arguments["args"] = list(call.arguments["args"])
    _before_command(shared, call.arguments["args"])
    if (given := call.arguments.get("env")) is not None:
        own = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        call.arguments["env"] = own | _variables(shared, own)
    popen(*call.args, **call.kwargs)


def _system(shared: SharedState, system: Callable[[Any], int], command: Any) -> int:
    _before_command(shared, command)
    return system(command)


def _start(shared: SharedState, start: Callable[[BaseProcess], None], process: BaseProcess) -> None:
    # A spawned process gets this one's options.
    options = ["-E"] * sys.flags.ignore_environment + ["-S"] * sys.flags.no_site
    is_fork = type(process).__name__ == "ForkProcess"
    _before_command(shared, [] if is_fork else [sys.executable, *options])
    start(process)


PATCHES = [
    Patch(subprocess.Popen, "__init__", around(_popen), "watch the Pythons that it starts"),
    Patch(os, "system", around(_system), "watch the Pythons that it starts"),
    Patch(BaseProcess, "start", around(_start), "watch a spawned worker"),
]


@contextmanager
def watching_children(shared: SharedState) -> Iterator[None]:
    """Have stepper watch each Python that this process starts, or note that it cannot."""
    with patched(PATCHES, shared), ExitStack() as undo:
        for name, value in _variables(shared, os.environ).items():
            undo.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        yield


def _variables(shared: SharedState, environment: Mapping[str, str]) -> dict[str, str]:
    given = environment.get("PYTHONPATH")
    others = [folder for folder in given.split(os.pathsep) if folder != _STARTUP] if given else []
    return {
        "STEPPER_STATE": str(shared.folder),
        "PYTHONPATH": os.pathsep.join([_STARTUP, *others]),
    }


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class Descendants:
    """The processes that this one starts from now on, and those that they start."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._earlier = set(psutil.Process().children(recursive=True))
        self._known: set[psutil.Process] = set()

    def living(self) -> list[psutil.Process]:
        """Those that still run. A Python, or one seen before, counts even without its parent."""
        self._known |= set(psutil.Process().children(recursive=True)) - self._earlier
        for pid in self._shared.spawned:
            with suppress(psutil.Error):
                # The id may have passed to a process that is not the program's.
                process = psutil.Process(pid)
                if process.environ().get("STEPPER_STATE") == str(self._shared.folder):
                    self._known.add(process)
        return [process for process in list(self._known) if works_for_the_program(process)]

    def pythons(self) -> list[psutil.Process]:
        """Those that could still make a call."""
        found = []
        for process in self.living():
            with suppress(psutil.Error):
                if re.search(_PYTHON, os.path.basename(process.exe()), re.IGNORECASE):
                    found.append(process)
        return found

    def kill(self) -> None:
        """End them all."""
        for process in self.living():
            with suppress(psutil.Error):
                process.kill()


def works_for_the_program(process: psutil.Process) -> bool:
    """Whether a process still runs, and is no server of this one's `multiprocessing`."""
    with suppress(psutil.Error):
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            # A fork server's workers have its command line too.
            is_own = process.ppid() == os.getpid()
            return not (is_own and _SERVER.search(" ".join(process.cmdline())))
    return False
