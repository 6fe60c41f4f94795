"""`stepper FILE`: the prompt on a model or a script."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import closing, suppress

from stepper.cli.models import feed, is_script, open_file
from stepper.cli.output import make_debugger
from stepper.engine.host import Step
from stepper.errors import OpError
from stepper.programs.debugger import Quit
from stepper.programs.scripts import run_script
from stepper.programs.shared_state import WatchOptions
from stepper.programs.wrappers import record_for_tensorboard
from stepper.prompt.tracer import TensorTracer
from stepper.text import printable
from stepper.values.files import protect


def step_command(options: Namespace) -> int:
    """Open the prompt, or trace without stopping. Returns the exit status."""
    model = None
    if is_script(options):
        # Now, since a trace file is opened before the script is.
        protect(options.file, "the script that is running")
    else:
        model = feed(open_file(options.file, options), options, options.feeds)
    with closing(make_debugger(options, model)) as debugger, suppress(Quit):
        traces = options.trace is not None or options.brief or options.trace_file
        if traces:
            tracer = TensorTracer(
                options.trace or "", options.trace_mode, options.trace_file, options.brief
            )
            debugger.repl.set_tracer(tracer)
        if options.tensorboard:
            record_for_tensorboard(debugger, options.tensorboard)
        if (traces or options.tensorboard) and not options.command:
            debugger.next_stop = None
        if model is None:
            watch = WatchOptions(options.module, first_call=options.first_call or 1)
            run_script(options.file, options.arguments, debugger, watch)
        else:
            try:
                debugger.call(Step(model.start))
            except OpError as error:
                print(printable(f"ERROR: {error}"), file=sys.stderr)
                return 1
    return int(debugger.failed)
