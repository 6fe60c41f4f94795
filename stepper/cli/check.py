"""`stepper check`, of a model, a folder of feeds or a script."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report
from stepper.cli.data_sets import report_on_folder
from stepper.cli.feeds import is_data_set
from stepper.cli.models import FedModel, ModelFiles, inconclusive
from stepper.cli.options import EXIT_STATUSES, Options, Parser
from stepper.cli.output import Reporter
from stepper.closure import upstream
from stepper.engine.capabilities import WholeRun
from stepper.engine.frame import Stop
from stepper.engine.host import Step
from stepper.engine.run import Run
from stepper.errors import StepperError, UnimplementedError
from stepper.programs.check_script import check_script
from stepper.programs.check_step import add_real_results
from stepper.programs.debugger import open_at_finding
from stepper.programs.shared_state import WatchOptions
from stepper.programs.shutdown import Shutdown
from stepper.prompt.render.progress import NodeCounter
from stepper.sharing.load import with_saved_check


@dataclass(kw_only=True)
class CheckOptions(Options):
    """The options of `stepper check`."""

    name = "check"

    @staticmethod
    def parser() -> Parser:
        parser = Parser(
            "stepper check",
            None,
            "Find the node where a NaN, an Inf or an error starts. "
            "Harmless ones, such as masks, are ignored.",
            EXIT_STATUSES,
        )
        parser.add_file()
        parser.add_report()
        parser.add_commands()
        parser.add_model()
        parser.add_workers()
        return parser


def check_command(options: CheckOptions, reporter: Reporter) -> int:
    """Check the file that the command line names, and return the exit status."""
    if options.names_scripts():
        return _check_script(options, reporter)
    models = ModelFiles(options)
    if is_data_set(options.feeds):
        return report_on_folder(models, check_feed, "Clean: no NaN or Inf matters in {}.", reporter)
    model = models.fed(options.feeds)
    with NodeCounter() as counter:
        report, run = _check_model(model, options, counter)
    return reporter.conclude(report, run)


def check_feed(models: ModelFiles[CheckOptions], file: Path) -> tuple[Report, Run]:
    """Check a model on one file of a folder of feeds."""
    return _check_model(models.fed(file, quiet=True), models.options)


def _check_model(
    model: FedModel, options: CheckOptions, watch: Stop | None = None
) -> tuple[Report, Run]:
    run = model.start(memory_limit=options.memory_limit)
    report = _unless_from_made_up_inputs(model, check(run, watch=watch))
    if report.in_float16 and options.fetch is None:
        # The runtime may keep float32 between nodes and not overflow. The report then says so.
        with suppress(StepperError):
            results = WholeRun.of(run.backend).run_whole(run.context.feeds)
            add_real_results(report, run, results)
    return with_saved_check(run, report), run


def _unless_from_made_up_inputs(model: FedModel, report: Report) -> Report:
    """A finding of `check`, or "cannot tell" if made-up inputs may be what caused it.

    The finding is kept if its node depends on no made-up input. A NaN or Inf is also kept if it
    starts at the same node both on random inputs and on positive floats and zero integers.
    """
    report.made_up = model.made_up
    if report.status != 1 or report.site is None or isinstance(report.error, UnimplementedError):
        return report
    if upstream([report.site.outermost]).isdisjoint(t.node for t in model.generator.unfed):
        return report
    if report.kind != "error":
        other = check(model.start(model.guess._replace(conservative=not model.guess.conservative)))
        if (other.kind, other.node) == (report.kind, report.node):
            return report
    return inconclusive(report)


def _check_script(options: CheckOptions, reporter: Reporter) -> int:
    watch = WatchOptions(
        module_class=options.module,
        checks=True,
        memory_limit=options.memory_limit,
        commands=options.command,
        first_call=options.first_call or 1,
        save=str(reporter.folder) if reporter.folder else None,
        page=reporter.page,
    )
    with _stdout_to_stderr() if options.json else nullcontext(sys.stdout) as stdout:

        def show(report: Report, run: Run | None, transcript: str) -> int:
            if options.json:
                return reporter.conclude(report, run, transcript, stdout)
            # The script may have sent its own output elsewhere.
            with redirect_stdout(stdout):
                return reporter.conclude(report, run, transcript)

        def stop_at(report: Report, run: Run, call: Step) -> Any:
            reporter.write_files(report, run)
            if options.json:
                print(json.dumps(report.to_dict()), file=stdout, flush=True)
            return open_at_finding(report, run, options.command, True, options.memory_limit, call)

        on_failure = stop_at if options.interactive else None
        return check_script(options.files[0], options.arguments, watch, show, on_failure)


@contextmanager
def _stdout_to_stderr() -> Iterator[TextIO]:
    """Send what the script prints to standard error, and yield the real standard output."""
    stdout = sys.stdout
    with ExitStack() as undo:
        if Shutdown.owns_process:
            # Native code and other processes write to the descriptor.
            stdout = undo.enter_context(open(os.dup(1), "w"))
            undo.callback(os.dup2, stdout.fileno(), 1)
            os.dup2(2, 1)
        undo.enter_context(redirect_stdout(sys.stderr))
        yield stdout
