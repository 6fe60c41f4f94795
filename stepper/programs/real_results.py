"""Screens what a call really gave in its framework, and sets that beside what stepping gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Report
from stepper.analysis.tolerance import Tolerance, compare
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import Tensor, Value
from stepper.values.arrays import all_finite, arrays_in
from stepper.values.dtypes import is_float

Health = Literal["finite", "inf", "nan"]
_WORDS = {"nan": "a NaN", "inf": "an Inf"}


def health(value: Value) -> Health:
    """The worst that a numpy value holds."""
    if all_finite(value):
        return "finite"
    return (
        "nan" if any(is_float(a.dtype) and np.isnan(a).any() for a in arrays_in(value)) else "inf"
    )


def screen_unstepped(results: Any, reason: str) -> Report | None:
    """A finding if a call that could not be stepped gave a NaN. An Inf alone may be a mask."""
    if health(results) != "nan":
        return None
    summary = f"The call's results hold a NaN, but it cannot be stepped to say where. {reason}"
    return Report(False, summary, "nan", real_results="nan")


def screen(run: Run, results: Any) -> Report | None:
    """A finding if the real results or updates hold a NaN or an Inf that stepping does not give."""
    backend, states = run.backend, [*run.closure.updated_variables]
    updates = backend.read(states) if states else ()
    if all_finite(results) and all(map(backend.all_finite, updates)):
        return None
    stepped = run.trial()
    stepped.advance()
    rows = [*_side_by_side(run.fetches, results, stepped.results())]
    for state, update in zip(states, updates, strict=True):
        expected = backend.to_numpy(stepped.root.state(state))
        rows.append((state.tensor, backend.to_numpy(update), expected))
    for tensor, real, expected in rows:
        found = health(real)
        if found != "finite" and health(expected) not in (found, "nan"):
            name = tensor.name if isinstance(tensor, Tensor) else None
            summary = f"{name or 'A result'} has {_WORDS[found]} in the program's own run."
            return Report(
                False, summary, found, tensor=name, real_results=found, stepped=health(expected)
            )
    return None


def _side_by_side(fetches: Any, real: Any, stepped: Any) -> Iterator[tuple[Any, Value, Value]]:
    """Each fetch with its two values, as far as the real results are nested like the fetches."""
    if isinstance(fetches, Mapping) and isinstance(real, Mapping):
        for key in fetches:
            yield from _side_by_side(fetches[key], real[key], stepped[key])
    elif all(isinstance(each, list | tuple) for each in (fetches, real)) and len(real) == len(
        fetches
    ):
        for row in zip(fetches, real, stepped, strict=True):
            yield from _side_by_side(*row)
    else:
        yield fetches, real, stepped


def settle(report: Report, run: Run, results: Any) -> Report | None:
    """What remains of a finding from stepping, given the program's own results of that call."""
    if report.kind in ("nan", "inf") and (trial := _ended(run)) is not None:
        rows = [*_side_by_side(run.fetches, results, trial.results())]
        finite = {t for t, real, _ in rows if isinstance(t, Tensor) and all_finite(real)}
        if any(t in finite and not all_finite(v) for t, _, v in rows if isinstance(t, Tensor)):
            report = check(run, finite=finite)
    if report.ok:
        return screen(run, results)
    add_real_results(report, run, results)
    return report


def _ended(run: Run) -> Run | None:
    """A copy of a run that has been stepped to its end, unless a node fails."""
    trial = run.trial(muted=True)
    try:
        trial.advance()
    except OpError:
        return None
    return trial


def add_real_results(report: Report, run: Run, results: Any) -> None:
    """Say in a finding from stepping what the program's own run of that call gave."""
    if report.handed_to or report.at_any_scale:
        # What the program's own run printed, stored or skipped is not among its results.
        return
    report.real_results = health(results)
    if report.changes and report.in_float16:
        stepped = run.trial(muted=True)
        stepped.advance()
        for tensor, real, expected in _side_by_side(run.fetches, results, stepped.results()):
            if isinstance(tensor, Tensor) and tensor.name == report.changes:
                gap = compare(real, expected, Tolerance.of([np.float16(0)]))
                report.real_results_differ = gap.excess > 1 or None


def spoiled_only_for_real(reason: str = "") -> Report:
    """A finding for a recorded call whose real results are not finite, if no replay says why."""
    reason = reason or (
        "A replay gives none, so an op is fused or not deterministic, or reads memory that is "
        "uninitialized or was written from outside the framework. Try `check` at the prompt."
    )
    summary = f"The call's results hold a NaN or an Inf in the program's own run. {reason}"
    return Report(False, summary, "nan", real_results="nan")
