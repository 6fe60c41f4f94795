"""`stepper FILE`: the prompt on a model or a script."""

from __future__ import annotations

import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from stepper.cli.models import ModelFiles
from stepper.cli.options import Options, Parser
from stepper.cli.output import Reporter
from stepper.engine.host import Step
from stepper.errors import OpError
from stepper.programs.debugger import Debugger, Quit
from stepper.programs.scripts import run_script
from stepper.programs.shared_state import WatchOptions
from stepper.programs.wrappers import record_for_tensorboard
from stepper.prompt.tracer import MODES, TensorTracer
from stepper.text import printable
from stepper.values.files import protect
from stepper.version import __version__

_USAGE = """\
stepper MODEL [feeds] [-c COMMAND]...
       stepper SCRIPT.py [-c COMMAND]... [-- ARGS]
       stepper check FILE [feeds] [--json] [-i]
       stepper diff REFERENCE [CANDIDATE] [feeds] [--json] [-i]
       stepper diff A.py [B.py] [--json] [-i] [-- ARGS [-- CANDIDATE_ARGS]]
       stepper precision MODEL --to DTYPE [feeds] [-w OUT.onnx] [--json]
       stepper help [check | diff | precision | COMMAND]"""


@dataclass(kw_only=True)
class StepOptions(Options):
    """The options of `stepper FILE`."""

    name = "step"

    trace: str | None
    trace_mode: str
    trace_file: Path | None
    brief: bool
    tensorboard: str | None

    @staticmethod
    def parser() -> Parser:
        parser = Parser(
            "stepper",
            _USAGE,
            "A debugger for tensor graphs. Opens a prompt on a model, or on a script's first call.",
        )
        parser.add_argument("--version", action="version", version=f"stepper {__version__}")
        parser.add_file()
        parser.add_commands()
        parser.add_model()
        tracing = parser.add_argument_group(
            "tracing",
            "With --trace or --tensorboard and no -c, stepper runs to the end and opens no prompt.",
        )
        tracing.add_argument(
            "--trace",
            nargs="?",
            const="",
            metavar="RE",
            help="print each tensor as it is computed, or only those whose names match RE",
        )
        tracing.add_argument(
            "-m",
            "--trace-mode",
            choices=MODES,
            default="part",
            help="what the trace shows of each value",
        )
        tracing.add_argument(
            "-w", "--trace-file", type=Path, metavar="FILE", help="write the trace to a file"
        )
        tracing.add_argument(
            "--brief",
            action="store_true",
            help="print each name once, with a number that replaces it from then on",
        )
        tracing.add_argument(
            "--tensorboard", metavar="LOGDIR", help="log each call for TensorBoard's Debugger V2"
        )
        return parser


def step_command(options: StepOptions, reporter: Reporter) -> int:
    """Open the prompt, or trace without stopping, and return the exit status."""
    model = None
    if options.names_scripts():
        # Now, since a trace file is opened before the script is.
        protect(options.files[0], "the script that is running")
    else:
        model = ModelFiles(options).fed(options.feeds)
    debugger = Debugger(options.command, memory_limit=options.memory_limit)
    debugger.made_up = model.made_up if model else ()
    with closing(debugger), suppress(Quit):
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
            run_script(options.files[0], options.arguments, debugger, watch)
        else:
            try:
                debugger.call(Step(model.start))
            except OpError as error:
                print(printable(f"ERROR: {error}"), file=sys.stderr)
                return 1
    return int(debugger.failed)
