"""Whether outputs that agree could have shown a fault."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from stepper.analysis.report import Report
from stepper.engine.run import Run
from stepper.graph import Tensor, Value
from stepper.text import abridged, counted
from stepper.values.arrays import arrays_in, size_of
from stepper.values.dtypes import is_float, widened


def agreement(subject: str, run: Run, outputs: Collection[Tensor]) -> Report:
    """The report for outputs that are the same on both sides. `run` has one side's values."""
    # An output that is declared to be empty has nothing to get wrong.
    expected = [tensor for tensor in outputs if 0 not in (tensor.shape or ())] or list(outputs)
    blank = {t.name: reason for t in expected if (reason := _why_blank(run, t))}
    if not blank:
        return Report(True, f"{subject} agree on {counted(len(outputs), 'output')}.")
    facts = abridged([f"{name} {reason}" for name, reason in blank.items()])
    report = Report.cannot_tell(
        f"on both sides {facts}, which proves nothing. Give inputs that lead to real values."
    )
    report.blank_outputs = [*blank]
    return report


def _why_blank(run: Run, tensor: Tensor) -> str | None:
    stored = run.root.value(tensor)
    if size_of(stored) and run.backend.all_finite(stored):
        return None
    return why_blank(run.backend.to_numpy(stored))


def why_blank(value: Value) -> str | None:
    """Why a value in numpy's form could not show a fault, if it could not."""
    arrays = [array for array in arrays_in(value) if array.size]
    if not arrays:
        return "is empty"
    if any(not is_float(a.dtype) or np.isfinite(widened(a)).any() for a in arrays):
        return None
    return "is all NaN or Inf"
