"""`stepper diff`, of model files, saved calls, .npz files of tensors, or scripts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from stepper.cli.data_sets import report_on_folder
from stepper.cli.feeds import given_feeds, is_data_set
from stepper.cli.made_up import InputGuess
from stepper.cli.models import FedModel, ModelFiles, feed, inconclusive, open_file, open_saved
from stepper.cli.options import EXIT_STATUSES, Options, Parser, refuse
from stepper.cli.output import Reporter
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


@dataclass(kw_only=True)
class DiffOptions(Options):
    """The options of `stepper diff`."""

    name = "diff"

    runtime: str | None
    min_snr: float | None
    plot: Path | None

    @property
    def reference(self) -> Path:
        """The side that is taken to be right."""
        return self.files[0]

    @property
    def candidate(self) -> Path | None:
        """The side to test, if there are two."""
        return self.files[1] if len(self.files) > 1 else None

    def model_paths(self) -> list[Path]:
        return [reference_side(self.reference), *self.files[1:]]

    def _for_models(self) -> dict[str, object]:
        return super()._for_models() | {"--plot": self.plot, "--runtime": self.runtime}

    @staticmethod
    def parser() -> Parser:
        parser = Parser(
            "stepper diff",
            None,
            "Find where a model or a script first differs from the original.",
            EXIT_STATUSES,
        )
        parser.add_argument(
            "reference", type=Path, help="the model, script or .npz of tensors that you trust"
        )
        parser.add_argument(
            "candidate",
            type=Path,
            nargs="?",
            help="the one that you doubt; without it, a script is run twice, "
            "and a model is run both node by node and whole",
        )
        parser.add_tolerances("the dtypes")
        parser.add_argument(
            "--runtime",
            choices=["openvino"],
            type=str.lower,
            help="compare one ONNX model with its results in this runtime",
        )
        parser.add_argument(
            "--min-snr",
            type=float,
            metavar="DB",
            help="the signal-to-noise ratio that a quantised model's outputs need; by default, 20",
        )
        parser.add_argument(
            "--plot",
            type=Path,
            metavar="FILE.png",
            help="draw the error of each tensor, or of each quantised layer",
        )
        parser.add_module()
        parser.add_report()
        parser.add_commands()
        parser.add_model()
        parser.add_workers()
        return parser


def diff_command(options: DiffOptions, reporter: Reporter) -> int:
    """Compare the files that the command line names, and return the exit status."""
    are_scripts, has_archive = options.names_scripts(), any(map(is_archive, options.files))
    # A saved comparison holds both sides.
    is_pair = options.candidate is not None or is_saved_call(options.reference)
    has_two_models = is_pair and not (are_scripts or has_archive)
    check_min_snr(options.min_snr, options.limits, has_two_models=has_two_models)
    if are_scripts:
        return reporter.conclude(*_diff_scripts(options))
    if options.plot is not None:
        if options.candidate is None:
            raise StepperError("--plot needs two models.")
        import_extra("matplotlib", "plot")
    if options.runtime and (options.candidate or options.save):
        raise StepperError("--runtime is the other side, so it takes one model and no --save.")
    if has_archive:
        return reporter.conclude(*_diff_archives(options))
    if is_data_set(options.feeds):
        if options.plot is not None:
            raise StepperError("--plot takes one feed, not a folder of them.")
        models = ModelFiles(options)
        return report_on_folder(models, _diff_feed, f"{_sides(models)} agree on {{}}.", reporter)
    if all(map(is_saved_call, options.files)) and not options.runtime:
        return reporter.conclude(*_diff_saved_calls(options))
    models = ModelFiles(options)
    model = _feed_either(models, options.feeds)
    with NodeCounter() as counter:
        report, run = _diff_models(models, model, counter)
    return reporter.conclude(report, run)


class _Attempt(NamedTuple):
    """The result of comparing models on one set of inputs."""

    report: Report
    #: The candidate's call or, with one model, the only call.
    run: Run
    comparison: Comparison | None = None
    reference: Run | None = None


def _sides(models: ModelFiles[DiffOptions]) -> str:
    """What is compared, as the subject of a sentence."""
    options, backend = models.options, models.sessions[0].backend
    if options.candidate:
        return "The models"
    whole = Cuts.of(backend).with_runtime(options.runtime) if options.runtime else backend
    return f"Stepping and {WholeRun.of(whole).whole_run_name}"


def _diff_feed(models: ModelFiles[DiffOptions], file: Path) -> tuple[Report, Run]:
    return _diff_models(models, _feed_either(models, file, quiet=True), None)


def _diff_models(
    models: ModelFiles[DiffOptions], model: FedModel, counter: Stop | None
) -> tuple[Report, Run]:
    """Compare two models, or one with its runtime's own run. If they agree, try a second size."""
    options, reference = models.options, models.sessions[0]
    candidate = models.sessions[1] if options.candidate else None
    limits, how = options.limits, {"memory_limit": options.memory_limit}

    latest: _Attempt

    def compare(calls: Sequence[Run]) -> Report:
        nonlocal latest
        if candidate is None:
            latest = _Attempt(
                against_whole_run(calls[0], limits, counter, options.runtime), calls[0]
            )
        else:
            comparison = compare_models(calls[0], calls[1], limits, counter, options.min_snr)
            latest = _Attempt(comparison.report, calls[1], comparison, calls[0])
        return latest.report

    def attempt(guess: InputGuess) -> _Attempt:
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
            return _Attempt(inconclusive(Report(False, str(failure))), calls[1], None, calls[0])
        return latest

    first = _first_conclusive(model, attempt)
    calls = [call for call in (first.reference, first.run) if call is not None]
    report = with_second_size(first.report, calls, compare, {*model.given, *dict(options.dim)})
    _, run, comparison, theirs = first if report is first.report else latest
    if options.plot is not None and report.quantised:
        save_ranking(options.plot, report)
    elif options.plot is not None and comparison is not None:
        save_drift(options.plot, comparison.drift(), report.node)
    if model.made_up and is_from_clipping(report):
        report = inconclusive(report)
    if report.ok and (unseen := model.generator.inputs_with_unknown_vocabulary()):
        report = Report.cannot_tell(
            f"{unseen[0].name} is looked up in a table, and made-up text is unlikely to be in it. "
            "Give real text with --feed or --feeds."
        )
    report.made_up, report.against = model.made_up, Against(theirs, limits)
    return report, run


