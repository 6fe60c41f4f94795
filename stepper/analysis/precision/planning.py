"""The steps from a model and its feeds to the report.

1. Run the model in float32 on every feed, and note how large its values get (`feeds`, `survey`).
2. Find a plan that is enough, and then drop all that can be dropped (`search`). A trial runs a copy
   of the graph that rounds after every narrow node (`choices`, `simulation`, `trials`), and
   compares the outputs (`judging`).
3. The search runs on the first feed only. If its plan fails on others, the worst of them joins it.
4. Say why each node is kept (`reasons`, `reporting`).
5. Write the mixed model, and check it on every feed (`writing`).
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from stepper.analysis.precision.choices import Choices, Plan
from stepper.analysis.precision.feeds import Calls, Feeds, Progress
from stepper.analysis.precision.judging import Outcome
from stepper.analysis.precision.reasons import kept_nodes
from stepper.analysis.precision.reporting import report_plan, why_nothing_to_plan
from stepper.analysis.precision.search import Search
from stepper.analysis.precision.simulation import Simulation
from stepper.analysis.precision.trials import Trials
from stepper.analysis.precision.writing import Draft, drafting
from stepper.analysis.report import Kind, Report
from stepper.analysis.tolerance import Limits
from stepper.engine.backend import Backend
from stepper.engine.formats import MixedPrecision
from stepper.text import counted
from stepper.values.narrowing import narrow_type

#: A real kernel may round a little otherwise than a trial does. If that takes the written model
#: past the tolerance, the search aims for a smaller share of it.
_GOALS = (1.0, 0.7, 0.4)


def plan_precision(
    backend: Backend,
    calls: Calls,
    to: str,
    limits: Limits,
    write: Path | None = None,
    progress: Progress | None = None,
) -> Report:
    """The nodes that must stay float32 for a model's outputs to agree on all of these calls."""
    dtype, progress = narrow_type(to), progress or Progress()
    # First, so that a file that cannot be written is refused before the long search.
    with drafting(backend, write) if write else nullcontext() as draft:
        feeds = Feeds(backend.graph, calls, dtype, limits, progress)
        if feeds.usable:
            report = _Planner(backend, feeds, progress).report(draft)
        elif reason := feeds.failures.get(""):
            report = Report.cannot_tell(f"the model goes wrong in float32 too.\n{reason}")
        elif reason := feeds.unread.get(""):
            report = Report.cannot_tell(f"there is nothing to compare.\n{reason}")
        else:
            report = Report.cannot_tell("no feed could be used.")
    report.to = to
    if "" not in calls.starts:
        report.checked = len(calls.starts) - len(feeds.unread)
        report.failures, report.read_errors = feeds.failures, feeds.unread
    return report


class _Planner:
    def __init__(self, backend: Backend, feeds: Feeds, progress: Progress) -> None:
        self._backend = backend
        self._feeds = feeds
        self._progress = progress
        self._choices = Choices(backend, feeds.survey)
        self._memory = next(iter(feeds.held.values())).call.context.memory_limit
        keeps_weights = feeds.survey.weight_bytes <= self._memory // 2
        self._simulation = Simulation(backend, self._choices, keeps_weights)
        #: The feeds that the search runs on: the first, and each that a plan has failed on.
        self._trials: dict[str, Trials] = {}
        self._take_in_held_feeds()

    def report(self, draft: Draft | None) -> Report:
        choices, feeds, plan = self._choices, self._feeds, frozenset[str]()
        if reason := why_nothing_to_plan(choices):
            return Report.cannot_tell(reason)
        for goal in _GOALS:
            if (found := self._plan(plan, goal)) is None:
                return Report.cannot_tell("the float32 outputs change from run to run.")
            plan, outcome = found
            self._progress.begin("Finding the reasons")
            kept = kept_nodes(choices, plan, partial(self._witness, goal=goal))
            report = report_plan(choices, plan, kept, len(feeds.usable))
            report.tolerance_used, report.goal = outcome.excess, goal if goal < 1 else None
            if missed := len(feeds.failures) + len(feeds.unread):
                share = f"{missed:,} of {counted(missed + len(feeds.usable), 'feed')}"
                also = ", so nothing was written" * (draft is not None)
                return _overruled(report, "cannot_tell", f"{share} could not be used{also}.")
            if draft is None:
                return report
            narrow = frozenset(choices.narrow(plan))
            mixed = MixedPrecision(feeds.survey.dtype, feeds.survey.extents, narrow, choices.names)
            if (fault := draft.write(mixed, feeds)) is None:
                report.written, report.ran_whole = str(draft.path), draft.ran_whole
                return report
            report = _overruled(report, fault.kind, f"{draft.path} was not written: {fault.text}")
            if not fault.is_slight:
                break
        return report

    def _plan(self, earlier: Plan, goal: float) -> tuple[Plan, Outcome] | None:
        """A plan that holds on every feed with nothing to spare, and how it does on the worst."""
        search = Search(self._choices, lambda plan: self._witness(plan, None, goal)[1], goal)
        while True:
            self._progress.begin("Searching")
            if (ample := search.enough(earlier)) is None:
                return None
            if (outcome := self._on_every_feed(ample, goal)).excess <= goal:
                break
            earlier = ample
        while True:
            self._progress.begin(f"Trying to drop each of {counted(len(ample), 'node')}")
            if (plan := search.minimal(ample)) == ample:
                return plan, outcome
            if (worst := self._on_every_feed(plan, goal)).excess <= goal:
                return plan, worst

    def _on_every_feed(self, plan: Plan, goal: float) -> Outcome:
        """How a plan does on the worst feed, which joins the search if the goal is missed."""
        outcomes = chain([self._witness(plan)], self._feeds.outcomes(self._simulation, plan))
        hardest, worst = max(outcomes, key=lambda pair: pair[1].excess)
        if worst.excess > goal and hardest not in self._trials:
            self._feeds.held[hardest] = self._feeds.reference(hardest)
            self._take_in_held_feeds()
        return worst

    def _take_in_held_feeds(self) -> None:
        for name, reference in self._feeds.held.items():
            if name not in self._trials:
                size = sum(each.reference.size for each in self._trials.values() if each.keep)
                fits = self._simulation.keeps_weights and size + reference.size <= self._memory // 4
                # The newest is the likeliest to turn a plan down, so it is tried first.
                self._trials = {
                    name: Trials(self._simulation, reference, keep=fits),
                    **self._trials,
                }

    def _witness(
        self, plan: Plan, short: str | None = None, goal: float = 1
    ) -> tuple[str, Outcome]:
        """A feed on which a plan misses the goal or, if there is none, the one it does worst on."""
        self._progress.done += 1
        outcomes = {}
        for name, trials in self._trials.items():
            outcomes[name] = outcome = trials.outcome(plan, short)
            if outcome.excess > goal:
                return name, outcome
        name = max(outcomes, key=lambda name: outcomes[name].excess)
        return name, outcomes[name]._replace(noise=sum(each.noise for each in outcomes.values()))


def _overruled(report: Report, kind: Kind, reason: str) -> Report:
    """A report that still shows its plan, after the reason why that is not the answer."""
    verdict = Report.cannot_tell(reason).summary if kind == "cannot_tell" else reason
    return replace(report, ok=False, kind=kind, summary=f"{verdict}\n{report.summary}")
