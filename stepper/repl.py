"""The prompt. It parses and prints; the position and the stop rules are the engine's."""

from __future__ import annotations

import itertools
import re
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import cmd2

from stepper import commands
from stepper.analysis.filters import Filters
from stepper.analysis.profile import costs
from stepper.analysis.report import Report
from stepper.calls import Call, Order
from stepper.errors import NotComputedError, OpError, StepperError
from stepper.expressions import Expression
from stepper.frame import Frame
from stepper.graph import Node, Path, Role, Tensor
from stepper.node_stepper import Breakpoint
from stepper.patterns import names_of
from stepper.render import listings, nodes
from stepper.render.progress import counting
from stepper.render.tensors import Format, value_text
from stepper.render.tracer import Tracer
from stepper.settings import Settings
from stepper.terminal import Terminal
from stepper.text import abridged, one_line

_MOST_COMPLETIONS = 500


class Repl(Terminal):
    """One prompt serves all of a program's calls, so breakpoints and history carry over."""

    call: Call

    def __init__(
        self,
        filters: Filters,
        settings: Settings,
        first_commands: Iterable[str] = (),
        *,
        fancy: bool = True,
        reads_input: bool = True,
    ) -> None:
        groups = [group() for group in commands.GROUPS]
        super().__init__(groups, settings, first_commands, fancy=fancy, reads_input=reads_input)
        self.filters = filters
        self.watches: dict[int, Expression] = {}
        self.tracer: Tracer | None = None
        #: Set by a command that sends the program on.
        self.order: Order | None = None
        self.next_number = itertools.count(1).__next__
        self.syntaxes = commands.syntaxes()
        self._breakpoints: dict[int, Breakpoint] = {}
        self._effects_told: set[Node] = set()
        self.syntax_of = {s.name: s for s in itertools.chain(*self.syntaxes.values())}
        for syntax in self.syntax_of.values():
            self.aliases.update(dict.fromkeys(syntax.aliases, syntax.name))

    def format(self) -> Format:
        return Format(*(self.settings[name] for name in ("precision", "edge_items", "line_width")))

    def typed_arguments(self) -> str:
        return self.current_command.args.strip() if self.current_command is not None else ""

    def attach(self, call: Call) -> None:
        self.call, self._effects_told = call, set()
        call.stepper.breakpoints = self._breakpoints

    def set_tracer(self, tracer: Tracer | None) -> None:
        if self.tracer is not None:
            self.tracer.close()
        self.tracer = tracer

    def interact(self) -> Order | None:
        """Take commands until one gives an order, or quits. Raises EOFError if they run out."""
        self.order = None
        while True:
            try:
                line = self.next_line()
            except KeyboardInterrupt:
                if not self.attended():
                    raise
                self.say("^C (type quit to leave)")
                continue
            if self.onecmd_plus_hooks(line):
                return self.order
            self.call.ended &= self.call.stepper.at_end

    def onecmd(self, statement: cmd2.Statement | str, *, add_to_history: bool = True) -> bool:
        try:
            return super().onecmd(statement, add_to_history=add_to_history)
        except KeyboardInterrupt:
            self.show_interruption()
        except Exception as error:
            if self.settings["debug"]:
                self.say(traceback.format_exc())
            if not isinstance(error, StepperError):
                raise
            self.show_error(error)
        return False

    # What stops and moves print

    def show_start(self) -> None:
        stepper = self.call.stepper
        frame = stepper.frame
        shown = nodes.around(frame, next(frame.pending(), None), max(self.screen.lines - 9, 5))
        total = len(frame.closure.order)
        self.say(
            f"Run #{self.call.number}: start", *listings.order_lines(stepper, frame, shown, total)
        )

    def show_end(self, order: Order, passing: Sequence[tuple[Path, Tensor]]) -> None:
        call, run = self.call, self.call.stepper.run
        self.say(f"Run #{call.number}: end")
        if passing:
            self.say(*listings.passing_lines(order.filter_name, passing))
        elif order.profile:
            rows = sorted(costs(run.root, lambda node: True), key=lambda row: -row.seconds)
            self.say(*listings.profile_table(rows, None, max(self.screen.lines - 6, 20)))
        else:
            self.say(*listings.fetch_lines(call.stepper))
        self.after_move()

    def show_position(self) -> None:
        stepper = self.call.stepper
        frame = stepper.frame
        node = next(frame.pending(), None)
        where = "At the end." if node is None else f"Next to run: {one_line(node.name)}"
        self.say(*nodes.surroundings(stepper, frame, node), "", where)

    def show_interruption(self) -> None:
        self.say("Interrupted.")
        self.show_position()

    def show_error(self, error: StepperError) -> None:
        if isinstance(error, NotComputedError):
            self.error(str(error), prefix="")
            return
        self.error(str(error))
        if isinstance(error, OpError) and error.op is not None:
            self._stand_at(error)

    def _stand_at(self, error: OpError) -> None:
        assert error.op is not None
        self.call.error, self.call.repaired = error, False
        node = error.op
        hints = [f"ni -a {_typed(node.name)}", *(f"pt {_typed(t.name)}" for t in node.inputs[:2])]
        hints += [f"inject {_typed(t.name)} VALUE" for t in (node.outputs or node.inputs)[:1]]
        self.say(
            f"Stopped before {one_line(node.name)}. Try:", *(f"  {hint}" for hint in hints), "  run"
        )

    def show_report(self, report: Report, *, go: bool = True) -> None:
        """Print a report, and stand at its node: after it or, if it fails, before it."""
        report.made_up = list(self.call.made_up)
        self.say(str(report))
        if not go or report.site is None:
            return
        stepper = self.call.stepper
        try:
            with counting(stepper):
                stepper.go_to(*report.site)
        except OpError as error:
            self._stand_at(error)
            return
        self.call.error = None
        if stepper.reached is not None:
            self.say("", *nodes.surroundings(stepper, *stepper.reached))
        self.after_move()

    def after_move(self) -> None:
        fired = self.call.stepper.run.context.effects.nodes
        # That a print cannot be taken back goes without saying.
        untold = [
            n for n in fired if n not in self._effects_told and not n.word.startswith("print")
        ]
        self._effects_told.update(untold)
        if untold:
            names = one_line(abridged([node.name for node in untold]))
            self.say(
                f"Note: {names} touched state that cannot be undone. Leaving will not undo it."
            )
        for number in self.watches:
            self.show_watch(number)

    def show_watch(self, number: int) -> None:
        watch = self.watches[number]
        try:
            text = value_text(watch.evaluate(self.call.stepper.peek), self.format())
        except NotComputedError:
            text = "(not computed yet)"
        except StepperError as error:
            text = f"({error})"
        self.say(f"Watch {number}: {watch.text} = {text}")

    # cmd2's hooks

    def get_bottom_toolbar(self) -> str:
        # Called from another thread, so it only reads what is already there.
        frame = self.call.stepper.frame
        place = f" in {one_line(str(frame.path[-1]))}" if frame.path else ""
        done = f"{len(frame.done):,} of {len(frame.closure.order):,} nodes run{place}"
        return f" Run #{self.call.number} | {done} | help lists the commands, Tab completes"

    def complete(
        self, text: str, line: str, begidx: int, endidx: int, custom_settings: Any = None
    ) -> cmd2.Completions:
        before = line[:begidx].split()
        name = self.aliases.get(before[0], before[0]) if before else "help"
        syntax = self.syntax_of.get(name)
        options: Iterable[str]
        if name == "help" or syntax is None:
            options = [*self.get_all_commands(), *self.aliases]
        elif before[-1] in ("-w", "--write") or name in ("diff", "run_script", "dump"):
            return self.path_complete(text, line, begidx, endidx)
        elif text.startswith("-"):
            options = (option for argument in syntax.arguments for option in argument.names)
        elif before[-1] == "-f":
            options = self.filters.by_name
        elif name == "set":
            options = (row[0] for row in self.settings.rows())
        else:
            head, tick, _ = text.rpartition("`")
            frames = reversed(self.call.stepper.run.frames)
            start = text[len(head + tick) :]
            found = (n for frame in frames for n in _names_from(frame, start))
            options = (f"{head}`{n}`" if tick else _typed(n) for n in found)
            return cmd2.Completions.from_values(list(itertools.islice(options, _MOST_COMPLETIONS)))
        return cmd2.Completions.from_values(
            [option for option in options if option.startswith(text)]
        )


def _names_from(frame: Frame, start: str) -> Iterable[str]:
    """Names that begin so. A tensor's is left out where its node's would do and is shorter."""
    graph = frame.closure.graph
    found = {graph.nodes[name] for name in graph.nodes if name.startswith(start)}
    found |= {graph.tensors[name].node for name in graph.tensors if name.startswith(start)}
    for node in frame.closure.sorted(found & frame.closure.position.keys()):
        names = [name for name in names_of(node) if name.startswith(start) and name.isprintable()]
        redundant = len(node.outputs) == 1 and len(names) == 2 and names[1].startswith(names[0])
        yield from names[:1] if redundant or node.role is Role.CONSTANT else names


def _typed(name: str) -> str:
    """A name as it is typed in a command."""
    return one_line(f'"{name}"' if re.search(r"\s", name) else name)
