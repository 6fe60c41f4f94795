"""The loss and the norms of a training run from its start, in bounded memory."""

from __future__ import annotations

import math
from bisect import insort
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, TypeAlias, TypedDict

from stepper.training import StepStats, WeightGroup

Quantity: TypeAlias = Literal["loss", "gradients", "weights"]
QUANTITIES: tuple[Quantity, ...] = ("loss", "gradients", "weights")

#: The latest 64 steps have a span each. With more than 192 spans, older ones are joined, to 160.
_IN_FULL, _MOST_SPANS, _SPANS_AFTER_THINNING = 64, 192, 160

#: A value for each span, or None where there is none. JSON has no NaN or Inf, so those are text.
Series: TypeAlias = list[float | Literal["nan", "inf", "-inf"] | None]


class Trend(TypedDict):
    """A run's history as plain data. Old steps are joined into spans, which keep their peaks."""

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
    peaks: dict[tuple[Quantity, WeightGroup], float]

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
        self._find_names: Callable[[], Mapping[WeightGroup, str]] = dict
        #: A span may be as wide as this share of the steps that have come since.
        self._share_of_age = 1 / 64

    def add(self, call: int, stats: StepStats) -> None:
        """Take in a step. One thread at a time may."""
        self._is_sampled |= stats.follows_a_gap
        self._find_names = stats.find_names
        # Threads may come here in another order than they were counted in.
        span = _Span(call, call, int(stats.is_skipped), _by_series(stats))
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
        keys = set().union(*(span.peaks for span in old))
        gone = {key for key in keys if not isinstance(key[1], str) and key[1].is_gone}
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

    def trend(self, call: int) -> Trend | None:
        """The history up to a call, if there is any, of the groups of weights that have names."""
        groups = (group for span in self._spans for _, group in span.peaks)
        names = dict(self._find_names())
        names.update((each, each) for each in groups if isinstance(each, str))
        spans = [span for span in self._spans if any(group in names for _, group in span.peaks)]
        if not spans:
            return None
        keys = set().union(*(span.peaks for span in spans))
        loss, gradients, weights = (
            {
                name: [_plain(span.peaks.get((quantity, group))) for span in spans]
                for group, name in names.items()
                if (quantity, group) in keys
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


def _by_series(stats: StepStats) -> dict[tuple[Quantity, WeightGroup], float]:
    values: dict[tuple[Quantity, WeightGroup], float] = {}
    for group, norm in stats.weight_norms.items():
        values["weights", group] = norm
    for group, norm in stats.gradient_norms.items():
        values["gradients", group] = norm
    if stats.loss is not None:
        # Models that are trained in turn have a loss each, which goes under their first weights.
        values["loss", next((group for _, group in values), "")] = stats.loss
    return values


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
