"""Makes up values for the inputs that have no feed: small, seeded, and likely to be valid."""

from __future__ import annotations

import itertools
import math
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepper.analysis.diff.sides import weight_behind
from stepper.closure import reach
from stepper.engine.frame import Frame
from stepper.engine.session import Session
from stepper.engine.traits import traits_of
from stepper.errors import StepperError
from stepper.graph import Node, Role, Tensor, Value
from stepper.text import abridged
from stepper.values.dtypes import Array, is_float, is_integer, is_text

# Trying a guess must not hold up a huge model, or read all its weights.
_TRIAL_SECONDS = 3.0
_TRIAL_BYTES = 200 << 20
_MOST_ELEMENTS = 1 << 28
_MOST_CATEGORIES = 1024
_MOST_BATCHES = 32
_WORDS = ["the", "quick", "brown", "fox"]


class InputGuess(NamedTuple):
    """A guess at what inputs a model accepts: their sizes, and the range of their values."""

    #: The sizes of the dynamic dimensions, in order of appearance. The last one repeats.
    sizes: Sequence[int]
    #: Whether floats are all positive and integers all 0, which more models accept.
    conservative: bool = False
    #: Whether to exercise more of the model: masks end in padding, and a text input is large
    #: enough to hold each of the categories that the model looks up.
    thorough: bool = False
    #: If those categories do not fit in one input, which batch of them to use.
    batch: int = 0


#: The `sizes` to try, in order.
_SHAPES = (
    range(2, 10_000),
    (2, 64, 96, 128),
    (1, *range(3, 10_000)),
    (1, 64, 96, 128),
    (2,),
    (1, 224),
    (1,),
)


class InputGenerator:
    """Makes up a value for each input that some fetches need and that has no feed."""

    def __init__(
        self, sess: Session, fetches: Any, feeds: Mapping[Tensor, Value], dims: Mapping[str, int]
    ) -> None:
        self._sess = sess
        self._fetches = fetches
        self._feeds = feeds
        run = sess.start(fetches, feeds)
        fed = run.context.feeds
        self.unfed = [tensor for tensor in run.closure.placeholders() if tensor not in fed]
        named = {part for t in sess.graph.inputs for size in t.shape or () for part in _parts(size)}
        if dims and not self.unfed:
            raise StepperError(
                "--dim sizes the inputs that are made up, and every input has a value."
            )
        for name in dims.keys() - named:
            there_are = abridged(sorted(named)) or "none"
            raise StepperError(f"No input has a dimension named {name}. There are: {there_are}.")
        #: The sizes that the feeds and `--dim` fix, by a dimension's name or else its axis.
        self._sizes: dict[str | int, int] = {
            size or axis: real
            for tensor, value in fed.items()
            for axis, (size, real) in enumerate(
                zip(tensor.shape or (), getattr(value, "shape", ()), strict=False)
            )
            if not isinstance(size, int)
        }
        self._sizes.update(dims.items())

    def guesses(self, *, thorough: bool = False) -> Iterator[InputGuess]:
        """The guesses on which the model runs, likeliest first. If there are none, the first."""
        guesses = [
            InputGuess(sizes, plain, thorough) for sizes in _SHAPES for plain in (False, True)
        ]
        if not any(map(_has_choices, self.unfed)):
            yield from guesses[: 2 if self.unfed else 1]
            return
        none_ran, seconds = True, 0.0
        for guess in guesses:
            started = time.monotonic()
            feeds = {**self._feeds, **self.values(guess)}
            if _runs(self._sess, self._fetches, feeds, started + _TRIAL_SECONDS - seconds):
                none_ran = False
                yield guess
            elif (seconds := seconds + time.monotonic() - started) > _TRIAL_SECONDS:
                break
        if none_ran:
            yield guesses[0]

    def batches(self, guess: InputGuess) -> list[InputGuess]:
        """A copy of the guess for each batch that it takes to feed every category of text."""
        shapes = self._shapes(guess).items()
        needed = (math.ceil(len(_categories(t)) / max(math.prod(s), 1)) for t, s in shapes)
        return [
            guess._replace(batch=batch) for batch in range(min(max([1, *needed]), _MOST_BATCHES))
        ]

    def inputs_with_unknown_vocabulary(self) -> list[Tensor]:
        """The text inputs that are looked up in a table, with no way to know what it holds."""
        texts = (t for t in self.unfed if t.dtype is not None and is_text(t.dtype))
        return [t for t in texts if any(map(_hides_keys, reach(t.consumers, _consumers)))]

    def values(self, guess: InputGuess) -> dict[Tensor, Value]:
        """A value for each unfed input. The same guess always gives the same values."""
        shapes = self._shapes(guess)
        length = max((shape[1] for shape in shapes.values() if len(shape) > 1), default=3)
        return {tensor: _value(tensor, shape, length, guess) for tensor, shape in shapes.items()}

    def _shapes(self, guess: InputGuess) -> dict[Tensor, tuple[int, ...]]:
        sizes, fresh = dict(self._sizes), list(guess.sizes)
        if guess.thorough and fresh[0] > 1:
            counts = (len(_categories(tensor)) for tensor in self.unfed)
            fresh[0] = min(max([fresh[0], *counts]), _MOST_CATEGORIES)
        unused = itertools.chain(fresh, itertools.repeat(fresh[-1]))

        def resolve(axis: int, size: int | str | None) -> int:
            if isinstance(size, int):
                return size
            # Dimensions with no name are taken to agree along the same axis.
            parts: Sequence[str | int] = _parts(size) or [axis]
            for part in parts:
                if part not in sizes:
                    is_number = isinstance(part, str) and part.isdecimal()
                    sizes[part] = int(part) if is_number else next(unused)
            return sum(sizes[part] for part in parts)

        declared = {t: (None, None) if t.shape is None else t.shape for t in self.unfed}
        return {t: tuple(itertools.starmap(resolve, enumerate(s))) for t, s in declared.items()}


