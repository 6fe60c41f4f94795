"""One package for each format. Each gives a `Runtime`, and alone imports its framework."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from stepper.errors import StepperError, import_extra
from stepper.runtime import Runtime

_SUFFIXES = {".onnx": "onnx", ".pt2": "torch", ".pb": "tensorflow"}
_WEIGHTS_ONLY = (".pt", ".pth", ".safetensors", ".bin", ".ckpt")
_PACKAGES = {
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "torch": "torch",
    "tensorflow": "tensorflow",
    "keras": "tensorflow",
    "tf_keras": "tensorflow",
}


def importer(framework: str) -> Any:
    return import_extra(f"stepper.importers.{framework}", extra=framework)


def framework_of(thing: object) -> str | None:
    """The framework that an object's class comes from, found without importing any."""
    packages = (cls.__module__.partition(".")[0] for cls in reversed(type(thing).__mro__))
    return next((_PACKAGES[package] for package in packages if package in _PACKAGES), None)


def open_model(
    model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Runtime:
    """A model from a file, a folder or one of a framework's own objects."""
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        load = partial(importer(_framework_of_file(path)).load_file, path)
    elif framework := framework_of(model):
        load = partial(importer(framework).load, model, args, kwargs)
    else:
        raise StepperError(
            f"Cannot step a {type(model).__name__}. Give a session, a model file, an ONNX model, "
            "a PyTorch module, a tf.function or a Keras model."
        )
    for option in options.keys() - inspect.signature(load).parameters.keys():
        raise StepperError(f"The option {option} does not apply to this kind of model.")
    runtime: Runtime = load(**options)
    return runtime


def _framework_of_file(path: Path) -> str:
    suffix = path.suffix.lower()
    if not path.exists():
        raise StepperError(f"{path} does not exist.")
    if path.is_dir():
        if not (path / "saved_model.pb").exists():
            raise StepperError(f"{path} is a folder, but not a SavedModel with a saved_model.pb.")
        return "tensorflow"
    if suffix in _WEIGHTS_ONLY:
        raise StepperError(
            f"{path} holds weights or pickled code, not a graph. Load the module in Python and "
            "call st.debug(module, args), or save it with torch.export.save as a .pt2 file."
        )
    if suffix not in _SUFFIXES:
        raise StepperError(
            f"{path} is not a kind of file that stepper opens: "
            ".py, .onnx, .pt2, a frozen .pb or a SavedModel folder."
        )
    if not path.stat().st_size:
        raise StepperError(f"{path} is empty.")
    return _SUFFIXES[suffix]
