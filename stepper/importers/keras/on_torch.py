"""Keras on its torch back end, where a call is recorded as it runs.

The patches tell torch's monitor where Keras's steps end, and what Keras calls its layers and
variables.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

import keras
import torch
from keras import tree

from stepper.engine.backend import Backend
from stepper.engine.formats import Recorded
from stepper.graph import Value
from stepper.importers.keras import private
from stepper.importers.keras.calls import DATA, KerasCall, is_array
from stepper.importers.torch import recorder
from stepper.importers.torch.backend import TorchBackend
from stepper.importers.torch.gradients import record_model
from stepper.importers.torch.models import TorchModel
from stepper.importers.torch.monitor.hooks import observed, through_observer
from stepper.importers.torch.monitor.names import LIBRARY_NAMERS, OPTIMIZER_NAME
from stepper.importers.torch.monitor.observer import CallObjects, Observer
from stepper.importers.torch.structures import named_tensors
from stepper.importers.torch.tape.backend import RecordedBackend
from stepper.importers.torch.tape.recording import NamedTensor, ProgramNames
from stepper.patches import Patch, patched


def open_call(call: KerasCall) -> Backend:
    """A layer's graph takes other inputs too. A method's replays the one call, and undoes it."""
    if call.method:
        backend, error = record(call, undo=True)
        if error is not None:
            raise error
        return backend
    model = _KerasModel(call)
    with model.isolated():
        return TorchBackend(model, record_model(model, backward=False), backward=False)


def record(call: KerasCall, undo: bool) -> Recorded[RecordedBackend]:
    """Make a call once, for real. With `undo`, then put back all that it changed."""

    def function(**inputs: Any) -> Any:
        return call.with_leaves([*inputs.values()])

    function.__name__ = call.name
    return recorder.record(function, None, _inputs(call), undo)


def _inputs(call: KerasCall) -> dict[str, Any]:
    convert = keras.ops.convert_to_tensor
    return {name: convert(x) if is_array(x) else x for name, x in call.inputs().items()}


class _KerasModel(TorchModel):
    """A layer, as torch's importer takes a module."""

    def __init__(self, call: KerasCall) -> None:
        inputs = _inputs(call)
        self._call, self._leaves = call, [*inputs.values()]
        self._variables = call.variables()
        super().__init__(
            call.name,
            [(name, self.tensor(name)) for name in self._variables],
            {name: leaf for name, leaf in inputs.items() if isinstance(leaf, torch.Tensor)},
        )
        layers = private.layers_in(call.owner) if isinstance(call.owner, keras.Layer) else ()
        self.module_paths = {id(layer): private.path_of(layer) for layer in layers}

    def tensor(self, variable: str) -> torch.Tensor:
        tensor: torch.Tensor = private.tensor_of(self._variables[variable])
        return tensor

    def module_of(self, variable: str) -> str:
        return variable.rpartition("/")[0]

    def call(self, variables: dict[str, torch.Tensor], inputs: Sequence[Value]) -> list[Value]:
        given = iter(inputs)
        leaves = [next(given) if isinstance(each, torch.Tensor) else each for each in self._leaves]
        mapping = [(self._variables[name], value) for name, value in variables.items()]
        with keras.StatelessScope(mapping) as scope:
            results = tree.flatten(self._call.with_leaves(leaves))
        variables.update(
            {name: scope.get_current_value(self._variables[name]) for name in variables}
        )
        return [result for result in results if isinstance(result, torch.Tensor)]


_WRAPPERS = (keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer)


class _AsTorch(torch.optim.Optimizer):
    """A Keras optimizer, as the recorder expects one to look."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = ref(optimizer)
        self.state = {}  # type: ignore[assignment]
        #: The loss scaler that wraps it, and the weights that its latest step was given.
        self.scaler: Callable[[], Any] = lambda: None
        self.given: Sequence[Any] | None = None
        self.steps = 0

    @property
    def variables(self) -> list[Any]:
        owner = self.scaler() or self._optimizer()
        return [] if owner is None else list(owner.variables)

    @property
    def trained(self) -> Sequence[Any]:
        optimizer = self._optimizer()
        return () if optimizer is None else private.trained_by(optimizer) or self.given or ()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        if (optimizer := self._optimizer()) is None:
            return []
        settings = {
            name: value
            for name, value in vars(optimizer).items()
            if isinstance(value, int | float) and not name.startswith("_")
        }
        weights = [*map(private.tensor_of, self.trained)]
        return [{**settings, OPTIMIZER_NAME: type(optimizer).__name__, "params": weights}]


_as_torch: WeakKeyDictionary[Any, _AsTorch] = WeakKeyDictionary()


def _view(optimizer: Any) -> _AsTorch:
    if optimizer not in _as_torch:
        _as_torch[optimizer] = _AsTorch(optimizer)
    return _as_torch[optimizer]


@contextmanager
def hooked() -> Iterator[None]:
    """Keep the hooks in place for a `with` block."""
    LIBRARY_NAMERS.append(_names)
    try:
        with patched(PATCHES):
            yield
    finally:
        LIBRARY_NAMERS.remove(_names)


# Layers


def _set_up(observer: Observer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with observer.without_recording():
        return original(*args, **kwargs)


def _call_as_module(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return torch.nn.Module.__call__(layer, *args, **kwargs)


def _call_layer(observer: Observer, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if observer.calling or not _is_symbolic((args, kwargs)):
        # To torch it is no child of its model, and would pass for a helper with no place in it.
        observer.objects.modules[id(layer)] = layer
        return original(layer, *args, **kwargs)
    return _set_up(observer, original, layer, *args, **kwargs)


def _is_symbolic(arguments: Any) -> bool:
    """Whether a layer is being put into a functional model, or into a `tf.data` pipeline."""
    if (tf := sys.modules.get("tensorflow")) is not None and not tf.executing_eagerly():
        return True
    return any(isinstance(leaf, keras.KerasTensor) for leaf in keras.tree.flatten(arguments))


# The steps of fit, evaluate and predict


def _make_function(
    name: str, observer: Observer, original: Any, model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Keras looks the step up as it makes its function, and the program may have its own."""
    step = through_observer(getattr(model, name), partial(_step, name, ref(model)))
    own = vars(model).get(name)
    vars(model)[name] = step
    try:
        return original(model, *args, **kwargs)
    finally:
        del vars(model)[name]
        vars(model).update({} if own is None else {name: own})


