"""`--feeds FOLDER`: runs a command on each file of a folder, and sums up the reports in one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from stepper.analysis.report import Report, by_node
from stepper.cli.feeds import feeds_in, passed_over
from stepper.cli.models import ModelFiles
from stepper.cli.options import Options
from stepper.cli.output import Reporter
from stepper.engine.run import Run
from stepper.errors import StepperError, UnimplementedError, import_extra
from stepper.prompt.render.progress import ProgressLine, bar
from stepper.text import counted

T = TypeVar("T")

#: What a command does with one feed, given its path. It and its result must be picklable.
Work: TypeAlias = Callable[[ModelFiles[Any], Path], T]


class SkippedFeed(NamedTuple):
    """A feed that could not be read or run."""

    reason: str


def try_on_feed(work: Work[T], models: ModelFiles[Options], file: Path) -> T | SkippedFeed:
    """Do the work on one feed. An error is returned, so that it does not stop the other feeds."""
    try:
        return work(models, file)
    except StepperError as error:
        return SkippedFeed(str(error))


class DataSet:
    """The files of a folder of feeds. Its `with` block starts and stops any workers."""

    def __init__(self, models: ModelFiles[Options]) -> None:
        assert models.options.feeds is not None
        self.models = models
        self.files = feeds_in(models.options.feeds)
        self.passed_over = passed_over(models.options.feeds)
        self._workers: Any = None
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        options = self.models.options
        if options.jobs or options.scheduler:
            workers = import_extra(f"{__package__}.workers", "cluster")
            self._workers = self._undo.enter_context(workers.started(self.models))
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    @property
    def waits_for_workers(self) -> bool:
        """Whether the work is for a cluster that has no worker now."""
        return self._workers is not None and self._workers.count == 0

    def results(
        self, work: Work[T], files: Sequence[Path]
    ) -> Iterator[tuple[Path, T | SkippedFeed]]:
        """Each file with what the work gives for it, in order."""
        if self._workers is None:
            return ((file, try_on_feed(work, self.models, file)) for file in files)
        return zip(files, self._workers.results(work, files), strict=True)


def report_on_folder(
    models: ModelFiles[Options], work: Work[tuple[Report, Run]], if_clean: str, reporter: Reporter
) -> int:
    """Output one report on a folder of feeds, and return the exit status.

    `work` gives the report on one feed, with the call that it is about. `if_clean` is the summary
    if no feed fails, with `{}` in the place of their count.
    """
    data_set = DataSet(models)
    tally, status = _Tally(len(data_set.files)), None

    def progress() -> str:
        return "Waiting for workers" if data_set.waits_for_workers else tally.progress()

    try:
        with ProgressLine(progress), data_set:
            for file, result in data_set.results(partial(report_on, work), data_set.files):
                tally.add(file, result)
    except KeyboardInterrupt:
        tally.stopped_by, status = "Ctrl-C", 130
    except ConnectionAbortedError as error:
        tally.stopped_by = str(error)
    report, run = tally.worst_report, None
    if tally.worst and models.options.needs_run and status is None:
        report, run = work(models, tally.worst)
    report = tally.summed_up(report, if_clean)
    report.passed_over = data_set.passed_over
    concluded = reporter.conclude(report, run)
    return status or concluded


def report_on(
    work: Work[tuple[Report, Run]], models: ModelFiles[Options], file: Path
) -> Report | SkippedFeed:
    """The report on one feed, without the live objects that would keep its call in memory."""
    report = work(models, file)[0]
    if isinstance(report.error, UnimplementedError):
        return SkippedFeed(f"Cannot run the node {report.node}: {report.cause}")
    return Report.from_dict(report.to_dict())


def _error_size(report: Report) -> float:
    """How wrong the outputs are, to rank the feeds by. It is inf for an error, a NaN or an Inf."""
    if report.snr_db is not None:
        return -report.snr_db
    gap = report.output_gap or report.whole_run_gap or {}
    try:
        error = abs(float(gap["expected"]) - float(gap["actual"]))
    except (KeyError, ValueError):
        return math.inf
    return error if math.isfinite(error) else math.inf


@dataclass
class _Tally:
    """The results of the files so far, by file name. Only the worst file's report is kept whole."""

    total: int
    done: int = 0
    stopped_by: str | None = None
    worst: Path | None = None
    worst_report: Report | None = None
    failures: dict[str, str] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    error_sizes: dict[str, float] = field(default_factory=dict)
    #: The name and op of the node that each file fails at.
    places: dict[str, tuple[str, str]] = field(default_factory=dict)
    made_up: dict[str, None] = field(default_factory=dict)

    def add(self, file: Path, result: Report | SkippedFeed) -> None:
        if isinstance(result, SkippedFeed):
            self.unread[file.name] = result.reason
        elif result.kind == "cannot_tell":
            self.unread[file.name] = result.summary
        elif not result.ok or result.snr_db is not None:
            self.error_sizes[file.name] = size = _error_size(result)
            worst = self.worst_report
            if worst is None or (not result.ok, size) > (not worst.ok, _error_size(worst)):
                self.worst, self.worst_report = file, result
            if not result.ok:
                self.places[file.name] = result.node or "", result.op or ""
                self.failures[file.name] = result.summary
        if isinstance(result, Report):
            self.made_up |= dict.fromkeys(result.made_up)
        self.done += 1

    def progress(self) -> str:
        failing = f", {len(self.failures):,} fail" * bool(self.failures)
        return (
            f"{bar(self.done / self.total)} {self.done:,} of {counted(self.total, 'file')}{failing}"
        )

    def summed_up(self, worst: Report | None, if_clean: str) -> Report:
        """The folder's report: the worst file's, with the counts and failures of all."""
        checked = self.done - len(self.unread)
        if worst is not None and not worst.ok:
            report = worst
        elif checked == self.total:
            summary = if_clean.format(counted(checked, "file"))
            report = Report(True, summary) if worst is None else replace(worst, summary=summary)
        else:
            missed = f"{self.total - checked:,} of {counted(self.total, 'file')}"
            rest = " Nothing was found in the rest." * bool(checked)
            report = Report.cannot_tell(f"{missed} could not be checked.{rest}")
        report.checked, report.failures, report.read_errors = checked, self.failures, self.unread
        report.made_up = [*self.made_up]
        report.worst = self.worst.name if self.worst and report.status != 2 else None
        report.groups = by_node(self.places)
        for group in report.groups:
            group["files"].sort(key=lambda file: -self.error_sizes[file])
        if self.done < self.total:
            report.stopped_by, report.not_reached = self.stopped_by, self.total - self.done
        return report
