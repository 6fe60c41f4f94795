"""Shape inference. Each rule maps the inputs' static shapes and the attributes to the output's.

None is an unknown size or rank. A rule raises `ValueError` if the inputs conflict. The output's
shape is then unknown, and the error comes when the node runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from itertools import zip_longest
from typing import Any, TypeAlias

from numpy.exceptions import AxisError

Size: TypeAlias = int | None
Sizes: TypeAlias = tuple[Size, ...]
Axes: TypeAlias = int | tuple[int, ...] | None


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise AxisError(axis, rank)
    return range(rank)[axis]


def axes_of(axis: Axes, rank: int) -> tuple[int, ...]:
    """The axes counted from the front. None stands for all of them."""
    given = range(rank) if axis is None else axis if isinstance(axis, Iterable) else [axis]
    axes = tuple(axis_of(each, rank) for each in given)
    if len(set(axes)) < len(axes):
        raise ValueError("repeated axis")
    return axes


def needs_ranks(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Make a rule give an unknown shape whenever an input's rank is unknown."""

    @wraps(rule)
    def guarded(*inputs: Sizes | None, **attrs: Any) -> Any:
        return None if None in inputs else rule(*inputs, **attrs)

    return guarded


def always(shape: Sizes | list[Sizes] | None) -> Callable[..., Any]:
    """A rule that gives this shape, whatever the inputs and attributes are."""
    return lambda *inputs, **attrs: shape


def of_first(first: Sizes | None, *others: Sizes | None, **attrs: Any) -> Sizes | None:
    """The result has the first input's shape."""
    return first


def of_second(first: object, second: Sizes | None, *others: object, **attrs: Any) -> Sizes | None:
    """The result has the second input's shape."""
    return second


def of_attribute(*inputs: object, shape: Sizes | None, **attrs: Any) -> Sizes | None:
    """The result's shape is the attribute `shape`, in which -1 is unknown."""
    return None if shape is None else tuple(None if size == -1 else size for size in shape)


def _common_size(sizes: Iterable[Size]) -> Size:
    known = {size for size in sizes if size is not None}
    if len(known) > 1:
        raise ValueError("the sizes differ")
    return known.pop() if known else None


def _combined(combine: Callable[[list[int]], int], sizes: Sequence[Size]) -> Size:
    known = [size for size in sizes if size is not None]
    return combine(known) if len(known) == len(sizes) else None


