"""Breakpoints and watches."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence

import numpy as np

from stepper.analysis.nonfinite.origins import holds
from stepper.engine.frame import Frame
from stepper.engine.node_stepper import Breakpoint
from stepper.errors import StepperError, suggestion
from stepper.graph import Node, Role
from stepper.prompt.commands.base import Commands
from stepper.prompt.expressions import Expression
from stepper.prompt.names import AmbiguousNameError, FileLine, modules_of, names_of, node_filter
from stepper.prompt.syntax import BY_MODULE, BY_OP, argument, command, positive
from stepper.text import one_line
from stepper.values.arrays import read_only

_UNHEALTHY = {"nan": np.isnan, "inf": np.isinf}


def _after_if(words: Sequence[str]) -> int:
    return words.index("if") + 1 if "if" in words else len(words)


class BreakpointCommands(Commands):
    """The commands that say where to stop, and what to watch."""

    DEFAULT_CATEGORY = "Stop"

    @command(
        argument(
            "where",
            nargs="*",
            metavar="PATTERN | FILE:LINE | nan | inf | if EXPRESSION",
            help="see above",
        ),
        BY_OP,
        BY_MODULE,
        argument(
            "-p",
            "--pass",
            dest="iteration",
            type=int,
            metavar="N",
            help="only in this pass, from 0",
        ),
        aliases=("b",),
        expression_at=_after_if,
        example="break -t Softmax if value.max() > 0.99",
    )
    def do_break(self, args: Namespace) -> None:
        """Stop `cont` and `run` just after a node that matches.

        PATTERN is a name, a regular expression or a glob, and #7 is row 7. train.py:21 matches
        each node that line 21 computes. `nan` and `inf` match an output that holds one. After `if`,
        `value` is the node's output and `iteration` is the pass; an array is true if any element
        is.
        """
        where, condition = list(args.where), None
        if "if" in where:
            if where[-1] == "if":
                raise StepperError("An expression must follow `if`.")
            where, condition = where[:-2], Expression(where[-1])
        if len(where) > 1 or not (where or condition or args.op_type_filter or args.module):
            raise StepperError("Give one pattern, `nan`, -t OP, -m MODULE or `if`. See: help break")
        pattern = where[0] if where else None
        is_bad = _UNHEALTHY.get(pattern or "")
        place = FileLine.parse(pattern) if pattern and not self.stepper.knows(pattern) else None
        name = None if is_bad or place else pattern
        picks, note = self._picker(name, args.op_type_filter, args.module)
        if place is not None:
            note = self._note_on(place)
        description = self.repl.typed_arguments()

        def matches(frame: Frame, node: Node) -> bool:
            iteration = frame.path[-1].iteration if frame.path else None
            if not picks(node) or args.iteration not in (None, iteration):
                return False
            if place is not None and not place.made(node):
                return False
            if is_bad is None and condition is None:
                return True
            outputs = filter(frame.has_value, node.outputs)
            values = [frame.context.backend.to_numpy(frame.value(tensor)) for tensor in outputs]
            # An op such as `empty` leaves its memory uninitialized, so a NaN there is no fault.
            if is_bad is not None and (node.op_kind == "empty" or not holds(is_bad, values)):
                return False
            if condition is None or not values:
                return condition is None
            names = {
                "value": read_only(values[0] if len(values) == 1 else values),
                "iteration": iteration,
            }
            try:
                return bool(np.any(condition.evaluate(self.repl.call.names.peek, names)))
            except ValueError as error:
                self.repl.error(f"The condition failed at {node.name}. {error}")
                return True

        number = self.repl.next_number()
        self.stepper.breakpoints[number] = Breakpoint(description, matches)
        self.repl.say(f"Breakpoint {number} set: {description}", *note)

    def _all_nodes(self) -> list[Node]:
        graphs = self.stepper.run.closure.graph.with_bodies()
        return [node for graph in graphs for node in graph.nodes.values()]

    def _note_on(self, place: FileLine) -> list[str]:
        nodes = self._all_nodes()
        if not any(map(place.file_made, nodes)):
            raise StepperError(f"No node of this call comes from {place.file}.")
        if any(map(place.made, nodes)):
            return []
        return ["That line has no node of its own in this call. `list` shows those that do."]

    def _picker(
        self, pattern: str | None, op: str | None, module: str | None
    ) -> tuple[Callable[[Node], bool], list[str]]:
        """A breakpoint's test of a node and, for a pattern, a line that says what it matches."""
        nodes = self._all_nodes()
        names = {name for node in nodes for name in names_of(node)}
        typed = pattern
        if pattern and pattern not in names and not self._is_pattern(pattern, nodes):
            pattern = self._whole_name(pattern)
        is_name = pattern in names
        others = node_filter(nodes, None if is_name else pattern, op, module)

        def picks(node: Node) -> bool:
            # A module's weights belong to it too, but nothing happens at them.
            if module and not (pattern or op) and node.role in (Role.CONSTANT, Role.VARIABLE):
                return False
            return others(node) and (not is_name or pattern in names_of(node))

        if not (picked := [node.name for node in nodes if picks(node)]):
            known = names if pattern else {n.op for n in nodes} if op else set(modules_of(nodes))
            near = suggestion(pattern or op or module or "", known)
            raise StepperError(f"No node matches {self.repl.typed_arguments()}.{near}")
        if typed is None or typed in names:
            return picks, []
        which = picked[0] if len(picked) == 1 else f"{len(picked):,} nodes, from {picked[0]} on"
        row = f" For row {typed}: break #{typed}" if typed.isdecimal() and not is_name else ""
        return picks, [one_line(f"It matches {which}.{row}")]

    @staticmethod
    def _is_pattern(text: str, nodes: list[Node]) -> bool:
        try:
            return any(map(node_filter(nodes, text), nodes))
        except StepperError:
            return False

    def _whole_name(self, text: str) -> str:
        """The name that a row number, a part or an alias stands for. Other text stays as it is."""
        try:
            name = self.repl.call.names.whole_name(text)
        except AmbiguousNameError:
            raise
        except StepperError:
            return text
        if self.stepper.knows(text):
            return self.stepper.locate_node(text).node.name
        return name

    @command(example="breaks")
    def do_breaks(self, args: Namespace) -> None:
        """List the breakpoints and the watches."""
        lines = [f"{n}  break {b.description}" for n, b in self.stepper.breakpoints.items()]
        lines = lines or ["No breakpoints."]
        self.repl.say(*lines, *(f"{n}  watch {w.text}" for n, w in self.repl.watches.items()))

    @command(
        argument(
            "numbers", nargs="*", type=positive, metavar="N", help="by default, every breakpoint"
        ),
        example="delete 1",
    )
    def do_delete(self, args: Namespace) -> None:
        """Delete breakpoints or watches."""
        breakpoints, watches = self.stepper.breakpoints, self.repl.watches
        for number in set(args.numbers) - breakpoints.keys() - watches.keys():
            raise StepperError(f"There is no breakpoint or watch {number}.")
        if not (args.numbers or breakpoints):
            self.repl.say("No breakpoints.")
        for number in dict.fromkeys(args.numbers or breakpoints):
            is_watch = watches.pop(number, None) is not None
            breakpoints.pop(number, None)
            self.repl.say(f"Deleted {'watch' if is_watch else 'breakpoint'} {number}.")

    @command(
        argument(
            "expression",
            nargs="?",
            metavar="EXPRESSION",
            help="an expression or a NAME; by default, show the watches",
        ),
        aliases=("display",),
        expression_at=lambda words: 0,
        example="watch np.abs(`d`).max()",
    )
    def do_watch(self, args: Namespace) -> None:
        """Show an expression's value after every move."""
        watches = self.repl.watches
        if args.expression is None:
            for number in watches:
                self.repl.show_watch(number)
            if not watches:
                self.repl.say("No watches.")
            return
        text = args.expression.strip()
        if (typed := self.as_name(text)) is not None:
            name, slices = self.split_slices(typed)
            text = f"`{self.repl.call.names.whole_name(name)}`{''.join(slices)}"
        expression = Expression(text)
        number = self.repl.next_number()
        watches[number] = expression
        self.repl.show_watch(number)

    @command(
        argument("numbers", nargs="*", type=positive, metavar="N", help="by default, every watch"),
        aliases=("unwatch",),
        example="undisplay 1",
    )
    def do_undisplay(self, args: Namespace) -> None:
        """Delete watches."""
        watches = self.repl.watches
        for number in set(args.numbers) - watches.keys():
            raise StepperError(f"There is no watch {number}.")
        for number in dict.fromkeys(args.numbers or watches):
            del watches[number]
            self.repl.say(f"Deleted watch {number}.")
