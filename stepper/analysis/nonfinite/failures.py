"""A node's failure in the user's terms, where the kernel's own message leaves out what matters."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from stepper.analysis.nonfinite.causes import first_place
from stepper.analysis.report import Report, report_error
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import OpError
from stepper.graph import Node, Tensor
from stepper.values.dtypes import is_integer


def explain_failure(run: Run, error: OpError) -> Report:
    """The report of a failure. For an index out of range, the call runs that far once more."""
    report = report_error(error)
    if traits_of(error.op).looks_up:
        trial = run.trial(muted=True)
        with suppress(OpError):
            trial.advance(target=error.path[0].node if error.path else error.op)
        frame = trial.frames[-1]
        if frame.path == error.path and (found := index_out_of_range(frame, error.op)):
            tensor, report.index, report.cause = found
            report.tensor = tensor.name
    return report


def index_out_of_range(frame: Frame, node: Node) -> tuple[Tensor, list[int], str] | None:
    """For a look-up that is about to run: its bad indices, the first one's place, and the cause."""
    if not (traits_of(node).looks_up and all(map(frame.has_value, node.inputs))):
        return None
    table, *rest = (frame.context.backend.to_numpy(frame.value(t)) for t in node.inputs)
    attrs, shape = node.attrs, getattr(table, "shape", ())
    axes = attrs.get("axes") or [attrs.get("axis", attrs.get("dim", 0))]
    for tensor, indices, axis in zip(node.inputs[1:], rest, axes, strict=False):
        is_index = isinstance(indices, np.ndarray | np.generic) and is_integer(indices.dtype)
        if not (is_index and -len(shape) <= axis < len(shape)):
            continue
        size, counts = shape[axis], indices != attrs.get("ignore_index")
        outside = counts & ((indices >= size) | (indices < -size))
        # Some look-ups count negative indices from the end, and others refuse them.
        if outside.any() or (len(axes) == 1 and (outside := counts & (indices < 0)).any()):
            place = first_place(np.asarray(outside))
            where = f"{tensor.name}{list(place)}" if place else tensor.name
            limit = f"{node.inputs[0].name} has the size {size} on axis {axis}"
            return (
                tensor,
                list(place),
                f"index {indices[place]} at {where} is out of range: {limit}",
            )
    return None
