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
from stepper.analysis.report import Kind, Report, by_node
from stepper.analysis.tolerance import Limits
from stepper.engine.backend import Backend
from stepper.text import abridged, counted
from stepper.values.narrow_floats import narrow_type

#: A real kernel may round a little otherwise than a trial does. If that takes the written model
#: past the tolerance, the search aims for a smaller share of it.
_GOALS = (1.0, 0.7, 0.4)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the report on what was known by then."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def plan_precision(
    backend: Backend,
    calls: Calls,
    to: str,
    limits: Limits,
    write: Path | None = None,
    progress: Progress | None = None,
) -> Report:
    """The nodes that must stay float32 for a model's outputs to agree on all of these calls."""
    progress, planner = progress or Progress(), None
    feeds = Feeds(calls, narrow_type(to), limits, progress)
    try:
        # First, so that a file that cannot be written is refused before the long search.
        with drafting(backend, write) if write else nullcontext() as draft:
            feeds.look_at_all(backend.graph)
            planner = _Planner(backend, feeds, progress) if feeds.usable else None
            report = planner.report(draft) if planner else _without_feeds(feeds)
    except (KeyboardInterrupt, ConnectionAbortedError) as error:
        is_ctrl_c = isinstance(error, KeyboardInterrupt)
        report = planner.so_far() if planner else Report.cannot_tell("there is no plan yet.")
        report.stopped_by = "Ctrl-C" if is_ctrl_c else str(error)
        if is_ctrl_c:
            raise Interrupted(_with_feeds(report, feeds)) from None
    return _with_feeds(report, feeds)


def _without_feeds(feeds: Feeds) -> Report:
    if failure := feeds.failures.get(""):
        return Report.cannot_tell(f"the model goes wrong in float32 too.\n{failure.text}")
    if reason := feeds.unread.get(""):
        return Report.cannot_tell(f"there is nothing to compare.\n{reason}")
    return Report.cannot_tell("no feed could be used.")


def _with_feeds(report: Report, feeds: Feeds) -> Report:
    report.to = feeds.survey.dtype.name
    if "" not in feeds.calls.starts:
        report.checked, report.read_errors = len(feeds.usable) + len(feeds.failures), feeds.unread
        report.failures = {name: failure.text for name, failure in feeds.failures.items()}
        report.groups = by_node({name: (f.node, f.op) for name, f in feeds.failures.items()})
        report.not_reached = len(feeds.calls.starts) - report.checked - len(feeds.unread) or None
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
        #: The smallest of the plans that have held on the most feeds, and on how many.
        self._best: tuple[Plan, int] | None = None

    def report(self, draft: Draft | None) -> Report:
        choices, feeds, plan = self._choices, self._feeds, frozenset[str]()
        if reason := why_nothing_to_plan(choices):
            return Report.cannot_tell(reason)
        for goal in _GOALS:
            if (found := self._plan(plan, goal)) is None:
                return Report.cannot_tell("the float32 outputs change from run to run.")
            plan, (hardest, outcome) = found
            self._progress.begin("Finding the reasons")
            kept = kept_nodes(choices, plan, partial(self._witness, goal=goal))
            report = report_plan(choices, plan, kept, len(feeds.usable))
            report.tolerance_used, report.goal = outcome.excess, goal if goal < 1 else None
            report.worst = hardest if len(feeds.usable) > 1 else None
            if missed := len(feeds.failures) + len(feeds.unread):
                share = f"{missed:,} of {counted(missed + len(feeds.usable), 'feed')}"
                also = ", so nothing was written" * (draft is not None)
                return _overruled(report, "cannot_tell", f"{share} could not be used{also}.")
            if draft is None:
                return report
            if (fault := draft.write(choices, plan, feeds)) is None:
                report.written, report.ran_whole = str(draft.path), draft.ran_whole
                return report
            report = _overruled(report, fault.kind, f"{draft.path} was not written: {fault}")
            if not fault.is_slight:
                break
        return report

    def so_far(self) -> Report:
        """The report on a search that was cut short."""
        if self._best is None:
            return Report.cannot_tell("there is no plan yet.")
        keep, feeds = self._choices.block_list(self._best[0]), len(self._feeds.usable)
        report = Report.cannot_tell(
            f"the work was not finished. Keeping {counted(len(keep), 'node')} in float32 is enough "
            f"on {self._best[1]:,} of {counted(feeds, 'feed')}"
            + (f", and fewer may do: {abridged(keep)}." if keep else ".")
        )
        report.keep = keep
        return report

    def _has_held(self, plan: Plan, feeds: int) -> None:
        if self._best is None or (feeds, -len(plan)) > (self._best[1], -len(self._best[0])):
            self._best = plan, feeds

    def _plan(self, earlier: Plan, goal: float) -> tuple[Plan, tuple[str, Outcome]] | None:
        """A plan that holds on every feed with nothing to spare, and the feed it does worst on."""
        search = Search(self._choices, lambda plan: self._witness(plan, None, goal)[1], goal)
        while True:
            self._progress.begin("Searching")
            if (ample := search.enough(earlier)) is None:
                return None
            if (first := self._on_every_feed(ample, goal))[1].excess <= goal:
                break
            earlier = ample
        while True:
            self._progress.begin(f"Trying to drop each of {counted(len(ample), 'node')}")
            if (plan := search.minimal(ample)) == ample:
                return plan, first
            if (worst := self._on_every_feed(plan, goal))[1].excess <= goal:
                return plan, worst

    def _on_every_feed(self, plan: Plan, goal: float) -> tuple[str, Outcome]:
        """The feed that a plan does worst on, which joins the search if the goal is missed."""
        outcomes = chain([self._witness(plan)], self._feeds.outcomes(self._simulation, plan))
        hardest, worst = max(outcomes, key=lambda pair: pair[1].excess)
        if worst.excess <= goal:
            self._has_held(plan, len(self._feeds.usable))
        elif hardest not in self._trials:
            self._feeds.held[hardest] = self._feeds.reference(hardest)
            self._take_in_held_feeds()
        return hardest, worst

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
        if short is None:
            self._has_held(plan, len(outcomes))
        name = max(outcomes, key=lambda name: outcomes[name].excess)
        return name, outcomes[name]._replace(noise=sum(each.noise for each in outcomes.values()))


def _overruled(report: Report, kind: Kind, reason: str) -> Report:
    """A report that still shows its plan, after the reason why that is not the answer."""
    verdict = Report.cannot_tell(reason).summary if kind == "cannot_tell" else reason
    return replace(report, ok=False, kind=kind, summary=f"{verdict}\n{report.summary}")