def _spliced(shape: Sizes, axis: int, sizes: Sizes) -> Sizes:
    axis = axis_of(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _inserted(shape: Sizes, axis: int, size: Size) -> Sizes:
    axis = axis_of(axis, len(shape) + 1)
    return (*shape[:axis], size, *shape[axis:])


@needs_ranks
def same(*inputs: Sizes) -> Sizes:
    """The inputs and the result all have one shape."""
    return tuple(map(_common_size, zip(*inputs, strict=True)))


@needs_ranks
def broadcast(*inputs: Sizes) -> Sizes:
    """The inputs are broadcast against each other, as in numpy."""
    columns = zip_longest(*map(reversed, inputs), fillvalue=1)
    stretched = [[size for size in column if size != 1] for column in columns]
    return tuple(_common_size(sizes) if sizes else 1 for sizes in reversed(stretched))


def reduced(
    x: Sizes | None, *others: object, axis: Axes, keepdims: bool = False, **attrs: Any
) -> Sizes | None:
    """The given axes are removed or, with `keepdims`, get size 1."""
    if x is None:
        return () if axis is None and not keepdims else None
    axes = axes_of(axis, len(x))
    return tuple(1 if i in axes else size for i, size in enumerate(x) if keepdims or i not in axes)


@needs_ranks
def product(a: Sizes, b: Sizes, *, transpose_a: bool, transpose_b: bool) -> Sizes:
    """The shape of a matrix product, whose leading axes are broadcast."""
    rows, inner_a = a[:-3:-1] if transpose_a else a[-2:]
    inner_b, columns = b[:-3:-1] if transpose_b else b[-2:]
    _common_size([inner_a, inner_b])
    return (*broadcast(a[:-2], b[:-2]), rows, columns)


@needs_ranks
def transposed(x: Sizes, *, perm: tuple[int, ...] | None) -> Sizes | None:
    """The axes come in the order `perm`, or else reversed."""
    if perm is None:
        return x[::-1]
    return tuple(x[axis] for axis in axes_of(perm, len(x))) if len(perm) == len(x) else None


def reshaped(x: Sizes | None, *, shape: Sizes | None) -> Sizes | None:
    """The attribute `shape`, with a -1 worked out if the input's size is known."""
    if x is None or shape is None or None in x or None in shape:
        return of_attribute(shape=shape)
    total, given = math.prod(s or 0 for s in x), math.prod(s or 0 for s in shape if s != -1)
    sizes = tuple(total // given if size == -1 and given else size for size in shape)
    return sizes if shape.count(-1) < 2 and _combined(math.prod, sizes) == total else None


@needs_ranks
def expanded(x: Sizes, *, axis: int) -> Sizes:
    """An axis of size 1 is added."""
    return _inserted(x, axis, 1)


@needs_ranks
def squeezed(x: Sizes, *, axis: Axes) -> Sizes | None:
    """The given axes of size 1 are removed, or else all of them."""
    if axis is None:
        return None if None in x else tuple(size for size in x if size != 1)
    _common_size([1, *(x[each] for each in axes_of(axis, len(x)))])
    return reduced(x, axis=axis)


@needs_ranks
def stacked(*inputs: Sizes, axis: int) -> Sizes:
    """The inputs' one shape, with a new axis that counts them."""
    return _inserted(same(*inputs), axis, len(inputs))


def unstacked(x: Sizes | None, *, axis: int, num: int) -> list[Sizes | None]:
    """`num` results, each without the given axis."""
    return [reduced(x, axis=axis)] * num


@needs_ranks
def concatenated(*inputs: Sizes, axis: int) -> Sizes:
    """The inputs' sizes add up along one axis, and agree along the others."""
    others = same(*(_spliced(shape, axis, (None,)) for shape in inputs))
    return _spliced(others, axis, (_combined(sum, [shape[axis] for shape in inputs]),))


@needs_ranks
def split(x: Sizes, *, axis: int, num: int, sizes: Sizes | None = None) -> list[Sizes]:
    """One axis is divided into equal parts, or into parts of the given sizes."""
    whole = x[axis_of(axis, len(x))]
    if sizes is None:
        sizes = (None if whole is None or whole % num else whole // num,) * num
    given = _combined(sum, [size for size in sizes if size != -1])
    rest = None if whole is None or given is None or given > whole else whole - given
    return [_spliced(x, axis, (rest if size == -1 else size,)) for size in sizes]


@needs_ranks
def gathered(params: Sizes, indices: Sizes, *, axis: int) -> Sizes:
    """The shape of the indices takes the place of one axis."""
    return _spliced(params, axis, indices)


@needs_ranks
def one_hot(indices: Sizes, on: Sizes, off: Sizes, *, depth: int, axis: int) -> Sizes:
    """The shape of the indices, with a new axis of size `depth`."""
    return _inserted(indices, axis, depth)


@needs_ranks
def sliced(x: Sizes, *, index: tuple[Any, ...]) -> Sizes | None:
    """The shape after indexing with integers, slices, `...` and None."""
    untouched = len(x) - sum(part is not None and part is not ... for part in index)
    if untouched < 0 or index.count(...) > 1:
        return None
    left, sizes = list(x), list[Size]()
    for part in index:
        if part is None:
            sizes.append(1)
        elif part is ...:
            sizes += [left.pop(0) for _ in range(untouched)]
        elif isinstance(part, tuple):
            size = left.pop(0)
            sizes.append(None if size is None else len(range(size)[slice(*part)]))
        else:
            left.pop(0)
    return (*sizes, *left)
