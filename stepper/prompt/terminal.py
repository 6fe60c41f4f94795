"""The prompt's input and output, on cmd2, with its shell features turned off."""

from __future__ import annotations

import inspect
import io
import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import cmd2
from cmd2.parsing import StatementParser
from rich.text import Text

from stepper.errors import StepperError
from stepper.internal_errors import describe, is_from_a_signal
from stepper.prompt.render.tensors import MARK, UNMARK
from stepper.prompt.settings import Settings
from stepper.text import printable, wrapped

_STYLES = {
    r"(?m)^ +-->.*?\] \S+": "bold cyan",
    r"(?m)^(Run #\d+: \w+|Continued to .*:|Tensor \".*\":|Breakpoint \d+:)": "bold",
    r"(?<![\w/.])-?(nan|inf)\b": "bold red",
    r"(?m)^(ERROR:|(NaN|Inf) (starts|comes) .*|The models part .*|Node .* fails\.)": "bold red",
    r"(?m)^(Legend:|        I holds).*": "dim",
}
# Beyond this, colouring takes longer than reading.
_MOST_COLOURED = 500_000
_MOST_FILES = 1000


class _RawParser(StatementParser):
    """Splits off only a line's command. cmd2's parser would act on `>`, `|`, `;` and quotes."""

    def parse(self, line: str) -> cmd2.Statement:
        if line.lstrip().startswith("#"):
            return cmd2.Statement("", raw=line)
        command, args = [*re.sub(r"^\?", "? ", line.strip()).split(None, 1), "", ""][:2]
        return cmd2.Statement(args, raw=line, command=self.aliases.get(command, command))


class _Removed:
    """A descriptor that hides one of cmd2's own commands, so that ours can take its name."""

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError


class Terminal(cmd2.Cmd):
    """Reads commands from `-c`, files and standard input, and prints their output."""

    do_help = do_set = do_history = do_run_script = do_quit = _Removed()

    def __init__(
        self,
        command_sets: Iterable[cmd2.CommandSet[Any]],
        settings: Settings,
        commands: Iterable[str],
        *,
        fancy: bool,
        reads_input: bool,
    ) -> None:
        """`commands` run first. Then, with `reads_input`, standard input is read.

        `fancy` allows colours, a pager, completion and a status line, if there is a terminal.
        """
        #: Whether a person is typing, so that a failed command need not fail the program.
        self.interactive = reads_input and sys.stdin is not None and sys.stdin.isatty()
        self.fancy = fancy and self.interactive and sys.stdout.isatty()
        super().__init__(
            stdin=sys.stdin if self.fancy else io.StringIO(),
            allow_cli_args=False,
            allow_clipboard=False,
            allow_redirection=False,
            command_sets=command_sets,
            enable_bottom_toolbar=self.fancy,
        )
        # cmd2's other commands run shells and editors, which a debugger does not need.
        for name in self.get_all_commands():
            if self.find_commandset_for_command(name) is None:
                setattr(self, f"do_{name}", None)
        self.statement_parser = _RawParser(terminators=[], shortcuts={})
        self.prompt = "stepper> "
        self.settings = settings
        self.failed = False
        self._reads_input = reads_input
        self._queue = deque(commands)
        self._files_read = 0

    @property
    def screen(self) -> os.terminal_size:
        """The terminal's size."""
        return shutil.get_terminal_size()

    @property
    def width(self) -> int | None:
        """How long a line may be. A file or a pipe has no limit, so it gets whole names."""
        # The pager keeps the last column for itself.
        return max(self.screen.columns - 1, 40) if sys.stdout.isatty() else None

    def has_user(self) -> bool:
        """Whether a person answers `input()`: at a terminal, or in a notebook that replaced it."""
        return self.interactive or not inspect.isbuiltin(input)

    def queue_file(self, name: str) -> None:
        """Have a file's commands run next."""
        self._files_read = self._files_read + 1 if self._queue else 1
        if self._files_read > _MOST_FILES:
            self._queue.clear()
            raise StepperError(f"{name} seems to run itself.")
        try:
            lines = Path(name).expanduser().read_text("utf-8-sig").splitlines()
        except OSError as error:
            raise StepperError(f"Cannot read {name}: {error.strerror}.") from error
        except UnicodeError as error:
            raise StepperError(f"{name} is not UTF-8 text.") from error
        # The blank line keeps the queue from looking empty while the file's last command runs.
        self._queue.extendleft(reversed([*lines, ""]))

    def next_line(self) -> str:
        """The next queued command or else a line of input. Raises EOFError if there is neither."""
        if self._queue:
            return self._echoed(self._queue.popleft())
        if not self._reads_input:
            raise EOFError
        if self.fancy:
            return self.main_session.prompt(self.prompt)
        try:
            if self.has_user():
                return input(self.prompt)
            return self._echoed(input().encode().decode("utf-8-sig"))
        except UnicodeError as error:
            self.error("Standard input is not UTF-8 text.")
            raise EOFError from error
        except (OSError, RuntimeError, ValueError) as error:
            # No input at all: it is closed, or captured by pytest or a notebook runner.
            raise EOFError from error

    def _echoed(self, line: str) -> str:
        if line.strip() and (self.settings["echo"] or self.interactive):
            self.say(self.prompt + line)
        return line

    def say(self, *lines: str) -> None:
        """Print some lines."""
        self._write(lines, paged=False)

    def page(self, lines: Sequence[str]) -> None:
        """Print some lines, through a pager if they overflow a terminal."""
        self._write(lines, paged=True)

    def _write(self, lines: Sequence[str], paged: bool) -> None:
        text = printable("\n".join(lines))
        if not paged:
            text = wrapped(text)
        if not self.fancy or len(text) > _MOST_COLOURED:
            print(text.replace(MARK, "").replace(UNMARK, ""), flush=True)
            return
        pieces = re.split(f"[{MARK}{UNMARK}]", text)
        styled = Text.assemble(*((piece, "reverse" * (i % 2)) for i, piece in enumerate(pieces)))
        for pattern, style in _STYLES.items():
            styled.highlight_regex(pattern, style)
        if paged and not self._queue and text.count("\n") >= self.screen.lines - 2:
            self.ppaged(styled, chop=True)
        else:
            self.poutput(styled)

    def error(self, message: str, prefix: str = "ERROR: ") -> None:
        """Print an error, and remember that a command has failed."""
        self.failed = True
        self.say(prefix + message)

    def pexcept(self, exception: BaseException, **kwargs: Any) -> None:
        if isinstance(exception, BrokenPipeError) or not isinstance(exception, Exception):
            raise exception
        if isinstance(exception, OSError | StepperError):
            self.error(f"{type(exception).__name__}: {exception}")
        elif self.interactive and not is_from_a_signal(exception):
            # The user may have waited long to get to this call, and has other commands to try.
            self.error(describe(exception))
        else:
            raise exception
