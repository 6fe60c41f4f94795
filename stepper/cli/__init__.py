"""The command line. Each command has a file of its name, with its options and its work."""

from __future__ import annotations

import io
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stepper.cli.check import CheckOptions, check_command
from stepper.cli.diff import DiffOptions, diff_command
from stepper.cli.feeds import is_data_set
from stepper.cli.options import Options, Parser, is_script
from stepper.cli.output import Reporter
from stepper.cli.precision import PrecisionOptions, precision_command
from stepper.cli.step import StepOptions, step_command
from stepper.errors import StepperError, suggestion
from stepper.internal_errors import InternalError, describe
from stepper.programs.diff.signals import Signalled
from stepper.programs.early_interrupt import imports_are_done
from stepper.programs.scripts import ScriptError
from stepper.programs.shutdown import Shutdown
from stepper.text import printable

#: The function that runs each command, by the class of its options.
_COMMANDS: dict[type[Options], Callable[[Any, Reporter], int]] = {
    StepOptions: step_command,
    CheckOptions: check_command,
    DiffOptions: diff_command,
    PrecisionOptions: precision_command,
}
#: The commands that are typed by name. `stepper FILE` has no name to type.
_NAMED = {kind.name: kind for kind in _COMMANDS if kind is not StepOptions}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status.

    Without `arguments` it is this process's own, and the process ends with a script that it runs.
    """
    Shutdown.owns_process = arguments is None
    try:
        imports_are_done()
        try:
            return _run(sys.argv[1:] if arguments is None else arguments)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt as error:
        number = error.signal if isinstance(error, Signalled) else signal.SIGINT
        cause = "" if number == signal.SIGINT else f" by {number.name}"
        print(f"Interrupted{cause}.", file=sys.stderr)
        return 128 + number
    except BrokenPipeError:
        # Python would complain again as it flushes at exit.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141


def _run(arguments: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    reporter = None
    try:
        if [*arguments[:1]] == ["help"]:
            return _help(" ".join(arguments[1:]))
        options = parse(arguments)
        reporter = Reporter(options)
        reporter.check_destinations()
        return _COMMANDS[type(options)](options, reporter)
    except ScriptError:
        return 1
    except InternalError as error:
        reason = str(error).partition("\n")[0]
    except StepperError as error:
        reason = str(error)
        print(
            printable(f"ERROR: {reason.replace(chr(10) + 'Did you', ' Did you')}"), file=sys.stderr
        )
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}."
        print(printable(f"ERROR: {reason}"), file=sys.stderr)
    except Exception as error:
        print(f"ERROR: {describe(error)}", file=sys.stderr)
        reason = describe(error).partition("\n")[0]
    if reporter is not None:
        reporter.report_error(reason)
    return 2


def parsers() -> list[Parser]:
    """Each command's parser, for the manual."""
    return [kind.parser() for kind in _COMMANDS]


def parse(arguments: Sequence[str]) -> Options:
    """The options of a command line, as an instance of its command's class."""
    own, rest = list(arguments), []
    if "--" in own:
        own, rest = own[: own.index("--")], own[own.index("--") + 1 :]
    kind = _NAMED[own.pop(0)] if own and own[0] in _NAMED else StepOptions
    # In `--trace model.onnx`, the file is not the option's pattern.
    if own[:1] == ["--trace"] and own[1:2] and Path(own[1]).exists():
        own[0] = "--trace="
    parser = kind.parser()
    parsed, unknown = parser.parse_known_intermixed_args(own)
    values = vars(parsed)
    files = [path for key in ("file", "reference", "candidate") if (path := values.pop(key, None))]
    if unknown:
        hint = ". A script's own arguments go after --" if is_script(files[0]) else ""
        near = suggestion(unknown[0], re.findall(r"--[\w-]+", parser.format_help()))
        if kind is StepOptions and not files[0].exists():
            near = suggestion(str(files[0]), [*_NAMED, "help"]) or near
        advice = near or f" See: {parser.prog} --help"
        raise StepperError(f"unrecognized arguments: {' '.join(unknown)}{hint}.{advice}")
    options = kind(files=files, arguments=rest, **values)
    if (options.jobs or options.scheduler) and not is_data_set(options.feeds):
        parser.error("--jobs and --scheduler need --feeds with a folder")
    return options


def _help(topic: str) -> int:
    """`stepper help`: print the help of the command line, or of one of the prompt's commands."""
    if topic in ("", "-h", "--help", *_NAMED):
        _NAMED.get(topic, StepOptions).parser().print_help()
        return 0
    # Imported here, since cmd2 is slow to import.
    from stepper.prompt.commands import syntaxes

    groups = syntaxes().values()
    commands = {name: s for group in groups for s in group for name in (s.name, *s.aliases)}
    if topic not in commands:
        raise StepperError(f"There is no help on {topic}.{suggestion(topic, [*_NAMED, *commands])}")
    print(commands[topic].help(shutil.get_terminal_size().columns - 1))
    return 0
