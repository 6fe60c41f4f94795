"""`stepper diff`."""

from __future__ import annotations

from argparse import Namespace

from stepper.analysis.diff.comparison import Comparison, against_whole_run, start_beside
from stepper.analysis.diff.pairing import Limits
from stepper.cli.concluding import conclude
from stepper.cli.feeding import Model, feed
from stepper.cli.opening import open_file
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import StepperError, import_extra
from stepper.prompt.render.pictures import save_drift
from stepper.prompt.render.progress import NodeCounter


def diff_command(options: Namespace) -> int:
    if options.plot is not None:
        if options.candidate is None:
            raise StepperError("--plot needs two models.")
        import_extra("matplotlib", "plot")
    reference = open_file(options.reference, options)
    limits = Limits(options.rtol, options.atol)
    if options.candidate is None:
        model = feed(reference, options, options.feeds)
        run = model.start(memory_limit=options.memory_limit)
        with NodeCounter() as counter:
            report = against_whole_run(run, limits, counter)
    else:
        candidate = open_file(options.candidate, options)
        model, theirs, run = _feed_both(reference, candidate, options)
        with NodeCounter() as counter:
            comparison = Comparison(theirs, run, limits, counter)
            report = comparison.report
            if options.plot is not None:
                save_drift(options.plot, comparison.drift(), report.node)
    report.made_up = model.made_up
    return conclude(options, report, run)


def _feed_both(
    reference: Session, candidate: Session, options: Namespace
) -> tuple[Model, Run, Run]:
    """Feeds may use either model's names. One that is to be made up fits the stricter model."""

    def fixed_sizes(sess: Session) -> int:
        return sum(isinstance(size, int) for t in sess.graph.inputs for size in t.shape or ())

    first, second = reference, candidate
    if not reference.backend.example_feeds and (
        candidate.backend.example_feeds or fixed_sizes(candidate) > fixed_sizes(reference)
    ):
        first, second = candidate, reference
    try:
        model = feed(first, options, options.feeds)
    except StepperError as error:
        first, second = second, first
        try:
            model = feed(first, options, options.feeds)
        except StepperError:
            raise error from None
    run = model.start(memory_limit=options.memory_limit)
    other = start_beside(second, run, memory_limit=options.memory_limit)
    return (model, run, other) if first is reference else (model, other, run)
