"""From a function or a model, and what it is called with, to a concrete function."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from stepper.errors import StepperError
from stepper.importers.tensorflow import gradients, private
from stepper.importers.tensorflow.concrete import ConcreteBackend
from stepper.importers.tensorflow.private import function_type_utils

_FUNCTION_TYPES = tf.types.experimental
# Keras puts part of its messages in bold.
_STYLES = re.compile(r"\x1b\[\d*m")


def open_callable(
    model: Any, args: Any, kwargs: Mapping[str, Any], names: Sequence[str] = ()
) -> ConcreteBackend:
    """Trace a function or a model on its arguments, whose tensors may have `names`, and open it."""
    is_function = isinstance(
        model, _FUNCTION_TYPES.PolymorphicFunction | _FUNCTION_TYPES.ConcreteFunction
    )
    if not (is_function or isinstance(model, tf.__internal__.tracking.Trackable)):
        return open_callable(tf.function(model), args, kwargs, names)
    if args is None:
        args = ()
    # To a model, a list is the one argument that holds its several inputs.
    elif not isinstance(args, (tuple, list) if is_function else tuple):
        args = (args,)
    try:
        function = model
        if not is_function:
            args = args or _declared_inputs(model, kwargs)
            function, names = _as_function(model), _input_names(model, args)
        if isinstance(function, _FUNCTION_TYPES.PolymorphicFunction):
            with gradients.noted():
                function = function.get_concrete_function(*args, **kwargs)
        arguments = _flat_arguments(function, args, kwargs)
    except (AttributeError, TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
        name = getattr(model, "__name__", type(model).__name__)
        reason = _STYLES.sub("", str(error)).strip()
        raise StepperError(f"Cannot call {name} with these arguments: {reason}") from error
    return ConcreteBackend(function, arguments, names, owner=model)


def _as_function(model: Any) -> Any:
    def call(*inputs: Any, **options: Any) -> Any:
        return model(*inputs, **options)

    call.__name__ = str(getattr(model, "name", None) or type(model).__name__)
    return tf.function(call)


def _declared_inputs(model: Any, kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    inputs = getattr(model, "_functional", model)
    inputs = getattr(inputs, "input", None)
    if inputs is not None:
        return (tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs),)
    if not kwargs:
        raise StepperError("it does not declare its inputs. Give some: st.load(model, args).")
    return ()


def _input_names(model: Any, args: Sequence[Any]) -> list[str]:
    if not args:
        return []
    if isinstance(args[0], Mapping):
        names = [*map(str, sorted(args[0]))]
    else:
        names = [tensor.name for tensor in getattr(model, "inputs", None) or ()]
    return names if len(names) == len(tf.nest.flatten(args[0], expand_composites=True)) else []


def _flat_arguments(concrete: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Any] | None:
    """An eager tensor for each of the function's inputs, or None if only types were given."""
    given = tf.nest.flatten((args, dict(kwargs)))
    if not given or any(isinstance(each, tf.TypeSpec) for each in given):
        return None
    signature = concrete.function_type
    try:
        bound = function_type_utils.canonicalize_function_inputs(tuple(args), kwargs, signature)
    except TypeError:
        # A concrete function also takes just its tensors, in order or by name.
        keywords = private.keywords(concrete) or ()
        by_name = {**dict(zip(keywords, args, strict=False)), **kwargs}
        if len(given) != len(keywords) or by_name.keys() != set(keywords):
            raise
        inputs = zip(keywords, concrete.graph.inputs, strict=False)
        return [
            tf.ensure_shape(tf.convert_to_tensor(by_name[k], t.dtype), t.shape) for k, t in inputs
        ]
    return list(signature.unpack_inputs(bound))
