"""The command line's arguments."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from stepper.cli.feeds import is_data_set
from stepper.errors import StepperError, suggestion
from stepper.prompt.syntax import positive
from stepper.prompt.tracer import MODES
from stepper.values.narrow_floats import NARROW_TYPES
from stepper.version import __version__

_USAGE = """\
stepper MODEL [feeds] [-c COMMAND]...
       stepper SCRIPT.py [-c COMMAND]... [-- ARGS]
       stepper check FILE [feeds] [--json] [-i]
       stepper diff REFERENCE [CANDIDATE] [feeds] [--json] [-i]
       stepper diff A.py [B.py] [--json] [-i] [-- ARGS [-- CANDIDATE_ARGS]]
       stepper precision MODEL --to DTYPE [feeds] [-w OUT.onnx] [--json]
       stepper help [check | diff | precision | COMMAND]"""
_STATUS = "Exit status: 0 no fault, 1 a fault was found, 2 cannot tell."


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
        "-c",
        "--command",
        action="append",
        default=[],
        help="run this prompt command first; may be repeated",
    )
    _add_model_and_feeds(parser)


def _add_model_and_feeds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory-limit",
        type=_size,
        metavar="SIZE",
        help="the most memory that stored tensors may take, such as 2G",
    )
    parser.add_argument(
        "--signature", metavar="NAME", help="which signature of a SavedModel to open"
    )
    parser.add_argument(
        "--provider",
        action="append",
        metavar="NAME",
        help="use this onnxruntime execution provider, such as CUDA",
    )
    parser.add_argument(
        "--custom-ops",
        action="append",
        metavar="LIBRARY",
        help="load this library of custom ONNX ops",
    )
    feeds = parser.add_argument_group(
        "feeds",
        "The model's inputs. One with no feed and no saved example is made up from a fixed seed.",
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


def _add_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        help="a Python script, a model (.onnx, .pt2, .keras, .pb, SavedModel) or a saved call",
    )
    parser.add_argument(
        "--fetch",
        action="append",
        metavar="NAME",
        help="compute this tensor instead of the model's outputs",
    )
    parser.add_argument(
        "--module", metavar="CLASS", help="watch only the calls in which this PyTorch module runs"
    )
    parser.add_argument(
        "--from",
        dest="first_call",
        type=positive,
        metavar="N",
        help="start at a script's call N; earlier calls run unchecked",
    )
    parser.add_argument(
        "--backward",
        action="store_true",
        help="add the backward pass to a .pt2 model that returns a loss",
    )


def _add_tolerances(parser: argparse.ArgumentParser, dtype: str) -> None:
    default = f"the default depends on {dtype}"
    parser.add_argument(
        "--rtol", type=_tolerance, metavar="R", help=f"the relative tolerance; {default}"
    )
    parser.add_argument(
        "--atol", type=_tolerance, metavar="A", help=f"the absolute tolerance; {default}"
    )


def _add_workers(parser: argparse.ArgumentParser) -> None:
    workers = parser.add_argument_group(
        "workers", "These work through a folder of feeds in parallel."
    )
    either = workers.add_mutually_exclusive_group()
    either.add_argument("--jobs", type=positive, metavar="N", help="use N local processes")
    either.add_argument(
        "--scheduler", metavar="ADDRESS", help="use the Dask cluster at this address"
    )


def _add_page(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--html", type=Path, metavar="FILE.html", help="write the report as a web page to share"
    )


def _add_finding(parser: argparse.ArgumentParser) -> None:
    _add_page(parser)
    parser.add_argument(
        "--save",
        type=Path,
        metavar="FOLDER",
        help="save the call and the report in a new folder, to open later",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "-i", "--interactive", action="store_true", help="open the prompt at the finding"
    )


def _precision_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "stepper precision",
        None,
        "Find the nodes that must stay float32 when a model is converted to a 16-bit dtype.",
        "Exit status: 0 the nodes were found, 1 the model for -w failed its check, 2 cannot tell.",
    )
    parser.add_argument("file", type=Path, help="a model (.onnx, .pt2, .keras, .pb, SavedModel)")
    parser.add_argument("--to", choices=NARROW_TYPES, required=True, help="the dtype to convert to")
    parser.add_argument(
        "-w",
        "--write",
        type=Path,
        metavar="OUT.onnx",
        help="convert all other nodes, check the new model and write it",
    )
    _add_tolerances(parser, "--to")
    _add_page(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    _add_model_and_feeds(parser)
    _add_workers(parser)
    parser.set_defaults(backward=False, fetch=None, interactive=False, command=[], save=None)
    return parser


def parsers() -> dict[str, argparse.ArgumentParser]:
    """The parser of each verb: step, check, diff and precision."""
    step = _Parser(
        "stepper",
        _USAGE,
        "A debugger for tensor graphs. Opens a prompt on a model, or on a script's first call.",
    )
    step.add_argument("--version", action="version", version=f"stepper {__version__}")
    _add_file(step)
    _add_shared(step)
    tracing = step.add_argument_group(
        "tracing",
        "With --trace or --tensorboard and no -c, stepper runs to the end and opens no prompt.",
    )
    tracing.add_argument(
        "--trace",
        nargs="?",
        const="",
        metavar="RE",
        help="print each tensor as it is computed, or only those whose names match RE",
    )
    tracing.add_argument(
        "-m",
        "--trace-mode",
        choices=MODES,
        default="part",
        help="what the trace shows of each value",
    )
    tracing.add_argument(
        "-w", "--trace-file", type=Path, metavar="FILE", help="write the trace to a file"
    )
    tracing.add_argument(
        "--brief",
        action="store_true",
        help="print each name once, with a number that replaces it from then on",
    )
    tracing.add_argument(
        "--tensorboard", metavar="LOGDIR", help="log each call for TensorBoard's Debugger V2"
    )

    check = _Parser(
        "stepper check",
        None,
        "Find the node where a NaN, an Inf or an error starts. "
        "Harmless ones, such as masks, are ignored.",
        _STATUS,
    )
    _add_file(check)
    _add_finding(check)
    _add_shared(check)
    _add_workers(check)

    diff = _Parser(
        "stepper diff",
        None,
        "Find where a model or a script first differs from the original.",
        _STATUS,
    )
    diff.add_argument(
        "reference", type=Path, help="the model, script or .npz of tensors that you trust"
    )
    diff.add_argument(
        "candidate",
        type=Path,
        nargs="?",
        help="the one that you doubt; without it, a script is run twice, "
        "and a model is run both node by node and whole",
    )
    _add_tolerances(diff, "the dtypes")
    diff.add_argument(
        "--runtime",
        choices=["openvino"],
        type=str.lower,
        help="compare one ONNX model with its results in this runtime",
    )
    diff.add_argument(
        "--min-snr",
        type=float,
        metavar="DB",
        help="the signal-to-noise ratio that a quantised model's outputs need; by default, 20",
    )
    diff.add_argument(
        "--plot",
        type=Path,
        metavar="FILE.png",
        help="draw the error of each tensor, or of each quantised layer",
    )
    diff.add_argument(
        "--module", metavar="CLASS", help="watch only the calls in which this PyTorch module runs"
    )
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
        near = suggestion(unknown[0], re.findall(r"--[\w-]+", parsers()[verb].format_help()))
        if verb == "step" and not options.file.exists():
            near = suggestion(str(options.file), ["check", "diff", "precision", "help"]) or near
        prog = parsers()[verb].prog
        advice = near or f" See: {prog} --help"
        raise StepperError(f"unrecognized arguments: {' '.join(unknown)}{hint}.{advice}")
    wants_workers = getattr(options, "jobs", None) or getattr(options, "scheduler", None)
    if wants_workers and not is_data_set(options.feeds):
        parsers()[verb].error("--jobs and --scheduler need --feeds with a folder")
    options.verb, options.arguments = verb, rest
    return options
