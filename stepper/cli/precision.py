"""`stepper precision`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

from stepper.analysis.precision.feeds import Calls, FeedWork, Progress
from stepper.analysis.precision.search import Interrupted, plan_precision
from stepper.analysis.tolerance import Limits
from stepper.cli.data_sets import DataSet
from stepper.cli.feeds import is_data_set, passed_over
from stepper.cli.models import ModelFiles, SkippedFeed, feed
from stepper.cli.output import conclude
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.prompt.render.progress import Ticker

T = TypeVar("T")


def precision_command(options: Namespace) -> int:
    """Plan the conversion of the model that the command line names, and return the exit status."""
    if options.file.suffix.lower() == ".py":
        raise StepperError(
            f"{options.file} is a script. Give a model file or, in Python, use st.precision."
        )
    models, limits, progress = ModelFiles(options), Limits(options.rtol, options.atol), Progress()
    status, run = None, None
    with Ticker(partial(str, progress)), ExitStack() as workers:
        if is_data_set(options.feeds):
            folder = _FolderCalls(workers.enter_context(DataSet(models)))
            calls: Calls = folder
            made_up = folder.made_up
        else:
            run, names = _start(models, options.feeds, quiet=False)
            calls, made_up = Calls({"": run.trial}), dict.fromkeys(names)
        backend = models.sessions[0].backend
        try:
            report = plan_precision(backend, calls, options.to, limits, options.write, progress)
        except Interrupted as interrupted:
            report, status = interrupted.report, 130
    report.made_up = list(made_up)
    report.passed_over = passed_over(options.feeds) if is_data_set(options.feeds) else []
    if run is None and options.page and report.ok:
        # The page takes the modules from it, which any of the calls has.
        run = next(iter(calls.starts.values()))()
    concluded = conclude(options, report, run)
    return status or concluded


def _start(models: ModelFiles, file: Path | None, *, quiet: bool = True) -> tuple[Run, list[str]]:
    """A feed's call, and the inputs that were made up for it."""
    model = feed(models.sessions[0], models.options, file, quiet=quiet)
    return model.start(memory_limit=models.options.memory_limit), model.made_up


class _FolderCalls(Calls):
    """A call for each feed of a data set, whose workers do the work if it has any."""

    def __init__(self, data_set: DataSet) -> None:
        self._data_set = data_set
        self._files = {file.name: file for file in data_set.files}
        super().__init__({name: partial(self._call, name) for name in self._files})
        self.kept = data_set.models.kept
        self.made_up: dict[str, None] = {}

    def _call(self, name: str) -> Run:
        return _start(self._data_set.models, self._files[name])[0]

    def results(self, work: FeedWork[T], names: Sequence[str]) -> Iterator[T | StepperError]:
        files = [self._files[name] for name in names]
        for _, outcome in self._data_set.results(partial(_work_on, work), files):
            if isinstance(outcome, SkippedFeed):
                yield StepperError(outcome.reason)
            elif isinstance(outcome, StepperError):
                raise outcome
            else:
                self.made_up |= dict.fromkeys(outcome[1])
                yield outcome[0]


def _work_on(
    work: FeedWork[T], models: ModelFiles, file: Path
) -> tuple[T, list[str]] | StepperError:
    call, made_up = _start(models, file)
    try:
        return work(call, models.kept), made_up
    except StepperError as error:
        # Unlike one in reading the feed, this is about the model, and so ends the command.
        return StepperError(str(error))
