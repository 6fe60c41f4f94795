"""Opens the model of a program's `InferenceSession`, with all that the program added to it.

onnxruntime's options, adapters and bindings do not give back what is put into them, so `PATCHES`
notes that as the program does it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data
from onnxruntime import (
    AdapterFormat,
    InferenceSession,
    IOBinding,
    LoraAdapter,
    OrtValue,
    RunOptions,
    SessionOptions,
)

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.importers.onnx import private
from stepper.importers.onnx.backend import OnnxBackend
from stepper.importers.onnx.files import Weights, is_apart, parse_model, read_model
from stepper.importers.onnx.runtime import OwnSession, Runtime, empty_model, writing_no_files
from stepper.importers.onnx.types import from_ortvalue, to_ortvalue
from stepper.internal_errors import guard
from stepper.patches import Patch, around
from stepper.values.dtypes import Array

RUN_AS_A_SCRIPT = "Run the program under stepper, which then sees it: stepper SCRIPT.py"
_FOLDER_OF_WEIGHTS = "session.model_external_initializers_file_folder_path"
#: Each session's model as it was when the session was made, or why it could not be opened.
MODELS: WeakKeyDictionary[Any, OnnxBackend | StepperError] = WeakKeyDictionary()


@dataclass
class AddedToOptions:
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


def open_session(sess: Any, additions: AddedToOptions | None) -> OnnxBackend:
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
    """Raise if a session's options replace weights, whose values onnxruntime does not show."""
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
    """Whether options replace external weights. Those that do cannot open an empty model."""
    if not any(uses_external_data(weight) and not is_apart(weight) for weight in weights):
        return False
    try:
        with writing_no_files(options):
            Runtime().open(empty_model(), options)
    except Exception as error:
        return "initializer" in str(error)
    return False


# What the program gives to onnxruntime's objects


@dataclass
class _Given:
    """What one of onnxruntime's objects has been given."""

    #: By a `SessionOptions`.
    additions: AddedToOptions = field(default_factory=AddedToOptions)
    #: By an `IOBinding`, a `LoraAdapter`, or the `RunOptions` that make adapters active.
    inputs: dict[str, Value] = field(default_factory=dict)
    #: By an `IOBinding`. A name that is bound again keeps its place.
    outputs: dict[str, None] = field(default_factory=dict)


_GIVEN: WeakKeyDictionary[Any, _Given] = WeakKeyDictionary()


def _given_to(thing: Any) -> _Given:
    return _GIVEN.setdefault(thing, _Given())


def inputs_given_to(thing: Any) -> dict[str, Value]:
    """The arrays and `OrtValue`s that an `IOBinding` or a `RunOptions` will feed."""
    return {} if thing is None else dict(_given_to(thing).inputs)


def outputs_bound_to(binding: Any) -> list[str]:
    """The names of an `IOBinding`'s outputs, in the order of its `get_outputs`."""
    return list(_given_to(binding).outputs)


def _add_initializer(options: Any, name: str, value: Any) -> None:
    _given_to(options).additions.shared[name] = value


def _add_external(options: Any, names: Sequence[str], values: Sequence[Any]) -> None:
    _given_to(options).additions.external.update(zip(names, values, strict=True))


def _add_files(
    options: Any, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
) -> None:
    for name, buffer, length in zip(names, buffers, lengths, strict=True):
        _given_to(options).additions.files[name] = np.frombuffer(buffer, np.uint8, length)


def _add_library(options: Any, path: str) -> None:
    _given_to(options).additions.add_library(path)


def _load_adapter(adapter: Any, path: str) -> None:
    file = AdapterFormat.read_adapter(path)
    _given_to(adapter).inputs = {
        name: from_ortvalue(v) for name, v in file.get_parameters().items()
    }


def _activate_adapter(run_options: Any, adapter: Any) -> None:
    _given_to(run_options).inputs.update(_given_to(adapter).inputs)


