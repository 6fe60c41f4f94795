"""`stepper check`, of a model, a folder of feeds or a script."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report
from stepper.cli.data_sets import judge_folder
from stepper.cli.feeds import is_data_set
from stepper.cli.models import FedModel, ModelFiles, doubt_made_up, feed, is_script, open_file
from stepper.cli.output import conclude, write_if_asked
from stepper.engine.capabilities import WholeRun
from stepper.engine.frame import Stop
from stepper.engine.host import Step
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.programs.check_script import check_script
from stepper.programs.check_step import add_real_results
from stepper.programs.debugger import open_at_finding
from stepper.programs.shared_state import WatchOptions
from stepper.programs.shutdown import Shutdown
from stepper.prompt.render.progress import NodeCounter
from stepper.sharing.load import with_saved_check


def check_command(options: Namespace) -> int:
    """Check the file that the command line names, and return the exit status."""
    if is_script(options):
        return _check_script(options)
    if is_data_set(options.feeds):
        all_is_well = "Clean: no NaN or Inf matters in {}."
        return judge_folder(ModelFiles(options), check_one_of_many, all_is_well)
    model = feed(open_file(options.file, options), options, options.feeds)
    with NodeCounter() as counter:
        report, run = _check_model(model, options, counter)
    return conclude(options, report, run)


def _check_model(
    model: FedModel, options: Namespace, watch: Stop | None = None
) -> tuple[Report, Run]:
    run = model.start(memory_limit=options.memory_limit)
    report = doubt_made_up(model, check(run, watch=watch), check)
    if report.in_float16 and options.fetch is None:
        # Whoever runs the model to see this overflow may not, and needs to be told why.
        with suppress(StepperError):
            results = WholeRun.of(run.backend).run_whole(run.context.feeds)
            add_real_results(report, run, results)
    return with_saved_check(run, report), run


def check_one_of_many(models: ModelFiles, file: Path) -> tuple[Report, Run]:
    return _check_model(feed(models.sessions[0], models.options, file, quiet=True), models.options)


def _check_script(options: Namespace) -> int:
    watch = WatchOptions(
        options.module,
        True,
        options.memory_limit,
        options.command,
        options.first_call or 1,
        options.save and str(options.save),
        options.page,
    )
    with _output_set_aside() if options.json else nullcontext(sys.stdout) as stdout:

        def show(report: Report, run: Run | None, transcript: str) -> int:
            if options.json:
                return conclude(options, report, run, transcript, stdout)
            # The script may have sent its own output elsewhere.
            with redirect_stdout(stdout):
                return conclude(options, report, run, transcript)

        def stop_at(report: Report, run: Run, call: Step) -> Any:
            write_if_asked(options, report, run)
            # The program may go on to another finding, and the files are for the first.
            options.save = options.page = None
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
        if Shutdown.owns_process:
            # Native code and other processes write to the descriptor.
            stdout = undo.enter_context(open(os.dup(1), "w"))
            undo.callback(os.dup2, stdout.fileno(), 1)
            os.dup2(2, 1)
        undo.enter_context(redirect_stdout(sys.stderr))
        yield stdout
