"""Saves the call that a command line's verdict is about, in whichever process has it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

from stepper.analysis.report import Report
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.prompt.render.progress import Ticker
from stepper.saving.writing import save_and_tell
from stepper.text import printable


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
            with Ticker(lambda: "Saving the call"):
                text = save_and_tell(run, folder, report, name)
    except StepperError as error:
        print(printable(f"ERROR: {error}"), file=sys.stderr, flush=True)
        return False
    tell(text)
    return True
