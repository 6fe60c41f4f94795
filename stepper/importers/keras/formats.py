"""Opens Keras's models, their methods and `.keras` files, on the back end that Keras has."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras

from stepper.engine.backend import Backend
from stepper.errors import StepperError, import_extra
from stepper.importers.keras.calls import KerasCall, declared_inputs, zeros_for
from stepper.importers.keras.host import described
from stepper.importers.keras.startup import BACK_ENDS
from stepper.version import version_numbers

# Keras puts part of its messages in bold.
_STYLES = re.compile(r"\x1b\[\d*m")


def load(model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None) -> Backend:
    """A model, a layer or a bound method. A model that declares its inputs needs no arguments."""
    return _open(KerasCall.of(model, args, kwargs), {})


def load_file(path: Path, *, shapes: Mapping[str, Sequence[int]] | None = None) -> Backend:
    """A `.keras` file. Under JAX and torch a graph has fixed sizes, which `shapes` gives."""
    if version_numbers(keras.__version__) < (3, 16):
        raise StepperError(
            f"Cannot open {path}: only with Keras 3.16 or later can stepper tell that it runs no "
            "code. If you trust it, load it in Python and call st.debug(model, args) or st.check."
        )
    from stepper.importers.keras.files import read_model

    return _open(KerasCall.of(read_model(path), None, None), shapes or {})


def _open(call: KerasCall, shapes: Mapping[str, Sequence[int]]) -> Backend:
    if (name := keras.backend.backend()) not in BACK_ENDS:
        raise StepperError(f"Keras runs on {name}. Set KERAS_BACKEND to tensorflow, jax or torch.")
    is_made_up = not call.args and declared_inputs(call.function) is not None
    if is_made_up and name != "tensorflow":
        call.args = (zeros_for(declared_inputs(call.function), shapes),)
    elif not (call.args or call.kwargs or is_made_up):
        raise StepperError(
            f"{call.name} does not declare its inputs. Give some in Python: st.load(model, args)."
        )
    with explained(call), described():
        call.build()
        backend: Backend = import_extra(f"{__package__}.on_{name}", name).open_call(call)
    if is_made_up:
        backend.example_feeds.clear()
    return backend


@contextmanager
def explained(call: KerasCall) -> Iterator[None]:
    """Turn Keras's refusal of a call's arguments into stepper's."""
    try:
        yield
    except StepperError as error:
        raise StepperError(_STYLES.sub("", str(error))) from error
    except (TypeError, ValueError, RuntimeError) as error:
        reason = _STYLES.sub("", str(error)).strip()
        raise StepperError(f"Cannot call {call.name} with these arguments: {reason}") from error
