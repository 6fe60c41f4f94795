"""A history's bounds, and what is said of series whose shape is known."""

import random
from dataclasses import dataclass

import pytest

from stepper.analysis.training.growth import growth_lines
from stepper.analysis.training.history import History, is_sound
from stepper.prompt.render.trends import rows_of, trend_lines
from stepper.training import StepStats


@dataclass(eq=False)
class Part:
    is_gone: bool = False


def trend_of(steps, loss=lambda n: 1, gradients=lambda n: 1, weights=lambda n: 1, skips=()):
    """The history of one module, with a fault in the call after these steps."""
    history = History()
    for n in range(1, steps + 1):
        history.add(n, StepStats(loss(n), {"fc": weights(n)}, {"fc": gradients(n)}, n in skips))
    history.add(steps + 1, StepStats(float("nan"), {}, {"fc": 1e30}))
    return history.trend(steps + 1)


def test_a_long_run_is_bounded_and_loses_no_spike():
    trend = trend_of(50_000, loss=lambda n: -900 if n == 777 else 1, skips=range(0, 50_000, 100))
    spans = trend["spans"]
    assert len(spans) <= 192 and sum(trend["skipped"]) == 499
    assert [first for first, _ in spans] == [1, *(last + 1 for _, last in spans[:-1])]
    assert spans[-64:] == [[n, n] for n in range(49_938, 50_002)]
    first, last = spans[trend["loss"][""].index(-900)]
    assert first <= 777 <= last < 10_000
    assert max(map(len, trend_lines(trend, rows_of(trend, bool), 80, 24))) < 80


def test_models_that_the_program_has_let_go_of_are_forgotten():
    history = History()
    for n in range(1, 5000):
        history.add(n, StepStats(weight_norms={Part(is_gone=True): 1.0}))
    assert sum(len(span.peaks) for span in history._spans) < 200


def test_what_grew_first_is_told_from_what_followed():
    trend = trend_of(
        60, loss=lambda n: 4.0 ** max(n - 55, 0), gradients=lambda n: 2.0 ** max(n - 40, 0)
    )
    assert growth_lines(trend) == [
        'The gradient norm of "fc" grew first: from 1 at #40 to 1.05e+06 at #60.',
        "So did the loss (by #57).",
    ]


@pytest.mark.parametrize(
    ("series", "words"),
    [
        ({}, "the loss, gradients and weights had been steady since #1."),
        ({"loss": lambda n: 1 / n**2, "gradients": lambda n: 0}, "steady since #1."),
        ({"loss": lambda n: 1 - n / 50}, "steady since #1."),
        ({"loss": lambda n: -(2.0**n)}, "The loss grew first: from -8 at #3"),
        ({"loss": lambda n: 1 if n < 5 else 50}, "The loss grew first: from 1 at #4 to 50"),
        ({"loss": lambda n: -n / 10}, "steady since #1."),
        ({"loss": lambda n: 1 + max(n - 60, 0) / 10}, "The loss grew first: from 1.1 at #61 to 5"),
        ({"gradients": lambda n: min(n, 20)}, "steady since #12."),
        ({"gradients": lambda n: 500 if n == 70 else 1}, 'of "fc" reached 500 at #70.'),
        ({"gradients": lambda n: 1e4 if n == 40 else 50 if n > 80 else 1}, "grew first"),
        ({"weights": lambda n: 1 + n / 100}, '"fc" grew most: from 1.01 at #1 to 2 at #100.'),
        ({"weights": lambda n: 1 if n < 100 else float("inf")}, "to an overflow at #100."),
        ({"skips": range(96, 101)}, "The loss scaler skipped the 5 steps before this one."),
    ],
)
def test_shapes(series, words):
    text = " ".join(growth_lines(trend_of(100, **series)))
    assert words in text
    assert not ("weights had been steady" in text and series.keys() & {"weights", "skips"})


def test_any_series_can_be_told_and_drawn():
    draw = random.Random(0)
    for _ in range(150):
        values = draw.sample([0, 1e-30, 1, 3, -5, 1e3, 1e300, float("inf"), float("nan")], 3)
        wild = lambda n: draw.choice(values)  # noqa: B023, E731
        trend = trend_of(draw.choice([1, 2, 5, 20, 200]), wild, wild, wild)
        lines = trend_lines(trend, rows_of(trend, bool), 80, 24)
        assert is_sound(trend) and max(map(len, lines)) < 80


def test_too_short_a_run_is_not_called_steady():
    assert [growth_lines(trend_of(steps)) for steps in range(4)] == [[]] * 4


def test_noise_is_hardly_ever_called_growth():
    draw = random.Random(0)
    noise = lambda n: draw.lognormvariate(0, 0.7)  # noqa: E731
    texts = [growth_lines(trend_of(draw.randrange(10, 400), noise, noise))[0] for _ in range(200)]
    assert sum("steady" in text for text in texts) >= 196
