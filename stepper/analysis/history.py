"""The loss and the norms of a training run from its start, in bounded memory."""

from __future__ import annotations

import math
from bisect import insort
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, TypeAlias, TypedDict

from stepper.engine.vitals import QUANTITIES, Part, Quantity, Vitals

#: So many of the latest steps have a span each. Past the most, older spans are joined.
_IN_FULL, _MOST_SPANS, _SPANS_AFTER_THINNING = 64, 192, 160

#: A value for each span, or None where there is none. JSON has no NaN or Inf, so those are text.
Series: TypeAlias = list[float | Literal["nan", "inf", "-inf"] | None]


class Trend(TypedDict):
    """A run's history as plain data. Of a span of several steps it has the peaks."""

    #: The call that it leads up to, and whether some calls before that went by unmeasured.
    call: int
    is_sampled: bool
    #: Each span's first and last call, and how many of its steps a loss scaler skipped.
    spans: list[list[int]]
    skipped: list[int]
    #: By module. There is one loss, under "", unless several models are trained in turn.
    loss: dict[str, Series]
    gradients: dict[str, Series]
    weights: dict[str, Series]


_first_call = attrgetter("first")


@dataclass(slots=True)
class _Span:
    first: int
    last: int
    skipped: int
    peaks: dict[tuple[Quantity, Part], float]

    def absorb(self, later: _Span) -> None:
        self.last, self.skipped, peaks = later.last, self.skipped + later.skipped, self.peaks
        for key, value in later.peaks.items():
            if key not in peaks or abs(value) > abs(peaks[key]) or math.isnan(value):
                peaks[key] = value


class History:
    """Keeps recent steps one by one, and older ones in spans that widen with their age."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._is_sampled = False
        #: How wide a span may be.
        self._share_of_age = 1 / 64

    def add(self, call: int, vitals: Vitals) -> None:
        """Take in a step. One thread at a time may."""
        self._is_sampled |= vitals.follows_a_gap
        # Threads may come here in another order than they were counted in.
        span = _Span(call, call, int(vitals.is_skipped), vitals.values)
        insort(self._spans, span, key=_first_call)
        if len(self._spans) > _MOST_SPANS:
            self._thin(call)

    def _thin(self, now: int) -> None:
        # The first step stays as it is, since growth is measured from it.
        first, old, recent = self._spans[0], self._spans[1:-_IN_FULL], self._spans[-_IN_FULL:]
        while len(old := self._joined(old, now)) + _IN_FULL > _SPANS_AFTER_THINNING:
            self._share_of_age *= 1.25
        old = [first, *old]
        # A program may train one model after another without end.
        gone = {key for key in set().union(*(span.peaks for span in old)) if key[1].is_gone}
        for span in old if gone else ():
            span.peaks = {key: value for key, value in span.peaks.items() if key not in gone}
        self._spans = old + recent

    def _joined(self, spans: list[_Span], now: int) -> list[_Span]:
        joined = spans[:1]
        for span in spans[1:]:
            if span.last - joined[-1].first <= self._share_of_age * max(now - span.last, 1):
                joined[-1].absorb(span)
            else:
                joined.append(span)
        return joined

    def trend(self, call: int, find_names: Callable[[], Mapping[Part, str]]) -> Trend | None:
        """The history up to a call, if there is any, of the parts that have names."""
        names = find_names() if self._spans else {}
        spans = [span for span in self._spans if any(part in names for _, part in span.peaks)]
        if not spans:
            return None
        keys = set().union(*(span.peaks for span in spans))
        loss, gradients, weights = (
            {
                name: [_plain(span.peaks.get((quantity, part))) for span in spans]
                for part, name in names.items()
                if (quantity, part) in keys
            }
            for quantity in QUANTITIES
        )
        return Trend(
            call=call,
            is_sampled=self._is_sampled,
            spans=[[span.first, span.last] for span in spans],
            skipped=[span.skipped for span in spans],
            loss={"": next(iter(loss.values()))} if len(loss) == 1 else loss,
            gradients=gradients,
            weights=weights,
        )


def is_sound(trend: Trend) -> bool:
    """Whether data of the right types, as read from a file, could be a history."""
    spans = trend["spans"]
    series = [each for quantity in QUANTITIES for each in trend[quantity].values()]
    return (
        0 < len(spans) <= _MOST_SPANS
        and all(len(span) == 2 and 0 < span[0] <= span[1] for span in spans)
        and spans == sorted(spans)
        and {len(trend["skipped"]), *map(len, series)} == {len(spans)}
    )


def _plain(value: float | None) -> Any:
    if value is None:
        return None
    return float(f"{value:.4g}") if math.isfinite(value) else str(value)
