"""One package for each format. Each gives a `Backend`, and alone imports its framework."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, cast

from stepper.engine.backend import Backend
from stepper.engine.formats import Formats, Recorder
from stepper.engine.host import Host
from stepper.errors import StepperError, import_extra
from stepper.references import things_behind
from stepper.values.files import protect
from stepper.version import version_numbers

_WEIGHTS_ONLY = (".pt", ".pth", ".safetensors", ".bin", ".ckpt")
#: The oldest versions that setup.cfg allows. Without its extra, a framework may be older.
OLDEST = {
    "onnx": "1.19",
    "onnxruntime": "1.20",
    "torch": "2.8",
    "tensorflow": "2.16",
    "jax": "0.10.2",
}


class Framework(NamedTuple):
    """An importer, and how to tell what is its to open without importing it."""

    #: The name of its package here, and of the extra that installs what it needs.
    name: str
    #: The packages that its objects come from. A script is watched once it imports the first.
    packages: tuple[str, ...]
    #: How its files end. A folder is its if it holds a file of the name `marker`.
    suffix: str
    marker: str = ""
    #: Whether it runs ops one by one, so that any function that uses it can be recorded.
    is_eager: bool = False
    #: Whether `formats.load` takes any function that uses it.
    traces: bool = False

    def module(self, name: str) -> Any:
        """One of the importer's modules, or an error that says what to install."""
        # First, since it sees to how its framework starts up.
        importer = import_extra(f"{__name__}.{self.name}", extra=self.name)
        for package in self.packages:
            if package in OLDEST:
                _refuse_if_too_old(import_extra(package, extra=self.name))
        return import_extra(f"{importer.__name__}.{name}", extra=self.name)

    @property
    def formats(self) -> Formats[Backend]:
        """What opens its files and objects."""
        return cast(Formats[Backend], self.module("formats"))

    @property
    def host(self) -> Host:
        """What takes over its calls in a running program."""
        return cast(Host, self.module("host").HOST)


#: It runs on top of another framework, and its objects are that one's too.
_KERAS = Framework("keras", ("keras",), ".keras", traces=True)
FRAMEWORKS = (
    Framework("onnx", ("onnxruntime", "onnx"), ".onnx"),
    Framework("torch", ("torch",), ".pt2", is_eager=True),
    Framework("tensorflow", ("tensorflow", "tf_keras"), ".pb", "saved_model.pb", traces=True),
    Framework("jax", ("jax", "jaxlib", "flax", "optax", "equinox"), "", traces=True),
    _KERAS,
)


def _refuse_if_too_old(package: ModuleType) -> None:
    """An older one may give wrong values with no error, as onnx 1.17 does for bfloat16."""
    name, found = package.__name__, str(package.__version__)
    if version_numbers(found) < version_numbers(OLDEST[name]):
        raise StepperError(f"stepper needs {name} {OLDEST[name]} or later, and this is {found}.")


def framework_of(thing: object) -> Framework | None:
    """The framework that an object's class comes from, found without importing any."""
    owner = thing.__self__ if inspect.ismethod(thing) else thing
    if any(_framework_among([cls.__module__]) is _KERAS for cls in type(owner).__mro__):
        return _KERAS
    return _framework_among(cls.__module__ for cls in reversed(type(thing).__mro__))


def _framework_among(modules: Iterable[str]) -> Framework | None:
    packages = (name.partition(".")[0] for name in modules)
    return next((each for name in packages for each in FRAMEWORKS if name in each.packages), None)


def framework_of_call(thing: object, *arguments: object) -> Framework | None:
    """As `framework_of`. A plain function is of the framework that its code uses.

    If that is none or several, its arguments decide.
    """
    if (framework := framework_of(thing)) is not None or not callable(thing):
        return framework
    used = _frameworks_behind(thing)
    found = used if len(used) == 1 else _frameworks_behind(*arguments)
    return found.pop() if len(found) == 1 else None


def _frameworks_behind(*things: object) -> set[Framework]:
    def of(thing: object) -> Framework | None:
        if isinstance(thing, ModuleType | FunctionType | type):
            return _framework_among([getattr(inspect.getmodule(thing), "__name__", "")])
        return framework_of(thing)

    found = filter(None, map(of, things_behind(*things)))
    used = {each for each in found if each.is_eager or each.traces}
    return used - {_KERAS} or used


def with_keras_described() -> AbstractContextManager[object]:
    """While a function is traced or recorded, any Keras layers in it have their paths and names."""
    return _KERAS.module("host").described() if _KERAS.name in sys.modules else nullcontext()


def recorder_for(thing: object, *arguments: object) -> Recorder[Backend] | None:
    """What can record a call of this module or function, if it is one and anything can."""
    framework = framework_of_call(thing, *arguments)
    if not callable(thing) or (framework and not framework.is_eager and framework is not _KERAS):
        return None
    eager = [each for each in FRAMEWORKS if each.is_eager and each.packages[0] in sys.modules]
    eager = [_KERAS] if framework is _KERAS else eager
    recorders = (cast(Recorder[Backend], each.module("recorder")) for each in eager)
    return next((recorder for recorder in recorders if recorder.can_record(thing)), None)


def open_model(
    model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Backend:
    """A model from a file, a folder or one of a framework's own objects."""
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        protect(path, "the model that is open")
        load = partial(_framework_of_file(path).formats.load_file, path)
    elif framework := framework_of_call(model, args, kwargs):
        load = partial(framework.formats.load, model, args, kwargs)
    else:
        raise StepperError(
            f"Cannot step a {type(model).__name__}. Give a session, a model file, an ONNX model, "
            "a PyTorch module, a JAX function, a tf.function or a Keras model."
        )
    for option in options.keys() - inspect.signature(load).parameters.keys():
        raise StepperError(f"The option {option} does not apply to this kind of model.")
    with nullcontext() if isinstance(model, str | os.PathLike) else with_keras_described():
        backend: Backend = load(**options)
    return backend


def _framework_of_file(path: Path) -> Framework:
    suffix = path.suffix.lower()
    if not path.exists():
        raise StepperError(f"{path} does not exist.")
    if path.is_dir():
        for framework in FRAMEWORKS:
            if framework.marker and (path / framework.marker).exists():
                return framework
        raise StepperError(
            f"{path} is a folder, but not a SavedModel with a saved_model.pb, nor a saved call."
        )
    if suffix in _WEIGHTS_ONLY:
        raise StepperError(
            f"{path} holds weights or pickled code, not a graph. Load the module in Python and "
            "call st.debug(module, args), or save it with torch.export.save as a .pt2 file."
        )
    if suffix in (".h5", ".hdf5"):
        raise StepperError(
            f"{path} holds only weights, or a Keras model in the old format, which can run code. "
            "Load the model in Python and call st.debug(model, args), or save it as a .keras file."
        )
    by_suffix = {framework.suffix: framework for framework in FRAMEWORKS if framework.suffix}
    if suffix not in by_suffix:
        raise StepperError(
            f"{path} is not a kind of file that stepper opens: "
            ".py, .onnx, .pt2, .keras, a frozen .pb, a SavedModel folder or a saved call."
        )
    if not path.stat().st_size:
        raise StepperError(f"{path} is empty.")
    return by_suffix[suffix]