def _first_conclusive(model: FedModel, attempt: Callable[[InputGuess], _Attempt]) -> _Attempt:
    """Try each way to make up inputs, until one gives a verdict that can be trusted.

    "Cannot tell" is no such verdict, nor is agreement on an output that is all 0 or partly NaN.
    If no guess does better, the first such agreement is returned, or else the first result.
    """
    if not model.made_up:
        return attempt(model.guess)
    first = None
    for guess in islice(chain([model.guess], model.other_guesses), _MOST_GUESSES):
        for batch in model.generator.batches(guess):
            result = attempt(batch)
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


def _feed_either(
    models: ModelFiles[DiffOptions], archive: Path | None, *, quiet: bool = False
) -> FedModel:
    """Feed whichever model the feeds' names fit. The other gets its inputs from that one.

    The candidate is tried first if it says more about its inputs: by an example, or by fixed sizes.
    """

    def fixed_sizes(sess: Session) -> int:
        return sum(isinstance(size, int) for t in sess.graph.inputs for size in t.shape or ())

    options = models.options
    if options.candidate is None:
        return models.fed(archive, quiet=quiet)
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


def _diff_saved_calls(options: DiffOptions) -> tuple[Report, Run]:
    """Compare two saved calls, or the two sides of one, on the inputs that were saved."""
    saved, other = open_saved(options.candidate or options.reference, options), None
    if (path := reference_side(options.reference)) != options.reference or options.candidate:
        other = open_saved(path, options)
    limits, before = options.limits, None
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
    return report, ours


def _diff_archives(options: DiffOptions) -> tuple[Report, Run | None]:
    """Compare the tensors of a .npz file with a model, or with those of another."""
    sides, limits = options.files, options.limits
    if options.candidate is None:
        raise StepperError(f"{options.reference} needs a model or another .npz to compare with.")
    refuse({"--plot": options.plot, "--save": options.save, "--dim": options.dim}, "a .npz file")
    saved = [NamedValues.of(side) for side in sides if is_archive(side)]
    if len(saved) == 2:
        return between_named_values(saved[0], saved[1], limits), None
    is_reference = is_archive(options.reference)
    sess = open_file(options.candidate if is_reference else options.reference, options)
    given = given_feeds(sess.backend, options.feeds, options.feed, options.tell)
    run = sess.start(memory_limit=options.memory_limit)
    run = saved[0].feeding(run, stored_feeds(sess.backend, given))
    with NodeCounter() as counter:
        report = AgainstNamedValues(run, saved[0], limits, counter, is_reference).report()
    return report, run


def _diff_scripts(options: DiffOptions) -> tuple[Report, Run | None]:
    """Compare two scripts, or two runs of one, call by call."""
    paths = [_readable(options.files[0]), _readable(options.files[-1])]
    arguments = _arguments_of_each(options.arguments)
    is_repeated = paths[0].samefile(paths[1]) and arguments[0] == arguments[1]
    if is_repeated and options.limits != Limits():
        raise StepperError("A script that runs twice is compared bit for bit, with no tolerance.")
    reference, candidate = (
        Script(path, tuple(own), is_repeated, options.module, options.memory_limit)
        for path, own in zip(paths, arguments, strict=True)
    )
    verdict = diff_scripts(
        reference,
        candidate,
        options.limits,
        sys.stderr if options.json else sys.stdout,
        wants_calls=options.needs_run,
    )
    return verdict.report, verdict.run


def _readable(path: Path) -> Path:
    path = path.expanduser()
    try:
        path.open("rb").close()
    except OSError as error:
        raise StepperError(f"Cannot read {path}: {error.strerror}.") from error
    protect(path, "a script that is being compared")
    return path


def _arguments_of_each(words: list[str]) -> tuple[list[str], list[str]]:
    """The reference's arguments and the candidate's. They are the same without a second `--`."""
    if "--" not in words:
        return words, words
    return words[: words.index("--")], words[words.index("--") + 1 :]
