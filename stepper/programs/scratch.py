"""A temporary folder that is deleted however this process ends."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

# It waits for its input to close. It runs in the background, so that it is no child of a program
# that waits for all of its own, and it outlasts the signals by which a job is ended.
_CLEANER = 'trap "" HUP INT TERM USR1 USR2; exec 3<&0; (read line <&3; rm -rf -- "$0") &'


class ScratchFolder:
    """A signal may end the process at once, and a handler for it would change the program."""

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
