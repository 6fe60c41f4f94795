"""Puts a plan into a report, with all that it leaves out."""

from __future__ import annotations

from stepper.analysis.precision.choices import Choices, Plan
from stepper.analysis.precision.survey import is_written
from stepper.analysis.report import Kept, Report
from stepper.graph import Role
from stepper.text import abridged, counted


def why_nothing_to_plan(choices: Choices) -> str | None:
    """Why "no node must stay float32" would be an empty claim about a model, if it would."""
    survey = choices.survey
    nodes = [node for each in choices.nodes.values() for node in each if not is_written(node)]
    if survey.already_narrow and all(node.word in ("cast", "identity") for node in nodes):
        return "the model computes in 16 bits already. Give its float32 original."
    if nodes:
        return None
    if ops := sorted({node.op for node in choices.unsupported}):
        return f"its ops have no {survey.dtype.name} form: {abridged(ops)}."
    return "the model computes nothing in float32."


def report_plan(choices: Choices, plan: Plan, kept: list[Kept], feeds: int) -> Report:
    """The report for a plan that holds on so many feeds."""
    survey, given, names = choices.survey, choices.conversion.names, choices.names
    nodes = {node for node in names if node.role in (Role.OP, Role.EFFECT) or node in given}
    verdict = f"{len(kept):,} of {counted(len(nodes), 'node')}" if kept else "no node"
    where = f"in {survey.dtype.name} on {counted(feeds, 'feed')}"
    report = Report(True, f"For the outputs to agree {where}, {verdict} must stay float32.")
    report.keep, report.kept = [row["node"] for row in kept], kept
    report.unsupported = [*dict.fromkeys(names[node] for node in choices.unsupported)]
    idle = (
        b for node in survey.ran for b in node.bodies if not survey.ran.keys() & b.nodes.values()
    )
    inside = (node for body in idle for node in body.all_nodes())
    report.not_run = [*dict.fromkeys(names[node] for node in inside if node in nodes)]
    unnamed = {names[node] for node, name in given.items() if not name}
    report.unnamed = [name for name in report.keep if name in unnamed]
    narrow = choices.narrow(plan)
    huge = (tensor for tensor, each in survey.extents.items() if each.overflow or each.mask)
    report.clamped = [t.name for t in huge if t.node in narrow and is_written(t.node)]
    report.already_narrow = len(survey.already_narrow) or None
    return report
