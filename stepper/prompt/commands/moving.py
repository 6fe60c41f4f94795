"""Commands that move through the graph."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable

from stepper.prompt.commands.base import Commands
from stepper.prompt.render import nodes
from stepper.prompt.render.progress import counting
from stepper.prompt.syntax import TIMES, argument, command, flag
from stepper.text import one_line

_MOST_FEEDS = 20
_THE_END = "the end"


class Moving(Commands):
    """The commands that go forward and back within one call."""

    DEFAULT_CATEGORY = "Move"

    @command(TIMES, aliases=("st", "s"), example="step -t 3")
    def do_step(self, args: Namespace) -> None:
        """Run the next node, going into loops, branches and functions."""
        self._forward(lambda: self.stepper.step(args.times))

    @command(TIMES, aliases=("n",), example="next")
    def do_next(self, args: Namespace) -> None:
        """Run the next node, going over bodies and past constants and weights."""
        self._forward(lambda: self.stepper.next(args.times))

    @command(example="finish")
    def do_finish(self, args: Namespace) -> None:
        """Run the rest of this loop, branch or function."""
        self._forward(self.stepper.finish)

    @command(
        argument(
            "target", nargs="?", metavar="TARGET", help="a node or a tensor; by default, the end"
        ),
        flag("-i", "--invalidate_from_updated_variables", help="let reads see updated variables"),
        flag("-r", "--restore_variable_values", help="undo every update first"),
        aliases=("ct", "c"),
        example="cont d",
    )
    def do_cont(self, args: Namespace) -> None:
        """Run what a target needs and no more, or stop at a breakpoint on the way."""
        self._forward(
            lambda: self.stepper.cont(
                args.target,
                invalidate_from_updated_variables=args.invalidate_from_updated_variables,
                restore_variable_values=args.restore_variable_values,
            ),
            args.target or _THE_END,
        )

    @command(TIMES, example="back -t 2")
    def do_back(self, args: Namespace) -> None:
        """Undo the last node that ran, and its updates."""
        with counting(self.stepper):
            self.stepper.back(args.times)
        self._went_back()

    @command(example="restart")
    def do_restart(self, args: Namespace) -> None:
        """Go to the start of the call, keeping injections and breakpoints."""
        self.stepper.restart()
        self._went_back()

    @command(aliases=("bt",), example="where")
    def do_where(self, args: Namespace) -> None:
        """Show the open frames with their pass numbers, and the next node in each."""
        for depth, frame in enumerate(self.stepper.run.frames):
            node, place = next(frame.pending(), None), frame.path[-1] if frame.path else None
            title = f"{place} ({place.body.name or 'body'})" if place else "the graph"
            at = "at its end" if node is None else f"at {node.name} ({node.op})"
            source = f", {node.source}" if node is not None and node.source else ""
            self.repl.say(one_line(f"#{depth}  {title}: {at}{source}"))

    def _forward(self, move: Callable[[], object], goal: str | None = None) -> None:
        stepper = self.stepper
        with counting(self.stepper):
            move()
        self.repl.call.error = None
        lines = []
        if stepper.reached is not None:
            frame, node = stepper.reached
            if goal == _THE_END and stepper.hit is None:
                node = frame.closure.order[-1]
            lines += [*nodes.surroundings(stepper, frame, node), ""]
            goal = node.name if goal is None or stepper.hit is not None else goal
        if stepper.hit is not None:
            lines.append(
                f"Breakpoint {stepper.hit}: {stepper.breakpoints[stepper.hit].description}"
            )
        feeds = [one_line(f"  {name} : {kind}") for name, kind in stepper.last_feed_types().items()]
        if len(feeds) > _MOST_FEEDS:
            feeds[_MOST_FEEDS:] = [f"  ... and {len(feeds) - _MOST_FEEDS:,} more"]
        lines += [
            f"Continued to {one_line(goal or _THE_END)}:",
            "Stepper used feeds:",
            *(feeds or ["  (No feeds)"]),
        ]
        if updated := stepper.last_updated():
            lines += ["Updated:", *(f"  {one_line(name)}" for name in sorted(updated))]
        self.repl.say(*lines)
        self.repl.after_move()

    def _went_back(self) -> None:
        self.repl.call.error = None
        self.repl.show_position()
        self.repl.after_move()
