"""`stepper diff`, where a side is a .npz file of named tensors."""

from __future__ import annotations

from argparse import Namespace

from stepper.analysis.diff.named_values import (
    AgainstNamedValues,
    NamedValues,
    between_named_values,
    is_archive,
)
from stepper.analysis.diff.signatures import stored_feeds
from stepper.analysis.tolerance import Limits
from stepper.cli.concluding import conclude
from stepper.cli.feeding import given_feeds
from stepper.cli.opening import open_file, teller
from stepper.errors import StepperError
from stepper.prompt.render.progress import NodeCounter


def has_archive(options: Namespace) -> bool:
    """Whether the command line names a .npz file as a side."""
    return is_archive(options.reference) or is_archive(options.candidate)


def diff_archives_command(options: Namespace) -> int:
    """Compare saved tensors with a model or with each other, and return the exit status."""
    sides, limits = [options.reference, options.candidate], Limits(options.rtol, options.atol)
    if options.candidate is None:
        raise StepperError(f"{options.reference} needs a model or another .npz to compare with.")
    for name in ("plot", "save", "dim"):
        if getattr(options, name):
            raise StepperError(f"--{name} does not apply to a .npz file.")
    saved = [NamedValues.of(side) for side in sides if is_archive(side)]
    if len(saved) == 2:
        return conclude(options, between_named_values(saved[0], saved[1], limits), None)
    is_reference = is_archive(options.reference)
    sess = open_file(options.candidate if is_reference else options.reference, options)
    given = given_feeds(sess, options, options.feeds, teller(options))
    run = sess.start(memory_limit=options.memory_limit)
    run = saved[0].feeding(run, stored_feeds(sess.backend, given))
    with NodeCounter() as counter:
        report = AgainstNamedValues(run, saved[0], limits, counter, is_reference).report()
    return conclude(options, report, run)
