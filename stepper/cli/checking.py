"""`stepper check`, of a model, a folder of feeds or a script."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import nullcontext, redirect_stdout
from typing import Any

from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report
from stepper.cli.concluding import conclude
from stepper.cli.feeding import Model, feed
from stepper.cli.opening import is_script, open_file
from stepper.engine.host import PendingCall
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import BadCallError, OpError, StepperError
from stepper.programs.debugger import Quit
from stepper.programs.scripts import run_script
from stepper.prompt.render.progress import NodeCounter, Ticker
from stepper.text import counted


def check_command(options: Namespace) -> int:
    if is_script(options):
        return _check_script(options)
    sess = open_file(options.file, options)
    if options.feeds is not None and options.feeds.is_dir():
        return _check_folder(sess, options)
    return conclude(options, *_check_model(feed(sess, options, options.feeds), options))


def _check_model(model: Model, options: Namespace) -> tuple[Report, Run]:
    run = model.start(memory_limit=options.memory_limit)
    with NodeCounter() as counter:
        report = check(run, watch=counter)
    report.made_up = model.made_up
    return report, run


def _check_folder(sess: Session, options: Namespace) -> int:
    from rich.console import Console
    from rich.progress import track

    # Names that begin with a dot are the litter of file managers.
    files = sorted(p for p in options.feeds.glob("[!.]*") if p.suffix.lower() == ".npz")
    if not files:
        raise StepperError(f"{options.feeds} has no .npz files.")
    first: tuple[Report, Run | None] | None = None
    failed, unread = {}, {}
    made_up: dict[str, None] = {}
    console = Console(stderr=True)
    for file in track(
        files, "Checking", console=console, transient=True, disable=not console.is_terminal
    ):
        try:
            model = feed(sess, options, file, quiet=True)
            run = model.start(memory_limit=options.memory_limit)
        except StepperError as error:
            unread[file.name] = str(error)
            continue
        made_up |= dict.fromkeys(model.made_up)
        if not (report := check(run)).ok:
            failed[file.name] = report.summary
            first = first or (report, run)
    checked = len(files) - len(unread)
    summary = f"No NaN or Inf matters in the {counted(checked, 'file')} that could be checked."
    report, at = first or (Report(not unread, summary), None)
    report.checked, report.failures, report.read_errors = checked, failed, unread
    report.made_up = list(made_up)
    status = conclude(options, report, at)
    return 2 if unread and not failed else status


def _check_script(options: Namespace) -> int:
    calls, stdout, status = 0, sys.stdout, 0

    def check_call(pending: PendingCall) -> Any:
        nonlocal calls, status
        if status:
            # The script's clean-up, after the finding.
            return pending.unwatched()
        calls += 1
        try:
            run = pending.start(keep=False, memory_limit=options.memory_limit)
            report = check(run)
        except BadCallError as error:
            run, report = None, Report(False, f"The call fails. {error}", "error")
        if run is None or not (report.ok or pending.is_routine(report.error)):
            report.run = calls
            # The prompt opens here, while the script's session is still open.
            with redirect_stdout(stdout):
                status = conclude(options, report, run)
            raise Quit
        try:
            return pending.complete(run)
        except OpError as error:
            raise pending.exception_for(error) from None

    with redirect_stdout(sys.stderr) if options.json else nullcontext():
        try:
            with nullcontext() if options.interactive else Ticker(lambda: f"Run #{calls}"):
                run_script(options.file, options.arguments, check_call, options.module)
        except SystemExit as end:
            if end.code:
                raise StepperError(
                    f"{options.file} exited with {end.code!r} after {counted(calls, 'call')}."
                ) from end
    summary = f"Clean: no NaN or Inf matters in {counted(calls, 'call')}."
    return status or conclude(options, Report(True, summary), None)