def _bind_cpu_input(binding: Any, name: str, arr_on_cpu: Any) -> None:
    # onnxruntime reads a contiguous array when it runs, and copies any other now.
    _given_to(binding).inputs[name] = np.asarray(arr_on_cpu, order="C")


def _bind_ortvalue_input(binding: Any, name: str, ortvalue: OrtValue) -> None:
    _given_to(binding).inputs[name] = ortvalue


@dataclass
class BoundBuffer:
    """Memory on some device that the program has bound by its address."""

    #: The arguments of `IOBinding.bind_output` that come after the name.
    place: tuple[Any, ...]

    def read(self, sess: Any) -> Value:
        """A copy of what it holds now."""
        # Only as an output does onnxruntime hand bound memory back.
        binding = sess.io_binding()
        binding.bind_output(sess.get_outputs()[0].name, *self.place)
        return from_ortvalue(binding.get_outputs()[0])


def _bind_input(
    binding: Any,
    name: str,
    device_type: str,
    device_id: int,
    element_type: Any,
    shape: Sequence[int],
    buffer_ptr: int,
) -> None:
    place = device_type, device_id, element_type, list(shape), buffer_ptr
    _given_to(binding).inputs[name] = BoundBuffer(place)


def _bind_output(binding: Any, name: str, *args: Any, **kwargs: Any) -> None:
    _given_to(binding).outputs[name] = None


def _open_model(sess: Any, *args: Any, **kwargs: Any) -> None:
    """Read a new session's model at once, as the program may remove or overwrite its file."""
    if isinstance(sess, OwnSession):
        return
    options = private.given_options(sess)
    try:
        MODELS[sess] = open_session(
            sess, AddedToOptions() if options is None else _given_to(options).additions
        )
    except (StepperError, OSError) as error:
        # The program may never run it. A new error, since a traceback would keep the session alive.
        MODELS[sess] = StepperError(str(error))


def _clear_inputs(binding: Any) -> None:
    _given_to(binding).inputs.clear()


def _clear_outputs(binding: Any) -> None:
    _given_to(binding).outputs.clear()


def _after(note: Callable[..., None]) -> Callable[..., Any]:
    """A `Patch.wrap` that calls the method, and then `note` with the same arguments."""

    def hook(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        with guard:
            note(*args, **kwargs)
        return result

    return around(hook)


_WEIGHTS, _INPUTS, _OUTPUTS = "see added weights", "see a call's inputs", "see a call's outputs"
PATCHES = [
    Patch(InferenceSession, "__init__", _after(_open_model), "read the model while it is there"),
    Patch(InferenceSession, "set_providers", _after(_open_model), "read the model again"),
    Patch(SessionOptions, "add_initializer", _after(_add_initializer), _WEIGHTS),
    Patch(SessionOptions, "add_external_initializers", _after(_add_external), _WEIGHTS),
    Patch(SessionOptions, "register_custom_ops_library", _after(_add_library), "see custom ops"),
    Patch(LoraAdapter, "Load", _after(_load_adapter), _WEIGHTS),
    Patch(RunOptions, "add_active_adapter", _after(_activate_adapter), _WEIGHTS),
    Patch(IOBinding, "bind_cpu_input", _after(_bind_cpu_input), _INPUTS),
    Patch(IOBinding, "bind_ortvalue_input", _after(_bind_ortvalue_input), _INPUTS),
    Patch(IOBinding, "bind_input", _after(_bind_input), _INPUTS),
    Patch(IOBinding, "clear_binding_inputs", _after(_clear_inputs), _INPUTS),
    Patch(IOBinding, "bind_output", _after(_bind_output), _OUTPUTS),
    Patch(IOBinding, "bind_ortvalue_output", _after(_bind_output), _OUTPUTS),
    Patch(IOBinding, "clear_binding_outputs", _after(_clear_outputs), _OUTPUTS),
]
# An older onnxruntime lacks this way to add weights.
if hasattr(SessionOptions, _FROM_MEMORY := "add_external_initializers_from_files_in_memory"):
    PATCHES.append(Patch(SessionOptions, _FROM_MEMORY, _after(_add_files), _WEIGHTS))
