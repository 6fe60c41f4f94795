"""What the processes of a watched program tell one another, through a private folder."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from stepper.analysis.report import Report
from stepper.importers import FRAMEWORKS


@dataclass(frozen=True)
class WatchOptions:
    """What the user asked for, which holds in each of the program's processes."""

    #: The class of PyTorch module whose calls are the program's, if only one's are.
    module_class: str | None = None
    #: Whether calls are checked. If not, those of other processes are only counted.
    checks: bool = False
    memory_limit: int | None = None
    #: What to run at the prompt, at a finding.
    commands: Sequence[str] = ()
    #: The calls before this one go by at full speed.
    first_call: int = 1
    #: The folder to save the call of a finding in.
    save: str | None = None
    #: The fields of the `PageFile` to write for a finding.
    page: Sequence[str] | None = None
    #: Whether the main process stops at the prompt, where Ctrl-C is the debugger's.
    has_prompt: bool = False


class SharedState:
    """What all of a program's processes share: a count of calls, what went unseen, one finding.

    A process that outlives the program finds the folder gone, and its entries are dropped.
    """

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        settings = json.loads((self.folder / "settings.json").read_bytes())
        self.options = WatchOptions(**settings["watch"])
        #: The process that runs the script itself.
        self.main_pid: int = settings["main_pid"]

    @classmethod
    def create(cls, folder: Path, watch: WatchOptions) -> SharedState:
        """A new shared state, for a program that is about to run in this process."""
        settings = {
            "watch": asdict(watch),
            "main_pid": os.getpid(),
            # These two are for startup/sitecustomize.py.
            "packages": ["stepper", *(framework.packages[0] for framework in FRAMEWORKS)],
            "stepper_path": str(Path(__file__).parents[2]),
        }
        (folder / "settings.json").write_text(json.dumps(settings))
        return cls(str(folder))

    def end(self) -> None:
        """Tell the program's other processes that it is being ended."""
        self._append("ending", "")

    @property
    def is_shutdown(self) -> bool:
        """Whether `end` has been called."""
        return (self.folder / "ending").exists()

    def note_internal_error(self, text: str) -> None:
        """Record what the user is to be told of an error of stepper's, if it is the first."""
        self._write_once("internal_error", text)

    @property
    def internal_error(self) -> str | None:
        """The text for the first error of stepper's, in any process."""
        return self._read("internal_error")

    def count_call(self) -> None:
        """Count a call of a process other than the main one."""
        # Appending a byte needs no lock, and survives a process that is killed.
        self._append("calls", ".")

    @property
    def calls(self) -> int:
        """How many calls the other processes have made."""
        with suppress(FileNotFoundError):
            return (self.folder / "calls").stat().st_size
        return 0

    @property
    def spawned(self) -> list[int]:
        """The ids of the Python processes that the program has started."""
        return [*map(int, (self._read("spawned") or "").split())]

    def note_unseen(self, reason: str) -> None:
        """Note why the program cannot be called clean."""
        self._append("unseen", json.dumps(reason) + "\n")

    @property
    def unseen(self) -> list[str]:
        """Why the program cannot be called clean, if there is any reason."""
        lines = (self._read("unseen") or "").splitlines()
        return list(dict.fromkeys(map(json.loads, lines)))

    def claim(self, finding: Report) -> bool:
        """Record a finding, and say whether it is the program's first."""
        return self._write_once("finding", json.dumps(finding.to_dict()))

    @property
    def finding(self) -> Report | None:
        """The program's first finding."""
        text = self._read("finding")
        return None if text is None else Report.from_dict(json.loads(text))

    def hand_over(self, transcript: str) -> None:
        """Say that another process is done with its finding, and what the commands printed."""
        self._write_once("transcript", transcript)

    @property
    def transcript(self) -> str | None:
        """What the commands printed at another process's finding, or None until it is done."""
        return self._read("transcript")

    def _read(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            return (self.folder / name).read_text("utf-8")
        return None

    def _append(self, name: str, text: str) -> None:
        with suppress(FileNotFoundError), open(self.folder / name, "ab", buffering=0) as file:
            file.write(text.encode())

    def _write_once(self, name: str, text: str) -> bool:
        # A link appears whole or not at all, and only for the first process that asks.
        with suppress(FileExistsError, FileNotFoundError):
            draft = self.folder / f"{name}.{os.getpid()}"
            with draft.open("x", encoding="utf-8") as file:
                file.write(text)
            os.link(draft, self.folder / name)
            return True
        return False


# It waits for its input to close. It runs in the background, so that it is no child of a program
# that waits for all of its own, and it outlasts the signals by which a job is ended.
_CLEANER = 'trap "" HUP INT TERM USR1 USR2; exec 3<&0; (read line <&3; rm -rf -- "$0") &'


class ScratchFolder:
    """A temporary folder that is deleted however this process ends.

    A shell in the background does that, since a signal handler would change the program.
    """

    def __init__(self, parent: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=".stepper-" if parent else "stepper-", dir=parent))
        reader, writer = os.pipe()
        self._lifeline = open(writer, "wb")  # noqa: SIM115
        if os.name == "posix":
            subprocess.run(
                ["/bin/sh", "-c", _CLEANER, self.path],
                stdin=reader,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        os.close(reader)

    def remove(self) -> None:
        """Delete the folder now."""
        shutil.rmtree(self.path, ignore_errors=True)
        self._lifeline.close()
