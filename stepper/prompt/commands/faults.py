"""Commands that find a fault, or save the call that has it."""

from __future__ import annotations

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from stepper.analysis.diff.calls import compare_calls
from stepper.analysis.diff.signatures import feed_both, start_with_same_feeds
from stepper.analysis.diff.whole_run import against_whole_run
from stepper.analysis.nonfinite.check import check
from stepper.analysis.nonfinite.trials import Focus
from stepper.analysis.quantisation.comparison import check_min_snr, compare_models
from stepper.analysis.report import Against
from stepper.analysis.tolerance import Limits
from stepper.engine.session import Session
from stepper.errors import OpError, StepperError
from stepper.prompt.commands.base import Commands
from stepper.prompt.names import matcher
from stepper.prompt.render import trends
from stepper.prompt.render.progress import counting
from stepper.prompt.syntax import PICTURE, argument, command, flag
from stepper.sharing.load import is_saved_call, open_backend, reference_side, with_saved_check
from stepper.sharing.save import extract, inputs_of, nodes_between, save_and_tell
from stepper.values.files import check_fillable


class FaultCommands(Commands):
    """The commands that look for a fault, or save it for a report."""

    DEFAULT_CATEGORY = "Find the fault"

    @command(example="check")
    def do_check(self, args: Namespace) -> None:
        """Find the first NaN, Inf or error that matters, and go to its node."""
        with counting(self.stepper) as counter:
            report = check(self.stepper.run, watch=counter)
        report.history = None if report.ok else self.repl.call.history()
        self.repl.show_report(with_saved_check(self.stepper.run, report))

    @command(
        argument("tensor", nargs="?", metavar="NAME", help="by default, the fetches and updates"),
        example="why e",
    )
    def do_why(self, args: Namespace) -> None:
        """Say where a tensor's NaN or Inf comes from, without moving."""
        focus = None
        if args.tensor is not None:
            frame, tensor = self.stepper.locate_tensor(self.resolve(args.tensor))
            focus = Focus(frame.path, tensor)
        with counting(self.stepper) as counter:
            report = check(self.stepper.run, focus, counter)
        self.repl.show_report(report, go=False)

    @command(
        argument("pattern", nargs="?", metavar="PATTERN", help="only modules with such a path"),
        flag("-a", "--all", help="show every row"),
        PICTURE,
        example="trend attn",
    )
    def do_trend(self, args: Namespace) -> None:
        """Show how the loss, and each module's weights and gradients, came to this call.

        The figures are norms, with what grew first at the top. A long run has two sparklines:
        all of its calls, and then the latest steps one by one.
        """
        if (trend := self.repl.call.history()) is None:
            raise StepperError("There is no history: no step of a training script has been seen.")
        picks = matcher(args.pattern or "", trend["weights"])
        if args.pattern and not any(map(picks, trend["weights"])):
            raise StepperError(f"No module that is trained matches {args.pattern}.")
        rows, screen = trends.rows_of(trend, picks), self.repl.screen
        if args.write:
            trends.save_trend(args.write, trend, rows)
            self.repl.say(f"Saved to {args.write}")
        else:
            height = None if args.all else screen.lines
            self.repl.page(trends.trend_lines(trend, rows, screen.columns, height))

    @command(
        argument(
            "reference",
            nargs="?",
            metavar="REFERENCE",
            help="a model file or a saved call; by default, this model's own whole run",
        ),
        argument("--rtol", type=float, metavar="R", help="the relative tolerance"),
        argument("--atol", type=float, metavar="A", help="the absolute tolerance"),
        argument("--min-snr", type=float, metavar="DB", help="what a quantised model needs"),
        example="diff original.onnx",
    )
    def do_diff(self, args: Namespace) -> None:
        """Find where this model parts from a reference, and go to that node."""
        run, limits, theirs = self.stepper.run, Limits(args.rtol, args.atol), None
        check_min_snr(args.min_snr, limits, has_two_models=args.reference is not None)
        with counting(self.stepper) as counter:
            if args.reference is None:
                report = against_whole_run(run, limits, counter)
            else:
                path = reference_side(Path(args.reference))
                reference = Session(open_backend(path, self.repl.say))
                how: dict[str, Any] = {"memory_limit": run.context.memory_limit}
                if is_saved_call(path):
                    theirs, run = feed_both(reference.start(**how), run, {}, keeps_own=True)
                    compare = partial(compare_models, min_snr=args.min_snr)
                    report = compare_calls(theirs, run, limits, counter, compare)
                else:
                    theirs = start_with_same_feeds(reference, run, **how)
                    report = compare_models(theirs, run, limits, counter, args.min_snr).report
        report.against = Against(theirs, limits)
        self.repl.show_report(report)

    @command(
        argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder"),
        example="save bug",
    )
    def do_save(self, args: Namespace) -> None:
        """Save this call as it began, to be opened anywhere with `stepper FOLDER`.

        It comes with the report of `check` or, after `diff`, with that report and both sides.
        """
        call, run = self.repl.call, self.stepper.run
        check_fillable(folder := args.folder.expanduser())
        with counting(self.stepper) as counter:
            if (report := call.report) is None:
                began = run.trial(overrides={})
                report = with_saved_check(began, check(began, watch=counter))
                report.made_up = report.made_up or [*call.made_up]
                report.history = call.history()
            self.repl.say(save_and_tell(run, folder, report))
        if any(run.context.overrides.values()):
            self.repl.say("It is saved as it began, without the injections.")

    @command(
        argument("node", metavar="NODE", help="the first node"),
        argument("last", nargs="?", metavar="LAST_NODE", help="the last; those between come too"),
        argument(
            "-w",
            "--write",
            type=Path,
            required=True,
            metavar="FOLDER",
            help="a new or empty folder",
        ),
        example="extract d -w part",
    )
    def do_extract(self, args: Namespace) -> None:
        """Run some nodes, and save just them as a call. An ONNX part is a plain model too."""
        stepper = self.stepper
        frame, first = self.node_or_here(args.node)
        nodes = nodes_between(frame, first, self.node_or_here(args.last or args.node).node)
        with counting(self.stepper):
            try:
                stepper.run_for(frame, nodes[-1])
            except OpError as error:
                # If one of the chosen nodes fails, that is the bug to save, so go on.
                if (
                    error.path[len(frame.path)].node if error.path != frame.path else error.op
                ) not in nodes:
                    raise
                for tensor in inputs_of(nodes):
                    if not frame.has_value(tensor):
                        stepper.run_for(frame, tensor.node)
        files = extract(stepper.run, frame, nodes, args.write.expanduser())
        self.repl.say(*(f"Saved {path}" for path in files))
