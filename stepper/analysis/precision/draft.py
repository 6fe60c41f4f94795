"""Writes the mixed model, which takes the place of a file only once it has been checked."""

from __future__ import annotations

import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.signatures import is_random, shared_draws
from stepper.analysis.precision.feeds import Feeds, PortablePlan
from stepper.analysis.precision.plans import Choices, Plan
from stepper.analysis.precision.trials import Baseline, Deviation
from stepper.analysis.report import Kind, gap_text
from stepper.engine.backend import Backend
from stepper.engine.capabilities import MixedPrecision, WholeRun
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import StepperError
from stepper.values.checksums import file_digest
from stepper.values.files import replacing

#: Up to this many times the tolerance, an error may be no more than another kernel's rounding.
_SLIGHT = 3


class DraftFault(NamedTuple):
    """What is wrong with a model that was written."""

    kind: Kind
    text: str
    #: The error as a multiple of what is allowed.
    excess: float = math.inf
    feed: str = ""

    @property
    def is_slight(self) -> bool:
        """Whether a plan with a margin may cure it."""
        return self.excess <= _SLIGHT

    def __str__(self) -> str:
        return f"{self.text} on {self.feed}." if self.feed else f"{self.text}."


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

    def write(self, choices: Choices, plan: Plan, feeds: Feeds) -> DraftFault | None:
        """Write the model, read it back, and run it on every feed. Returns the worst fault."""
        self._weights.unlink(missing_ok=True)
        paths = self._scratch, self._weights
        written = Session(MixedPrecision.of(self._backend).save_mixed(choices.mixed(plan), *paths))
        names = self._scratch.name, self._weights.name
        work = _Check(feeds.portable(plan, self._backend.graph), names, _digests(paths))
        feeds.calls.kept[work.digests] = written
        held = ((name, work.of(written, each)) for name, each in feeds.held.items())
        rest = feeds.on_the_rest("Checking the mixed model", work)
        self.ran_whole, worst = True, None
        for name, result in itertools.chain(held, rest):
            fault, ran_whole = result or work.of(written, feeds.baseline(name))
            self.ran_whole &= ran_whole
            if fault and (worst is None or fault.excess > worst.excess):
                worst = fault._replace(feed=name if len(feeds.usable) > 1 else "")
        self.is_right = worst is None
        return worst

    def move_weights(self) -> None:
        """Put the file of weights, if there is one, where the model will be."""
        if self._weights.exists():
            self._weights.rename(self._folder / self._weights.name)


@dataclass
class _Check:
    """Runs the mixed model on a feed, in a process that may not have that model yet."""

    portable: PortablePlan
    #: Those of the model's file and of the one for its weights.
    names: tuple[str, str]
    digests: tuple[str, ...]

    def __call__(self, call: Run, kept: dict[Any, Any]) -> tuple[DraftFault | None, bool] | None:
        """As `of`, on the worker's own copy of the model. None if that copy has other bytes."""
        if self.digests not in kept:
            folder, backend = Path(tempfile.mkdtemp(dir=kept[Path])), call.backend
            paths = [folder / name for name in self.names]
            mixed = self.portable.choices(backend).mixed(self.portable.plan)
            copy = Session(MixedPrecision.of(backend).save_mixed(mixed, *paths))
            kept[self.digests] = copy if _digests(paths) == self.digests else None
        written = kept[self.digests]
        return None if written is None else self.of(written, self.portable.baseline(call))

    def of(self, written: Session, baseline: Baseline) -> tuple[DraftFault | None, bool]:
        """The mixed model's fault, stepped or run whole, and whether it could be run whole."""
        call, runs_whole = baseline.call, self.portable.dtype.name == "float16"
        inputs = {tensor.name: value for tensor, value in call.context.feeds.items()}
        run = written.start(None, inputs, memory_limit=call.context.memory_limit)
        run = with_feeds(run, shared_draws(call, run)).trial()
        deviation = baseline.judge_run(run)
        if deviation.excess <= 1 and runs_whole:
            try:
                deviation = baseline.judge(WholeRun.of(run.backend).run_whole(run.context.feeds))
            except StepperError as error:
                with suppress(StepperError):
                    WholeRun.of(call.backend).run_whole(call.context.feeds)
                    return DraftFault("error", str(error).removesuffix(".")), True
                runs_whole = False
        if deviation.excess <= 1:
            return None, runs_whole
        if any(is_random(node) for node in run.closure.order if node not in run.closure.cut):
            text = "it draws other random numbers, so it cannot be checked"
            return DraftFault("cannot_tell", text), runs_whole
        return DraftFault("mismatch", _what(deviation), deviation.excess), runs_whole


def _digests(paths: Iterable[Path]) -> tuple[str, ...]:
    return tuple(file_digest(path) for path in paths if path.exists())


def _what(deviation: Deviation) -> str:
    gap = deviation.gap
    return str(deviation.failure) if gap is None else f"its output {gap['tensor']} {gap_text(gap)}"


class _DiscardedError(Exception):
    """Makes `replacing` leave the old file alone."""


@contextmanager
def drafting(backend: Backend, path: Path) -> Iterator[Draft]:
    """A draft that becomes the file at `path` in the end, if it has proved right."""
    if path.suffix.lower() != (suffix := MixedPrecision.of(backend).mixed_suffix):
        raise StepperError(f"Cannot write {path}: its name must end in {suffix}.")
    with suppress(_DiscardedError), replacing(path) as file:
        draft = Draft(backend, path, Path(file.name))
        yield draft
        if not draft.is_right:
            raise _DiscardedError
        draft.move_weights()
