"""Notes what a program puts into onnxruntime's objects, since they do not give it back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.importers.onnx import private
from stepper.importers.onnx.backend import OnnxBackend
from stepper.importers.onnx.exchange import from_ortvalue
from stepper.importers.onnx.runtime import OwnSession
from stepper.importers.onnx.sessions import Additions, open_session
from stepper.internal_errors import guard
from stepper.patches import replaced

#: Each session's model as it was when the session was made, or why it could not be opened.
MODELS: WeakKeyDictionary[Any, OnnxBackend | StepperError] = WeakKeyDictionary()


@dataclass
class _Notes:
    """What one of onnxruntime's objects has been given."""

    #: By a `SessionOptions`.
    additions: Additions = field(default_factory=Additions)
    #: By an `IOBinding`, a `LoraAdapter`, or the `RunOptions` that make adapters active.
    inputs: dict[str, Value] = field(default_factory=dict)
    #: By an `IOBinding`. A name that is bound again keeps its place.
    outputs: dict[str, None] = field(default_factory=dict)


_NOTES: WeakKeyDictionary[Any, _Notes] = WeakKeyDictionary()


def _notes(thing: Any) -> _Notes:
    return _NOTES.setdefault(thing, _Notes())


def inputs_given_to(thing: Any) -> dict[str, Value]:
    """The arrays and `OrtValue`s that an `IOBinding` or a `RunOptions` will feed."""
    return {} if thing is None else dict(_notes(thing).inputs)


def outputs_bound_to(binding: Any) -> list[str]:
    """The names of an `IOBinding`'s outputs, in the order of its `get_outputs`."""
    return list(_notes(binding).outputs)


def _add_initializer(options: Any, name: str, value: Any) -> None:
    _notes(options).additions.shared[name] = value


def _add_external_initializers(options: Any, names: Sequence[str], values: Sequence[Any]) -> None:
    _notes(options).additions.external.update(zip(names, values, strict=True))


def _add_files(
    options: Any, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
) -> None:
    for name, buffer, length in zip(names, buffers, lengths, strict=True):
        _notes(options).additions.files[name] = np.frombuffer(buffer, np.uint8, length)


def _register_library(options: Any, path: str) -> None:
    _notes(options).additions.add_library(path)


def _load_adapter(adapter: Any, path: str) -> None:
    file = onnxruntime.AdapterFormat.read_adapter(path)
    _notes(adapter).inputs = {name: from_ortvalue(v) for name, v in file.get_parameters().items()}


def _activate_adapter(run_options: Any, adapter: Any) -> None:
    _notes(run_options).inputs.update(_notes(adapter).inputs)


def _bind_cpu_input(binding: Any, name: str, arr_on_cpu: Any) -> None:
    # onnxruntime reads a contiguous array when it runs, and copies any other now.
    _notes(binding).inputs[name] = np.asarray(arr_on_cpu, order="C")


def _bind_ortvalue_input(binding: Any, name: str, ortvalue: OrtValue) -> None:
    _notes(binding).inputs[name] = ortvalue


@dataclass
class Buffer:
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
    _notes(binding).inputs[name] = Buffer(place)


def _bind_output(binding: Any, name: str, *args: Any, **kwargs: Any) -> None:
    _notes(binding).outputs[name] = None


def _open_model(sess: Any, *args: Any, **kwargs: Any) -> None:
    """Now, since the program may remove the file, or write its next model over it."""
    if isinstance(sess, OwnSession):
        return
    options = private.given_options(sess)
    try:
        MODELS[sess] = open_session(
            sess, Additions() if options is None else _notes(options).additions
        )
    except (StepperError, OSError) as error:
        # The program may never run it. A new error, since a traceback would keep the session alive.
        MODELS[sess] = StepperError(str(error))


_NOTED: list[tuple[type, str, Callable[..., None]]] = [
    (onnxruntime.SessionOptions, "add_initializer", _add_initializer),
    (onnxruntime.SessionOptions, "add_external_initializers", _add_external_initializers),
    (onnxruntime.SessionOptions, "add_external_initializers_from_files_in_memory", _add_files),
    (onnxruntime.SessionOptions, "register_custom_ops_library", _register_library),
    (onnxruntime.LoraAdapter, "Load", _load_adapter),
    (onnxruntime.RunOptions, "add_active_adapter", _activate_adapter),
    (onnxruntime.IOBinding, "bind_cpu_input", _bind_cpu_input),
    (onnxruntime.IOBinding, "bind_ortvalue_input", _bind_ortvalue_input),
    (onnxruntime.IOBinding, "bind_input", _bind_input),
    (onnxruntime.IOBinding, "clear_binding_inputs", lambda self: _notes(self).inputs.clear()),
    (onnxruntime.IOBinding, "bind_output", _bind_output),
    (onnxruntime.IOBinding, "bind_ortvalue_output", _bind_output),
    (onnxruntime.IOBinding, "clear_binding_outputs", lambda self: _notes(self).outputs.clear()),
    (onnxruntime.InferenceSession, "__init__", _open_model),
    # It makes the session again, from its file.
    (onnxruntime.InferenceSession, "set_providers", _open_model),
]


@contextmanager
def recording() -> Iterator[None]:
    """Take notes for the length of a `with` block."""
    with ExitStack() as undo:
        for owner, name, note in _NOTED:
            # An older onnxruntime has fewer ways to add weights.
            if method := getattr(owner, name, None):
                undo.enter_context(replaced(owner, name, _followed_by(method, note)))
        yield


def _followed_by(method: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
    @wraps(method)
    def noting(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        with guard:
            note(*args, **kwargs)
        return result

    return noting
