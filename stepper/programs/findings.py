"""Writes the files that `--save` and `--html` ask for, in whichever process has the call."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stepper.analysis.report import Report
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.internal_errors import describe
from stepper.prompt.render.progress import ProgressLine
from stepper.sharing.save import save_and_tell
from stepper.text import printable
from stepper.values.files import check_writable, replacing


class PageFile(NamedTuple):
    """The HTML file that `--html` asks for, and the title of its page."""

    #: Absolute, since a script may change the current folder.
    path: str
    #: As the user typed it.
    name: str
    title: str

    @classmethod
    def checked(cls, path: Path, title: str) -> PageFile:
        """Refuses a file that could not be written, or that may be anything but a page."""
        path = path.expanduser()
        # A browser goes by the suffix. So no script, model or feed is named by mistake, either.
        for name in (str(path), os.path.realpath(path)):
            if not name.lower().endswith((".html", ".htm")):
                raise StepperError(f"Cannot write a page to {name}: its name must end in .html.")
        check_writable(path)
        return cls(str(path.absolute()), str(path), title)


def save_finding(
    report: Report,
    run: Run | None,
    folder: Path,
    tell: Callable[[str], None],
    name: Path | None = None,
) -> bool:
    """Do what `--save` asks, and tell what came of it. False if it failed.

    It raises nothing, since the verdict stands whatever becomes of the folder.
    """
    try:
        if run is None:
            text = "Nothing was saved, since the report is not about a call that can be replayed."
            text = "Nothing was saved, since nothing was found." if report.ok else text
        elif report.was_received:
            text = "This rank saves nothing, since the fault began in another."
        else:
            with ProgressLine(lambda: "Saving the call"):
                text = save_and_tell(run, folder, report, name)
    except Exception as error:
        return _failed(f"save the call in {name or folder}", error)
    tell(text)
    return True


def write_page(
    report: Report, run: Run | None, file: PageFile, tell: Callable[[str], None]
) -> bool:
    """Do what `--html` asks. As with `save_finding`, a failure is told, and gives False."""
    # Here, so that other commands start without Jinja2.
    from stepper.page.document import page_of

    try:
        with ProgressLine(lambda: "Writing the page"):
            page = page_of(report, run, file.title)
        with replacing(Path(file.path)) as stream:
            stream.write(page.encode())
    except Exception as error:
        return _failed(f"write {file.name}", error)
    tell(printable(f"Wrote {file.name}."))
    return True


def _failed(task: str, error: Exception) -> bool:
    """Tell why a file was not written. The verdict is printed already, and stands."""
    lead = "" if isinstance(error, StepperError) else f"Cannot {task}: "
    print(printable(f"ERROR: {lead}{describe(error)}"), file=sys.stderr, flush=True)
    return False
