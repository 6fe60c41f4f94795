"""The processes that a program starts: passing the watch on to them, finding them, ending them."""

from __future__ import annotations

import inspect
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]

from stepper.patches import replaced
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


@contextmanager
def passing_on(shared: SharedState) -> Iterator[None]:
    """Have each Python that this process starts join the ledger, or note that it cannot."""
    popen, system, start = subprocess.Popen.__init__, os.system, BaseProcess.start
    signature = inspect.signature(popen)

    def announce(command: Any) -> None:
        # The program may have set its own PYTHONPATH since.
        os.environ.update(_variables(shared, os.environ))
        words = [command] if isinstance(command, str | bytes | os.PathLike) else command
        if _UNWATCHABLE.search(text := " ".join(map(os.fsdecode, words))):
            shared.note_unseen(
                f"`{text:.200}` starts a Python that ignores PYTHONPATH, so it was not watched. "
                "Check its script separately."
            )

    @wraps(popen)
    def watched_popen(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if isinstance(call.arguments["args"], Iterator):
            call.arguments["args"] = list(call.arguments["args"])
        announce(call.arguments["args"])
        if (given := call.arguments.get("env")) is not None:
            own = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
            call.arguments["env"] = own | _variables(shared, own)
        popen(*call.args, **call.kwargs)

    @wraps(system)
    def watched_system(command: Any) -> int:
        announce(command)
        return system(command)

    @wraps(start)
    def watched_start(process: BaseProcess) -> None:
        # A spawned process gets this one's options.
        options = ["-E"] * sys.flags.ignore_environment + ["-S"] * sys.flags.no_site
        announce([] if type(process).__name__ == "ForkProcess" else [sys.executable, *options])
        start(process)

    with ExitStack() as undo:
        for name, value in _variables(shared, os.environ).items():
            undo.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        undo.enter_context(replaced(subprocess.Popen, "__init__", watched_popen))
        undo.enter_context(replaced(os, "system", watched_system))
        undo.enter_context(replaced(BaseProcess, "start", watched_start))
        yield


def _variables(shared: SharedState, environment: Mapping[str, str]) -> dict[str, str]:
    given = environment.get("PYTHONPATH")
    others = [folder for folder in given.split(os.pathsep) if folder != _STARTUP] if given else []
    return {
        "STEPPER_LEDGER": str(shared.folder),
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
                if process.environ().get("STEPPER_LEDGER") == str(self._shared.folder):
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
