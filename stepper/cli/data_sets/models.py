"""The models that a command line names, and work that is done with them on one feed."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from stepper.cli.opening import open_file
from stepper.errors import StepperError
from stepper.saving.opening import reference_side

T = TypeVar("T")


class Models:
    """Each process that works on a data set opens these once."""

    def __init__(self, options: Namespace) -> None:
        self.options = options
        paths = {name: getattr(options, name, None) for name in ("file", "reference", "candidate")}
        #: The file of each, by the name of its option.
        self.paths = {name: path for name, path in paths.items() if path is not None}
        if "reference" in self.paths:
            self.paths["reference"] = reference_side(options.reference)
        self.sessions = [open_file(path, options) for path in self.paths.values()]
        #: For work to keep what it has made from the models, from one feed to the next.
        #: In a worker, `kept[Path]` is a folder that lasts as long.
        self.kept: dict[Any, Any] = {}


class Unread(NamedTuple):
    """Why nothing could be learnt from a feed."""

    reason: str


#: Takes the models and a feed's path. It and its result must survive pickle.
Work: TypeAlias = Callable[[Models, Path], T]


def attempt(work: Work[T], models: Models, file: Path) -> T | Unread:
    """Do the work. What is wrong with one feed does not stop the others."""
    try:
        return work(models, file)
    except StepperError as error:
        return Unread(str(error))
