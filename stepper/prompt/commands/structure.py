"""Commands that show a node: its edges, its source, and the frames and calls that led to it."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from stepper.engine.frame import Frame
from stepper.engine.inspector import Position
from stepper.errors import StepperError
from stepper.graph import Node
from stepper.prompt.commands.base import Commands
from stepper.prompt.render import dot, listings, nodes
from stepper.prompt.syntax import COUNT, argument, command, flag, positive
from stepper.sources import SourceLine
from stepper.text import counted, one_line
from stepper.values.files import replacing

NODE = argument("node", nargs="?", metavar="NAME", help="by default, the current node")
TREE = (
    NODE,
    flag("-r", "--recursive", help="follow the edges on, 20 deep"),
    argument("-d", "--depth", type=positive, metavar="N", help="follow them this deep"),
    flag("-c", "--control", help="follow control edges too"),
    flag("-t", "--op_type", help="show op types, which it does anyway"),
)
_MOST_DRAWN = 200
_AROUND = 5
_PAGE = 2 * _AROUND + 1


class GraphCommands(Commands):
    """The commands that show nodes, their edges and their source."""

    DEFAULT_CATEGORY = "Look at the graph"

    @command(
        NODE,
        flag("-a", "--attributes", help="list its attributes"),
        flag("-d", "--dumps", help="list the values that it has computed"),
        flag("-t", "--traceback", help="show the stack that made it"),
        aliases=("ni",),
        example="ni -a d",
    )
    def do_node_info(self, args: Namespace) -> None:
        """Show a node's op, inputs, outputs and source line, and what computed it."""
        frame, node = self.node_or_here(args.node)
        lines = nodes.node_lines(
            self.stepper, frame, node, args.attributes, args.traceback, self.repl.width
        )
        if args.dumps:
            values = [each for each in self.stepper.computed() if each[1].node is node]
            lines += [
                "",
                *listings.tensor_table(values, len(values), self.repl.call.flow, self.repl.width),
            ]
        self.repl.page(lines)

    @command(*TREE, aliases=("li",), example="li -r e")
    def do_list_inputs(self, args: Namespace) -> None:
        """Show what a node takes, as a tree."""

        def inputs(frame: Frame, node: Node) -> list[tuple[str, Node]]:
            waits = node.control_inputs if args.control and node not in frame.closure.cut else ()
            data = [(tensor.name, tensor.node) for tensor in frame.closure.inputs_of(node)]
            return data + [(f"(Ctrl) {other.name}", other) for other in waits]

        self._tree(args, inputs)

    @command(*TREE, aliases=("lo",), example="lo -d 2 c")
    def do_list_outputs(self, args: Namespace) -> None:
        """Show what takes a node's outputs, as a tree."""

        def recipients(frame: Frame, node: Node) -> list[tuple[str, Node]]:
            later = frame.closure.successors[node]
            data = dict.fromkeys(n for n in later if any(t.node is node for t in n.inputs))
            waiting = [other for other in later if args.control and other not in data]
            return [(n.name, n) for n in data] + [(f"(Ctrl) {n.name}", n) for n in waiting]

        self._tree(args, recipients)

    def _tree(
        self, args: Namespace, children: Callable[[Frame, Node], list[tuple[str, Node]]]
    ) -> None:
        frame, root = self.node_or_here(args.node)
        depth = args.depth or (20 if args.recursive else 1)
        self.repl.page(nodes.tree(root, lambda node: children(frame, node), depth))

    @command(
        NODE,
        argument("-l", "--lines", type=positive, default=5, metavar="N", help="lines on each side"),
        aliases=("ps",),
        example="ps d",
    )
    def do_print_source(self, args: Namespace) -> None:
        """Show the source around the line that made a node."""
        frame, node = self.node_or_here(args.node)
        levels, chosen = self.repl.call.stack()
        line = levels[chosen].line if args.node is None else node.source
        if line is None:
            raise StepperError(f"The model has no source line for {node.name}.")
        self.repl.page(nodes.source_lines(line, frame.closure.order, args.lines, self.repl.width))

    @command(
        argument("node", nargs="?", metavar="NAME", help="by default, all of a small graph"),
        argument(
            "-d", "--depth", type=positive, default=3, metavar="N", help="how far from the node"
        ),
        argument(
            "-w", "--write", type=Path, required=True, metavar="FILE.dot", help="the file to write"
        ),
        example="graph d -w d.dot",
    )
    def do_graph(self, args: Namespace) -> None:
        """Write a node's neighbourhood for Graphviz.

        Green has run, gold is injected, red holds a NaN or an Inf, and the current node is bold.
        """
        frame, centre = self.node_or_here(args.node)
        drawn = frame.closure.order
        if args.node is not None or len(drawn) > _MOST_DRAWN:
            drawn = dot.neighbourhood(frame, centre, args.depth)
        text = dot.dot(self.stepper, frame, drawn, self.repl.call.current.node)
        with replacing(args.write) as file:
            file.write(text.encode())
        self.repl.say(f"Saved {counted(len(drawn), 'node')} to {args.write}")


class StackCommands(Commands):
    """`where`, `up`, `down` and `list`, which work as they do in gdb and pdb."""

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
            self.repl.say("> " * (index == chosen and call.levels_up != 0) + one_line(str(level)))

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
        call.levels_up += chosen - index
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
