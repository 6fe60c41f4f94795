"""A folder of feeds, and doing some work on each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

from stepper.cli.data_sets.models import Models, Unread, Work, attempt
from stepper.cli.feeds import feeds_in
from stepper.errors import import_extra

T = TypeVar("T")


class DataSet:
    """The feeds of `--feeds FOLDER`. Any workers are there for the length of a `with` block."""

    def __init__(self, models: Models) -> None:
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

    def results(self, work: Work[T], files: Sequence[Path]) -> Iterator[tuple[Path, T | Unread]]:
        """Each file with what the work gives for it, in order."""
        if self._workers is None:
            return ((file, attempt(work, self.models, file)) for file in files)
        return zip(files, self._workers.results(work, files), strict=True)
