"""What a command does with its report: print it, write its files, and open the prompt at it."""

from __future__ import annotations

import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TextIO

from stepper.analysis.report import Report
from stepper.cli.options import Options
from stepper.engine.run import Run
from stepper.errors import StepperError, UnimplementedError
from stepper.programs.debugger import open_at_finding
from stepper.programs.findings import PageFile, save_finding, write_page
from stepper.text import wrapped
from stepper.values.files import check_fillable


class Reporter:
    """Outputs one command's report in the ways that its options ask for."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._has_printed_json = False
        #: Where `--save` and `--html` are to write, until they have written.
        self.folder: Path | None = None
        self.page: PageFile | None = None

    def check_destinations(self) -> None:
        """Refuse a `--save` or `--html` that cannot be written, before the work, which may be long.

        The paths are made absolute now, since a script may change the current folder.
        """
        options = self._options
        if options.save is not None:
            check_fillable(options.save.expanduser())
            self.folder = options.save.expanduser().absolute()
        if options.html is not None:
            # The other arguments may hold a secret, so the page does not repeat them.
            title = " ".join(["stepper", options.name, *(file.name for file in options.files)])
            self.page = PageFile.checked(options.html, title)

    def write_files(self, report: Report, run: Run | None) -> bool:
        """Do what `--save` and `--html` ask, for the first report only. False if either failed."""
        folder, page, tell = self.folder, self.page, self._options.tell
        self.folder = self.page = None
        as_typed = self._options.save and self._options.save.expanduser()
        is_saved = folder is None or save_finding(report, run, folder, tell, as_typed)
        return (page is None or write_page(report, run, page, tell)) and is_saved

    def report_error(self, reason: str) -> None:
        """With `--json`, print an error as "cannot tell", unless a report is printed already."""
        if self._options.json and not self._has_printed_json:
            print(json.dumps(Report.cannot_tell(reason).to_dict() | {"error": reason}))

    def conclude(
        self, report: Report, run: Run | None, transcript: str = "", json_to: TextIO | None = None
    ) -> int:
        """Output a report, run the `-c` commands at its finding, and return the exit status.

        With `-i` the prompt then stays open there. If the finding was in another process, the
        report and the commands were printed there, and `transcript` is what they printed.
        """
        options = self._options
        wants_prompt = options.interactive or options.command
        opens = wants_prompt and run is not None and report.site is not None
        status = report.status
        if isinstance(report.error, UnimplementedError) and not opens:
            raise StepperError(f"Cannot run the node {report.node}: {report.cause}")
        if options.json:
            print(json.dumps(report.to_dict()), file=json_to, flush=True)
            self._has_printed_json = True
        elif not (opens or transcript):
            print(wrapped(str(report)), flush=True)
        is_elsewhere = run is None and report.process is not None
        # A finding in another process was written there.
        if not (is_elsewhere or self.write_files(report, run)):
            status = status or 2
        with redirect_stdout(sys.stderr) if options.json else nullcontext():
            print(transcript, end="", flush=True)
            if opens and run is not None:
                open_at_finding(
                    report, run, options.command, options.interactive, options.memory_limit
                )
        if options.interactive and is_elsewhere:
            print("The prompt cannot open in another process, but -c runs there.", file=sys.stderr)
        elif wants_prompt and not (opens or transcript or report.ok):
            print("There is no node to open the prompt at, so no command was run.", file=sys.stderr)
        return status
