"""Repairs each NaN and Inf as it is made, to show what a call would have given without them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from stepper.analysis.nonfinite.origins import (
    Places,
    filled,
    holds,
    in_float64,
    is_source,
    made_here,
    result_tensors,
    rewrite,
    where,
)
from stepper.analysis.nonfinite.overflows import hidden_overflow
from stepper.analysis.nonfinite.survey import Survey
from stepper.analysis.report import Site
from stepper.engine.backend import Backend
from stepper.engine.frame import Frame
from stepper.graph import FramePath, Node, Role, Tensor, Value
from stepper.values.dtypes import Array, float_info, is_float, widened

# Stands in for an Inf that float64 has too. Its square is still finite.
_HUGE = 1e150


class Repairs:
    """A watcher that repairs every origin but those that are left alone.

    A NaN becomes a sample number. An overflow becomes what float64 gives: the tensor holds the
    nearest number of its own dtype, and the nodes that take it are computed from the true one.
    """

    def __init__(
        self,
        backend: Backend,
        survey: Survey,
        sample: float,
        left_alone: Collection[Site] = (),
        independent: Collection[Site] = (),
        tamed: Collection[Site] = (),
    ) -> None:
        """`independent` origins follow from no other. `tamed` ones lose their deliberate Infs."""
        self._backend = backend
        self._survey = survey
        self._sample = sample
        self._left_alone = left_alone
        self._independent = independent
        self._tamed = tamed
        self._wide: dict[Tensor, Array] = {}
        #: The sites that needed a repair.
        self.repaired: set[Site] = set()

    def source_value(self, path: FramePath, tensor: Tensor | None, value: Value) -> Value:
        """A feed, a weight or an injected value, repaired if it is an origin."""
        if tensor is None or (site := Site(path, tensor.node)) in self._left_alone:
            return value
        origin = self._survey.origins.get(site)
        if origin is None and site not in self._tamed:
            return value
        self.repaired.add(site)
        is_tamed = site in self._tamed or (origin is not None and origin.is_infinite_weight)
        change = filled(self._sample, 1.0 if is_tamed else np.inf)
        return rewrite(self._backend, tensor, value, lambda a: _saturated(change(widened(a)), a))

    def __call__(self, frame: Frame, node: Node) -> None:
        site = Site(frame.path, node)
        for tensor in node.outputs if self._wide else ():
            self._wide.pop(tensor, None)
        if self._wide and (node.bodies or (frame.path and node in frame.schedule.idle)):
            self._hand_on(frame, node)
        if site in self._survey.answers:
            self._keep_answer(frame, site)
        elif site in self._survey.skipped:
            self._keep_skipping(frame, site)
        elif node in frame.schedule.idle or site in self._left_alone:
            pass
        elif is_source(frame, node) or site in self._tamed:
            for tensor, value in zip(node.outputs, frame.results(node), strict=False):
                if (mended := self.source_value(frame.path, tensor, value)) is not value:
                    frame.substitute(node, tensor.slot, mended)
        elif node.compute is not None:
            made = made_here(frame, node) if self._may_be_origin(frame, site) else {}
            takes_wide = node.role is Role.OP and not self._wide.keys().isdisjoint(node.inputs)
            # A number that a repair made huge may overflow again, and that is no origin of its own.
            if made and not takes_wide and self._is_as_surveyed(frame, site, made):
                self.repaired.add(site)
            if made or takes_wide:
                self._repair(frame, node, made)
            if site in self._survey.hidden and (overflow := hidden_overflow(frame, node)):
                self.repaired.add(site)
                self._replace(frame, node, 0, overflow.repaired)
        for tensor in node.inputs if self._wide else ():
            if frame.closure.last_user.get(tensor) is node:
                self._wide.pop(tensor, None)

    def _hand_on(self, frame: Frame, node: Node) -> None:
        """Carry true numbers into a body's input, or out to the results of the body's node."""
        owner = node if node.bodies else frame.path[-1].node
        results = [tensor for body in owner.bodies for tensor in body.outputs]
        is_first_pass = not node.bodies and frame.path[-1].iteration == 0
        givers = owner.inputs if is_first_pass else [*results, *owner.inputs]
        candidates = [self._wide[tensor] for tensor in givers if tensor in self._wide]
        for tensor in filter(frame.has_value, node.outputs):
            # Only the node's rule knows which value went where, so they are told by their elements.
            array = self._backend.to_numpy(frame.value(tensor))
            if isinstance(array, np.ndarray | np.generic) and is_float(array.dtype):
                same = [
                    w for w in candidates if np.array_equal(_saturated(w, np.asarray(array)), array)
                ]
                if same:
                    self._wide[tensor] = same[0]

    def _may_be_origin(self, frame: Frame, site: Site) -> bool:
        all_finite = self._backend.all_finite
        if all(map(all_finite, frame.results(site.node))):
            return False
        # What follows from an origin that is left alone is part of its harm.
        if not self._left_alone or site in self._independent:
            return True
        return all(map(all_finite, frame.arguments(site.node)))

    def _is_as_surveyed(self, frame: Frame, site: Site, made: Places) -> bool:
        origin, results = self._survey.origins.get(site), frame.results(site.node)
        if origin is None or not origin.is_nan:
            return origin is not None
        return holds(np.isnan, [self._backend.to_numpy(results[slot]) for slot in made])

    def _keep_answer(self, frame: Frame, site: Site) -> None:
        """A test for NaN or Inf says what it said, or the graph's own handling would be lost."""
        (places, answers), tensor = self._survey.answers[site], site.node.outputs[0]

        def restore(array: Array) -> Array:
            kept = array.copy()
            kept.reshape(-1)[places[places < kept.size]] = answers[places < kept.size]
            return kept

        frame.substitute(site.node, 0, rewrite(self._backend, tensor, frame.value(tensor), restore))

    def _keep_skipping(self, frame: Frame, site: Site) -> None:
        """A sum that leaves NaNs out does not take in the numbers that have replaced them."""
        backend, node, arguments = self._backend, site.node, [*frame.arguments(site.node)]
        for position, places in enumerate(self._survey.skipped[site]):
            array = backend.to_numpy(arguments[position])
            if places.any() and array.shape == places.shape:
                restored = np.where(places, np.nan, widened(array)).astype(array.dtype)
                tensor = node.inputs[position]
                arguments[position] = backend.from_numpy(restored, tensor, arguments[position])
        assert node.compute is not None
        repaired = [*map(backend.to_numpy, frame.results(node))]
        for slot, result in enumerate(map(backend.to_numpy, node.compute(*arguments))):
            # Where it had nothing but NaNs it passes one on, and there the repair stands.
            kept = np.where(where(np.isnan, result), repaired[slot], result)
            self._replace(frame, node, slot, kept)

    def _replace(self, frame: Frame, node: Node, slot: int, array: Array) -> None:
        value = self._backend.from_numpy(array, node.outputs[slot], frame.results(node)[slot])
        frame.substitute(node, slot, value)

    def _repair(self, frame: Frame, node: Node, made: Places) -> None:
        backend, results, tensors = self._backend, frame.results(node), result_tensors(node)
        arguments = frame.arguments(node)
        known = {i: self._wide[t] for i, t in enumerate(node.inputs) if t in self._wide}
        overflows = node.role is Role.OP and any(
            holds(np.isinf, backend.to_numpy(results[slot])) for slot in made
        )
        true = in_float64(backend, node, arguments, known) if known or overflows else []
        # Only the elements that the true inputs change are taken, so that no rounding moves.
        plain = in_float64(backend, node, arguments, {}) if known and true else true
        huge = 1.0 if Site(frame.path, node) in self._survey.rewritten else _HUGE
        for slot, (tensor, stored) in enumerate(zip(tensors, results, strict=True)):
            array = backend.to_numpy(stored)
            if tensor is None:
                continue
            if plain and isinstance(array, np.ndarray | np.generic) and _is_wide(true[slot], array):
                own = made[slot][0] if slot in made else np.False_
                changed = own | ((true[slot] != plain[slot]) & ~where(np.isnan, plain[slot]))
                if changed.any():
                    value = np.where(own, filled(self._sample, huge)(true[slot]), true[slot])
                    self._store(
                        frame, node, slot, np.where(changed, value, widened(np.asarray(array)))
                    )
            elif slot in made:
                change = _RepairEachArray(self._sample, iter(made[slot]))
                frame.substitute(node, slot, rewrite(backend, tensor, stored, change))

    def _store(self, frame: Frame, node: Node, slot: int, value: Array) -> None:
        tensor, stored = result_tensors(node)[slot], frame.results(node)[slot]
        assert tensor is not None
        narrow = _saturated(value, np.asarray(self._backend.to_numpy(stored)))
        if slot < len(node.outputs) and is_float(narrow.dtype):
            largest = float(float_info(narrow.dtype).max)
            if (np.isfinite(value) & (np.abs(value) > largest)).any():
                self._wide[tensor] = value
        frame.substitute(node, slot, self._backend.from_numpy(narrow, tensor, stored))


class _RepairEachArray:
    """A change for `rewrite` that repairs a value's float arrays, each at its own places."""

    def __init__(self, sample: float, places: Iterator[Array]) -> None:
        self._fill = filled(sample, _HUGE)
        self._places = places

    def __call__(self, array: Array) -> Array:
        if not is_float(array.dtype):
            return array
        wide = widened(array).astype(np.result_type(widened(array), np.float64))
        return _saturated(np.where(next(self._places), self._fill(wide), wide), array)


def _is_wide(true: Value, narrow: Value) -> bool:
    if not isinstance(true, np.ndarray | np.generic) or true.shape != narrow.shape:
        return False
    return bool(true.dtype == (np.float64 if is_float(narrow.dtype) else narrow.dtype))


def _saturated(value: Array, like: Array) -> Array:
    """The value in the other's dtype, where a finite number that is too big becomes the largest."""
    if not is_float(like.dtype):
        return np.asarray(value, like.dtype)
    largest, wide = float(float_info(like.dtype).max), widened(value)
    return np.asarray(
        np.where(np.isfinite(wide), np.clip(wide, -largest, largest), wide), like.dtype
    )
