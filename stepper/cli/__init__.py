"""The command line."""

from __future__ import annotations

import io
import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

from stepper.analysis.report import Report
from stepper.cli.check import check_command
from stepper.cli.diff import diff_command
from stepper.cli.helping import help_command
from stepper.cli.options import parse
from stepper.cli.output import page_asked_for
from stepper.cli.precision import precision_command
from stepper.cli.step import step_command
from stepper.errors import StepperError
from stepper.internal_errors import InternalError, describe
from stepper.programs.diff.signals import Signalled
from stepper.programs.early_interrupt import imports_are_done
from stepper.programs.scripts import ScriptError
from stepper.programs.shutdown import Shutdown
from stepper.text import printable
from stepper.values.files import check_fillable

_COMMANDS = {
    "step": step_command,
    "check": check_command,
    "diff": diff_command,
    "precision": precision_command,
}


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
    options = Namespace(verb="step", json=False)
    try:
        if [*arguments[:1]] == ["help"]:
            return help_command(arguments[1:])
        options = parse(arguments)
        if options.save is not None:
            # Now, since the work may be long, and a script may change the current folder.
            options.save_name = options.save.expanduser()
            check_fillable(options.save_name)
            options.save = options.save_name.absolute()
        options.page = page_asked_for(options)
        return _COMMANDS[options.verb](options)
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
    if options.json and not getattr(options, "has_printed_json", False):
        print(json.dumps(Report.cannot_tell(reason).to_dict() | {"error": reason}))
    return 2
