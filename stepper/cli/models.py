"""Opens the file that a command line names."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from stepper.analysis.report import Report
from stepper.build import graphs
from stepper.cli.feeds import feeds_from_archive, feeds_from_options, shapes_fed
from stepper.cli.made_up import InputGenerator, InputGuess
from stepper.closure import upstream
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.errors import StepperError, UnimplementedError
from stepper.graph import Tensor, Value
from stepper.sharing.load import SavedCall, is_saved_call, open_backend, open_call, reference_side
from stepper.text import abridged, printable, wrapped
from stepper.values.arrays import describe

_FOR_MODELS = (
    "feed",
    "feeds",
    "fetch",
    "dim",
    "signature",
    "backward",
    "provider",
    "custom_ops",
    "plot",
    "runtime",
)
_FOR_SCRIPTS = ("module", "arguments", "first_call")
_SPELLED = {"arguments": "what follows --", "first_call": "--from"}


def is_script(options: Namespace) -> bool:
    """Whether the file is a script. Options that do not apply to its kind are refused."""
    script: bool = options.file.suffix.lower() == ".py"
    refuse_other_options(options, script=script)
    return script


def refuse_other_options(options: Namespace, *, script: bool) -> None:
    """Refuse the options for model files if this is a script, and the other way round."""
    for name in _FOR_MODELS if script else _FOR_SCRIPTS:
        if getattr(options, name, None):
            option = _SPELLED.get(name, f"--{name.replace('_', '-')}")
            kind = "a script, which makes its own calls" if script else "a model file"
            raise StepperError(f"{option} does not apply to {kind}.")


def open_file(path: Path, options: Namespace) -> graphs.Session:
    """A model file or a saved call, opened with those of the options that are for it."""
    backend = open_backend(path.expanduser(), teller(options), **_extras(path, options))
    return graphs.Session(backend=backend)


def open_saved(path: Path, options: Namespace) -> SavedCall:
    """A saved call, with the report that it holds."""
    return open_call(path, teller(options), **_extras(path, options))


def teller(options: Namespace) -> Callable[[str], None]:
    """What prints a remark, out of the way of any JSON."""
    return lambda text: print(
        wrapped(printable(text)), file=sys.stderr if options.json else sys.stdout, flush=True
    )


def _extras(path: Path, options: Namespace) -> dict[str, Any]:
    extras: dict[str, Any] = {"backward": True} if options.backward else {}
    # Of two models, only a SavedModel has signatures.
    if options.signature and (
        (path.is_dir() and not is_saved_call(path)) or options.verb != "diff"
    ):
        extras["signature"] = options.signature
    if path.suffix.lower() == ".keras":
        extras["shapes"] = shapes_fed(options.feed, options.feeds)
    # Only an ONNX model has these, and the other of two may be of any kind.
    others = (options.reference, options.candidate) if options.verb == "diff" else ()
    if _is_onnx(path) or not any(map(_is_onnx, others)):
        given = {"providers": options.provider, "custom_ops": options.custom_ops}
        extras |= {name: value for name, value in given.items() if value}
    return extras


def _is_onnx(path: Path | None) -> bool:
    return path is not None and (path.suffix.lower() == ".onnx" or (path / "model.onnx").exists())


MAY_BE_THE_INPUTS = (
    "made-up inputs may be the cause of this. Give real ones with --feed or --feeds."
)


@dataclass
class FedModel:
    """A model file, with the feeds that the options give it and those that are made up."""

    sess: Session
    fetches: Any
    given: dict[Tensor, Value]
    generator: InputGenerator
    guess: InputGuess
    #: The further guesses at the made-up inputs, should the first not do.
    other_guesses: Iterator[InputGuess]

    @property
    def made_up(self) -> list[str]:
        """The names of the inputs that are made up."""
        return [tensor.name for tensor in self.generator.unfed]

    def start(self, guess: InputGuess | None = None, **how: Any) -> Run:
        """A call with these feeds."""
        feeds = self.given | self.generator.values(guess or self.guess)
        return self.sess.start(self.fetches, feeds, **how)


def given_feeds(
    sess: Session, options: Namespace, archive: Path | None, tell: Callable[[str], None]
) -> dict[Tensor, Value]:
    """The feeds of the archive and of `--feed`."""
    feeds = {} if archive is None else feeds_from_archive(sess.backend, archive, tell)
    return feeds | feeds_from_options(sess.graph, options.feed)


def feed(
    sess: Session, options: Namespace, archive: Path | None, *, quiet: bool = False
) -> FedModel:
    """A model with the feeds of the archive and of `--feed`, and with the rest made up."""
    tell = (lambda text: None) if quiet else teller(options)
    feeds = given_feeds(sess, options, archive, tell)
    if feeds and (saved := [t.name for t in sess.backend.example_feeds if t not in feeds]):
        tell(f"Taken from the model's saved example: {abridged(saved)}.")
    generator = InputGenerator(sess, options.fetch, feeds, dict(options.dim))
    guesses = generator.guesses(probing=options.verb in ("diff", "precision"))
    model = FedModel(sess, options.fetch, feeds, generator, next(guesses), guesses)
    if model.made_up and (options.verb == "step" or options.interactive):
        invented = generator.values(model.guess).items()
        listed = ", ".join(f"{tensor.name} {describe(value)}" for tensor, value in invented)
        tell(f"Made up inputs: {listed}. Give real ones with --feed or --feeds.")
    return model


def doubt_made_up(model: FedModel, report: Report, check: Callable[[Run], Report]) -> Report:
    """A finding of `check`, or "cannot tell" if made-up inputs may be what caused it.

    It stands if no made-up input leads to its node. A NaN or Inf also stands if it starts at the
    same node on inputs of the other kind: with floats all positive, and integers all 0.
    """
    report.made_up = model.made_up
    if report.status != 1 or report.site is None or isinstance(report.error, UnimplementedError):
        return report
    if upstream([report.site.outermost]).isdisjoint(t.node for t in model.generator.unfed):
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


T = TypeVar("T")


class ModelFiles:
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


class SkippedFeed(NamedTuple):
    """Why nothing could be learnt from a feed."""

    reason: str


#: Takes the models and a feed's path. It and its result must survive pickle.
Work: TypeAlias = Callable[[ModelFiles, Path], T]


def attempt(work: Work[T], models: ModelFiles, file: Path) -> T | SkippedFeed:
    """Do the work. What is wrong with one feed does not stop the others."""
    try:
        return work(models, file)
    except StepperError as error:
        return SkippedFeed(str(error))
