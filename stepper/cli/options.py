"""The command line's arguments."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from stepper.cli.feeds import is_data_set
from stepper.errors import StepperError
from stepper.prompt.render.tracer import MODES
from stepper.prompt.syntax import positive
from stepper.values.narrowing import NARROW_TYPES
from stepper.version import __version__

_USAGE = """\
stepper MODEL [feeds] [-c COMMAND]...
       stepper SCRIPT.py [-c COMMAND]... [-- ARGS]
       stepper check FILE [feeds] [--json] [-i]
       stepper diff REFERENCE [CANDIDATE] [feeds] [--json] [-i]
       stepper diff A.py [B.py] [--json] [-i] [-- ARGS [-- CANDIDATE_ARGS]]
       stepper precision MODEL --to DTYPE [feeds] [-w OUT.onnx] [--json]"""
_STATUS = "Exit status: 0 clean, 1 a finding, 2 cannot tell."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StepperError(f"{message}. See: {self.prog} --help")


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


def _add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c", "--command", action="append", default=[], help="run this at the prompt first"
    )
    _add_model_and_feeds(parser)


def _add_model_and_feeds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory-limit", type=_size, metavar="SIZE", help="for stored values, such as 2G"
    )
    parser.add_argument("--signature", metavar="NAME", help="a SavedModel's signature")
    parser.add_argument(
        "--provider",
        action="append",
        metavar="NAME",
        help="an onnxruntime execution provider, such as CUDA",
    )
    parser.add_argument(
        "--custom-ops", action="append", metavar="LIBRARY", help="a library of custom ONNX ops"
    )
    feeds = parser.add_argument_group("feeds", "An input left unfed is made up from a fixed seed.")
    feeds.add_argument(
        "--feed",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a .npy file or an expression",
    )
    feeds.add_argument(
        "--feeds",
        type=Path,
        metavar="FILE.npz",
        help="the inputs or, but for the prompt, a folder of them",
    )
    feeds.add_argument(
        "--dim",
        action="append",
        default=[],
        type=_dimension,
        metavar="NAME=N",
        help="a made-up input's size",
    )


def _add_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help="a script, .onnx, .pt2, .keras, .pb, SavedModel or saved call"
    )
    parser.add_argument(
        "--fetch", action="append", metavar="NAME", help="in place of the model's outputs"
    )
    parser.add_argument("--module", metavar="CLASS", help="only the calls of this PyTorch module")
    parser.add_argument(
        "--from",
        dest="first_call",
        type=positive,
        metavar="N",
        help="let a script's calls before N go by",
    )
    parser.add_argument("--backward", action="store_true", help="add a .pt2 loss's backward graph")


def _add_tolerances(parser: argparse.ArgumentParser, dtype: str) -> None:
    default = f"by default, that of {dtype}"
    parser.add_argument("--rtol", type=_tolerance, metavar="R", help=default)
    parser.add_argument("--atol", type=_tolerance, metavar="A", help=default)


def _add_workers(parser: argparse.ArgumentParser) -> None:
    workers = parser.add_argument_group("workers", "For a folder of feeds.")
    either = workers.add_mutually_exclusive_group()
    either.add_argument("--jobs", type=positive, metavar="N", help="use N local processes")
    either.add_argument("--scheduler", metavar="ADDRESS", help="use a Dask cluster")


def _add_page(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--html", type=Path, metavar="FILE.html", help="write the report as a page to share"
    )


def _add_finding(parser: argparse.ArgumentParser) -> None:
    _add_page(parser)
    parser.add_argument(
        "--save", type=Path, metavar="FOLDER", help="write the call and the report to a new folder"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "-i", "--interactive", action="store_true", help="open the prompt at the finding"
    )


def _precision_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "stepper precision",
        None,
        "Find the nodes that must stay float32 when a model is made narrower.",
        "Exit status: 0 a plan was found, 1 the mixed model is wrong, 2 cannot tell.",
    )
    parser.add_argument("file", type=Path, help="a .onnx, .pt2, .keras, frozen .pb or SavedModel")
    parser.add_argument("--to", choices=NARROW_TYPES, required=True, help="the narrow dtype")
    parser.add_argument(
        "-w", "--write", type=Path, metavar="OUT.onnx", help="write the mixed model, and check it"
    )
    _add_tolerances(parser, "the narrow dtype")
    _add_page(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _add_model_and_feeds(parser)
    _add_workers(parser)
    parser.set_defaults(backward=False, fetch=None, interactive=False, command=[], save=None)
    return parser


def parsers() -> dict[str, argparse.ArgumentParser]:
    """The parser of each verb: step, check, diff and precision."""
    step = _Parser("stepper", _USAGE, "A debugger for tensor graphs.")
    step.add_argument("--version", action="version", version=f"stepper {__version__}")
    _add_file(step)
    _add_shared(step)
    record = step.add_argument_group(
        "recording", "Without -c, these run to the end and open no prompt."
    )
    record.add_argument(
        "--trace", nargs="?", const="", metavar="RE", help="print each matching tensor"
    )
    record.add_argument(
        "-m", "--trace-mode", choices=MODES, default="part", help="what to show of each value"
    )
    record.add_argument(
        "-w", "--trace-file", type=Path, metavar="FILE", help="write the entries to a file"
    )
    record.add_argument(
        "--brief", action="store_true", help="numbers for names, each explained once"
    )
    record.add_argument("--tensorboard", metavar="LOGDIR", help="write each call for TensorBoard")

    check = _Parser(
        "stepper check", None, "Find the first NaN, Inf or error that matters.", _STATUS
    )
    _add_file(check)
    _add_finding(check)
    _add_shared(check)
    _add_workers(check)

    diff = _Parser(
        "stepper diff", None, "Find where a model or a program parts from the original.", _STATUS
    )
    diff.add_argument("reference", type=Path, help="the original")
    diff.add_argument(
        "candidate",
        type=Path,
        nargs="?",
        help="if none, a model is compared with its own whole run, and a script runs twice",
    )
    _add_tolerances(diff, "the narrower dtype")
    diff.add_argument(
        "--runtime", choices=["openvino"], type=str.lower, help="run the whole ONNX model in this"
    )
    diff.add_argument(
        "--min-snr",
        type=float,
        metavar="DB",
        help="the signal-to-noise ratio that a quantised model's outputs need; by default, 20",
    )
    diff.add_argument(
        "--plot", type=Path, metavar="FILE.png", help="draw the error, by tensor or by layer"
    )
    diff.add_argument("--module", metavar="CLASS", help="only the calls of this PyTorch module")
    _add_finding(diff)
    _add_shared(diff)
    _add_workers(diff)
    step.set_defaults(json=False, save=None, html=None)
    diff.set_defaults(backward=False, fetch=None)
    return {"step": step, "check": check, "diff": diff, "precision": _precision_parser()}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The options, with the `verb` and the `arguments` that follow `--`."""
    own, rest = list(arguments), []
    if "--" in own:
        own, rest = own[: own.index("--")], own[own.index("--") + 1 :]
    verb = own.pop(0) if own[:1] in (["check"], ["diff"], ["precision"]) else "step"
    if own[:1] == ["--trace"] and own[1:2] and Path(own[1]).exists():
        own[0] = "--trace="
    options, unknown = parsers()[verb].parse_known_intermixed_args(own)
    if unknown:
        is_script = (
            str(options.reference if verb == "diff" else options.file).lower().endswith(".py")
        )
        hint = ". A script's own arguments go after --" if is_script else ""
        parsers()[verb].error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    wants_workers = getattr(options, "jobs", None) or getattr(options, "scheduler", None)
    if wants_workers and not is_data_set(options.feeds):
        parsers()[verb].error("--jobs and --scheduler need --feeds with a folder")
    options.verb, options.arguments = verb, rest
    return options
