"""A node's failure in the user's terms, where the kernel's own message leaves out what matters."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from stepper.analysis.nonfinite.origins import first_place
from stepper.analysis.report import Report, report_error
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import OpError
from stepper.graph import Node, Tensor, Value
from stepper.values.dtypes import Array, is_integer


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
    for tensor, indices, axes in zip(node.inputs[1:], rest, _axes(node, shape, rest), strict=False):
        is_index = isinstance(indices, np.ndarray | np.generic) and is_integer(indices.dtype)
        if not (is_index and np.all((-len(shape) <= axes) & (axes < len(shape)))):
            continue
        sizes, counts = np.take(shape, axes), indices != attrs.get("ignore_index")
        outside = counts & ((indices >= sizes) | (indices < -sizes))
        # Some look-ups count negative indices from the end, and others refuse them.
        is_alone = len(attrs.get("axes", ())) < 2
        if outside.any() or (is_alone and (outside := counts & (indices < 0)).any()):
            place = first_place(np.asarray(outside))
            axis = np.broadcast_to(axes, indices.shape)[place]
            where = f"{tensor.name}{list(place)}" if place else tensor.name
            limit = f"{node.inputs[0].name} has the size {shape[axis]} on axis {axis}"
            cause = f"index {indices[place]} at {where} is out of range: {limit}"
            return tensor, list(place), cause
    return None


def _axes(node: Node, shape: tuple[int, ...], rest: list[Value]) -> Sequence[int | Array]:
    """For each input after the table that holds indices: their axis, or that of each column."""
    attrs, first = node.attrs, node.attrs.get("batch_dims", 0)
    if traits_of(node).by_coordinates:
        axes = (attrs.get("axes") or first + np.arange(count) for count in np.shape(rest[0])[-1:])
        return [*map(np.asarray, axes)]
    if node.word == "label_loss":
        return [min(1, len(shape) - 1)]
    if named := attrs.get("axes") or [attrs[name] for name in ("axis", "dim") if name in attrs]:
        return named
    takes_axis = node.word == "gather" and len(rest) == 2 and np.shape(rest[1]) == ()
    return [int(rest[1]) if takes_axis else first]
