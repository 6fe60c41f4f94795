"""A model file with its feeds: those given, and those made up."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stepper.analysis.report import Report
from stepper.cli.feeds import feeds_from_archive, feeds_from_options
from stepper.cli.made_up import Guess, Inventor
from stepper.cli.opening import teller
from stepper.closure import upstream
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import UnimplementedError
from stepper.graph import Tensor, Value
from stepper.text import abridged
from stepper.values.arrays import describe

MAY_BE_THE_INPUTS = (
    "made-up inputs may be the cause of this. Give real ones with --feed or --feeds."
)


@dataclass
class Model:
    """A model file, with the feeds that the options give it and those that are made up."""

    sess: Session
    fetches: Any
    given: dict[Tensor, Value]
    inventor: Inventor
    guess: Guess
    #: The further guesses at the made-up inputs, should the first not do.
    other_guesses: Iterator[Guess]

    @property
    def made_up(self) -> list[str]:
        """The names of the inputs that are made up."""
        return [tensor.name for tensor in self.inventor.unfed]

    def start(self, guess: Guess | None = None, **how: Any) -> Run:
        """A call with these feeds."""
        feeds = self.given | self.inventor.values(guess or self.guess)
        return self.sess.start(self.fetches, feeds, **how)


def given_feeds(
    sess: Session, options: Namespace, archive: Path | None, tell: Callable[[str], None]
) -> dict[Tensor, Value]:
    """The feeds of the archive and of `--feed`."""
    feeds = {} if archive is None else feeds_from_archive(sess.backend, archive, tell)
    return feeds | feeds_from_options(sess.graph, options.feed)


def feed(sess: Session, options: Namespace, archive: Path | None, *, quiet: bool = False) -> Model:
    """A model with the feeds of the archive and of `--feed`, and with the rest made up."""
    tell = (lambda text: None) if quiet else teller(options)
    feeds = given_feeds(sess, options, archive, tell)
    if feeds and (saved := [t.name for t in sess.backend.example_feeds if t not in feeds]):
        tell(f"Taken from the model's saved example: {abridged(saved)}.")
    inventor = Inventor(sess, options.fetch, feeds, dict(options.dim))
    guesses = inventor.guesses(probing=options.verb in ("diff", "precision"))
    model = Model(sess, options.fetch, feeds, inventor, next(guesses), guesses)
    if model.made_up and (options.verb == "step" or options.interactive):
        invented = inventor.values(model.guess).items()
        listed = ", ".join(f"{tensor.name} {describe(value)}" for tensor, value in invented)
        tell(f"Made up inputs: {listed}. Give real ones with --feed or --feeds.")
    return model


def doubt_made_up(model: Model, report: Report, check: Callable[[Run], Report]) -> Report:
    """A finding of `check`, or "cannot tell" if made-up inputs may be what caused it.

    It stands if no made-up input leads to its node. A NaN or Inf also stands if it starts at the
    same node on inputs of the other kind: with floats all positive, and integers all 0.
    """
    report.made_up = model.made_up
    if report.status != 1 or report.site is None or isinstance(report.error, UnimplementedError):
        return report
    if upstream([report.site.outermost]).isdisjoint(t.node for t in model.inventor.unfed):
        return report
    if report.kind != "error":
        other = check(model.start(model.guess._replace(conservative=not model.guess.conservative)))
        if (other.kind, other.node) == (report.kind, report.node):
            return report
    return inconclusive(report)


def inconclusive(report: Report) -> Report:
    """A finding turned into "cannot tell", since real inputs may not have it."""
    verdict = Report.cannot_tell(f"{MAY_BE_THE_INPUTS}\n{report.summary}")
    return replace(report, summary=verdict.summary, kind=verdict.kind)
