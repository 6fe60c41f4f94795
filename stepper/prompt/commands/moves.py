"""Commands that move through the graph."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable

from stepper.engine.inspector import Position
from stepper.prompt.commands.base import Commands
from stepper.prompt.render.progress import counting
from stepper.prompt.syntax import COUNT, TIMES, argument, command, flag
from stepper.text import abridged, counted, one_line

_MOST_FEEDS = 20
# In a terminal, more lines of feeds would push the node's rows off a small screen.
_MOST_ON_SCREEN = 5
_THE_END = "the end"


class MoveCommands(Commands):
    """The commands that go forward and back within one call."""

    DEFAULT_CATEGORY = "Move"

    @command(COUNT, TIMES, aliases=("st", "s"), example="step -t 3")
    def do_step(self, args: Namespace) -> None:
        """Run the next node, going into loops, branches and functions."""
        self._forward(lambda: self.stepper.step(args.count or args.times))

    @command(COUNT, TIMES, aliases=("n",), example="next")
    def do_next(self, args: Namespace) -> None:
        """Run the next node, going over bodies and past constants and weights."""
        self._forward(lambda: self.stepper.next(args.count or args.times))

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
        aliases=("ct", "c", "continue"),
        example="cont d",
    )
    def do_cont(self, args: Namespace) -> None:
        """Run what a target needs and no more, or stop at a breakpoint on the way."""
        target = None if args.target is None else self.resolve(args.target)
        was_at_end = self.stepper.at_end
        self._forward(
            lambda: self.stepper.cont(
                target,
                invalidate_from_updated_variables=args.invalidate_from_updated_variables,
                restore_variable_values=args.restore_variable_values,
            ),
            _THE_END if target is None else target if isinstance(target, str) else target.name,
        )
        if was_at_end and target is None and self.stepper.reached is None:
            self.repl.say("This call was at its end. `run` goes on, and `restart` goes back.")

    @command(COUNT, TIMES, example="back -t 2")
    def do_back(self, args: Namespace) -> None:
        """Undo the last node that ran, and its updates."""
        stepper = self.stepper
        with counting(stepper):
            stepper.back(args.count or args.times)
        *earlier, node = stepper.undone
        frames = (f for f in stepper.run.frames[::-1] if node in f.closure.position)
        at = next((Position(frame, node) for frame in frames if node not in frame.done), None)
        how_many = f"{counted(len(earlier) + 1, 'node')}: " if earlier else ""
        names = one_line(abridged([each.name for each in stepper.undone], most=5))
        self._went_back(at, f"Undid {how_many}{names}")

    @command(example="restart")
    def do_restart(self, args: Namespace) -> None:
        """Go to the start of the call, keeping injections and breakpoints."""
        self.stepper.restart()
        self._went_back()

    def _forward(self, move: Callable[[], object], goal: str | None = None) -> None:
        """Make a move, and print where it ended. `goal` names the target of `cont`."""
        stepper = self.stepper
        before = self.repl.call.moved_to
        with counting(self.stepper):
            move()
        self.repl.call.error = None
        reached = stepper.reached
        if goal == _THE_END and stepper.hit is None and reached is not None:
            reached = Position(reached.frame, reached.frame.closure.order[-1])
        jumps_back = goal is None and _is_before(reached, before)
        if reached is not None and (goal is None or stepper.hit is not None):
            goal = reached.node.name
        self.repl.show_reached(reached)
        on_screen = self.repl.width is not None
        feeds = [f"{name} : {kind}" for name, kind in stepper.last_feed_types().items()]
        lines = [
            f"Continued to {one_line(goal or _THE_END)}:",
            "Stepper used feeds:",
            *_listed(feeds or ["(No feeds)"], _MOST_ON_SCREEN if on_screen else _MOST_FEEDS),
        ]
        if updated := sorted(stepper.last_updated() or ()):
            lines += ["Updated:", *_listed(updated, _MOST_ON_SCREEN if on_screen else len(updated))]
        if jumps_back and on_screen:
            lines.append("`cont` had left this row out. `break NAME` and `cont` leave out none.")
        self.repl.say(*lines)
        self.repl.after_move()

    def _went_back(self, at: Position | None = None, *notes: str) -> None:
        self.repl.call.error = None
        self.repl.show_position(at, *notes)
        self.repl.after_move()


def _is_before(one: Position | None, other: Position | None) -> bool:
    if one is None or other is None or one.frame is not other.frame:
        return False
    return one.frame.closure.position[one.node] < one.frame.closure.position[other.node]


def _listed(items: list[str], most: int) -> list[str]:
    more = [f"... and {len(items) - most:,} more"] if len(items) > most else []
    return [f"  {one_line(item)}" for item in (*items[:most], *more)]
