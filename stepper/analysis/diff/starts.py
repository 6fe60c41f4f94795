"""Sets the inputs and variables of two recordings beside each other, and finds those that differ.

A refactor renames them, reorders them, transposes them and joins several into one. So values say
more than names, and gradients tell apart those that began alike, as biases of 0 do.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.layouts import distance, numbers
from stepper.analysis.diff.results import Kept, Recorded, View
from stepper.analysis.diff.windows import shape_of, window_at
from stepper.analysis.tolerance import Tolerance, compare, compare_arrays
from stepper.engine.session import value_for
from stepper.graph import Role, Tensor, Value
from stepper.values.dtypes import Array, widened

_GLANCE = 8


class Link(NamedTuple):
    """Two tensors that stand for each other, whole or in these views."""

    ours: Tensor
    theirs: Tensor
    our_view: View = View()
    their_view: View = View()

    def swapped(self) -> Link:
        """The same link, seen from the other side."""
        return Link(self.theirs, self.ours, self.their_view, self.our_view)

    def carried_to(self, ours: Tensor, theirs: Tensor) -> Link:
        """The link between two gradients or two states. A count of steps has no parts."""
        is_alike = (ours.shape, theirs.shape) == (self.ours.shape, self.theirs.shape)
        return self._replace(ours=ours, theirs=theirs) if is_alike else Link(ours, theirs)


class Beside(NamedTuple):
    """What each side keeps of one kind, such as the gradient, for two linked variables."""

    owners: Link
    kind: str
    ours: Kept
    theirs: Kept

    @property
    def ends(self) -> Link | None:
        """The new values, if both sides compute one."""
        ours, theirs = self.ours.end, self.theirs.end
        return None if ours is None or theirs is None else self.owners.carried_to(ours, theirs)


class Starts:
    """What the candidate's inputs and variables are in the reference."""

    def __init__(
        self, reference: Recorded, candidate: Recorded, known: Iterable[Link] = ()
    ) -> None:
        """The `known` links are taken as they are."""
        self.reference, self.candidate = reference, candidate
        self.links = [*known]
        self._ours, self._theirs = dict.fromkeys(candidate.kept), dict.fromkeys(reference.kept)
        for link in self.links:
            self._ours.pop(link.ours, None)
            self._theirs.pop(link.theirs, None)
        self._link_all()
        #: The starting values that differ, and those that are equal but for rounding.
        self.differing: list[Link] = []
        self.rounded: list[Link] = []
        #: Gradients and optimizer state that only one side began with.
        self.one_sided: list[Tensor] = []
        for link, _, ours, theirs in self.kept():
            if ours.start and theirs.start:
                self._sort_out(link.carried_to(ours.start, theirs.start))
            elif (ours.end and theirs.end) and (start := ours.start or theirs.start):
                array = (candidate if ours.start else reference).array(start)
                self.one_sided += [start] if array is None or array.astype(bool).any() else []

    def kept(self) -> Iterator[Beside]:
        """For each link, what either side keeps of each kind."""
        for link in self.links:
            ours, theirs = self.candidate.kept[link.ours], self.reference.kept[link.theirs]
            for kind in theirs | ours:
                yield Beside(link, kind, ours.get(kind, Kept()), theirs.get(kind, Kept()))

    def unlinked_results(self) -> list[str]:
        """The gradients and the updated variables whose owners only one side has."""
        sides = (self.reference, self._theirs), (self.candidate, self._ours)
        kept = (k for side, owners in sides for owner in owners for k in side.kept[owner].values())
        return [each.name for each in kept if each.end]

    def feeds(self, links: Iterable[Link]) -> dict[Tensor, Value]:
        """The reference's values for these tensors of the candidate."""
        arrays: dict[Tensor, Array] = {}
        for link in links:
            own, value = self.candidate.array(link.ours), self.reference.array(link.theirs)
            if own is not None and value is not None:
                part = link.our_view.of(arrays.setdefault(link.ours, own.copy()))
                if part.shape == (value := link.their_view.of(value)).shape:
                    part[...] = value
        backend, stored = self.candidate.backend, self.candidate.stored
        return {t: value_for(backend, "feed", array, t, stored(t)) for t, array in arrays.items()}

    def values(self, link: Link) -> tuple[Value, Value]:
        """The reference's value and the candidate's, in the link's views."""
        theirs, ours = self.reference.value(link.theirs), self.candidate.value(link.ours)
        return link.their_view.of(theirs), link.our_view.of(ours)

    def gap(self, link: Link) -> tuple[float, float]:
        """The norm of the difference between two values, and that of the reference's."""
        theirs, ours = map(numbers, self.values(link))
        if theirs is None or ours is None or theirs.shape != ours.shape:
            return math.inf, 0.0
        with np.errstate(all="ignore"):
            theirs, ours = (np.nan_to_num(widened(each)) * 1.0 for each in (theirs, ours))
            return float(np.linalg.norm(ours - theirs)), float(np.linalg.norm(theirs))

    def _sort_out(self, link: Link) -> None:
        values = self.values(link)
        excess = compare(*values, _stored_in(values)).excess
        if excess > 1:
            self.differing.append(link)
        elif excess:
            self.rounded.append(link)

    # Linking

    def _link_all(self) -> None:
        def weights(tensors: Iterable[Tensor]) -> dict[str, object]:
            return {t.name: t.shape for t in tensors if t.node.role is Role.VARIABLE}

        if weights(self._ours) == weights(self._theirs):
            self._link_namesakes(weights(self._ours))
        self._link_equals()
        self.links += self._parts(self._ours, self._theirs, swapped=False)
        self.links += self._parts(self._theirs, self._ours, swapped=True)
        self._link_namesakes([tensor.name for tensor in self._ours])
        for role in (Role.PLACEHOLDER, Role.VARIABLE):
            ours, theirs = (
                [t for t in s if t.node.role is role] for s in (self._ours, self._theirs)
            )
            if [*map(_form, ours)] == [*map(_form, theirs)]:
                for link in map(Link, ours, theirs):
                    self._add(link)
        position = self.candidate.closure.position
        self.links.sort(key=lambda link: position[link.ours.node])

    def _add(self, link: Link) -> None:
        self.links.append(link)
        del self._ours[link.ours], self._theirs[link.theirs]

    def _link_namesakes(self, names: Iterable[str]) -> None:
        ours, theirs = ({t.name: t for t in side} for side in (self._ours, self._theirs))
        for name in names:
            if name in theirs and ours[name].shape == theirs[name].shape:
                self._add(Link(ours[name], theirs[name]))
            elif name in theirs and not (_is_weight(ours[name]) or _is_weight(theirs[name])):
                # An input in another shape is no match for any other input either.
                del self._ours[ours[name]], self._theirs[theirs[name]]

    def _link_equals(self) -> None:
        by_size: dict[int, list[Tensor]] = {}
        for tensor in self._theirs:
            by_size.setdefault(math.prod(shape_of(tensor)), []).append(tensor)
        links: list[Link] = []
        for ours in self._ours:
            for theirs in by_size.get(math.prod(shape := shape_of(ours)), ()):
                other = shape_of(theirs)
                views = [View()] if other == shape else [View(shape=shape)] * _is_weight(ours)
                views += [View(is_transposed=True)] * (len(shape) == 2 and other == shape[::-1])
                options = (Link(ours, theirs, their_view=view) for view in views)
                links += [*filter(self._are_equal, options)][:1]
        for link in self._likeliest_first(links):
            if link.ours in self._ours and link.theirs in self._theirs:
                self._add(link)

    def _parts(
        self, wholes: dict[Tensor, None], parts: dict[Tensor, None], *, swapped: bool
    ) -> list[Link]:
        """Links for the variables that are several of the other side's, joined along one axis."""
        options = (
            Link(whole, part, view)
            for whole in filter(_is_weight, wholes)
            for part in filter(_is_weight, parts)
            for view in _blocks(shape_of(whole), shape_of(part))
        )
        links = [*filter(self._are_equal, (o.swapped() if swapped else o for o in options))]
        found: dict[Tensor, dict[str, Link]] = {}
        taken = set()
        for link in self._likeliest_first(links):
            whole, part, view, _ = link.swapped() if swapped else link
            if part not in taken and view.label("") not in found.setdefault(whole, {}):
                found[whole][view.label("")] = link
                taken.add(part)
        complete: list[Link] = []
        for whole, blocks in found.items():
            pieces = [link.ours if swapped else link.theirs for link in blocks.values()]
            if sum(math.prod(shape_of(piece)) for piece in pieces) == math.prod(shape_of(whole)):
                complete += blocks.values()
                del wholes[whole]
                for piece in pieces:
                    del parts[piece]
        return complete

    def _are_equal(self, link: Link) -> bool:
        expected, actual = values = self.values(link)
        if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
            return False
        tolerance = _stored_in(values)
        glance = compare_arrays(expected.flat[:_GLANCE], actual.flat[:_GLANCE], tolerance)
        return glance.excess <= 1 and compare_arrays(expected, actual, tolerance).excess <= 1

    def _likeliest_first(self, links: list[Link]) -> list[Link]:
        def doubt(link: Link) -> tuple[float, bool]:
            ours, theirs = self.candidate.gradient(link.ours), self.reference.gradient(link.theirs)
            is_renamed = link.ours.name != link.theirs.name
            if ours is None or theirs is None:
                return float(ours is not theirs), is_renamed
            expected, actual = self.values(link.carried_to(ours, theirs))
            gap = distance(expected, actual) if isinstance(expected, np.ndarray) else 1.0
            # Gradients that are far apart say nothing, and the order of use is the better guide.
            return (round(gap, 2) if gap < 0.25 else 1.0), is_renamed

        return sorted(links, key=doubt)


