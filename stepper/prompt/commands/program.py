"""Commands that resume the program, and those about its call as a whole."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from stepper.errors import StepperError
from stepper.graph import Tensor
from stepper.prompt.calls import NextStop, TensorPatterns
from stepper.prompt.commands.base import Commands
from stepper.prompt.names import matches, regex
from stepper.prompt.render.tables import columns
from stepper.prompt.render.tensors import summary, tensor_lines
from stepper.prompt.syntax import EVERYTHING, argument, command, flag, positive
from stepper.prompt.tracer import MODES, TensorTracer
from stepper.text import abridged, one_line
from stepper.values.arrays import leaves, read_only

_TO_TRY = [
    ["run", "finish this call and stop at its end"],
    ["run -n", "finish it, and stop at the start of the next"],
    ["run -t N", "stop at the end of the N-th call from here"],
    ["run -f has_inf_or_nan", "stop at the end of the first call with a NaN or an Inf"],
    ["check", "go to the first NaN, Inf or error that matters"],
    ["step, cont NAME", "go through this call node by node"],
]


class ProgramCommands(Commands):
    """The commands that resume the program, or describe its call."""

    DEFAULT_CATEGORY = "Run the program"

    @command(
        flag("-n", "--no_debug", help="stop at the start of the call after it"),
        argument(
            "-t",
            "--times",
            type=positive,
            metavar="N",
            help="stop at the end of the N-th call from here",
        ),
        argument(
            "-f",
            "--till_filter_pass",
            metavar="FILTER",
            help="stop at the end of the first call in which a tensor passes",
        ),
        argument(
            "--filter_exclude_node_names", "-fenn", metavar="RE", help="hide these nodes from -f"
        ),
        flag("-p", "--profile", help="show the call's profile"),
        flag("--keep", help="let every injection stand"),
        argument("--node_name_filter", metavar="RE", help="keep and list only such nodes"),
        argument("--op_type_filter", metavar="RE", help="keep and list only such op types"),
        argument("--tensor_dtype_filter", metavar="RE", help="keep and list only such dtypes"),
        aliases=("r",),
        example="run -f has_inf_or_nan",
    )
    def do_run(self, args: Namespace) -> bool:
        """Finish the call and stop at its end. At an end, hand over its results and run the next.

        A breakpoint stops it on the way, except with -n. Injections are dropped, except those made
        at an error, which are repairs.
        """
        if args.no_debug and (args.times or args.till_filter_pass or args.profile):
            raise StepperError("run -n stops at no end, so it does not go with -t, -f or -p.")
        limits = args.node_name_filter, args.op_type_filter, args.tensor_dtype_filter
        excluded = args.filter_exclude_node_names
        next_stop = NextStop(
            skip=1 if args.no_debug else (args.times or 1) - 1,
            at_start=args.no_debug,
            filter_name=args.till_filter_pass or "",
            passes=self.repl.filters.test(args.till_filter_pass) if args.till_filter_pass else None,
            excluded=regex(excluded) if excluded else None,
            scope=TensorPatterns(*(regex(pattern) if pattern else None for pattern in limits)),
            profile=args.profile,
            breaks=not args.no_debug,
        )
        if args.keep:
            self.repl.call.kept_injections.update(self.stepper.overrides())
        return self._resume(next_stop)

    @command(example="invoke_stepper")
    def do_invoke_stepper(self, args: Namespace) -> bool:
        """Stop at the start of this call or, from an end, of the next."""
        if self.repl.call.ended:
            return self._resume(NextStop(at_start=True))
        self.stepper.restart()
        self.repl.call.error = None
        self.repl.show_start()
        return False

    def _resume(self, next_stop: NextStop) -> bool:
        stepper, kept = self.stepper, self.repl.call.kept_injections
        dropped = [each[1].name for each in stepper.overrides() if each not in kept]
        stepper.drop_overrides(keep=kept)
        if dropped:
            names = one_line(abridged(dropped))
            self.repl.say(
                f"Dropped the injections into {names}. `run --keep` would let them stand."
            )
        self.repl.next_stop = next_stop
        return True

    @command(aliases=("ri",), example="run_info")
    def do_run_info(self, args: Namespace) -> None:
        """Show this call's number, fetches and feeds, and some commands to try."""
        call, run = self.repl.call, self.stepper.run
        fetches = [[fetch.name] for fetch in leaves(run.fetches)]
        feeds = [[t.name, summary(run.backend.to_numpy(value))] for t, value in call.feeds.items()]
        self.repl.page(
            [
                *(["stepper: a debugger for tensor graphs", ""] if call.number == 1 else []),
                f"Call number: {call.number}",
                "Fetches:",
                *columns(fetches or [["(none)"]], indent="  "),
                "Feeds:",
                *columns(feeds or [["(none)"]], indent="  "),
                "Commands to try:",
                *columns(_TO_TRY, indent="  "),
                f"Filters: {one_line(', '.join(self.repl.filters.by_name))}",
            ]
        )

    @command(
        argument("tensor", metavar="NAME[SLICE]", help="a fed tensor, or a part of one"),
        EVERYTHING,
        aliases=("pf",),
        example="pf ph",
    )
    def do_print_feed(self, args: Namespace) -> None:
        """Print what the program fed, whatever has been injected since."""
        feeds = self.repl.call.feeds
        if not feeds:
            raise StepperError("The feed_dict of the current run is None or empty.")
        named: dict[str, Tensor] = {t.node.name: t for t in feeds} | {t.name: t for t in feeds}
        name, slices = (args.tensor, []) if args.tensor in named else self.split_slices(args.tensor)
        if name not in named and not self.repl.call.names.is_whole(name):
            found = matches(name, [tensor.node for tensor in feeds])
            name = found[0].name if len(found) == 1 else name
        if name not in named:
            raise StepperError(f"The feed_dict of the current run does not contain the key {name}")
        fed = read_only(self.stepper.run.backend.to_numpy(feeds[named[name]]))
        selection = self.part_of(name, named[name], fed, slices)
        heading = f'Tensor "{one_line(selection.title)} (feed)":'
        self.repl.page(tensor_lines(heading, selection.value, self.repl.format(), args.all))

    @command(
        argument(
            "pattern", nargs="?", default="", metavar="RE", help="only tensors with such a name"
        ),
        argument("-m", "--mode", choices=MODES, default="part", help="what to show of each value"),
        argument("-w", "--write", type=Path, metavar="FILE", help="write the entries to a file"),
        flag("--brief", help="print each name once, with a number that replaces it from then on"),
        flag("--off", help="stop tracing"),
        example="trace -m norm",
    )
    def do_trace(self, args: Namespace) -> None:
        """Print each matching tensor as it is computed, in this call and all later ones."""
        tracer = None if args.off else TensorTracer(args.pattern, args.mode, args.write, args.brief)
        self.repl.set_tracer(tracer)
        self.repl.say("Tracing is off." if args.off else "Tracing is on.")
