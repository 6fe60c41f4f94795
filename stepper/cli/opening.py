"""Opens the file that a command line names."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepper.build import graphs
from stepper.cli.feeds import shapes_fed
from stepper.errors import StepperError
from stepper.saving.opening import SavedCall, is_saved_call, open_backend, open_call
from stepper.text import printable, wrapped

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
