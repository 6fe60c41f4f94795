"""Searches for a small plan, given a way to try one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from stepper.analysis.precision.choices import Choices, Plan
from stepper.analysis.precision.judging import Outcome
from stepper.analysis.precision.survey import Extent

#: Dropping other nodes is unlikely to bring an error of this many times the tolerance within it.
_HOPELESS = 2


class Search:
    """Begins with the likeliest nodes that are enough, and drops all that can be dropped."""

    def __init__(self, choices: Choices, attempt: Callable[[Plan], Outcome], goal: float) -> None:
        """A plan will do if its error is at most `goal` times the tolerance."""
        self._choices = choices
        self._attempt = attempt
        self._goal = goal
        self._places = {name: place for place, name in enumerate(choices.nodes)}

    def enough(self, earlier: Plan) -> Plan | None:
        """A fairly small plan that will do, or None if not even float32 agrees.

        It has all the nodes of `earlier`, which was enough for some of the feeds.
        """
        likely = earlier | self._around(lambda extent: extent.overflow)
        possible = likely | self._around(lambda extent: extent.mask or extent.has_many_underflows)
        for plan in (earlier, likely, possible, frozenset(self._choices.nodes)):
            if self._attempt(plan).excess <= self._goal:
                return self._thinned(plan, plan - likely)
        return None

    def _around(self, is_suspect: Callable[[Extent], object]) -> Plan:
        survey = self._choices.survey
        return frozenset(
            name
            for name, nodes in self._choices.nodes.items()
            if any(is_suspect(survey.extents[t]) for node in nodes for t in survey.floats_at(node))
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
        hopeless = {frozenset([name]) for name in self._around(lambda extent: extent.overflow)}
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
        outcomes = {part: self._attempt(plan - part) for part in self._from_the_end(parts)}
        noise = self._attempt(plan).noise
        possible = (part for part, outcome in outcomes.items() if outcome.excess <= self._goal)
        for part in sorted(possible, key=lambda part: (outcomes[part].noise - noise) / len(part)):
            if self._attempt(plan - part).excess <= goal(plan - part):
                plan -= part
        return plan
