"""The options that several commands share: their typed record, and their argparse declarations."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NoReturn

from stepper.analysis.tolerance import Limits
from stepper.errors import StepperError
from stepper.prompt.syntax import positive
from stepper.text import printable, wrapped

EXIT_STATUSES = "Exit status: 0 no fault, 1 a fault was found, 2 cannot tell."


@dataclass(kw_only=True)
class Options:
    """A parsed command line. Each command has a subclass, with the options that it alone takes.

    A field has the name of its option, and keeps its default if the command lacks that option.
    """

    #: The command's name.
    name: ClassVar[str]

    #: The model or script or, for `diff`, the reference and any candidate.
    files: list[Path]
    #: What follows `--`, for a script.
    arguments: list[str]
    module: str | None = None
    #: `--from`.
    first_call: int | None = None

    memory_limit: int | None
    signature: str | None
    provider: list[str] | None
    custom_ops: list[str] | None
    backward: bool = False
    fetch: list[str] | None = None
    feed: list[str]
    feeds: Path | None
    dim: list[tuple[str, int]]
    jobs: int | None = None
    scheduler: str | None = None

    rtol: float | None = None
    atol: float | None = None

    json: bool = False
    html: Path | None = None
    save: Path | None = None
    command: list[str] = field(default_factory=list)
    interactive: bool = False

    @staticmethod
    def parser() -> Parser:
        """The command's parser. Each of its options is a field of this class."""
        raise NotImplementedError

    @property
    def limits(self) -> Limits:
        """The tolerances that were given."""
        return Limits(self.rtol, self.atol)

    @property
    def needs_run(self) -> bool:
        """Whether the report is not enough: the prompt, `--save` and `--html` use its call."""
        return bool(self.interactive or self.command or self.save or self.html)

    def model_paths(self) -> list[Path]:
        """The model files or saved calls to open."""
        return self.files

    def tell(self, text: str) -> None:
        """Print a remark. With `--json` it goes to standard error, so that the output parses."""
        print(wrapped(printable(text)), file=sys.stderr if self.json else sys.stdout, flush=True)

    def names_scripts(self) -> bool:
        """Whether the files are scripts and not models. Options for the other kind are refused."""
        scripts = [path for path in self.files if is_script(path)]
        if not scripts:
            given = {
                "--module": self.module,
                "what follows --": self.arguments,
                "--from": self.first_call,
            }
            refuse(given, "a model file")
        elif scripts != self.files:
            raise StepperError(f"{scripts[0]} is a script, and can only be compared with a script.")
        else:
            refuse(self._for_models(), "a script, which makes its own calls")
        return bool(scripts)

    def _for_models(self) -> dict[str, object]:
        return {
            "--feed": self.feed,
            "--feeds": self.feeds,
            "--fetch": self.fetch,
            "--dim": self.dim,
            "--signature": self.signature,
            "--backward": self.backward,
            "--provider": self.provider,
            "--custom-ops": self.custom_ops,
        }


def is_script(path: Path) -> bool:
    """Whether a path names a Python script."""
    return path.suffix.lower() == ".py"


def refuse(options: Mapping[str, object], kind_of_file: str) -> None:
    """Raise an error if any of these options was given, since they do not apply to the file."""
    for option, value in options.items():
        if value:
            raise StepperError(f"{option} does not apply to {kind_of_file}.")


class Parser(argparse.ArgumentParser):
    """A parser that can add each group of shared options. It raises where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise StepperError(f"{message}. See: {self.prog} --help")

    def add_commands(self) -> None:
        """Add `-c`."""
        self.add_argument(
            "-c",
            "--command",
            action="append",
            default=[],
            help="run this prompt command first; may be repeated",
        )

    def add_model(self) -> None:
        """Add the options that say how to open a model file, and what to feed it."""
        self.add_argument(
            "--memory-limit",
            type=_size,
            metavar="SIZE",
            help="the most memory that stored tensors may take, such as 2G",
        )
        self.add_argument(
            "--signature", metavar="NAME", help="which signature of a SavedModel to open"
        )
        self.add_argument(
            "--provider",
            action="append",
            metavar="NAME",
            help="use this onnxruntime execution provider, such as CUDA",
        )
        self.add_argument(
            "--custom-ops",
            action="append",
            metavar="LIBRARY",
            help="load this library of custom ONNX ops",
        )
        feeds = self.add_argument_group(
            "feeds",
            "The model's inputs. "
            "One with no feed and no saved example is made up from a fixed seed.",
        )
        feeds.add_argument(
            "--feed",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="set one input to a .npy file or an expression",
        )
        feeds.add_argument(
            "--feeds",
            type=Path,
            metavar="FILE.npz",
            help="read inputs from an archive; check, diff and precision also take a folder",
        )
        feeds.add_argument(
            "--dim",
            action="append",
            default=[],
            type=_dimension,
            metavar="NAME=N",
            help="the size of a named dimension in made-up inputs",
        )

    def add_module(self) -> None:
        """Add `--module`."""
        self.add_argument(
            "--module",
            metavar="CLASS",
            help="watch only the calls in which this PyTorch module runs",
        )

    def add_file(self) -> None:
        """Add the model or script, and the options that choose what of it to run."""
        self.add_argument(
            "file",
            type=Path,
            help="a Python script, a model (.onnx, .pt2, .keras, .pb, SavedModel) or a saved call",
        )
        self.add_argument(
            "--fetch",
            action="append",
            metavar="NAME",
            help="compute this tensor instead of the model's outputs",
        )
        self.add_module()
        self.add_argument(
            "--from",
            dest="first_call",
            type=positive,
            metavar="N",
            help="start at a script's call N; earlier calls run unchecked",
        )
        self.add_argument(
            "--backward",
            action="store_true",
            help="add the backward pass to a .pt2 model that returns a loss",
        )

    def add_tolerances(self, dtype: str) -> None:
        """Add `--rtol` and `--atol`. The help says that their defaults depend on `dtype`."""
        default = f"the default depends on {dtype}"
        self.add_argument(
            "--rtol", type=_tolerance, metavar="R", help=f"the relative tolerance; {default}"
        )
        self.add_argument(
            "--atol", type=_tolerance, metavar="A", help=f"the absolute tolerance; {default}"
        )

    def add_workers(self) -> None:
        """Add `--jobs` and `--scheduler`."""
        workers = self.add_argument_group(
            "workers", "These work through a folder of feeds in parallel."
        )
        either = workers.add_mutually_exclusive_group()
        either.add_argument("--jobs", type=positive, metavar="N", help="use N local processes")
        either.add_argument(
            "--scheduler", metavar="ADDRESS", help="use the Dask cluster at this address"
        )

    def add_report(self, *, has_finding: bool = True) -> None:
        """Add the ways to output a report and, if it `has_finding`, to save or open that call."""
        self.add_argument(
            "--html", type=Path, metavar="FILE.html", help="write the report as a web page to share"
        )
        if has_finding:
            self.add_argument(
                "--save",
                type=Path,
                metavar="FOLDER",
                help="save the call and the report in a new folder, to open later",
            )
        self.add_argument("--json", action="store_true", help="print the report as JSON")
        if has_finding:
            self.add_argument(
                "-i", "--interactive", action="store_true", help="open the prompt at the finding"
            )


def _size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])I?)?B?\s*", text.upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = (part.strip() for part in text.rpartition("="))
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not NAME=N")
    return name, int(size)


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number of 0 or more")
