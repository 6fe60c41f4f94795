"""`stepper check`, of a model, a folder of feeds or a script."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from typing import Any, TextIO

from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report
from stepper.cli.concluding import conclude, save_if_asked
from stepper.cli.feeding import Model, doubt_made_up, feed
from stepper.cli.feeds import archives_in
from stepper.cli.opening import is_script, open_file
from stepper.engine.host import RecordedCall
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import StepperError, UnimplementedError
from stepper.programs.checking import check_script
from stepper.programs.debugger import open_at_finding
from stepper.programs.ending import Ending
from stepper.programs.ledger import Watch
from stepper.programs.real_results import add_real_results
from stepper.prompt.render.progress import NodeCounter, Ticker
from stepper.saving.verdicts import with_saved_check
from stepper.text import counted


def check_command(options: Namespace) -> int:
    """Check the file that the command line names, and return the exit status."""
    if is_script(options):
        return _check_script(options)
    sess = open_file(options.file, options)
    if options.feeds is not None and options.feeds.is_dir():
        return _check_folder(sess, options)
    return conclude(options, *_check_model(feed(sess, options, options.feeds), options))


def _check_model(model: Model, options: Namespace) -> tuple[Report, Run]:
    run = model.start(memory_limit=options.memory_limit)
    with NodeCounter() as counter:
        report = doubt_made_up(model, check(run, watch=counter), check)
    if report.in_float16 and options.fetch is None:
        # Whoever runs the model to see this overflow may not, and needs to be told why.
        with suppress(StepperError):
            results = run.backend.run_whole(run.context.feeds)
            add_real_results(report, run, results)
    return with_saved_check(run, report), run


def _check_folder(sess: Session, options: Namespace) -> int:
    files = archives_in(options.feeds)
    first: tuple[Report, Run | None] | None = None
    failed, unchecked = {}, {}
    made_up: dict[str, None] = {}
    done = 0
    with Ticker(lambda: f"{done:,} of {counted(len(files), 'file')} checked"):
        for file in files:
            try:
                model = feed(sess, options, file, quiet=True)
                run = model.start(memory_limit=options.memory_limit)
            except StepperError as error:
                unchecked[file.name] = str(error)
                continue
            made_up |= dict.fromkeys(model.made_up)
            report = doubt_made_up(model, check(run), check)
            done += 1
            if isinstance(report.error, UnimplementedError):
                unchecked[file.name] = f"Cannot run the node {report.node}: {report.cause}"
            elif report.kind == "cannot_tell":
                unchecked[file.name] = report.summary
            elif not report.ok:
                failed[file.name] = report.summary
                first = first or (report, run)
    checked = len(files) - len(unchecked)
    report, at = first or (_without_finding(checked, len(files)), None)
    report.checked, report.failures, report.read_errors = checked, failed, unchecked
    report.made_up = list(made_up)
    return conclude(options, report, at)


def _without_finding(checked: int, total: int) -> Report:
    if checked == total:
        return Report(True, f"Clean: no NaN or Inf matters in {counted(total, 'file')}.")
    rest = " No NaN or Inf matters in the rest." if checked else ""
    missed = f"{total - checked:,} of {counted(total, 'file')}"
    return Report.cannot_tell(f"{missed} could not be checked.{rest}")


def _check_script(options: Namespace) -> int:
    watch = Watch(
        options.module,
        True,
        options.memory_limit,
        options.command,
        options.first_call or 1,
        options.save and str(options.save),
    )
    with _output_set_aside() if options.json else nullcontext(sys.stdout) as stdout:

        def show(report: Report, run: Run | None, transcript: str) -> int:
            if options.json:
                return conclude(options, report, run, transcript, stdout)
            # The script may have sent its own output elsewhere.
            with redirect_stdout(stdout):
                return conclude(options, report, run, transcript)

        def stop_at(report: Report, run: Run, call: RecordedCall) -> Any:
            save_if_asked(options, report, run)
            # The program may go on to another finding, and the folder is for the first.
            options.save = None
            if options.json:
                print(json.dumps(report.to_dict()), file=stdout, flush=True)
            return open_at_finding(report, run, options.command, True, options.memory_limit, call)

        on_failure = stop_at if options.interactive else None
        return check_script(options.file, options.arguments, watch, show, on_failure)


@contextmanager
def _output_set_aside() -> Iterator[TextIO]:
    """Send what the script prints to standard error, and give the real standard output."""
    stdout = sys.stdout
    with ExitStack() as undo:
        if Ending.owns_process:
            # Native code and other processes write to the descriptor.
            stdout = undo.enter_context(open(os.dup(1), "w"))
            undo.callback(os.dup2, stdout.fileno(), 1)
            os.dup2(2, 1)
        undo.enter_context(redirect_stdout(sys.stderr))
        yield stdout
