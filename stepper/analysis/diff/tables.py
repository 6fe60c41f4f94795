"""Finds a table, such as the angles of rotary positions, that is computed in too narrow a dtype.

Each of its nodes is right within that dtype's rounding, so the search would pass them all.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from stepper.analysis.diff.alignment import is_weight
from stepper.analysis.diff.pairing import Pairing
from stepper.analysis.diff.sides import ahead, behind, own_tolerance
from stepper.analysis.report import Report
from stepper.analysis.tolerance import EXACT
from stepper.graph import Tensor


class NarrowTable(NamedTuple):
    """The finding, and whether nothing else can be the fault before it."""

    report: Report
    is_certain: bool


def narrow_table(pairing: Pairing, wrong: Collection[Tensor]) -> NarrowTable | None:
    """The first rounded table behind these outputs that is narrower than any of the reference's."""
    reference, root = pairing.reference, pairing.run.root
    theirs = max((reference.precision[t] for t in reference.tables), default=EXACT)
    narrow = {t for t in pairing.tables if root.has_value(t) and own_tolerance(root, t) > theirs}
    behind_outputs = behind(wrong, pairing.closure.tensors) if narrow else set()
    rounded = next((t for t in pairing.corrected if t in narrow and t in behind_outputs), None)
    if rounded is None:
        return None
    lost = behind(pairing.unpaired.intersection(wrong), pairing.unpaired)
    is_magnified = not lost.isdisjoint(ahead([rounded], pairing.tables))
    if not is_magnified and all(pairing.precision[t] >= pairing.precision[rounded] for t in wrong):
        return None
    first = next(
        t for t in pairing.in_order(behind([rounded], narrow)) if t is rounded or not is_weight(t)
    )
    right = pairing.pairs[rounded]
    cause = f"it is computed in {rounded.dtype}, where the reference keeps {right.dtype}"
    report = Report.parting(first.node, pairing.pairs.get(first, right).node, cause, first)
    return NarrowTable(report, is_magnified or not lost)
