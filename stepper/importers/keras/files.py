"""Reads a `.keras` file, once it is sure that this runs no code and reads no other file.

Keras's `safe_mode` refuses Python lambdas and pickles. But it lets a file name any public function
of Keras that is not on its list of harmful ones, and has it import other packages. So here all
that a file names must be known to be harmless.
"""

from __future__ import annotations

import io
import json
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import h5py
import keras

from stepper.errors import StepperError
from stepper.importers.keras import private

_CONFIG, _WEIGHTS = "config.json", "model.weights.h5"
# Keras stores its members as they are. One that is packed may grow this much, past this size.
_MOST_GROWTH, _FREE_BYTES = 100, 64 << 20
_LONGEST_REASON = 300

_DATA = {"bytes", "ellipsis", "keras_tensor", "numpy", "slice", "tensor", "tuple"}
_FUNCTIONS = ("ops", "activations", "losses", "metrics")
_CLASSES = (
    keras.Operation,
    keras.DTypePolicy,
    keras.Initializer,
    keras.Regularizer,
    keras.Quantizer,
    keras.Loss,
    keras.Metric,
    keras.constraints.Constraint,
    keras.quantizers.QuantizationConfig,
    keras.optimizers.schedules.LearningRateSchedule,
    private.BaseOptimizer,
)
_REFUSED = {
    keras.layers.TorchModuleWrapper: "holds a pickled PyTorch module",
    keras.layers.TFSMLayer: "loads a SavedModel from outside the file",
    keras.layers.JaxLayer: "calls a Python function",
}


class _Refused(Exception):
    """Says what a file holds that only Python, and the user's trust, can load."""


def read_model(path: Path) -> Any:
    """The model in a file, without its optimizer, loss and metrics."""
    try:
        with path.open("rb") as file:
            with zipfile.ZipFile(file) as archive:
                _check_members(archive)
                _check_config({**json.loads(archive.read(_CONFIG)), "compile_config": None})
                _check_weights(archive.read(_WEIGHTS))
            return private.load_model(file, compile=False, safe_mode=True)
    except _Refused as refusal:
        raise StepperError(
            f"Cannot open {path}: {refusal}. stepper runs no code for a file, and reads no other. "
            "If you trust it, load it in Python and call st.debug(model, args) or st.check."
        ) from None
    except zipfile.BadZipFile as error:
        raise StepperError(f"{path} is not a .keras file, or is damaged: {error}.") from error
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:_LONGEST_REASON] or type(error).__name__
        raise StepperError(f"Cannot open {path}: {reason}") from error


def _check_members(archive: zipfile.ZipFile) -> None:
    for name in sorted({_CONFIG, _WEIGHTS} - set(archive.namelist())):
        raise ValueError(f"it has no {name}.")
    for member in archive.infolist():
        # This reads both kinds of slash, and knows of drives.
        inner = PureWindowsPath(member.filename)
        if inner.anchor or ".." in inner.parts:
            raise ValueError(f"its member {member.filename} would be unpacked outside it.")
    size = sum(member.file_size for member in archive.infolist())
    if size > _FREE_BYTES + _MOST_GROWTH * sum(m.compress_size for m in archive.infolist()):
        raise ValueError(f"it would unpack to {size:,} bytes, far more than any model's weights.")


def _check_config(config: Any) -> None:
    for layer, entry in _entries(config, ""):
        where = f"its layer {layer}" if layer else "it"
        if isinstance(entry.get("vocabulary"), str):
            raise _Refused(f"{where} reads its vocabulary from {entry['vocabulary']}")
        if "class_name" in entry and (problem := _problem_with(entry)):
            raise _Refused(f"{where} {problem}")


def _entries(config: Any, layer: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each mapping in a config, with the name of the layer that it is part of."""
    if isinstance(config, dict):
        settings = config.get("config")
        if isinstance(settings, dict) and ("trainable" in settings or "inbound_nodes" in config):
            layer = str(settings.get("name", layer))
        yield layer, config
        config = [*config.values()]
    for item in config if isinstance(config, list) else ():
        yield from _entries(item, layer)


def _problem_with(entry: Mapping[str, Any]) -> str:
    """Why an object that a config names is not to be made, or nothing."""
    kind, module = str(entry["class_name"]), str(entry.get("module"))
    if kind == "__lambda__":
        return "holds a Python lambda"
    if kind in {f"__{name}__" for name in _DATA}:
        return ""
    if kind == "function":
        name = str(entry.get("config"))
        return "" if _is_harmless_function(module, name) else f"calls the function {name}"
    # No module is imported for a file. Those of Keras are there already.
    found = getattr(sys.modules.get(module), kind, None) if _is_in(module, "keras") else None
    if not (isinstance(found, type) and issubclass(found, _CLASSES)):
        return f"needs the custom class {kind}"
    return next((why for refused, why in _REFUSED.items() if issubclass(found, refused)), "")


def _is_harmless_function(module: str, name: str) -> bool:
    # Before 3.16, Keras gave the module of any function as `builtins`.
    homes = [f"keras.{each}" for each in _FUNCTIONS]
    candidates = homes if module == "builtins" else [module]
    return any(
        _is_in(each, *homes) and callable(getattr(sys.modules.get(each), name, None))
        for each in candidates
    )


def _is_in(module: str, *packages: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _check_weights(weights: bytes) -> None:
    """Keras refuses these too, but only after it has followed a link to see where it leads."""

    def reads_outside(name: str, link: Any) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return name
        found = file[name]
        is_outside = isinstance(found, h5py.Dataset) and (found.external or found.is_virtual)
        return name if is_outside else None

    with h5py.File(io.BytesIO(weights), "r") as file:
        if name := file.visititems_links(reads_outside):
            raise ValueError(f"its weight {name} is a link, which may lead to another file.")
