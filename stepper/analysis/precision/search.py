"""Searches for the smallest plan with which a model's outputs agree on all its feeds.

1. Run the model in float32 on every feed, and note how large its values get (`feeds`, `ranges`).
2. Find a plan that is enough, and then drop all that can be dropped (`Search`). A trial runs a copy
   of the graph that rounds after every narrow node, and compares the outputs (`plans`,
   `simulation`, `trials`).
3. The search runs on the first feed only. If its plan fails on others, the worst of them joins it.
4. Say why each node is kept (`report`).
5. Write the mixed model, and check it on every feed (`draft`).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from stepper.analysis.precision.draft import Draft, drafting
from stepper.analysis.precision.feeds import Calls, Feeds, Progress
from stepper.analysis.precision.plans import Choices, Plan
from stepper.analysis.precision.ranges import ValueRange
from stepper.analysis.precision.report import kept_nodes, report_plan, why_nothing_to_plan
from stepper.analysis.precision.simulation import Simulation
from stepper.analysis.precision.trials import Deviation, PlanTrials
from stepper.analysis.report import Kind, Report, by_node
from stepper.analysis.tolerance import Limits
from stepper.engine.backend import Backend
from stepper.text import abridged, counted
from stepper.values.narrow_floats import narrow_type

#: A real kernel may round a little otherwise than a trial does. If that takes the written model
#: past the tolerance, the search aims for a smaller share of it.
_GOALS = (1.0, 0.7, 0.4)
#: Dropping other nodes is unlikely to bring an error of this many times the tolerance within it.
_HOPELESS = 2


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
    report.to = feeds.ranges.dtype.name
    if "" not in feeds.calls.starts:
        report.checked, report.read_errors = len(feeds.usable) + len(feeds.failures), feeds.unread
        report.failures = {name: failure.text for name, failure in feeds.failures.items()}
        report.groups = by_node({name: (f.node, f.op) for name, f in feeds.failures.items()})
        report.not_reached = len(feeds.calls.starts) - report.checked - len(feeds.unread) or None
    return report


class _Planner:
    """Runs the `Search` on a few feeds, checks its plan on all, and makes the report."""

    def __init__(self, backend: Backend, feeds: Feeds, progress: Progress) -> None:
        self._backend = backend
        self._feeds = feeds
        self._progress = progress
        self._choices = Choices(backend, feeds.ranges)
        self._memory = next(iter(feeds.held.values())).call.context.memory_limit
        keeps_weights = feeds.ranges.weight_bytes <= self._memory // 2
        self._simulation = Simulation(backend, self._choices, keeps_weights)
        #: The feeds that the search runs on: the first, and each that a plan has failed on.
        self._trials: dict[str, PlanTrials] = {}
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
            plan, (hardest, deviation) = found
            self._progress.begin("Finding the reasons")
            kept = kept_nodes(choices, plan, partial(self._worst_feed, goal=goal))
            report = report_plan(choices, plan, kept, len(feeds.usable))
            report.tolerance_used, report.goal = deviation.excess, goal if goal < 1 else None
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
        """Note that a plan was enough on so many feeds, for the report after a Ctrl-C."""
        if self._best is None or (feeds, -len(plan)) > (self._best[1], -len(self._best[0])):
            self._best = plan, feeds

    def _plan(self, earlier: Plan, goal: float) -> tuple[Plan, tuple[str, Deviation]] | None:
        """A plan that holds on every feed and has no needless node, and its worst feed."""
        search = Search(self._choices, lambda plan: self._worst_feed(plan, None, goal)[1], goal)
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

    def _on_every_feed(self, plan: Plan, goal: float) -> tuple[str, Deviation]:
        """The feed that a plan does worst on, which joins the search if the goal is missed."""
        deviations = chain([self._worst_feed(plan)], self._feeds.deviations(self._simulation, plan))
        hardest, worst = max(deviations, key=lambda pair: pair[1].excess)
        if worst.excess <= goal:
            self._has_held(plan, len(self._feeds.usable))
        elif hardest not in self._trials:
            self._feeds.held[hardest] = self._feeds.baseline(hardest)
            self._take_in_held_feeds()
        return hardest, worst

    def _take_in_held_feeds(self) -> None:
        for name, baseline in self._feeds.held.items():
            if name not in self._trials:
                size = sum(each.baseline.size for each in self._trials.values() if each.keep)
                fits = self._simulation.keeps_weights and size + baseline.size <= self._memory // 4
                # The newest is the likeliest to turn a plan down, so it is tried first.
                self._trials = {
                    name: PlanTrials(self._simulation, baseline, keep=fits),
                    **self._trials,
                }

    def _worst_feed(
        self, plan: Plan, short: str | None = None, goal: float = 1
    ) -> tuple[str, Deviation]:
        """A feed of the search on which a plan misses the goal, or else its worst one.

        The node named `short` loses digits, but keeps float32's range.
        """
        self._progress.done += 1
        deviations = {}
        for name, trials in self._trials.items():
            deviations[name] = deviation = trials.deviation(plan, short)
            if deviation.excess > goal:
                return name, deviation
        if short is None:
            self._has_held(plan, len(deviations))
        name = max(deviations, key=lambda name: deviations[name].excess)
        return name, deviations[name]._replace(
            noise=sum(each.noise for each in deviations.values())
        )


def _overruled(report: Report, kind: Kind, reason: str) -> Report:
    """A failed report that gives the reason first, and then still shows the plan."""
    verdict = Report.cannot_tell(reason).summary if kind == "cannot_tell" else reason
    return replace(report, ok=False, kind=kind, summary=f"{verdict}\n{report.summary}")


class Search:
    """Begins with the likeliest nodes that are enough, and drops all that can be dropped."""

    def __init__(self, choices: Choices, attempt: Callable[[Plan], Deviation], goal: float) -> None:
        """A plan will do if its error is at most `goal` times the tolerance."""
        self._choices = choices
        self._attempt = attempt
        self._goal = goal
        self._places = {name: place for place, name in enumerate(choices.nodes)}

    def enough(self, earlier: Plan) -> Plan | None:
        """A fairly small plan that will do, or None if not even float32 agrees.

        It has all the nodes of `earlier`, which was enough for some of the feeds.
        """
        likely = earlier | self._around(lambda value_range: value_range.overflow)
        possible = likely | self._around(
            lambda value_range: value_range.mask or value_range.has_many_underflows
        )
        for plan in (earlier, likely, possible, frozenset(self._choices.nodes)):
            if self._attempt(plan).excess <= self._goal:
                return self._thinned(plan, plan - likely)
        return None

    def _around(self, is_suspect: Callable[[ValueRange], object]) -> Plan:
        """The nodes that have an input or an output whose range of values is suspect."""
        ranges = self._choices.ranges
        return frozenset(
            name
            for name, nodes in self._choices.nodes.items()
            if any(
                is_suspect(ranges.by_tensor[t]) for node in nodes for t in ranges.floats_at(node)
            )
        )

    def _thinned(self, plan: Plan, doubtful: Plan) -> Plan:
        """Drops the doubtful nodes in stretches that get ever shorter.

        Rounding errors add up as squares, and each stretch gets its share of the tolerance. One
        that used it all up would leave hundreds of harmless nodes in the plan.
        """
        start, size = self._attempt(plan).excess, len(doubtful)

        def goal(smaller: Plan) -> float:
            share = len(doubtful - smaller) / len(doubtful)
            return math.sqrt(start**2 + share * (self._goal**2 - start**2))

        while size > 2:
            size, left = math.ceil(size / 2), self._choices.in_order(plan & doubtful)
            stretches = [frozenset(left[at : at + size]) for at in range(0, len(left), size)]
            plan = self._without_any(plan, stretches, goal)
        return plan

    def minimal(self, plan: Plan) -> Plan:
        """What is left of a plan when no node and no group can be dropped from it any more."""
        # Each drop means trying all the rest again, so the least likely wait until the end.
        hopeless = {
            frozenset([name]) for name in self._around(lambda value_range: value_range.overflow)
        }
        while True:
            parts = [part for part in self._parts(plan) if part not in hopeless]
            if (smaller := self._without_any(plan, parts, lambda smaller: self._goal)) == plan:
                break
            hopeless.update(p for p in parts if self._attempt(plan - p).excess > _HOPELESS)
            plan = smaller
        # The trials that come after a round's last drop are those of the next round too.
        before = None
        while plan != before:
            before = plan
            for part in self._from_the_end(self._parts(plan)):
                if self._attempt(plan - part).excess <= self._goal:
                    plan -= part
        return plan

    def _from_the_end(self, parts: Iterable[Plan]) -> list[Plan]:
        """In this order, each trial can use the values of the one before."""
        return sorted(parts, key=lambda part: (-min(self._places[n] for n in part), len(part)))

    def _parts(self, plan: Plan) -> Iterator[Plan]:
        yield from self._choices.groups(plan)
        yield from (frozenset([name]) for name in plan)

    def _without_any(
        self, plan: Plan, parts: Sequence[Plan], goal: Callable[[Plan], float]
    ) -> Plan:
        """Drops the parts that the plan can do without, the most harmless first."""
        deviations = {part: self._attempt(plan - part) for part in self._from_the_end(parts)}
        noise = self._attempt(plan).noise
        possible = (
            part for part, deviation in deviations.items() if deviation.excess <= self._goal
        )
        for part in sorted(possible, key=lambda part: (deviations[part].noise - noise) / len(part)):
            if self._attempt(plan - part).excess <= goal(plan - part):
                plan -= part
        return plan
