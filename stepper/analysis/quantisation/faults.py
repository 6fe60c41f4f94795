"""Finds the steps that are off by more than rounding, past which nothing would pair."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from stepper.analysis.quantisation.counterparts import Counterpart
from stepper.analysis.quantisation.steps import Guess, Steps
from stepper.engine.frame import Stop
from stepper.errors import OpError
from stepper.graph import Tensor

_MOST_TRIALS = 24
# How many tensors are tried whose names or ops give them a place, and how many in one long step.
_MOST_IN_PLACE, _MOST_IN_A_STEP = 3, 6
_OPTIONS_EACH = 3


def with_faults_paired(steps: Steps, watch: Stop | None) -> Steps:
    """The steps when each faulty one has its place too, and so ends in the reference's value.

    A guess at such a place is proved if rounding then explains more of the steps after it.
    """
    tried: set[tuple[Tensor, Counterpart]] = set()
    while len(tried) < _MOST_TRIALS:
        untried = ((t, o) for t, o in _suspects(steps) if (t, o.counterpart) not in tried)
        tensor, option = next(untried, (None, None))
        if tensor is None or option is None:
            break
        tried.add((tensor, option.counterpart))
        theirs, guesses = option.counterpart.tensor, {**steps.guesses, tensor: option.counterpart}
        with suppress(OpError):
            trial = Steps(
                steps.reference, steps.call, steps.codes, steps.outputs, guesses, steps.may_pair
            )
            before, after = (_explained(each) - {theirs} for each in (steps, trial.advance(watch)))
            if len(after) > len(before) or (option.is_in_place and after >= before):
                steps = trial
    return steps


def _explained(steps: Steps) -> set[Tensor]:
    """The reference's tensors that the candidate has, but for rounding."""
    return {steps.pairs[end].tensor for end, step in steps.ending_in.items() if step.is_explained}


def _suspects(steps: Steps) -> Iterator[tuple[Tensor, Guess]]:
    """Tensors that may be where a fault starts, each with what it may stand for."""
    doubtful = {tensor: options for tensor, options in steps.doubtful.items() if options}
    in_place = ((t, o) for t, options in doubtful.items() for o in options if o.is_in_place)
    yield from islice(in_place, _MOST_IN_PLACE)
    for step in steps.ending_in.values():
        # A long step has room for much rounding, in which a fault can hide.
        has_room = len(step.working) > 1 and len(steps.their_nodes(step)) > 1
        if not step.is_explained or (has_room and not steps.is_written_out(step)):
            inside = (t for node in step.nodes for t in node.outputs if t in doubtful)
            for tensor in islice(inside, _MOST_IN_A_STEP):
                yield from ((tensor, option) for option in _likeliest(steps, doubtful[tensor]))


def _likeliest(steps: Steps, options: list[Guess]) -> list[Guess]:
    """A wrong value says little of what it should be, so the place counts most."""
    found = {pair.tensor for pair in steps.pairs.values()}
    position = steps.reference.closure.position
    fresh = [option for option in options if option.counterpart.tensor not in found]
    earliest = sorted(fresh, key=lambda option: position[option.counterpart.tensor.node])
    return [*(o for o in fresh if o.is_in_place), *earliest[:_OPTIONS_EACH], *fresh[:1]]
