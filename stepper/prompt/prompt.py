"""The state that the prompt's commands share, and what is printed when a call stops or moves."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import cmd2

from stepper.analysis.filters import Filters
from stepper.analysis.nonfinite.causes import index_out_of_range
from stepper.analysis.profile import costs
from stepper.analysis.report import Report
from stepper.engine.inspector import Position
from stepper.engine.node_stepper import Breakpoint
from stepper.errors import NotComputedError, OpError, StepperError
from stepper.graph import FramePath, Node, Tensor
from stepper.prompt.calls import NextStop, StoppedCall
from stepper.prompt.expressions import Expression
from stepper.prompt.names import as_typed
from stepper.prompt.render import listings, nodes
from stepper.prompt.render.progress import counting
from stepper.prompt.render.tensors import ArrayFormat, value_text
from stepper.prompt.settings import Settings
from stepper.prompt.syntax import Syntax
from stepper.prompt.terminal import Terminal
from stepper.prompt.tracer import TensorTracer
from stepper.text import abridged, one_line


class Prompt(Terminal):
    """Holds the stopped call, the breakpoints, the watches and the tracer.

    One prompt serves all of a program's calls, so all but the first carry over to the next call.
    """

    call: StoppedCall
    #: Every command's syntax, by category and by name.
    syntaxes: dict[str, list[Syntax]]
    syntax_of: dict[str, Syntax]

    def __init__(
        self,
        command_sets: Iterable[cmd2.CommandSet[Any]],
        filters: Filters,
        settings: Settings,
        first_commands: Iterable[str] = (),
        **terminal: bool,
    ) -> None:
        super().__init__(command_sets, settings, first_commands, **terminal)
        self.filters = filters
        self.watches: dict[int, Expression] = {}
        self.tracer: TensorTracer | None = None
        #: Set by a command that resumes the program.
        self.next_stop: NextStop | None = None
        #: Gives the number of a new breakpoint or watch.
        self.next_number = itertools.count(1).__next__
        self.breakpoints: dict[int, Breakpoint] = {}
        #: The name of the command before the one that is running.
        self.previous_command = ""
        self._effects_reported: set[Node] = set()

    def format(self) -> ArrayFormat:
        """How arrays are printed under the current settings."""
        width = self.settings["line_width"]
        width = min(width, self.width or width)
        return ArrayFormat(self.settings["precision"], self.settings["edge_items"], width)

    def typed_arguments(self) -> str:
        """What was typed after the current command's name."""
        return self.current_command.args.strip() if self.current_command is not None else ""

    def attach(self, call: StoppedCall) -> None:
        """Have the commands work on this call from now on."""
        self.call, self._effects_reported = call, set()
        call.stepper.breakpoints = self.breakpoints

    def set_tracer(self, tracer: TensorTracer | None) -> None:
        """Close the tracer that is in use and replace it. None turns tracing off."""
        if self.tracer is not None:
            self.tracer.close()
        self.tracer = tracer

    # What stops and moves print

    def show_start(self) -> None:
        """Announce a call's start, with its first nodes."""
        self.call.set_current(None)
        stepper, frame = self.call.stepper, self.call.stepper.frame
        shown = nodes.around(frame, next(frame.pending(), None), max(self.screen.lines - 10, 5))
        lines = listings.order_lines(stepper, frame, shown, len(frame.closure.order), self.width)
        self.say(f"Run #{self.call.number}: start", *lines)

    def show_end(self, next_stop: NextStop, passing: Sequence[tuple[FramePath, Tensor]]) -> None:
        """Announce a call's end, with what passed the filter, the profile or the fetches."""
        call, run = self.call, self.call.stepper.run
        call.set_current(None)
        self.say(f"Run #{call.number}: end")
        if passing:
            self.say(*listings.passing_lines(next_stop.filter_name, passing))
        elif next_stop.profile:
            rows = sorted(costs(run.root, lambda node: True), key=lambda row: -row.seconds)
            most = max(self.screen.lines - 6, 5 if self.width else 20)
            self.say(*listings.profile_table(rows, None, most, self.width))
        else:
            self.say(*listings.fetch_lines(call.stepper))
        self.after_move()

    def show_reached(self, position: Position | None) -> None:
        """Make a node the current one. Print the rows around it, and any breakpoint that hit."""
        stepper = self.call.stepper
        self.call.set_current(position)
        if position is not None:
            self.say(*nodes.context_rows(stepper, *position, self.width), "")
        if stepper.hit is not None:
            self.say(f"Breakpoint {stepper.hit}: {stepper.breakpoints[stepper.hit].description}")

    def show_position(self, at: Position | None = None, *notes: str) -> None:
        """Make a node the current one, by default the next to run, and print the rows around it."""
        stepper = self.call.stepper
        following = next(stepper.frame.pending(), None)
        self.call.set_current(at)
        frame, node = at or (stepper.frame, following)
        where = "At the end." if following is None else f"Next to run: {one_line(following.name)}"
        self.say(*nodes.context_rows(stepper, frame, node, self.width), "", *notes, where)

    def show_interruption(self) -> None:
        """Say that Ctrl-C stopped a move, and where."""
        self.say("Interrupted.")
        self.show_position()

    def show_error(self, error: StepperError) -> None:
        """Print an error and, if a node failed, what to try next."""
        if isinstance(error, NotComputedError):
            self.error(str(error), prefix="")
            if error.tensor is not None:
                target = self.call.names.to_type(error.tensor.node)
                self.say(f"Its node has not run. To run it: cont {target}")
            return
        self.error(str(error))
        if isinstance(error, OpError) and error.op is not None:
            if found := index_out_of_range(self.call.stepper.frame, error.op):
                self.say(f"  {found[-1]}")
            self._stop_at_error(error)

    def _stop_at_error(self, error: OpError) -> None:
        self.call.error, self.call.repaired = error, False
        node, frames = error.op, self.call.stepper.run.frames[::-1]
        self.call.set_current(
            next((Position(f, node) for f in frames if f.path == error.path), None)
        )
        hints = [
            f"ni -a {as_typed(node.name)}",
            *(f"pt {as_typed(t.name)}" for t in node.inputs[:2]),
        ]
        hints += [f"inject {as_typed(t.name)} VALUE" for t in (node.outputs or node.inputs)[:1]]
        self.say(
            f"Stopped before {one_line(node.name)}. Try:", *(f"  {hint}" for hint in hints), "  run"
        )

    def show_report(self, report: Report, *, go: bool = True) -> None:
        """Print a report and, with `go`, move to just after its node, or before it if it fails."""
        report.made_up = report.made_up or list(self.call.made_up)
        is_of_the_call = go and not any(self.call.stepper.run.context.overrides.values())
        # A comparison with tensors from a file has no other side that could be saved.
        is_first_check = self.call.report is None and report.kind != "mismatch"
        if is_of_the_call and (is_first_check or report.against is not None):
            self.call.report = report
        self.say(str(report))
        if not go or report.site is None:
            return
        stepper = self.call.stepper
        try:
            with counting(stepper):
                stepper.go_to(*report.site)
        except OpError as error:
            self._stop_at_error(error)
            return
        self.call.error = None
        self.call.set_current(stepper.reached)
        if stepper.reached is not None:
            self.say("", *nodes.context_rows(stepper, *stepper.reached, self.width))
        self.after_move()

    def after_move(self) -> None:
        """Mention any new effect that cannot be undone, and print the watches."""
        fired = self.call.stepper.run.context.effects.nodes
        # Nobody expects a print, or Python's read of a value, to be undone.
        unreported = [
            n
            for n in fired
            if n not in self._effects_reported and n.op_kind not in ("print", "read")
        ]
        self._effects_reported.update(unreported)
        if unreported:
            names = one_line(abridged([node.name for node in unreported]))
            self.say(
                f"Note: {names} touched state that cannot be undone. Leaving will not undo it."
            )
        for number in self.watches:
            self.show_watch(number)

    def value_of(self, expression: Expression) -> Any:
        """An expression's value, in which a tensor's whole name needs no backticks."""
        stepper = self.call.stepper
        bare = {name: stepper.peek(name) for name in expression.unbound if stepper.knows(name)}
        return expression.evaluate(self.call.names.peek, bare)

    def show_watch(self, number: int) -> None:
        """Print one watched expression with its value."""
        watch = self.watches[number]
        try:
            text = value_text(self.value_of(watch), self.format())
        except NotComputedError:
            text = "(not computed yet)"
        except StepperError as error:
            text = f"({error})"
        # An array's rows line up only if it starts its own line.
        gap = "\n" if "\n" in text else " "
        self.say(f"Watch {number}: {watch.text} ={gap}{text}")
