"""Ends a command: prints its report, or opens the prompt at the finding."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from contextlib import closing, nullcontext, redirect_stdout, suppress

from stepper.analysis.report import Report
from stepper.cli.feeding import Model
from stepper.engine.host import PendingCall
from stepper.engine.run import Run
from stepper.errors import OpError, StepperError, UnimplementedError
from stepper.programs.debugger import Debugger, Quit


def make_debugger(options: Namespace, model: Model | None = None) -> Debugger:
    debugger = Debugger(options.command, memory_limit=options.memory_limit)
    debugger.made_up = model.made_up if model else ()
    return debugger


def conclude(options: Namespace, report: Report, run: Run | None) -> int:
    """Print a report or, with -i, open the prompt at its finding."""
    opens = options.interactive and run is not None and report.site is not None
    if isinstance(report.error, UnimplementedError) and not opens:
        raise StepperError(f"Cannot run the node {report.node}: {report.cause}")
    if options.json:
        print(json.dumps(report.to_dict()))
    elif not opens:
        print(report)
    if opens and run is not None:
        with closing(make_debugger(options)) as debugger, suppress(Quit, OpError):
            debugger.finding, debugger.made_up = report, report.made_up
            debugger.number = (report.run or 1) - 1
            with redirect_stdout(sys.stderr) if options.json else nullcontext():
                debugger.call(PendingCall(lambda **how: run))
    return report.status
