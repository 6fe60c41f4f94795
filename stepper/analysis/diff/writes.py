"""Moves a finding from a tensor that was written to in parts to the write that differs."""

from __future__ import annotations

from itertools import zip_longest
from typing import NamedTuple

from stepper.analysis.report import Report
from stepper.graph import Graph, Node, Tensor


class _Write(NamedTuple):
    tensor: Tensor
    #: Its offset in the memory, and then its strides.
    place: list[int]


def at_the_write(report: Report, reference: Graph) -> Report:
    """After `h[:, :3] *= 2`, a recording puts `h` together where it is next read.

    That node is on an innocent line, and can only be wrong if a write went to other elements.
    """
    if report.site is None or not (ours := _writes_in(report.site.node)):
        return report
    if (counterpart := reference.nodes.get((report.reference or {}).get("node", ""))) is None:
        return report
    theirs = _writes_in(counterpart)
    unlike = (pair for pair in zip_longest(ours, theirs) if not _is_same_place(*pair))
    mine, right = next(unlike, (None, None))
    cause = ""
    if mine and right:
        shapes = [list(write.tensor.shape or ()) for write in (mine, right)]
        cause = "it writes to a part of shape {}, where the reference writes to {}".format(*shapes)
        cause = (
            "it writes to other elements than the reference" if shapes[0] == shapes[1] else cause
        )
    node = (mine or ours[-1]).tensor.node
    moved = Report.parting(node, right.tensor.node if right else counterpart, cause)
    moved.output_gap, moved.local_gap = report.output_gap, report.local_gap
    moved.compared, moved.paired, moved.unpaired = report.compared, report.paired, report.unpaired
    return moved


def _writes_in(node: Node) -> list[_Write]:
    """If a node puts a tensor together, what was written over its first value, in order."""
    places = node.attrs.get("places", ()) if node.word == "view" else ()
    return [*map(_Write, node.inputs, places)][1:]


def _is_same_place(ours: _Write | None, theirs: _Write | None) -> bool:
    if ours is None or theirs is None:
        return False
    return (ours.place, ours.tensor.shape) == (theirs.place, theirs.tensor.shape)
