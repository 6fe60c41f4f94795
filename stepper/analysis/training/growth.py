"""Finds which loss, gradient norm or weight norm grew first on the way to a NaN.

Each series of a `Trend` is a `Curve`, and a lasting growth in one is a `Rise`. `growth_lines` puts
the earliest into words for a report.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from stepper.analysis.training.history import QUANTITIES, Quantity, Trend
from stepper.text import counted

#: What counts as growth. Weights have no noise to speak of, and their effect multiplies.
_FACTOR: dict[Quantity, float] = {"loss": 10, "gradients": 10, "weights": 3}
# A loss that has stayed above its best needs less, and one that falls below 0 far more.
_LASTING_LOSS, _NEGATIVE_LOSS = 2, 1000
# Weights that have grown this much are not called steady.
_WEIGHT_DRIFT = 1.5
# A level is the peak of so many steps, so that one calm batch does not hide a rise.
_STEPS_IN_A_LEVEL = 3
_FEWEST_FOR_STEADY, _FEWEST_TO_KNOW_NOISE = 4, 8


class Point(NamedTuple):
    """A series' value in one span of calls."""

    first: int
    last: int
    value: float

    @property
    def size(self) -> float:
        return abs(self.value)

    def __str__(self) -> str:
        when = f"at #{self.last}" if self.first == self.last else f"in #{self.first}-{self.last}"
        return f"{self.value:.3g} {when}" if math.isfinite(self.value) else f"an overflow {when}"


def points_of(trend: Trend, quantity: Quantity, name: str) -> list[Point]:
    """One series of a history, without the spans in which it has no value."""
    pairs = zip(trend["spans"], trend[quantity][name], strict=True)
    return [Point(first, last, float(value)) for (first, last), value in pairs if value is not None]


class Rise(NamedTuple):
    """A growth of one loss or norm, from its usual level to a much higher one."""

    quantity: Quantity
    name: str
    start: Point
    #: The call from which it has been too high for noise or, for a warm-up, at which that ended.
    clear_at: int
    peak: Point
    #: Whether it ended early in the run, and was no more than healthy training has.
    is_warm_up: bool = False

    @property
    def factor(self) -> float:
        return self.peak.size / self.start.size

    @property
    def subject(self) -> str:
        if self.quantity == "loss":
            return f'the loss that trains "{self.name}"' if self.name else "the loss"
        return f'the {self.quantity[:-1]} norm of "{self.name}"'


