"""Opens the model files that a command line names, and gives each input a value."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from stepper.analysis.report import Report
from stepper.cli.feeds import given_feeds, shapes_fed
from stepper.cli.made_up import InputGenerator, InputGuess
from stepper.cli.options import Options
from stepper.engine.run import Run
from stepper.engine.session import Session
from stepper.graph import Tensor, Value
from stepper.sharing.load import SavedCall, is_saved_call, open_backend, open_call
from stepper.text import abridged
from stepper.values.arrays import describe

OptionsT = TypeVar("OptionsT", bound=Options, covariant=True)


class ModelFiles(Generic[OptionsT]):
    """A command's options, and a session for each of its models. Each worker opens its own."""

    def __init__(self, options: OptionsT) -> None:
        self.options = options
        self.paths = options.model_paths()
        self.sessions = [open_file(path, options) for path in self.paths]
        #: A cache for what is derived from the models and serves every feed of a folder.
        #: In a worker, `cache[Path]` is a temporary folder that lasts as long.
        self.cache: dict[Any, Any] = {}

    def fed(self, archive: Path | None, *, quiet: bool = False) -> FedModel:
        """The first model with its feeds. See `feed`."""
        return feed(self.sessions[0], self.options, archive, quiet=quiet)


def open_file(path: Path, options: Options) -> Session:
    """A session for a model file or a saved call."""
    return Session(open_backend(path.expanduser(), options.tell, **_load_options(path, options)))


def open_saved(path: Path, options: Options) -> SavedCall:
    """A saved call, with the report that it holds."""
    return open_call(path, options.tell, **_load_options(path, options))


def _load_options(path: Path, options: Options) -> dict[str, Any]:
    """The options of `st.load` for a file. Of two models, each gets only those of its format."""
    extras: dict[str, Any] = {"backward": True} if options.backward else {}
    is_saved_model = path.is_dir() and not is_saved_call(path)
    if options.signature and (is_saved_model or options.name != "diff"):
        extras["signature"] = options.signature
    if path.suffix.lower() == ".keras":
        extras["shapes"] = shapes_fed(options.feed, options.feeds)
    if _is_onnx(path) or not any(map(_is_onnx, options.files)):
        given = {"providers": options.provider, "custom_ops": options.custom_ops}
        extras |= {name: value for name, value in given.items() if value}
    return extras


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" or (path / "model.onnx").exists()


@dataclass
class FedModel:
    """A model with the feeds that the command line gives, and made-up values for other inputs."""

    sess: Session
    fetches: list[str] | None
    given: dict[Tensor, Value]
    generator: InputGenerator
    guess: InputGuess
    #: Other ways to make up the inputs, in case the first gives no verdict.
    other_guesses: Iterator[InputGuess]

    @property
    def made_up(self) -> list[str]:
        """The names of the inputs that are made up."""
        return [tensor.name for tensor in self.generator.unfed]

    def start(self, guess: InputGuess | None = None, **how: Any) -> Run:
        """Start a call with these feeds. `how` has the keyword arguments of `Session.start`."""
        feeds = self.given | self.generator.values(guess or self.guess)
        return self.sess.start(self.fetches, feeds, **how)


def feed(sess: Session, options: Options, archive: Path | None, *, quiet: bool = False) -> FedModel:
    """Feed a model from an archive and from `--feed`, and make up the rest of its inputs.

    Unless it is `quiet`, it tells the user of values that were left out or came from elsewhere.
    """
    tell = (lambda text: None) if quiet else options.tell
    feeds = given_feeds(sess.backend, archive, options.feed, tell)
    if feeds and (saved := [t.name for t in sess.backend.example_feeds if t not in feeds]):
        tell(f"Taken from the model's saved example: {abridged(saved)}.")
    generator = InputGenerator(sess, options.fetch, feeds, dict(options.dim))
    guesses = generator.guesses(thorough=options.name in ("diff", "precision"))
    model = FedModel(sess, options.fetch, feeds, generator, next(guesses), guesses)
    if model.made_up and (options.name == "step" or options.interactive):
        values = generator.values(model.guess).items()
        listed = ", ".join(f"{tensor.name} {describe(value)}" for tensor, value in values)
        tell(f"Made up inputs: {listed}. Give real ones with --feed or --feeds.")
    return model


def inconclusive(report: Report) -> Report:
    """A finding on made-up inputs as "cannot tell", since real inputs may not cause it."""
    verdict = Report.cannot_tell(
        "made-up inputs may be the cause of this. Give real ones with --feed or --feeds.\n"
        + report.summary
    )
    return replace(report, summary=verdict.summary, kind=verdict.kind)
