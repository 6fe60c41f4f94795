"""`stepper diff`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from stepper.analysis.diff.calls import compare_calls
from stepper.analysis.diff.comparison import Comparison, ReferenceFailsError
from stepper.analysis.diff.named_values import (
    AgainstNamedValues,
    NamedValues,
    between_named_values,
    is_archive,
)
from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.signatures import (
    feed_both,
    start_with_same_feeds,
    stored_feeds,
    with_second_size,
)
from stepper.analysis.diff.whole_run import against_whole_run
from stepper.analysis.quantisation.comparison import check_min_snr, compare_models, is_from_clipping
from stepper.analysis.report import Against, Report
from stepper.analysis.tolerance import Limits
from stepper.cli.data_sets import judge_folder
from stepper.cli.feeds import is_data_set
from stepper.cli.made_up import InputGuess
from stepper.cli.models import (
    FedModel,
    ModelFiles,
    feed,
    given_feeds,
    inconclusive,
    open_file,
    open_saved,
    refuse_other_options,
    teller,
)
from stepper.cli.output import conclude
from stepper.engine.capabilities import Cuts, WholeRun
from stepper.engine.frame import Stop
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import StepperError, UnimplementedError, import_extra
from stepper.programs.diff.lockstep import diff_scripts
from stepper.programs.diff.messages import Script
from stepper.prompt.render.pictures import save_drift, save_ranking
from stepper.prompt.render.progress import NodeCounter
from stepper.sharing.load import is_saved_call, merge_with_saved, reference_side
from stepper.values.files import protect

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
        models = ModelFiles(options)
        return judge_folder(models, _compare_on_one_of_many, f"{_sides(models)} agree on {{}}.")
    if are_saved_calls(options) and not options.runtime:
        return diff_saved_command(options)
    models = ModelFiles(options)
    model = _feed_either(models, options.feeds)
    with NodeCounter() as counter:
        report, run = _compare(models, model, counter)
    return conclude(options, report, run)


def _sides(models: ModelFiles) -> str:
    options, backend = models.options, models.sessions[0].backend
    if options.candidate:
        return "The models"
    whole = Cuts.of(backend).with_runtime(options.runtime) if options.runtime else backend
    return f"Stepping and {WholeRun.of(whole).whole_run_name}"


def _compare_on_one_of_many(models: ModelFiles, file: Path) -> tuple[Report, Run]:
    return _compare(models, _feed_either(models, file, quiet=True), None)


def _compare(models: ModelFiles, model: FedModel, counter: Stop | None) -> tuple[Report, Run]:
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

    def attempt(guess: InputGuess) -> Attempt:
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
    if report.ok and (unseen := model.generator.unseen_keys()):
        report = Report.cannot_tell(
            f"{unseen[0].name} is looked up in a table, and made-up text is unlikely to be in it. "
            "Give real text with --feed or --feeds."
        )
    report.made_up, report.against = model.made_up, Against(theirs, limits)
    return report, run


def _most_telling(model: FedModel, attempt: Callable[[InputGuess], Attempt]) -> Attempt:
    """The first attempt whose inputs prove something, or else the first of all."""
    if not model.made_up:
        return attempt(model.guess)
    first = None
    for guess in islice(chain([model.guess], model.other_guesses), _MOST_GUESSES):
        for turn in model.generator.turns(guess):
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


def _feed_either(models: ModelFiles, archive: Path | None, *, quiet: bool = False) -> FedModel:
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
        report = merge_with_saved(report, before)
    report.against = Against(theirs, limits)
    return conclude(options, report, ours)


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
