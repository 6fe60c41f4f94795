"""`stepper precision`: which nodes must stay float32, on one feed or a folder of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from stepper.analysis.precision.feeds import Calls, FeedWork, Progress
from stepper.analysis.precision.search import Interrupted, plan_precision
from stepper.cli.data_sets import DataSet, SkippedFeed
from stepper.cli.feeds import is_data_set
from stepper.cli.models import ModelFiles
from stepper.cli.options import Options, Parser, is_script
from stepper.cli.output import Reporter
from stepper.engine.run import Run
from stepper.errors import StepperError
from stepper.prompt.render.progress import ProgressLine
from stepper.values.narrow_floats import NARROW_TYPES

T = TypeVar("T")


@dataclass(kw_only=True)
class PrecisionOptions(Options):
    """The options of `stepper precision`."""

    name = "precision"

    to: str
    write: Path | None

    @staticmethod
    def parser() -> Parser:
        parser = Parser(
            "stepper precision",
            None,
            "Find the nodes that must stay float32 when a model is converted to a 16-bit dtype.",
            "Exit status: 0 the nodes were found, 1 the model for -w failed its check, "
            "2 cannot tell.",
        )
        parser.add_argument(
            "file", type=Path, help="a model (.onnx, .pt2, .keras, .pb, SavedModel)"
        )
        parser.add_argument(
            "--to", choices=NARROW_TYPES, required=True, help="the dtype to convert to"
        )
        parser.add_argument(
            "-w",
            "--write",
            type=Path,
            metavar="OUT.onnx",
            help="convert all other nodes, check the new model and write it",
        )
        parser.add_tolerances("--to")
        parser.add_report(has_finding=False)
        parser.add_model()
        parser.add_workers()
        return parser


def precision_command(options: PrecisionOptions, reporter: Reporter) -> int:
    """Find the nodes that must stay float32, and return the exit status."""
    if is_script(file := options.files[0]):
        raise StepperError(
            f"{file} is a script. Give a model file or, in Python, use st.precision."
        )
    models, progress = ModelFiles(options), Progress()
    data_set = DataSet(models) if is_data_set(options.feeds) else None
    status, run = None, None
    with ProgressLine(partial(str, progress)), data_set or nullcontext():
        if data_set is not None:
            folder = _FolderCalls(data_set)
            calls: Calls = folder
            made_up = folder.made_up
        else:
            run, names = _start(models, options.feeds, quiet=False)
            calls, made_up = Calls({"": run.trial}), dict.fromkeys(names)
        backend = models.sessions[0].backend
        try:
            report = plan_precision(
                backend, calls, options.to, options.limits, options.write, progress
            )
        except Interrupted as interrupted:
            report, status = interrupted.report, 130
    report.made_up = list(made_up)
    report.passed_over = data_set.passed_over if data_set else []
    if run is None and options.html and report.ok:
        # The page shows the model's modules, for which any feed's call will do.
        run = next(iter(calls.starts.values()))()
    concluded = reporter.conclude(report, run)
    return status or concluded


def _start(
    models: ModelFiles[Options], file: Path | None, *, quiet: bool = True
) -> tuple[Run, list[str]]:
    """Start a call on one feed. Returns it with the names of the inputs that were made up."""
    model = models.fed(file, quiet=quiet)
    return model.start(memory_limit=models.options.memory_limit), model.made_up


class _FolderCalls(Calls):
    """A call for each file of a folder of feeds. With workers, the calls run on them."""

    def __init__(self, data_set: DataSet) -> None:
        self._data_set = data_set
        self._files = {file.name: file for file in data_set.files}
        super().__init__({name: partial(self._call, name) for name in self._files})
        self.kept = data_set.models.cache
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
    work: FeedWork[T], models: ModelFiles[Options], file: Path
) -> tuple[T, list[str]] | StepperError:
    call, made_up = _start(models, file)
    try:
        return work(call, models.cache), made_up
    except StepperError as error:
        # Raised here, it would only skip the feed. It is about the model, so it ends the command.
        return StepperError(str(error))
