"""What the three commands share: opening and feeding a model, and showing a report."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from contextlib import closing, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepper.analysis.report import Report
from stepper.api import load
from stepper.cli.feeds import feeds_from_archive, feeds_from_options
from stepper.cli.made_up import make_up
from stepper.errors import OpError, StepperError, UnimplementedError
from stepper.graph import Tensor, Value
from stepper.programs.debugger import Debugger, Quit
from stepper.programs.hosts import Request
from stepper.run import Run
from stepper.session import Session
from stepper.text import abridged, printable
from stepper.values import describe


@dataclass
class Model:
    """A model file, with the feeds that the options give it."""

    sess: Session
    fetches: Any
    feeds: dict[Tensor, Value]
    made_up: list[str] = field(default_factory=list)

    def start(self, **how: Any) -> Run:
        return self.sess.start(self.fetches, self.feeds, **how)


def is_script(options: Namespace) -> bool:
    script: bool = options.file.suffix.lower() == ".py"
    for_models = ("feed", "feeds", "fetch", "dim", "signature", "backward")
    for name in for_models if script else ("module", "arguments"):
        if getattr(options, name):
            option = "what follows --" if name == "arguments" else f"--{name}"
            kind = "a script, which makes its own calls" if script else "a model file"
            raise StepperError(f"{option} does not apply to {kind}.")
    return script


def open_file(path: Path, options: Namespace) -> Session:
    if path.suffix.lower() == ".py":
        raise StepperError(
            f"{path} is a script. diff compares model files; in Python, use st.diff."
        )
    extras: dict[str, Any] = {"backward": True} if options.backward else {}
    # Of two models, only a SavedModel has signatures.
    if options.signature and (path.is_dir() or options.verb != "diff"):
        extras["signature"] = options.signature
    return load(path.expanduser(), **extras)


def feed(sess: Session, options: Namespace, archive: Path | None, *, quiet: bool = False) -> Model:
    def tell(text: str) -> None:
        if not quiet:
            print(printable(text), file=sys.stderr if options.json else sys.stdout)

    feeds = {} if archive is None else feeds_from_archive(sess.graph, archive, tell)
    feeds |= feeds_from_options(sess.graph, options.feed)
    fetches = options.fetch
    if feeds and (saved := [t.name for t in sess.runtime.example_feeds if t not in feeds]):
        tell(f"Taken from the model's saved example: {abridged(saved)}.")
    invented = make_up(sess, fetches, feeds, dict(options.dim))
    if invented and (options.verb == "step" or options.interactive):
        listed = ", ".join(f"{t.name} {describe(value)}" for t, value in invented.items())
        tell(f"Made up inputs: {listed}. Give real ones with --feed or --feeds.")
    return Model(sess, fetches, feeds | invented, [tensor.name for tensor in invented])


def make_debugger(options: Namespace, model: Model | None = None) -> Debugger:
    debugger = Debugger(options.command, memory_limit=options.memory_limit)
    debugger.made_up = model.made_up if model else ()
    return debugger


def conclude(options: Namespace, report: Report, run: Run | None, **more: Any) -> int:
    """Print a report or, with -i, open the prompt at its finding."""
    opens = options.interactive and run is not None and report.site is not None
    if isinstance(report.error, UnimplementedError) and not opens:
        raise StepperError(f"Cannot run the node {report.node}: {report.cause}")
    if options.json:
        print(json.dumps(report.to_dict() | more))
    elif not opens:
        print(report)
    if opens and run is not None:
        with closing(make_debugger(options)) as debugger, suppress(Quit, OpError):
            debugger.finding, debugger.made_up = report, report.made_up
            debugger.number = (report.run or 1) - 1
            with redirect_stdout(sys.stderr) if options.json else nullcontext():
                debugger.call(Request(lambda **how: run))
    return int(not report.ok)
