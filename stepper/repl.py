"""The prompt's loop, on cmd2: reads a line, completes it on Tab, and runs its command."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Iterable
from typing import Any

import cmd2

from stepper.errors import StepperError
from stepper.prompt import commands, completion
from stepper.prompt.calls import NextStop
from stepper.prompt.names import as_typed
from stepper.prompt.prompt import Prompt
from stepper.prompt.render.tables import shortened
from stepper.text import one_line

#: The commands that an empty line repeats.
_REPEATED = ("step", "next", "back", "up", "down", "list")


class Repl(Prompt):
    """A `Prompt` with every command installed. It takes `Prompt`'s arguments but the first."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__([group() for group in commands.GROUPS], *args, **kwargs)
        #: Whether Ctrl-C cut short a command that nobody typed, such as one given with -c.
        self.cut_short = False
        self._is_typed = False
        self._to_repeat = self._status = ""
        self.syntaxes = commands.syntaxes()
        self.syntax_of = {s.name: s for s in itertools.chain(*self.syntaxes.values())}
        for syntax in self.syntax_of.values():
            self.aliases.update(dict.fromkeys(syntax.aliases, syntax.name))

    def interact(self) -> NextStop | None:
        """Run commands until one resumes the program, and return where that is to stop next.

        Returns None after `quit`, and raises EOFError when there is no more input.
        """
        self.next_stop = None
        while True:
            self._is_typed = not self._queue and self.has_user()
            if self.fancy:
                self._status = self._status_line()
            try:
                line = self.next_line()
            except KeyboardInterrupt:
                if not self.has_user():
                    raise
                self.say("^C (type quit to leave)")
                continue
            if self._is_typed and self.interactive and not line.strip():
                line = self._to_repeat
            name = self.statement_parser.parse(line).command
            # `list` is repeated without its argument, so that it shows the next lines.
            self._to_repeat = "" if name not in _REPEATED else "list" if name == "list" else line
            is_over = self.onecmd_plus_hooks(line)
            self.previous_command = name or self.previous_command
            if is_over:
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
        """Record that Ctrl-C stopped the latest command. If nobody typed it, the run has failed."""
        self.cut_short |= not self._is_typed

    def show_interruption(self) -> None:
        self.note_interruption()
        super().show_interruption()

    def _status_line(self) -> str:
        call, frame = self.call, self.call.stepper.frame
        place = f" in {one_line(str(frame.path[-1]))}" if frame.path else ""
        done = f"{len(frame.done):,} of {len(frame.closure.order):,} run{place}"
        start, end = f" Run #{call.number} | {done} | ", "? for help "
        if not frame.closure.order:
            return start + end
        node, room = call.current.node, self.screen.columns - len(start + end) - 3
        here = (
            f"{node.name} in {node.module}" if node.module and "/" not in node.name else node.name
        )
        return f"{start}{shortened([one_line(here)], max(room, 10))[0]} | {end}"

    # cmd2's hooks

    def default(self, statement: cmd2.Statement) -> None:
        raise commands.not_a_command(self, statement.command)

    def get_bottom_toolbar(self) -> str:
        # Another thread calls this, so it must not touch the stepper.
        return self._status

    def complete(
        self, text: str, line: str, begidx: int, endidx: int, custom_settings: Any = None
    ) -> cmd2.Completions:
        before = line[:begidx].split()
        name = self.aliases.get(before[0], before[0]) if before else "help"
        syntax = self.syntax_of.get(name)
        frames, columns = self.call.stepper.run.frames, self.screen.columns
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
        elif name == "modules" or (before[-1] in ("-m", "--module") and name != "trace"):
            return completion.menu(completion.modules_with(frames, text), text, as_typed, columns)
        else:
            head, tick, start = text.rpartition("`")
            return completion.menu(
                completion.names_with(frames, start),
                start,
                lambda found: f"{head}`{found}`" if tick else as_typed(found),
                columns,
            )
        return cmd2.Completions.from_values(
            [option for option in options if option.startswith(text)]
        )
