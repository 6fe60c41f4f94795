"""`stepper precision`."""

from __future__ import annotations

from argparse import Namespace
from functools import partial
from pathlib import Path

from stepper.analysis.precision.feeds import Progress
from stepper.analysis.precision.planning import plan_precision
from stepper.analysis.tolerance import Limits
from stepper.cli.concluding import conclude
from stepper.cli.feeding import feed
from stepper.cli.feeds import feeds_in, is_data_set
from stepper.cli.opening import open_file
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.prompt.render.progress import Ticker


def precision_command(options: Namespace) -> int:
    """Plan the conversion of the model that the command line names, and return the exit status."""
    if options.file.suffix.lower() == ".py":
        raise StepperError(
            f"{options.file} is a script. Give a model file or, in Python, use st.precision."
        )
    sess = open_file(options.file, options)
    is_folder = is_data_set(options.feeds)
    made_up: dict[str, None] = {}

    def start(archive: Path | None) -> Run:
        model = feed(sess, options, archive, quiet=is_folder)
        made_up.update(dict.fromkeys(model.made_up))
        return model.start(memory_limit=options.memory_limit)

    if is_folder:
        calls = {file.name: partial(start, file) for file in feeds_in(options.feeds)}
    else:
        calls = {"": partial(Run.trial, start(options.feeds))}
    limits, progress = Limits(options.rtol, options.atol), Progress()
    with Ticker(partial(str, progress)):
        report = plan_precision(sess.backend, calls, options.to, limits, options.write, progress)
    report.made_up = list(made_up)
    return conclude(options, report, None)