class Curve:
    """One loss or norm over time. The faulty call's own loss and gradients are left out."""

    def __init__(self, trend: Trend, quantity: Quantity, name: str) -> None:
        self.quantity, self.name = quantity, name
        # A call's weights are those that it began with.
        end = trend["call"] + (quantity == "weights")
        points = points_of(trend, quantity, name)
        self.points = [p for p in points if p.last < end and not math.isnan(p.value)]
        self._sizes = [point.size for point in self.points]
        self.start = self._sizes[0] if self._sizes else 0
        calls = [point.last for point in self.points]
        #: For each point, the position at which the later half of the run up to it begins.
        self._halfway = [
            bisect_left(calls, (calls[0] + call - 1) // 2, hi=_level_start(i))
            for i, call in enumerate(calls)
        ]
        #: For each point, the peak of that half. It is the level that is usual at the time.
        self._usual = [max(self._sizes[half : i + 1]) for i, half in enumerate(self._halfway)]

    def rise(self, floor: float) -> Rise | None:
        """Its growth, if it is still far above its quietest stretch, and above `floor` too."""
        sizes, factor = self._sizes, self._factor()
        quiet = min((size for size in self._usual[:-1] if size), default=math.inf)
        levels = [max(sizes[_level_start(i) : i + 1]) for i in range(len(sizes))]
        too_high = factor * max(quiet, floor)
        if math.isinf(quiet) or levels[-1] < too_high:
            return None
        clear = len(sizes) - sum(1 for _ in takewhile(too_high.__le__, reversed(levels)))
        # From the peak of the noise it takes little more to be on the way.
        leaving = factor**0.25
        before = [i for i in range(clear) if sizes[i]]
        start = max((i for i in before if levels[i] <= leaving * quiet), default=before[-1])
        first, peak = self.points[start], max(self.points[: -_STEPS_IN_A_LEVEL - 1 : -1], key=_size)
        # No healthy run stays at this level for half of its length.
        most = factor * (self.start if self.quantity == "loss" else too_high)
        may_be_healthy = peak.size < most or clear > self._halfway[-1]
        if may_be_healthy and self._was_as_high(peak.size / leaving, len(sizes) - clear):
            reached = next(point for point in self.points if point.size >= peak.size / leaving)
            return Rise(self.quantity, self.name, first, reached.first, peak, is_warm_up=True)
        return Rise(self.quantity, self.name, first, self.points[clear].first, peak)

    def _factor(self) -> float:
        """How many times as high as at its quietest it must be, to have grown."""
        if self.quantity == "loss" and self.points:
            latest = [point.value for point in self.points[-_FEWEST_TO_KNOW_NOISE:]]
            if latest[-1] < 0:
                return _NEGATIVE_LOSS
            best = min(self._usual[_FEWEST_TO_KNOW_NOISE:], default=math.inf)
            if _LASTING_LOSS * best <= min(latest) <= latest[-1] < _FACTOR["loss"] * best:
                return _LASTING_LOSS
        return _FACTOR[self.quantity]

    def _was_as_high(self, size: float, steps: int) -> bool:
        """Whether the run's second quarter was this high too, for more than a brief spike."""
        end = self._halfway[-1]
        quarter = sorted(self._sizes[self._halfway[end] : end + 1], reverse=True)
        return quarter[min(steps, len(quarter)) // 4] > size

    def spikes(self) -> Iterator[Rise]:
        """Each jump far above all of the recent past."""
        for i in range(_FEWEST_TO_KNOW_NOISE, len(self.points)):
            point, usual = self.points[i], self._usual[i - 1]
            if 0 < _FACTOR[self.quantity] * usual <= point.size:
                before = max(self.points[self._halfway[i - 1] : i], key=_size)
                yield Rise(self.quantity, self.name, before, point.first, point)


def _level_start(position: int) -> int:
    return max(position + 1 - _STEPS_IN_A_LEVEL, 0)


def _size(point: Point) -> float:
    return point.size


def curves_of(trend: Trend) -> list[Curve]:
    """Every series of a history."""
    return [Curve(trend, quantity, name) for quantity in QUANTITIES for name in trend[quantity]]


def rises_in(curves: list[Curve]) -> list[Rise]:
    """What grew, the first to do so first. In a tie, the steepest norm leads."""
    rises = (curve.rise(floor) for curve, floor in _with_floors(curves))
    return sorted(
        filter(None, rises), key=lambda rise: (rise.clear_at, rise.quantity == "loss", -rise.factor)
    )


def _with_floors(curves: list[Curve]) -> Iterator[tuple[Curve, float]]:
    """Each curve, with a level below which its growth does not count.

    A norm that starts at about 0, as a bias does, grows manyfold just to become like the others.
    """
    for quantity in QUANTITIES:
        own = [curve for curve in curves if curve.quantity == quantity and curve.points]
        starts = sorted(curve.start for curve in own)
        for curve in own:
            if quantity == "weights":
                yield curve, starts[len(starts) // 2] / 2
            else:
                yield curve, 0 if curve.start else starts[-1] / 2


def growth_lines(trend: Trend) -> list[str]:
    """What led up to the history's last call, in a line or two. Too short a run gets none."""
    caveat = ["Calls that were skipped were measured only now and then."] * trend["is_sampled"]
    return [*_account(trend), *caveat]


def _account(trend: Trend) -> list[str]:
    curves = curves_of(trend)
    rises = rises_in(curves)
    skips = _skips(trend)
    if growing := [rise for rise in rises if not rise.is_warm_up]:
        first, *others = growing
        subject = "T" + first.subject.removeprefix("t")
        lead = f"{subject} grew first: from {first.start} to {first.peak}."
        return [lead, *filter(None, [" ".join([*_followers(first, others), *skips])])]
    # What the weights did is said apart from the rest.
    warmed_up = max((rise.clear_at for rise in rises if rise.quantity != "weights"), default=0)
    return skips or _steadiness(trend, curves, warmed_up)


def _followers(first: Rise, others: list[Rise]) -> list[str]:
    """When the first of each other quantity grew, and how many norms did in all."""
    firsts = {rise.quantity: rise for rise in reversed(others) if rise.quantity != first.quantity}
    parts = [f"{r.subject} (by #{r.clear_at})" for r in others if r is firsts.get(r.quantity)]
    if rest := len(others) - len(parts):
        parts.append(counted(rest, "other"))
    return [f"So did {_listed(parts)}."] if parts else []


def _skips(trend: Trend) -> list[str]:
    """A line on it, if a loss scaler skipped several steps in a row just before the last."""
    spans = zip(trend["spans"], trend["skipped"], strict=True)
    before = [(skipped, a == b) for (a, b), skipped in spans if b < trend["call"]]
    count = sum(1 for _ in takewhile(lambda span: span == (1, True), reversed(before)))
    return [f"The loss scaler skipped the {count:,} steps before this one."] * (count > 1)


def _steadiness(trend: Trend, curves: list[Curve], warmed_up: int) -> list[str]:
    spans = [(a, b) for a, b in trend["spans"] if warmed_up <= a and b < trend["call"]]
    drift = []
    if curve := drifting_weights(curves):
        way = f"from {curve.points[0]} to {curve.points[-1]}"
        drift = [f'The weight norm of "{curve.name}" grew most: {way}.']
    steady = [q for q in QUANTITIES if trend[q] and not (drift and q == "weights")]
    if len(spans) < _FEWEST_FOR_STEADY or not steady:
        return drift
    text = f"Until then, the {_listed(steady)} had been steady since #{spans[0][0]}"
    spikes = [spike for curve in curves for spike in curve.spikes() if spike.clear_at > warmed_up]
    if spikes:
        top = max(spikes, key=lambda spike: spike.factor)
        text += f", but for spikes: {top.subject} reached {top.peak}"
    return [f"{text}.", *drift]


def drifting_weights(curves: list[Curve]) -> Curve | None:
    """The weights that grew most, if notably. That may be healthy, or make logits overflow."""
    grown = [
        (curve.points[-1].size / max(curve.start, floor), curve)
        for curve, floor in _with_floors(curves)
        if curve.quantity == "weights" and (curve.start or floor)
    ]
    factor, curve = max(grown, key=lambda pair: pair[0], default=(0, None))
    return curve if factor >= _WEIGHT_DRIFT else None


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
