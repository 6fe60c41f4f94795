"""The cmd2 application: reads a line, completes it, and runs its command."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Iterable
from typing import Any

import cmd2

from stepper.engine.frame import Frame
from stepper.errors import StepperError
from stepper.graph import Role
from stepper.prompt import commands
from stepper.prompt.calls import NextStop
from stepper.prompt.patterns import names_of
from stepper.prompt.prompt import Prompt, as_typed
from stepper.text import one_line

_MOST_COMPLETIONS = 500


class Repl(Prompt):
    """The prompt with its commands. It takes the arguments of `Prompt` that follow those."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__([group() for group in commands.GROUPS], *args, **kwargs)
        #: Whether Ctrl-C cut short a command that nobody typed, such as one given with -c.
        self.cut_short = False
        self._is_typed = False
        self.syntaxes = commands.syntaxes()
        self.syntax_of = {s.name: s for s in itertools.chain(*self.syntaxes.values())}
        for syntax in self.syntax_of.values():
            self.aliases.update(dict.fromkeys(syntax.aliases, syntax.name))

    def interact(self) -> NextStop | None:
        """Take commands until one sends the program on, or quits. Raises EOFError at their end."""
        self.next_stop = None
        while True:
            self._is_typed = not self._queue and self.attended()
            try:
                line = self.next_line()
            except KeyboardInterrupt:
                if not self.attended():
                    raise
                self.say("^C (type quit to leave)")
                continue
            if self.onecmd_plus_hooks(line):
                return self.next_stop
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

    def note_interruption(self) -> None:
        """Note that Ctrl-C stopped the latest command."""
        self.cut_short |= not self._is_typed

    def show_interruption(self) -> None:
        self.note_interruption()
        super().show_interruption()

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
        elif before[-1] in ("-w", "--write") or name in ("diff", "run_script", "dump", "save"):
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
            options = (f"{head}`{n}`" if tick else as_typed(n) for n in found)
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
