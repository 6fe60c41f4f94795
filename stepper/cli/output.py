"""Ends a command: prints its report, or opens the prompt at the finding."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from contextlib import nullcontext, redirect_stdout
from typing import TextIO

from stepper.analysis.report import Report
from stepper.cli.models import FedModel, teller
from stepper.engine.run import Run
from stepper.errors import StepperError, UnimplementedError
from stepper.programs.debugger import Debugger, open_at_finding
from stepper.programs.findings import PageFile, save_finding, write_page
from stepper.text import wrapped


def make_debugger(options: Namespace, model: FedModel | None = None) -> Debugger:
    """The debugger that a command line asks for."""
    debugger = Debugger(options.command, memory_limit=options.memory_limit)
    debugger.made_up = model.made_up if model else ()
    return debugger


def page_asked_for(options: Namespace) -> PageFile | None:
    """What `--html` asks for, if it was given. A bad name is refused before any work is done."""
    if options.html is None:
        return None
    files = (getattr(options, name, None) for name in ("file", "reference", "candidate"))
    # The other arguments may hold anything, such as a key, so the page does not repeat them.
    title = " ".join(["stepper", options.verb, *(file.name for file in files if file)])
    return PageFile.checked(options.html, title)


def write_if_asked(options: Namespace, report: Report, run: Run | None) -> bool:
    """Do what `--save` and `--html` ask, if they were given. False if either failed."""
    tell = teller(options)
    saved = options.save is None or save_finding(report, run, options.save, tell, options.save_name)
    return (options.page is None or write_page(report, run, options.page, tell)) and saved


def conclude(
    options: Namespace,
    report: Report,
    run: Run | None,
    transcript: str = "",
    json_to: TextIO | None = None,
) -> int:
    """Print a report, run the -c commands at its finding and, with -i, stay at the prompt there.

    `transcript` is what the report and the commands printed in another process, if they ran there.
    """
    wants_prompt = options.interactive or options.command
    opens = wants_prompt and run is not None and report.site is not None
    status = report.status
    if isinstance(report.error, UnimplementedError) and not opens:
        raise StepperError(f"Cannot run the node {report.node}: {report.cause}")
    if options.json:
        print(json.dumps(report.to_dict()), file=json_to, flush=True)
        options.has_printed_json = True
    elif not (opens or transcript):
        print(wrapped(str(report)), flush=True)
    is_elsewhere = run is None and report.process is not None
    # A finding in another process was written there.
    if not (is_elsewhere or write_if_asked(options, report, run)):
        status = status or 2
    with redirect_stdout(sys.stderr) if options.json else nullcontext():
        print(transcript, end="", flush=True)
        if opens and run is not None:
            open_at_finding(report, run, options.command, options.interactive, options.memory_limit)
    if options.interactive and is_elsewhere:
        print("The prompt cannot open in another process, but -c runs there.", file=sys.stderr)
    elif wants_prompt and not (opens or transcript or report.ok):
        print("There is no node to open the prompt at, so no command was run.", file=sys.stderr)
    return status
