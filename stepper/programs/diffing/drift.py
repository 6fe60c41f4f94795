"""Keeps rounding that adds up over many calls out of the comparison of the next one."""

from __future__ import annotations

from collections.abc import Container
from typing import TypeAlias

from stepper.analysis.diff.results import LoggedNumbers, ResultMatches
from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.variables import OWN, Match, RecordedSide, TensorView, VariableMatches
from stepper.analysis.report import Drift
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import Role, Shape, Tensor
from stepper.programs.diffing.outline import Outline

# Between two calls, the same code on both sides may widen a gap by this factor.
_WIDENING = 2

#: A tensor's name and shape, by which it is known again in the next call's graph.
_Form: TypeAlias = tuple[str, Shape | None]


class DriftTracker:
    """Knows how far each variable of two programs has come apart in calls that agree."""

    def __init__(self) -> None:
        #: The weight that is furthest apart as the latest call begins.
        self.furthest: Drift | None = None
        self._widest: dict[str, float] = {}
        self._logged = LoggedNumbers()
        #: The variables that stand for each other. Once they drift, their values no longer say.
        self._links: dict[tuple[_Form, _Form], tuple[TensorView, TensorView]] = {}

    def level(
        self, reference: Run, candidate: Run, theirs: Outline, ours: Outline, faulty: Container[str]
    ) -> Run:
        """The candidate's call, begun with the reference's values wherever those have drifted.

        The `faulty` inputs are known to differ by more than rounding, and so stay as they are.
        """
        sides = RecordedSide(reference), RecordedSide(candidate)
        try:
            for side in sides:
                side.advance(None)
        except OpError:
            return candidate
        starts = VariableMatches(*sides, self._known_links(*sides))

        def has_drifted(link: Match) -> bool:
            widest = self._widest.get(link.our_view.label(_variable_of(link.ours).name))
            if widest is not None:
                return starts.gap(link)[0] <= _WIDENING * widest
            origins = ours.rows[link.ours.name].origin, theirs.rows[link.theirs.name].origin
            return all(origin.is_carried for origin in origins) and link.ours.name not in faulty

        drifted = [*filter(has_drifted, starts.differing)]
        self._note(starts, drifted)
        logged = self._logged.rounded(starts, ResultMatches(starts).results, drifted)
        return with_feeds(candidate, starts.feeds([*drifted, *logged]))

    def _known_links(self, reference: RecordedSide, candidate: RecordedSide) -> list[Match]:
        ours, theirs = ({_form(t): t for t in side.kept} for side in (candidate, reference))
        return [
            Match(ours[our_form], theirs[their_form], *views)
            for (our_form, their_form), views in self._links.items()
            if our_form in ours and their_form in theirs
        ]

    def _note(self, starts: VariableMatches, drifted: list[Match]) -> None:
        shares = {}
        for link in drifted:
            gap, norm = starts.gap(link)
            if link.ours.trainable and norm:
                shares[link.our_view.label(link.ours.name)] = gap / norm
        if shares:
            name = max(shares, key=shares.__getitem__)
            self.furthest = Drift(tensor=name, share=shares[name])
        for link, kind, ours, theirs in starts.kept():
            if kind == OWN and link.ours.node.role is Role.VARIABLE:
                self._links[_form(link.ours), _form(link.theirs)] = link.our_view, link.their_view
            if ours.end and theirs.end:
                ends = link.carried_to(ours.end, theirs.end)
                name = ends.our_view.label(ours.name)
                self._widest[name] = max(self._widest.get(name, 0.0), starts.gap(ends)[0])


def _form(tensor: Tensor) -> _Form:
    return tensor.name, tensor.shape


def _variable_of(tensor: Tensor) -> Tensor:
    """A variable itself, or the one that an input is copied into, as a checkpoint is."""
    copies = (node for node in tensor.consumers if node.word == "copy")
    return next((n.inputs[0] for n in copies if n.inputs[0].node.role is Role.VARIABLE), tensor)
