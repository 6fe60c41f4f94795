"""Feeds for the inputs that the command line leaves unfed: small, seeded, and valid if can be."""

from __future__ import annotations

import itertools
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepper.closure import reach
from stepper.engine.frame import Frame
from stepper.engine.session import Session
from stepper.engine.traits import traits_of
from stepper.errors import StepperError
from stepper.graph import Node, Role, Tensor, Value
from stepper.text import abridged
from stepper.values.dtypes import is_float, is_integer, is_text

# Trying a guess must not hold up a huge model, or read all its weights.
_TRIAL_SECONDS = 3.0
_TRIAL_BYTES = 200 << 20
_MOST_ELEMENTS = 1 << 28


class Guess(NamedTuple):
    #: The sizes that free dimensions get in turn. The last one repeats.
    sizes: Sequence[int]
    #: Whether floats are all positive and integers all 0, which more models accept.
    conservative: bool = False


_SHAPES = (
    range(2, 10_000),
    (2, 64, 96, 128),
    (1, *range(3, 10_000)),
    (1, 64, 96, 128),
    (2,),
    (1, 224),
    (1,),
)
_GUESSES = [Guess(sizes, conservative) for sizes in _SHAPES for conservative in (False, True)]


def make_up(
    sess: Session, fetches: Any, feeds: Mapping[Tensor, Value], dims: Mapping[str, int]
) -> dict[Tensor, Value]:
    """A value for each input that the fetches need and that has no feed."""
    run = sess.start(fetches, feeds)
    fed = run.context.feeds
    unfed = [tensor for tensor in run.closure.placeholders() if tensor not in fed]
    named = {part for t in sess.graph.inputs for size in t.shape or () for part in _parts(size)}
    if dims and not unfed:
        raise StepperError("--dim sizes the inputs that are made up, and every input has a value.")
    for name in dims.keys() - named:
        there_are = abridged(sorted(named)) or "none"
        raise StepperError(f"No input has a dimension named {name}. There are: {there_are}.")
    known: dict[str | int, int] = {}
    for tensor, value in fed.items():
        sizes = zip(tensor.shape or (), getattr(value, "shape", ()), strict=False)
        known.update(
            (size or axis, real)
            for axis, (size, real) in enumerate(sizes)
            if not isinstance(size, int)
        )
    known.update(dims.items())
    guesses = (_feeds(unfed, known, guess) for guess in _GUESSES)
    first = next(guesses)
    if not any(map(_has_choices, unfed)):
        return first
    deadline = time.monotonic() + _TRIAL_SECONDS
    for guess in itertools.chain([first], guesses):
        if time.monotonic() > deadline:
            break
        if _runs(sess, fetches, {**feeds, **guess}, deadline):
            return guess
    return first


def _has_choices(tensor: Tensor) -> bool:
    is_index = tensor.dtype is not None and is_integer(tensor.dtype)
    return (
        is_index or tensor.shape is None or not all(isinstance(size, int) for size in tensor.shape)
    )


def _runs(sess: Session, fetches: Any, feeds: Mapping[Tensor, Value], deadline: float) -> bool:
    """Whether the model takes these feeds, as far as a short trial can tell."""
    weights = 0

    def enough(frame: Frame, node: Node) -> bool:
        nonlocal weights
        if node.role is Role.CONSTANT and not frame.path:
            weights += frame.size_of(node.outputs[0])
        return weights > _TRIAL_BYTES or time.monotonic() > deadline

    try:
        run = sess.start(fetches, feeds)
        if not run.closure.effects:
            run.trial().advance(enough)
    except StepperError:
        return False
    return True


def _parts(size: int | str | None) -> list[str]:
    """The names in a size such as `past_length + length`."""
    return [part.strip() for part in size.split("+")] if isinstance(size, str) else []


def _feeds(
    tensors: Sequence[Tensor], known: Mapping[str | int, int], guess: Guess
) -> dict[Tensor, Value]:
    sizes = dict(known)
    fresh: Iterator[int] = itertools.chain(guess.sizes, itertools.repeat(guess.sizes[-1]))

    def resolve(axis: int, size: int | str | None) -> int:
        if isinstance(size, int):
            return size
        # Dimensions with no name are taken to agree along the same axis.
        parts: Sequence[str | int] = _parts(size) or [axis]
        for part in parts:
            if part not in sizes:
                sizes[part] = (
                    int(part) if isinstance(part, str) and part.isdecimal() else next(fresh)
                )
        return sum(sizes[part] for part in parts)

    shapes = {
        t: tuple(
            itertools.starmap(resolve, enumerate((None, None) if t.shape is None else t.shape))
        )
        for t in tensors
    }
    length = max((shape[1] for shape in shapes.values() if len(shape) > 1), default=3)
    return {
        tensor: _value(tensor, shape, length, guess.conservative)
        for tensor, shape in shapes.items()
    }


def _value(tensor: Tensor, shape: tuple[int, ...], length: int, conservative: bool) -> Value:
    if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
        raise StepperError(
            f"{tensor.name} would have the shape {shape}, too big to make up. Feed it."
        )
    random = np.random.default_rng(zlib.crc32(tensor.name.encode()))
    dtype, name = tensor.dtype or np.dtype(np.float32), tensor.name.lower()
    array: Any
    if is_text(dtype):
        array = random.choice(["the", "quick", "brown", "fox"], shape).astype(object)
    elif "mask" in name or dtype.kind == "b":
        array = np.ones(shape, dtype)
    elif is_float(dtype):
        positive = conservative or any(word in name for word in ("scale", "speed", "temperature"))
        array = (
            random.uniform(0.5, 1, shape) if positive else random.standard_normal(shape)
        ).astype(dtype)
    elif conservative:
        array = np.zeros(shape, dtype)
    elif (rows := _rows_indexed_by(tensor)) is not None:
        array = random.integers(0, min(rows, 128 if dtype.itemsize == 1 else 32768), shape).astype(
            dtype
        )
    else:
        is_count = "len" in name or not shape
        array = (np.full(shape, length) if is_count else random.integers(0, 2, shape)).astype(dtype)
    if tensor.form == "map":
        # Nothing says which type the keys have, so each kind of guess tries one.
        return {0 if conservative else "the": array.flat[0]}
    return [array, array] if tensor.form == "sequence" else array


def _rows_indexed_by(tensor: Tensor) -> int | None:
    """The rows of the smallest table that the tensor picks from."""

    def reshaped(earlier: Tensor) -> list[Tensor]:
        return [t for node in earlier.consumers if traits_of(node).layout for t in node.outputs]

    counts = []
    for index in reach([tensor], reshaped):
        for node in index.consumers:
            if traits_of(node).looks_up and index in node.inputs[1:2]:
                shape, axis = node.inputs[0].shape or (), node.attrs.get("axis", 0)
                counts += [size for size in shape[axis:][:1] if isinstance(size, int) and size]
    return min(counts, default=None)
