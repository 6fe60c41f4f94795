"""Commands that show how the current node was reached: its frames and its source."""

from __future__ import annotations

from argparse import Namespace

from stepper.engine.inspector import Position
from stepper.errors import StepperError
from stepper.graph import Node
from stepper.prompt.commands.base import Commands
from stepper.prompt.render import nodes
from stepper.prompt.syntax import COUNT, argument, command
from stepper.sources import SourceLine
from stepper.text import one_line

_AROUND = 5
_PAGE = 2 * _AROUND + 1


class Stack(Commands):
    """The commands that say where the stepper is, as gdb's and pdb's do."""

    DEFAULT_CATEGORY = "Look around"

    #: The line, or the row, that `list` last showed in the middle.
    _listed: SourceLine | Position | None = None

    @command(aliases=("bt", "w", "backtrace"), example="where")
    def do_where(self, args: Namespace) -> None:
        """Show the current node, the open frames, and the lines of Python that led there.

        The outermost comes first. After `up` or `down`, a > marks the one that was chosen.
        """
        call = self.repl.call
        levels, chosen = call.stack()
        for index, level in enumerate(levels):
            self.repl.say("> " * (index == chosen and call.climbed != 0) + one_line(str(level)))

    @command(COUNT, example="up")
    def do_up(self, args: Namespace) -> None:
        """Look at the loop, branch or function around this one, or else at the calling line.

        Nothing runs. `lt`, `list` and the current node follow, until the next move.
        """
        self._climb(args.count or 1, "outermost", "`li` shows what the node takes")

    @command(COUNT, example="down")
    def do_down(self, args: Namespace) -> None:
        """Undo `up`, or look at the line of the library that made the node."""
        self._climb(-(args.count or 1), "innermost", "`lo` shows what takes the node's outputs")

    def _climb(self, count: int, end: str, instead: str) -> None:
        call = self.repl.call
        levels, chosen = call.stack()
        index = min(max(chosen - count, 0), len(levels) - 1)
        if index == chosen:
            raise StepperError(f"This is the {end} frame. {instead}.")
        call.climbed += chosen - index
        self.repl.say(one_line(f"> {levels[index]}"))

    @command(
        argument("place", nargs="?", metavar="NAME | LINE", help="by default, the current node"),
        aliases=("l",),
        example="list d",
    )
    def do_list(self, args: Namespace) -> None:
        """Show the source around a node's line or, in a model that has none, the rows around it.

        Given again, it shows the lines that follow, and `list .` goes back.
        """
        repl, place = self.repl, None if args.place == "." else args.place
        listed = self._listed if args.place is None and repl.previous_command == "list" else None
        levels, chosen = repl.call.stack()
        position, line = levels[chosen].position, levels[chosen].line
        if isinstance(listed, Position):
            order = listed.frame.closure.order
            row = min(listed.frame.closure.position[listed.node] + _PAGE, len(order) - 1)
            self._list_rows(Position(listed.frame, order[row]), pointer=None)
        elif listed is not None:
            self._list_file(listed, listed.line + _PAGE)
        elif place and place.isdecimal() and line and not repl.call.names.is_whole(place):
            self._list_file(line, int(place))
        else:
            if place is not None:
                position = self.node_or_here(place)
                line = position.node.source
            if line is None:
                self._list_rows(position, pointer=position.node)
                return
            self._listed = line
            repl.page(nodes.source_lines(line, position.frame.closure.order, _AROUND, repl.width))

    def _list_rows(self, middle: Position, pointer: Node | None) -> None:
        self._listed, shown = middle, nodes.around(*middle, _PAGE)
        self.repl.say(*nodes.rows(self.stepper, middle.frame, shown, pointer, self.repl.width))

    def _list_file(self, source: SourceLine, number: int) -> None:
        if number - _AROUND > len(source.file_lines()):
            raise StepperError(f"There are no more lines of {source.file}. `list .` goes back.")
        self._listed = line = source._replace(line=number, recorded="")
        order = self.repl.call.frame.closure.order
        self.repl.page(nodes.file_lines(line, order, _AROUND, self.repl.width))