def _step(name: str, model: Any, observer: Observer, step: Any, data: Any) -> Any:
    def call() -> Any:
        parts = data if isinstance(data, tuple | list) and len(data) <= len(DATA) else (data,)
        observer.name_arguments(DATA[: len(parts)], parts, {})
        result = step(data)
        if (tape := observer.tape) is not None:
            with observer.internal_ops():
                for key, tensor in named_tensors("", result):
                    tape.mark("output", tensor, "" if name == "predict_step" else f"logs/{key}")
        return result

    observer.discard_setup()
    if name == "train_step" and model().optimizer is not None:
        _announce(observer, model().optimizer)
    return observer.run_as_one_call(call)


# Optimizers


def _announce(observer: Observer, optimizer: Any) -> None:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(optimizer, _WRAPPERS):
        observer.on_new_optimizer(_view(optimizer))


def _new_optimizer(
    observer: Observer, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any
) -> None:
    original(optimizer, *args, **kwargs)
    # One that came with a saved model is no sign that the program trains.
    if all(frame.f_code.co_name != "from_config" for frame, _ in traceback.walk_stack(None)):
        _announce(observer, optimizer)


def _apply(
    observer: Observer, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    def step() -> Any:
        view.steps += 1
        observer.before_step(view, has_closure=False)
        if observer.tape is not None:
            # Keras is handed its gradients, which need not be any weight's `grad`.
            weights = map(id, map(private.tensor_of, variables or private.trained_by(optimizer)))
            observer.objects.gradients |= zip(weights, grads, strict=False)
        result = original(optimizer, grads, variables)
        observer.after_step(view)
        return result

    view = _view(optimizer)
    view.given = variables = None if trainable_variables is None else list(trainable_variables)
    return observer.run_as_one_call(step)


def _apply_several(
    observer: Observer, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    _view(optimizer).steps += 1
    return observer.run_as_one_call(partial(original, optimizer, *args, **kwargs))


def _apply_scaled(
    observer: Observer, original: Any, scaler: Any, /, *args: Any, **kwargs: Any
) -> Any:
    view = _view(scaler.inner_optimizer)
    view.scaler, steps = ref(scaler), view.steps
    step = partial(original, scaler, *args, **kwargs)
    return observer.run_as_one_call(
        partial(observer.step_scaled, step, lambda: view.steps == steps, view)
    )


def _scale_loss(observer: Observer, original: Any, scaler: Any, loss: Any) -> Any:
    if scaler.built:
        scale, scaled = private.tensor_of(scaler.dynamic_scale), original(scaler, loss)
    else:
        # A check tries lower scales, so this one has to be a tensor.
        scale = keras.ops.full((), scaler.initial_scale, loss.dtype)
        scaled = keras.ops.multiply(loss, scale)
    observer.on_scale(scale)
    return scaled


# Names


def _names(objects: CallObjects) -> ProgramNames:
    called = (*objects.outermost.values(), *objects.modules.values())
    names, variables = ProgramNames(), []
    for root in called:
        if isinstance(root, keras.Layer) and id(root) not in names.modules:
            names.modules |= {id(each): private.path_of(each) for each in private.layers_in(root)}
            variables += [(v, "parameter" if v.trainable else "buffer") for v in root.variables]
            variables += [(v, "state") for v in root.metrics_variables]
    for view in objects.optimizers.values():
        if isinstance(view, _AsTorch):
            variables += [(v, "parameter") for v in view.trained]
            variables += [(v, "state") for v in view.variables]
    names.tensors = [
        NamedTensor(variable.path, tensor, cast(Any, kind), variable.path.rpartition("/")[0])
        for variable, kind in variables
        if (tensor := private.tensor_of(variable)) is not None
    ]
    return names


_Scaler = keras.optimizers.LossScaleOptimizer
PATCHES = [
    *(
        Patch(
            keras.Model,
            f"make_{kind}_function",
            observed(partial(_make_function, f"{kind}_step")),
            "make each step one call",
        )
        for kind in ("train", "test", "predict")
    ),
    Patch(keras.Variable, "__init__", observed(_set_up), "leave initializers out"),
    Patch(private.backend, "compute_output_spec", observed(_set_up), "leave building out"),
    Patch(private.BaseOptimizer, "__init__", observed(_new_optimizer), "know that it trains"),
    Patch(private.BaseOptimizer, "apply", observed(_apply), "find where a step ends"),
    Patch(keras.optimizers.MultiOptimizer, "apply", observed(_apply_several), "make it one step"),
    Patch(_Scaler, "apply", observed(_apply_scaled), "notice a step that is skipped"),
    Patch(_Scaler, "scale_loss", observed(_scale_loss), "find the loss scale"),
    Patch(
        private.BackendLayer,
        "__call__",
        lambda original: through_observer(_call_as_module, _call_layer),
        "give each op its layer",
    ),
]
