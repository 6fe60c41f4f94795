"""The command line."""

from __future__ import annotations

import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from stepper.cli.checking import check_command
from stepper.cli.diffing import diff_command
from stepper.cli.options import parse
from stepper.cli.stepping import step_command
from stepper.errors import StepperError
from stepper.programs.scripts import ScriptError
from stepper.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = Namespace(verb="step", json=False)
    try:
        options = parse(arguments)
        return {"step": step_command, "check": check_command, "diff": diff_command}[options.verb](
            options
        )
    except ScriptError as error:
        sys.stderr.write(printable(str(error)))
        status, reason = 1 if options.verb == "step" else 2, str(error).strip().splitlines()[-1]
    except StepperError as error:
        status, reason = 2, str(error)
        print(
            printable(f"ERROR: {reason.replace(chr(10) + 'Did you', ' Did you')}"), file=sys.stderr
        )
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        status, reason = 2, f"{error.filename}: {error.strerror}."
        print(printable(f"ERROR: {reason}"), file=sys.stderr)
    if options.json:
        print(json.dumps({"ok": False, "error": reason}))
    return status
