"""Tells the origins that exist only node by node, because the framework rewrites their ops.

XLA makes `one_hot * x` a selection, and TensorFlow makes `log(softmax(x))` one safe op.
"""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from stepper.analysis.nonfinite.trials import Harm, Trials
from stepper.analysis.report import Site
from stepper.analysis.tolerance import Tolerance
from stepper.closure import reach
from stepper.engine.traits import traits_of
from stepper.graph import Node, Role, Tensor


def is_rewritten(trials: Trials, site: Site, harm: Harm, finite: Set[Tensor]) -> bool:
    """Whether the results that are `finite` in the framework's run show that it has no such origin.

    They do if all that the origin does is to spoil them, by ops that cannot lose a NaN or an Inf.
    """
    survey, origin = trials.survey, trials.survey.origins[site]
    # A CPU keeps float32 between nodes, but half-precision hardware has the overflow.
    is_half = not origin.is_nan and origin.tolerance == Tolerance.of([np.float16(0)])
    if is_half or harm.by_decision or not (harm.spoils_all and finite >= set(harm.changed)):
        return False
    after = reach([site.outermost], trials.run.closure.successors.__getitem__)
    after |= {inner for node in after for body in node.bodies for inner in body.all_nodes()}
    if any(decision.node in after for decision in survey.decisions):
        return False
    return all(map(_passes_on, (after & survey.unhealthy) - {site.node}))


def _passes_on(node: Node) -> bool:
    """Whether every kernel for it keeps a NaN. A fused relu, for one, may turn it into 0."""
    traits = traits_of(node)
    moves = traits.layout or traits.joins or traits.selects or traits.looks_up
    is_arithmetic = traits.overflows or traits.shows != "none"
    is_plumbing = node.role is not Role.OP or bool(node.bodies or node.updates)
    return moves or is_arithmetic or is_plumbing or node.word == "where"
