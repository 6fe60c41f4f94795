"""All that stepper uses of onnxruntime that is not public. A test pins each name."""

from __future__ import annotations

from typing import Any

from onnxruntime.capi.onnxruntime_pybind11_state import (
    NotImplemented as NoKernel,
    get_all_operator_schema,
)

__all__ = [
    "NoKernel",
    "given_options",
    "has_added_initializer",
    "inner_value",
    "model_of",
    "runtime_schemas",
]


def model_of(session: Any) -> str | bytes:
    """The path or the bytes that an `InferenceSession` was made from."""
    return str(session._model_path) if session._model_path else bytes(session._model_bytes or b"")


def given_options(session: Any) -> Any:
    """The very `SessionOptions` that a session was made with, or None."""
    return session._sess_options_initial


def has_added_initializer(session: Any, name: str, any_value: Any) -> bool:
    """Whether `add_initializer` gave a session this weight. Options refuse a name a second time."""
    copy_of_options = session._sess.session_options
    try:
        copy_of_options.add_initializer(name, any_value)
    except RuntimeError:
        return True
    return False


def inner_value(value: Any) -> Any:
    """An `OrtValue` in the form that an `OrtValueVector` holds."""
    return value._get_c_value()


def runtime_schemas(op: str, domain: str) -> dict[int, list[list[tuple[str, set[str]]]]]:
    """For each version of an op: its inputs, then its outputs, as a type variable and its types."""
    return {
        schema.since_version: [
            [(each.typeStr, set(each.types)) for each in side]
            for side in (schema.inputs, schema.outputs)
        ]
        for schema in get_all_operator_schema()
        if (schema.name, schema.domain) == (op, domain)
    }
