"""Writes the mixed model, which takes the place of a file only once it has been checked."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from stepper.analysis.precision.feeds import Feeds
from stepper.analysis.precision.judging import Outcome
from stepper.analysis.precision.trials import Reference
from stepper.analysis.report import Kind, gap_text
from stepper.engine.backend import Backend
from stepper.engine.formats import MixedPrecision
from stepper.engine.session import Session
from stepper.errors import StepperError
from stepper.values.files import replacing

#: Up to this many times the tolerance, an error may be no more than another kernel's rounding.
_SLIGHT = 3


class Fault(NamedTuple):
    """What is wrong with a model that was written."""

    kind: Kind
    text: str
    is_slight: bool = False


class Draft:
    """The mixed model, in a folder of its own until it is known to be right."""

    def __init__(self, backend: Backend, path: Path, scratch: Path) -> None:
        self.path = path
        self.is_right = False
        #: Whether the framework's own run was checked too. It may lack kernels for a dtype.
        self.ran_whole = False
        self._backend = backend
        self._scratch = scratch
        # The weights of a large model get a name that no file has yet.
        endings = itertools.chain([""], (f".{number}" for number in itertools.count(1)))
        names = (f"{scratch.name}{ending}.data" for ending in endings)
        self._folder = Path(os.path.realpath(path.expanduser())).parent
        name = next(name for name in names if not os.path.lexists(self._folder / name))
        self._weights = scratch.with_name(name)

    def write(self, mixed: MixedPrecision, feeds: Feeds) -> Fault | None:
        """Write the model, read it back, and run it on every feed: node by node, and whole."""
        self._weights.unlink(missing_ok=True)
        written = Session(self._backend.save_mixed(mixed, self._scratch, self._weights))
        self.ran_whole = mixed.dtype.name == "float16"
        for name, reference in feeds.references("Checking the mixed model"):
            if fault := self._check(written, reference, f" on {name}" * (len(feeds.usable) > 1)):
                return fault
        self.is_right = True
        return None

    def _check(self, written: Session, reference: Reference, where: str) -> Fault | None:
        call = reference.call
        inputs = {tensor.name: value for tensor, value in call.context.feeds.items()}
        run = written.start(None, inputs, memory_limit=call.context.memory_limit).trial()
        outcome = reference.judge_run(run)
        if outcome.excess <= 1 and self.ran_whole:
            try:
                outcome = reference.judge(run.backend.run_whole(run.context.feeds))
            except StepperError as error:
                try:
                    call.backend.run_whole(call.context.feeds)
                except StepperError:
                    self.ran_whole = False
                else:
                    return Fault("error", str(error))
        if outcome.excess <= 1:
            return None
        if any(not state.is_variable for state in call.closure.states):
            return Fault("cannot_tell", "it draws other random numbers, so it cannot be checked.")
        return Fault("mismatch", f"{_what(outcome)}{where}.", outcome.excess <= _SLIGHT)

    def move_weights(self) -> None:
        """Put the file of weights, if there is one, where the model will be."""
        if self._weights.exists():
            self._weights.rename(self._folder / self._weights.name)


def _what(outcome: Outcome) -> str:
    gap = outcome.gap
    return str(outcome.failure) if gap is None else f"its output {gap['tensor']} {gap_text(gap)}"


class _DiscardedError(Exception):
    """Makes `replacing` leave the old file alone."""


@contextmanager
def drafting(backend: Backend, path: Path) -> Iterator[Draft]:
    """A draft that becomes the file at `path` in the end, if it has proved right."""
    if backend.mixed_suffix is None:
        raise StepperError("Only an ONNX model can be written in mixed precision.")
    if path.suffix.lower() != backend.mixed_suffix:
        raise StepperError(f"Cannot write {path}: its name must end in {backend.mixed_suffix}.")
    with suppress(_DiscardedError), replacing(path) as file:
        draft = Draft(backend, path, Path(file.name))
        yield draft
        if not draft.is_right:
            raise _DiscardedError
        draft.move_weights()
