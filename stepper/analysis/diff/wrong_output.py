"""Holds a stepped model's outputs against values that were computed somewhere else."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stepper.analysis.diff.rounding import Outliers, beyond_rounding
from stepper.analysis.diff.sides import Side, share_of_memory, with_feeds
from stepper.analysis.tolerance import Difference, Limits, Signal, Tolerance
from stepper.engine.frame import Stop
from stepper.errors import OpError
from stepper.graph import Tensor, Value

# Of a large error, a cause must bring about at most this many times the tolerance.
_PLAINLY_WRONG = 100.0


@dataclass
class WrongOutput:
    """An output whose stepped value is not the one from elsewhere."""

    side: Side
    tensor: Tensor
    #: The value from elsewhere, in numpy's form, and how the stepped one differs from it.
    other: Value
    difference: Difference
    tolerance: Tolerance
    #: The small elements, if only they are wrong.
    small: Outliers | None = None
    #: The elements that are past the tolerance, if they are near enough for rounding to excuse.
    near_misses: Outliers | None = None

    def only_rounds(self, watch: Stop | None) -> bool:
        """Whether the model magnifies rounding enough to explain it."""
        if self.near_misses is None:
            return False
        return not beyond_rounding({self.tensor: self.near_misses}, self.side, None, watch)

    @cached_property
    def _stepped(self) -> Signal:
        return Signal.of(self.tensor, self.side.value)

    def is_caused_by(self, values: Mapping[Tensor, Value], watch: Stop | None) -> bool:
        """Whether stepping on from these stored values makes this output wrong too."""
        call = with_feeds(self.side.call, values, [self.tensor])
        trial = call.trial(muted=True, memory_limit=share_of_memory(call))
        try:
            trial.advance(watch)
        except OpError:
            return True
        result = self.side.backend.to_numpy(trial.root.value(self.tensor))
        excess = self._stepped.compare(result, self.tolerance).excess
        if self.small is None or excess > 1:
            # Beside a large error, one that is just past the tolerance is not the cause.
            return excess > min(math.sqrt(max(self.difference.excess, 1)), _PLAINLY_WRONG)
        as_stepped = replace(self.small, expected=self._stepped.expected.flat[self.small.places])
        return not as_stepped.are_mended_in(result)


def wrong_outputs(
    side: Side, others: Mapping[Tensor, Value], limits: Limits, watch: Stop | None
) -> Iterator[WrongOutput]:
    """The outputs that differ from their values in `others`, as a whole or in small elements."""
    for tensor, other in others.items():
        tolerance = limits.over(max(side.precision[tensor], Tolerance.of([other])))
        stepped = side.value(tensor)
        signal = Signal.of(tensor, side.value, other)
        difference = signal.compare(stepped, tolerance)
        if difference.excess > 1:
            misses = Outliers.near_misses(None, signal, stepped, tolerance, limits)
            yield WrongOutput(side, tensor, other, difference, tolerance, near_misses=misses)
            continue
        small = Outliers.of(None, other, stepped, tolerance)
        if small is not None and beyond_rounding({tensor: small}, side, None, watch):
            difference = small.difference(np.shape(other))
            yield WrongOutput(side, tensor, other, difference, tolerance, small)
