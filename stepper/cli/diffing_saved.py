"""`stepper diff`, of two saved calls or of one that has both sides."""

from __future__ import annotations

from argparse import Namespace
from functools import partial

from stepper.analysis.diff.calls import compare_calls
from stepper.analysis.diff.comparison import Comparison
from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.signatures import feed_both, stored_feeds
from stepper.analysis.diff.whole_run import against_whole_run
from stepper.analysis.quantisation.comparison import compare_models
from stepper.analysis.report import Against
from stepper.analysis.tolerance import Limits
from stepper.cli.concluding import conclude
from stepper.cli.feeding import feed
from stepper.cli.opening import open_saved
from stepper.engine.session import Session
from stepper.prompt.render.pictures import save_drift, save_ranking
from stepper.prompt.render.progress import NodeCounter
from stepper.saving.opening import is_saved_call, reference_side
from stepper.saving.verdicts import beside_saved


def are_saved_calls(options: Namespace) -> bool:
    """Whether all that is to be compared was saved, and so has inputs of its own."""
    return all(is_saved_call(path) for path in (options.reference, options.candidate) if path)


def diff_saved_command(options: Namespace) -> int:
    """Compare the saved calls that the command line names, and return the exit status."""
    saved, other = open_saved(options.candidate or options.reference, options), None
    if (path := reference_side(options.reference)) != options.reference or options.candidate:
        other = open_saved(path, options)
    limits, before = Limits(options.rtol, options.atol), None
    is_as_saved = options.candidate is None and limits == Limits() and options.min_snr is None
    if is_as_saved and saved.manifest.question != "check":
        limits, before = Limits(saved.manifest.rtol, saved.manifest.atol), saved.report
    first = Session((other or saved).backend)
    given = stored_feeds(first.backend, feed(first, options, options.feeds).given)
    ours = Session(saved.backend).start(memory_limit=options.memory_limit)
    with NodeCounter() as counter:
        if other is None:
            theirs, ours = None, with_feeds(ours, given)
            report = against_whole_run(ours, limits, counter)
        else:
            theirs = first.start(memory_limit=options.memory_limit)
            theirs, ours = feed_both(theirs, ours, given, keeps_own=True)
            min_snr = options.min_snr if before is None else before.min_snr
            compare = partial(compare_models, min_snr=min_snr)
            report = compare_calls(theirs, ours, limits, counter, compare)
            if options.plot is not None and report.quantised:
                save_ranking(options.plot, report)
            elif options.plot is not None:
                drift = Comparison(theirs, ours, limits, counter).drift()
                save_drift(options.plot, drift, report.node)
    if before is not None and not given:
        report = beside_saved(report, before)
    report.against = Against(theirs, limits)
    return conclude(options, report, ours)
