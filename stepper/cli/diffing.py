"""`stepper diff`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from stepper.analysis.diff.comparison import Comparison, ReferenceFailsError
from stepper.analysis.diff.signatures import start_with_same_feeds, with_second_size
from stepper.analysis.diff.whole_run import against_whole_run
from stepper.analysis.quantisation.comparison import check_min_snr, compare_models, is_from_clipping
from stepper.analysis.report import Against, Report
from stepper.analysis.tolerance import Limits
from stepper.cli.concluding import conclude
from stepper.cli.data_sets.models import Models
from stepper.cli.data_sets.verdicts import judge_folder
from stepper.cli.diffing_archives import diff_archives_command, has_archive
from stepper.cli.diffing_saved import are_saved_calls, diff_saved_command
from stepper.cli.diffing_scripts import are_scripts, diff_scripts_command
from stepper.cli.feeding import Model, feed, inconclusive
from stepper.cli.feeds import is_data_set
from stepper.cli.made_up import Guess
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import StepperError, UnimplementedError, import_extra
from stepper.prompt.render.pictures import save_drift, save_ranking
from stepper.prompt.render.progress import NodeCounter
from stepper.saving.opening import is_saved_call

_MOST_GUESSES = 4


class Attempt(NamedTuple):
    """A comparison on one set of inputs, and the candidate's call."""

    report: Report
    run: Run
    comparison: Comparison | None = None
    reference: Run | None = None


def diff_command(options: Namespace) -> int:
    """Compare the models that the command line names, and return the exit status."""
    limits = Limits(options.rtol, options.atol)
    is_pair = options.candidate is not None or is_saved_call(options.reference)
    has_two_models = is_pair and not (are_scripts(options) or has_archive(options))
    check_min_snr(options.min_snr, limits, has_two_models=has_two_models)
    if are_scripts(options):
        return diff_scripts_command(options)
    if options.plot is not None:
        if options.candidate is None:
            raise StepperError("--plot needs two models.")
        import_extra("matplotlib", "plot")
    if options.runtime and (options.candidate or options.save):
        raise StepperError("--runtime is the other side, so it takes one model and no --save.")
    if has_archive(options):
        return diff_archives_command(options)
    if is_data_set(options.feeds):
        if options.plot is not None:
            raise StepperError("--plot takes one feed, not a folder of them.")
        models = Models(options)
        return judge_folder(models, _compare_on_one_of_many, f"{_sides(models)} agree on {{}}.")
    if are_saved_calls(options) and not options.runtime:
        return diff_saved_command(options)
    models = Models(options)
    model = _feed_either(models, options.feeds)
    with NodeCounter() as counter:
        report, run = _compare(models, model, counter)
    return conclude(options, report, run)


def _sides(models: Models) -> str:
    options, backend = models.options, models.sessions[0].backend
    if options.candidate:
        return "The models"
    whole = backend.run_by(options.runtime) if options.runtime else backend
    return f"Stepping and {whole.whole_run_name}"


def _compare_on_one_of_many(models: Models, file: Path) -> tuple[Report, Run]:
    return _compare(models, _feed_either(models, file, quiet=True), None)


def _compare(models: Models, model: Model, counter: Stop | None) -> tuple[Report, Run]:
    options, reference = models.options, models.sessions[0]
    candidate = models.sessions[1] if options.candidate else None
    limits, how = Limits(options.rtol, options.atol), {"memory_limit": options.memory_limit}

    latest: Attempt

    def compare(calls: Sequence[Run]) -> Report:
        nonlocal latest
        if candidate is None:
            latest = Attempt(
                against_whole_run(calls[0], limits, counter, options.runtime), calls[0]
            )
        else:
            comparison = compare_models(calls[0], calls[1], limits, counter, options.min_snr)
            latest = Attempt(comparison.report, calls[1], comparison, calls[0])
        return latest.report

    def attempt(guess: Guess) -> Attempt:
        calls = [model.start(guess, **how)]
        if candidate is not None and model.sess is reference:
            calls.append(start_with_same_feeds(candidate, calls[0], **how))
        elif candidate is not None:
            calls.insert(0, start_with_same_feeds(reference, calls[0], **how))
        try:
            compare(calls)
        except ReferenceFailsError as failure:
            if not model.made_up or isinstance(failure.__cause__, UnimplementedError):
                raise
            return Attempt(inconclusive(Report(False, str(failure))), calls[1], None, calls[0])
        return latest

    first = _most_telling(model, attempt)
    calls = [call for call in (first.reference, first.run) if call is not None]
    report = with_second_size(first.report, calls, compare, {*model.given, *dict(options.dim)})
    _, run, comparison, theirs = first if report is first.report else latest
    if options.plot is not None and report.quantised:
        save_ranking(options.plot, report)
    elif options.plot is not None and comparison is not None:
        save_drift(options.plot, comparison.drift(), report.node)
    if model.made_up and is_from_clipping(report):
        report = inconclusive(report)
    if report.ok and (unseen := model.inventor.unseen_keys()):
        report = Report.cannot_tell(
            f"{unseen[0].name} is looked up in a table, and made-up text is unlikely to be in it. "
            "Give real text with --feed or --feeds."
        )
    report.made_up, report.against = model.made_up, Against(theirs, limits)
    return report, run


def _most_telling(model: Model, attempt: Callable[[Guess], Attempt]) -> Attempt:
    """The first attempt whose inputs prove something, or else the first of all."""
    if not model.made_up:
        return attempt(model.guess)
    first = None
    for guess in islice(chain([model.guess], model.other_guesses), _MOST_GUESSES):
        for turn in model.inventor.turns(guess):
            result = attempt(turn)
            if not result.report.ok:
                break
        report = result.report
        if report.kind == "error" and not isinstance(report.error, UnimplementedError):
            # Inputs on which it happens to run would not show that the failure is harmless.
            return result._replace(report=inconclusive(report))
        if report.ok and result.comparison and result.comparison.has_weak_output():
            first = first if first and first.report.ok else result
        elif report.status == 2:
            first = first or result
        else:
            return result
    assert first is not None
    return first


def _feed_either(models: Models, archive: Path | None, *, quiet: bool = False) -> Model:
    """Feeds may use either model's names. One that is to be made up fits the stricter model."""

    def fixed_sizes(sess: Session) -> int:
        return sum(isinstance(size, int) for t in sess.graph.inputs for size in t.shape or ())

    options = models.options
    if options.candidate is None:
        return feed(models.sessions[0], options, archive, quiet=quiet)
    first, second = reference, candidate = models.sessions
    if is_saved_call(options.candidate) or (
        not reference.backend.example_feeds
        and (candidate.backend.example_feeds or fixed_sizes(candidate) > fixed_sizes(reference))
    ):
        first, second = candidate, reference
    try:
        return feed(first, options, archive, quiet=quiet)
    except StepperError as error:
        try:
            return feed(second, options, archive, quiet=quiet)
        except StepperError:
            raise error from None
