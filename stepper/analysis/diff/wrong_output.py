"""Holds a stepped model's outputs against values that were computed somewhere else."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from stepper.analysis.diff.rounding import Outliers, beyond_rounding
from stepper.analysis.diff.sides import Side, share_of_memory, with_feeds
from stepper.analysis.tolerance import Difference, Limits, Tolerance, compare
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

    def is_caused_by(self, values: Mapping[Tensor, Value], watch: Stop | None) -> bool:
        """Whether stepping on from these stored values makes this output wrong too."""
        call = with_feeds(self.side.call, values, [self.tensor])
        trial = call.trial(muted=True, memory_limit=share_of_memory(call))
        try:
            trial.advance(watch)
        except OpError:
            return True
        stepped = self.side.value(self.tensor)
        result = self.side.backend.to_numpy(trial.root.value(self.tensor))
        excess = compare(stepped, result, self.tolerance).excess
        if self.small is None or excess > 1:
            # Beside a large error, one that is just past the tolerance is not the cause.
            return excess > min(math.sqrt(max(self.difference.excess, 1)), _PLAINLY_WRONG)
        as_stepped = replace(self.small, expected=stepped.flat[self.small.places])
        return not as_stepped.are_mended_in(result)


def first_wrong_output(
    side: Side, others: Mapping[Tensor, Value], limits: Limits, watch: Stop | None
) -> WrongOutput | None:
    """The first output that is further from its value in `others` than rounding explains."""
    for tensor, other in others.items():
        tolerance = limits.over(max(side.precision[tensor], Tolerance.of([other])))
        stepped = side.value(tensor)
        difference = compare(other, stepped, tolerance)
        if difference.excess > 1:
            return WrongOutput(side, tensor, other, difference, tolerance)
        small = Outliers.of(None, other, stepped, tolerance)
        if small is not None and beyond_rounding({tensor: small}, side, None, watch):
            difference = small.difference(np.shape(other))
            return WrongOutput(side, tensor, other, difference, tolerance, small)
    return None