def _stored_in(values: tuple[Value, Value]) -> Tolerance:
    """What storing a value in the narrower of two dtypes can change."""
    rtol, atol = Tolerance.of(values)
    return Tolerance(rtol / 10, atol / 10 if rtol > 1e-3 else 0.0)


def _form(tensor: Tensor) -> tuple[object, bool]:
    return tensor.shape, tensor.dtype is not None and tensor.dtype.kind in "iub"


def _is_weight(tensor: Tensor) -> bool:
    return tensor.node.role is Role.VARIABLE


def _blocks(whole: tuple[int, ...], part: tuple[int, ...]) -> Iterator[View]:
    """The places where a part can lie in a whole that is joined from it and others."""
    for is_transposed in (False, True)[: 1 + (len(part) == 2)]:
        shape = part[::-1] if is_transposed else part
        axes = [axis for axis, (a, b) in enumerate(zip(shape, whole, strict=False)) if a != b]
        if len(shape) == len(whole) and len(axes) == 1 and shape[axes[0]]:
            size, total = shape[axes[0]], whole[axes[0]]
            # Keys and values may be narrower than the queries before them.
            offsets = {*range(0, total - size + 1, size), *range(total - size, -1, -size)}
            for offset in sorted(offsets) if len(offsets) <= 64 else ():
                corner = [offset * (axis == axes[0]) for axis in range(len(whole))]
                yield View(window_at(corner, shape), is_transposed)
