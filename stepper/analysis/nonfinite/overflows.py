"""Overflows that leave no Inf behind: inside a normalisation, and in a cast to an integer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stepper.analysis.nonfinite.origins import first_place, holds
from stepper.analysis.tolerance import Tolerance
from stepper.engine.frame import Frame
from stepper.engine.traits import SAFE_TO_SQUARE, traits_of
from stepper.graph import Node, Role
from stepper.values.dtypes import Array, is_integer, kind_of, widened

# Numbers of this size dwarf any epsilon, and the sum of their squares is far from overflowing.
_RESCALED = 2.0**40


class HiddenOverflow(NamedTuple):
    """What is wrong with a node's first output, although that is finite."""

    places: Array
    #: The output as it would have been, or as near to that as its dtype allows.
    repaired: Array
    cause: str


def hidden_overflow(frame: Frame, node: Node) -> HiddenOverflow | None:
    """The overflow of a node that has just run, if it had one that its result does not show."""
    traits = traits_of(node)
    if not (traits.converts or traits.normalises) or node.role is not Role.OP:
        return None
    if node.compute is None or node in frame.schedule.idle or node.outputs[0] in frame.overrides:
        return None
    return _in_cast(frame, node) if traits.converts else _in_normalisation(frame, node)


def _in_cast(frame: Frame, node: Node) -> HiddenOverflow | None:
    to_numpy, dtype = frame.context.backend.to_numpy, node.outputs[0].dtype
    if dtype is not None and not is_integer(dtype):
        return None
    result = to_numpy(frame.results(node)[0])
    given = next(filter(_is_real, map(to_numpy, frame.arguments(node))), None)
    if given is None or not (_is_array(result) and is_integer(result.dtype)):
        return None
    import ml_dtypes

    limits = ml_dtypes.iinfo(result.dtype)
    low, high = int(limits.min), int(limits.max)
    numbers = np.broadcast_to(np.trunc(given.astype(np.float64)), result.shape)
    places = np.asarray(np.isfinite(numbers) & ((numbers < low) | (numbers >= float(high + 1))))
    if not places.any():
        return None
    # Kernels wrap around or give a limit. A number a little short of the limit differs from both,
    # and yet a clip that follows treats it as it would the true one.
    margin = max((high - low) >> 8, 1)
    least, most = np.array([low + margin, high - margin], result.dtype)
    repaired = np.where(places, np.where(numbers < 0, least, most), result)
    number = np.broadcast_to(given, result.shape)[first_place(places)]
    cause = f"{number!s} does not fit in {result.dtype.name}, which goes from {low} to {high}"
    return HiddenOverflow(places, repaired, cause)


def _in_normalisation(frame: Frame, node: Node) -> HiddenOverflow | None:
    """An infinite variance gives what zeros would. The same input, scaled down, gives the truth."""
    backend, (first, *rest) = frame.context.backend, frame.arguments(node)
    given = backend.to_numpy(first)
    if not (_is_real(given) and holds(_is_huge, given)):
        return None

    def normalised(factor: float) -> Array:
        assert node.compute is not None
        scaled = np.asarray(given.astype(np.float64) * factor, given.dtype)
        results = node.compute(backend.from_numpy(scaled, node.inputs[0], first), *rest)
        return widened(backend.to_numpy(results[0]))

    largest = float(np.abs(widened(given)[_is_huge(widened(given))]).max())
    result, true = backend.to_numpy(frame.results(node)[0]), normalised(_RESCALED / largest)
    tolerance, got = Tolerance.of([result]), widened(result)
    is_wrong = np.abs(true - got) > tolerance.atol + tolerance.rtol * np.abs(true)
    if not (places := is_wrong & (got == normalised(0))).any():
        return None
    cause = f"the sum of the squares of its input, which reaches {largest:.3g}, overflows"
    return HiddenOverflow(places, np.where(places, true, got).astype(result.dtype), cause)


def _is_huge(array: Array) -> Array:
    return np.asarray((np.abs(array) > SAFE_TO_SQUARE) & np.isfinite(array))


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def _is_real(value: Array) -> bool:
    return _is_array(value) and kind_of(value.dtype) == "f"
