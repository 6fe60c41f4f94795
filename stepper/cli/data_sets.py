"""`--feeds FOLDER`: one question asked of many inputs, here or on Dask's workers.

`files` lists the inputs and gives each to a function, `verdicts` sums up what comes back, and
`workers` and `parcels` take the work to other processes and machines.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

from stepper.analysis.report import Report, by_node
from stepper.cli.feeds import feeds_in, passed_over
from stepper.cli.models import ModelFiles, SkippedFeed, Work, attempt
from stepper.cli.output import conclude
from stepper.engine.run import Run
from stepper.errors import UnimplementedError, import_extra
from stepper.prompt.render.progress import Ticker, bar
from stepper.text import counted

T = TypeVar("T")


class DataSet:
    """The feeds of `--feeds FOLDER`. Any workers are there for the length of a `with` block."""

    def __init__(self, models: ModelFiles) -> None:
        self.models = models
        self.files = feeds_in(models.options.feeds)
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
            return ((file, attempt(work, self.models, file)) for file in files)
        return zip(files, self._workers.results(work, files), strict=True)


#: Gives the report on one feed, and the call that it is about.
Judge: TypeAlias = Callable[[ModelFiles, Path], tuple[Report, Run]]


def judge_folder(models: ModelFiles, judge: Judge, all_is_well: str) -> int:
    """Print the report on a folder, and return the exit status.

    `all_is_well` is the summary if no file fails, with `{}` for how many there are.
    """
    data_set, options = DataSet(models), models.options
    tally, status = _Tally(len(data_set.files)), None

    def progress() -> str:
        return "Waiting for workers" if data_set.waits_for_workers else tally.progress()

    try:
        with Ticker(progress), data_set:
            for file, result in data_set.results(partial(report_on, judge), data_set.files):
                tally.add(file, result)
    except KeyboardInterrupt:
        tally.stopped_by, status = "Ctrl-C", 130
    except ConnectionAbortedError as error:
        tally.stopped_by = str(error)
    report, run = tally.worst_report, None
    needs_call = options.interactive or options.command or options.save or options.page
    if tally.worst and needs_call and status is None:
        report, run = judge(models, tally.worst)
    report = tally.summed_up(report, all_is_well)
    report.passed_over = passed_over(options.feeds)
    concluded = conclude(options, report, run)
    return status or concluded


def report_on(judge: Judge, models: ModelFiles, file: Path) -> Report | SkippedFeed:
    report = judge(models, file)[0]
    if isinstance(report.error, UnimplementedError):
        return SkippedFeed(f"Cannot run the node {report.node}: {report.cause}")
    # Without its call's values, as a worker would send it.
    return Report.from_dict(report.to_dict())


def _badness(report: Report) -> float:
    """How far a feed's outputs are off. An error, a NaN and an Inf are all as bad as can be."""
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
    """What the files so far have shown. Of those that pass it keeps only the noisiest."""

    total: int
    done: int = 0
    stopped_by: str | None = None
    worst: Path | None = None
    worst_report: Report | None = None
    failures: dict[str, str] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    badness: dict[str, float] = field(default_factory=dict)
    places: dict[str, tuple[str, str]] = field(default_factory=dict)
    made_up: dict[str, None] = field(default_factory=dict)

    def add(self, file: Path, result: Report | SkippedFeed) -> None:
        if isinstance(result, SkippedFeed):
            self.unread[file.name] = result.reason
        elif result.kind == "cannot_tell":
            self.unread[file.name] = result.summary
        elif not result.ok or result.snr_db is not None:
            self.badness[file.name] = badness = _badness(result)
            worst = self.worst_report
            if worst is None or (not result.ok, badness) > (not worst.ok, _badness(worst)):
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

    def summed_up(self, worst: Report | None, all_is_well: str) -> Report:
        checked = self.done - len(self.unread)
        if worst is not None and not worst.ok:
            report = worst
        elif checked == self.total:
            summary = all_is_well.format(counted(checked, "file"))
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
            group["files"].sort(key=lambda file: -self.badness[file])
        if self.done < self.total:
            report.stopped_by, report.not_reached = self.stopped_by, self.total - self.done
        return report