def _has_choices(tensor: Tensor) -> bool:
    """Whether a wrong guess could make the model fail: by a size, or by an index."""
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


def _value(tensor: Tensor, shape: tuple[int, ...], length: int, guess: InputGuess) -> Value:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise StepperError(
            f"{tensor.name} would have the shape {shape}, too big to make up. Feed it."
        )
    random = np.random.default_rng(zlib.crc32(tensor.name.encode()))
    dtype, name = tensor.dtype or np.dtype(np.float32), tensor.name.lower()
    array: Any
    if is_text(dtype):
        words, size = np.array(_categories(tensor) or _WORDS, object), math.prod(shape)
        # Each input has an order of its own, so that they do not all pick the same category.
        array = random.permutation(words).take(np.arange(size) + guess.batch * size, mode="wrap")
        array = array.reshape(shape)
    elif "mask" in name or dtype.kind == "b":
        array = _mask(shape, padded=guess.thorough).astype(dtype)
    elif is_float(dtype):
        positive = guess.conservative or any(w in name for w in ("scale", "speed", "temperature"))
        array = random.uniform(0.5, 1, shape) if positive else random.standard_normal(shape)
        array = array.astype(dtype)
    elif guess.conservative:
        array = np.zeros(shape, dtype)
    elif (rows := _rows_indexed_by(tensor)) is not None:
        array = random.integers(0, min(rows, 128 if dtype.itemsize == 1 else 32768), shape)
        array = array.astype(dtype)
    else:
        is_count = "len" in name or not shape
        array = (np.full(shape, length) if is_count else random.integers(0, 2, shape)).astype(dtype)
    if tensor.form == "map":
        # Nothing says which type the keys have, so each kind of guess tries one.
        keys = [0] if guess.conservative else _categories(tensor) or _WORDS[:1]
        return dict(zip(keys, itertools.cycle(array.flat)))
    return [array, array] if tensor.form == "sequence" else array


def _mask(shape: tuple[int, ...], *, padded: bool) -> Array:
    """Ones or, with padding, rows that end in 1, 2, 3 and so on zeros and keep at least one 1."""
    if not (padded and shape and shape[-1] > 1):
        return np.ones(shape, bool)
    rows, length = np.arange(math.prod(shape[:-1])), shape[-1]
    kept = length - 1 - rows % (length - 1)
    return (np.arange(length) < kept[:, None]).reshape(shape)


def _consumers(node: Node) -> list[Node]:
    return [later for tensor in node.outputs for later in tensor.consumers]


def _hides_keys(node: Node) -> bool:
    inner = (n for body in node.bodies for n in body.all_nodes())
    return any(traits_of(each).hides_keys for each in (node, *inner))


def _categories(tensor: Tensor) -> list[str | bytes]:
    """The strings that a text input is looked up in or compared with, by the nearest nodes."""

    def text_of(node: Node) -> list[str | bytes]:
        lists = [value for value in node.attrs.values() if isinstance(value, list)]
        for weight in (w for w in map(weight_behind, node.inputs) if w is not None):
            compute = weight.node.compute if weight.node.role is Role.CONSTANT else None
            if compute is not None and weight.dtype is not None and is_text(weight.dtype):
                lists.append(np.ravel(compute()[0]).tolist())
        return [item for items in lists for item in items if isinstance(item, str | bytes)]

    def onward(node: Node) -> list[Node]:
        return [] if text_of(node) else _consumers(node)

    if tensor.form != "map" and not (tensor.dtype is not None and is_text(tensor.dtype)):
        return []
    nodes = sorted(reach(tensor.consumers, onward), key=lambda node: node.rank)
    return [*dict.fromkeys(item for node in nodes for item in text_of(node))]


def _rows_indexed_by(tensor: Tensor) -> int | None:
    """The number of rows in the smallest table, such as an embedding, that a tensor indexes."""

    def reshaped(earlier: Tensor) -> list[Tensor]:
        return [t for node in earlier.consumers if traits_of(node).layout for t in node.outputs]

    counts = []
    for index in reach([tensor], reshaped):
        for node in index.consumers:
            if traits_of(node).looks_up and index in node.inputs[1:2]:
                shape, axis = node.inputs[0].shape or (), node.attrs.get("axis", 0)
                counts += [size for size in shape[axis:][:1] if isinstance(size, int) and size]
    return min(counts, default=None)
