"""Opens the model of a program's `InferenceSession`, with all that its options added."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data
from onnxruntime import OrtValue

from stepper.errors import StepperError
from stepper.importers.onnx import private
from stepper.importers.onnx.backend import OnnxBackend
from stepper.importers.onnx.exchange import from_ortvalue, to_ortvalue
from stepper.importers.onnx.files import parse_model, read_model
from stepper.importers.onnx.runtime import Runtime, empty_model, writing_no_files
from stepper.importers.onnx.weights import Weights, is_apart
from stepper.values.dtypes import Array

RUN_AS_A_SCRIPT = "Run the program under stepper, which then sees it: stepper SCRIPT.py"
_FOLDER_OF_WEIGHTS = "session.model_external_initializers_file_folder_path"


@dataclass
class Additions:
    """What a program has added to its `SessionOptions`."""

    #: Weights that a session reads from the program's memory, as they are at each call.
    shared: dict[str, OrtValue] = field(default_factory=dict)
    #: Weights, and whole files of them, that a session copies when it is made.
    external: dict[str, OrtValue] = field(default_factory=dict)
    files: dict[str, Array] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)

    def add_library(self, path: str) -> None:
        """Note a custom op library, in a form that outlasts a change of the current folder."""
        self.libraries.append(os.path.abspath(path) if os.path.exists(path) else path)


def open_session(sess: Any, additions: Additions | None) -> OnnxBackend:
    """A session's model. `additions` is None if stepper did not see the session being made."""
    source = private.model_of(sess)
    apart: dict[str, Array]
    if isinstance(source, bytes):
        model, apart = parse_model(source, "The session's model"), {}
        folder = _setting(sess, _FOLDER_OF_WEIGHTS)
        path = Path(folder, "model") if folder else None
    elif not Path(source).is_file():
        raise StepperError(f"The session's file {source} is gone. {RUN_AS_A_SCRIPT}")
    else:
        path = Path(source)
        model, apart = read_model(path)
    settings = sess.get_provider_options()
    providers = [(name, settings.get(name, {})) for name in sess.get_providers()]
    if additions is None:
        _refuse_unseen_weights(sess, model)
        runtime = Runtime(providers, borrowed_options=private.given_options(sess))
        return OnnxBackend(model, Weights(path, apart), runtime, sess)
    files = {os.path.normpath(name): data.copy() for name, data in additions.files.items()}
    added = {name: from_ortvalue(value) for name, value in additions.external.items()}
    weights = Weights(path, apart | files, added, dict(additions.shared))
    return OnnxBackend(model, weights, Runtime(providers, additions.libraries), sess)


def _setting(sess: Any, key: str) -> str:
    try:
        return str(sess.get_session_options().get_session_config_entry(key))
    except RuntimeError:
        return ""


def _refuse_unseen_weights(sess: Any, model: onnx.ModelProto) -> None:
    """onnxruntime shows that a session was given weights, but not what they are."""
    options, weights = private.given_options(sess), model.graph.initializer
    if options is None:
        return
    any_value = to_ortvalue(np.zeros(1, np.float32))
    shared = [w.name for w in weights if private.has_added_initializer(sess, w.name, any_value)]
    if shared or _replaces_external_weights(options, weights):
        which = f"the weight {shared[0]}" if shared else "weights"
        raise StepperError(
            f"The session was given {which} by its options, which onnxruntime does not show. "
            f"{RUN_AS_A_SCRIPT}"
        )


def _replaces_external_weights(options: Any, weights: Sequence[onnx.TensorProto]) -> bool:
    """Options that replace external weights cannot open a model that lacks those."""
    if not any(uses_external_data(weight) and not is_apart(weight) for weight in weights):
        return False
    try:
        with writing_no_files(options):
            Runtime().open(empty_model(), options)
    except Exception as error:
        return "initializer" in str(error)
    return False
