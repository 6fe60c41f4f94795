"""`stepper diff`, of one script or two."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from stepper.analysis.tolerance import Limits
from stepper.cli.concluding import conclude
from stepper.cli.opening import refuse_other_options
from stepper.errors import StepperError
from stepper.programs.diffing.lockstep import diff_scripts
from stepper.programs.diffing.messages import Script
from stepper.values.files import protect


def are_scripts(options: Namespace) -> bool:
    """Whether scripts are to be compared. Options that are for the other kind are refused."""
    paths = [path for path in (options.reference, options.candidate) if path is not None]
    scripts = [path for path in paths if path.suffix.lower() == ".py"]
    if scripts and scripts != paths:
        raise StepperError(f"{scripts[0]} is a script, and can only be compared with a script.")
    refuse_other_options(options, script=bool(scripts))
    return bool(scripts)


def diff_scripts_command(options: Namespace) -> int:
    """Compare the programs that the command line names, and return the exit status."""
    paths = [
        _readable(path) for path in (options.reference, options.candidate or options.reference)
    ]
    arguments = _arguments_of_each(options.arguments)
    is_repeated = paths[0].samefile(paths[1]) and arguments[0] == arguments[1]
    if is_repeated and (options.rtol, options.atol) != (None, None):
        raise StepperError("A script that runs twice is compared bit for bit, with no tolerance.")
    reference, candidate = (
        Script(path, tuple(own), is_repeated, options.module, options.memory_limit)
        for path, own in zip(paths, arguments, strict=True)
    )
    verdict = diff_scripts(
        reference,
        candidate,
        Limits(options.rtol, options.atol),
        sys.stderr if options.json else sys.stdout,
        wants_calls=bool(options.interactive or options.command or options.save or options.page),
    )
    return conclude(options, verdict.report, verdict.run)


def _readable(path: Path) -> Path:
    path = path.expanduser()
    try:
        path.open("rb").close()
    except OSError as error:
        raise StepperError(f"Cannot read {path}: {error.strerror}.") from error
    protect(path, "a script that is being compared")
    return path


def _arguments_of_each(words: list[str]) -> tuple[list[str], list[str]]:
    """What follows a second `--` is the candidate's, in the place of what comes before."""
    if "--" not in words:
        return words, words
    return words[: words.index("--")], words[words.index("--") + 1 :]
