"""A model file with its feeds: those given, and those made up."""

from __future__ import annotations

import sys
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepper.cli.feeds import feeds_from_archive, feeds_from_options
from stepper.cli.made_up import make_up
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.graph import Tensor, Value
from stepper.text import abridged, printable
from stepper.values.arrays import describe


@dataclass
class Model:
    """A model file, with the feeds that the options give it."""

    sess: Session
    fetches: Any
    feeds: dict[Tensor, Value]
    made_up: list[str] = field(default_factory=list)

    def start(self, **how: Any) -> Run:
        return self.sess.start(self.fetches, self.feeds, **how)


def feed(sess: Session, options: Namespace, archive: Path | None, *, quiet: bool = False) -> Model:
    def tell(text: str) -> None:
        if not quiet:
            print(printable(text), file=sys.stderr if options.json else sys.stdout)

    feeds = {} if archive is None else feeds_from_archive(sess.graph, archive, tell)
    feeds |= feeds_from_options(sess.graph, options.feed)
    fetches = options.fetch
    if feeds and (saved := [t.name for t in sess.backend.example_feeds if t not in feeds]):
        tell(f"Taken from the model's saved example: {abridged(saved)}.")
    invented = make_up(sess, fetches, feeds, dict(options.dim))
    if invented and (options.verb == "step" or options.interactive):
        listed = ", ".join(f"{t.name} {describe(value)}" for t, value in invented.items())
        tell(f"Made up inputs: {listed}. Give real ones with --feed or --feeds.")
    return Model(sess, fetches, feeds | invented, [tensor.name for tensor in invented])
