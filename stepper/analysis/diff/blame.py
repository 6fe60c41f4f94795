"""Which node of a candidate is wrong, given that its outputs are.

Past a fault nothing pairs. Each early unpaired tensor is a suspect, and the test is injection: it
is at fault if the reference's value in its place makes later tensors pair again.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.alignment import data_inputs
from stepper.analysis.diff.pairing import Pairing, layouts, numbers, value_of
from stepper.analysis.report import Site
from stepper.closure import reach
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.dtypes import Array, widened

_MOST_TRIALS = 64
_COUNTERPARTS_WEIGHED = 8
_COUNTERPARTS_TRIED = 3


class Suspect(NamedTuple):
    ours: Tensor
    theirs: Tensor
    #: The reference's value, in the candidate's layout where it has one.
    expected: Value


def behind(starts: Iterable[Tensor], within: Container[Tensor]) -> set[Tensor]:
    """The starts and what leads to them, as far as that stays within a set."""
    return reach(
        [tensor for tensor in starts if tensor in within],
        lambda tensor: [earlier for earlier in tensor.node.inputs if earlier in within],
    )


def distance(expected: Array, actual: Array) -> float:
    """From 0 for equal arrays to 1 for unrelated ones, and not swayed by a few huge elements."""
    step = expected.size // 4096 | 1
    a, b = (widened(array.flat[::step]).astype(np.complex128) for array in (expected, actual))
    with np.errstate(all="ignore"):
        relative = np.where(a == b, 0, np.abs(a - b) / (np.abs(a) + np.abs(b)))
    return float(np.nan_to_num(relative, nan=1.0).mean()) if a.size else 0.0


def closest_layout(expected: Array, actual: Array) -> Array:
    options = layouts(expected, actual.shape)
    return min(options, key=lambda option: distance(option, actual), default=expected)


class FaultSearch:
    def __init__(
        self, pairing: Pairing, outputs: Mapping[Tensor, Tensor], watch: Stop | None
    ) -> None:
        """`outputs` has the reference's output for each of the candidate's that differs."""
        self.pairing = pairing
        self._reference = reference = pairing.reference
        self._outputs = outputs
        self._watch = watch
        #: The reference's tensors that the candidate does not have.
        self.missing = {t for t, known in reference.known.items() if known not in pairing.found}
        # What went into a float that both have is only a step that the other model lacks.
        ours = (t for t in pairing.pairs.keys() - pairing.repeats if pairing.precision[t].rtol)
        theirs = (t for t in reference.known.keys() - self.missing if reference.precision[t].rtol)
        self.accounted_for = behind([e for t in ours for e in t.node.inputs], pairing.unpaired)
        self.accounted_for |= behind([e for t in theirs for e in t.node.inputs], self.missing)
        lost = behind(outputs.values(), self.missing) - self.accounted_for
        self._lost_by_size: dict[int, list[Tensor]] = {}
        for tensor, known in reference.known.items():
            if tensor in lost:
                self._lost_by_size.setdefault(math.prod(known.shape), []).append(tensor)
        self._lost_by_name = {tensor.name: tensor for tensor in lost}

    def in_order(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        position = self.pairing.run.closure.position
        return sorted(tensors, key=lambda tensor: (position[tensor.node], tensor.slot))

    def first_wrong(self) -> Suspect | None:
        """The first tensor that is wrong on the reference's own inputs."""
        pairing, error = self.pairing, self.pairing.error
        doubtful = pairing.unpaired | pairing.repeats | pairing.rearranged
        if error is not None and error.op is not None:
            lost = behind(Site(error.path, error.op).outermost.inputs, doubtful)
        else:
            lost = behind(self._outputs, doubtful | self._outputs.keys())
        suspects = (each for ours in self.in_order(lost) for each in self._counterparts(ours))
        for suspect in islice(suspects, _MOST_TRIALS):
            if self._is_plainly_wrong(suspect) or self._mends(suspect):
                return suspect
        if error is not None:
            return None
        ours = self.in_order(self._outputs)[0]
        return self._ranked(ours, [self._outputs[ours]])[0]

    def _is_plainly_wrong(self, suspect: Suspect) -> bool:
        ours, theirs, _ = suspect
        in_place = self.pairing.mismatched.get(ours) is theirs and ours not in self.accounted_for
        return in_place or self._outputs.get(ours) is theirs

    def twins(self, tensors: Iterable[Tensor]) -> Iterator[Suspect]:
        """Those with the op and the inputs of one of the reference's tensors, but not its value."""
        found = (self._ranked(ours, self._twins_of(ours))[:1] for ours in self.in_order(tensors))
        return islice((suspect for best in found for suspect in best), _MOST_TRIALS)

    def _counterparts(self, ours: Tensor) -> list[Suspect]:
        pairing = self.pairing
        if ours in self._outputs:
            return self._ranked(ours, [self._outputs[ours]])
        twins = self._ranked(ours, self._twins_of(ours))
        if ours in pairing.mismatched:
            return twins
        if ours in pairing.pairs and ours.node.word == "transpose":
            return self._other_layouts(ours, twins)
        is_settled = any(twin.theirs in self.missing for twin in twins)
        is_accounted_for = ours in self.accounted_for or (
            ours in pairing.pairs and ours not in pairing.repeats
        )
        if is_settled or is_accounted_for or ours.node.role is Role.PLACEHOLDER:
            return twins
        others = [self._lost_by_name[ours.name]] if ours.name in self._lost_by_name else []
        others += filter(self.missing.__contains__, self._made_from_the_same(ours))
        array = numbers(value_of(pairing.run, ours))
        if array is None or ours in pairing.repeats:
            return self._ranked(ours, others)
        others = [t for t in others if math.prod(self._reference.known[t].shape) == array.size]
        others += self._lost_by_size.get(array.size, [])[:_COUNTERPARTS_WEIGHED]
        # The node may be one too many, in which case its own input is the right value.
        inputs = (pairing.pairs[t] for t in ours.node.inputs if t in pairing.pairs)
        own = [known.tensors[0] for known in inputs if known.shape == array.shape]
        return twins + self._ranked(ours, others) + self._ranked(ours, own)

    def _other_layouts(self, ours: Tensor, twins: list[Suspect]) -> list[Suspect]:
        """A wrong transposition still has all the right elements, and so it pairs."""
        array = np.asarray(value_of(self.pairing.run, ours))
        theirs = twins[0].theirs if twins else self.pairing.pairs[ours].tensors[0]
        expected = np.asarray(value_of(self._reference.run, theirs))
        options = [expected] * bool(twins) + [*layouts(expected, array.shape)][1:6]
        different = (o for o in options if o.shape != array.shape or distance(o, array) > 1e-3)
        return [Suspect(ours, theirs, option) for option in different]

    def _made_from_the_same(self, ours: Tensor) -> list[Tensor]:
        known = (self.pairing.pairs[t] for t in ours.node.inputs if t in self.pairing.pairs)
        nodes = dict.fromkeys(node for each in known for t in each.tensors for node in t.consumers)
        made = (t for node in nodes for t in node.outputs[ours.slot : ours.slot + 1])
        # A node that changes nothing, such as adding a zero bias, has no value of its own to miss.
        return [t for t in made if t in self.missing or self._repeats_its_input(t)]

    def _repeats_its_input(self, theirs: Tensor) -> bool:
        known = self._reference.known
        return theirs in known and known[theirs] in map(known.get, theirs.node.inputs)

    def _twins_of(self, ours: Tensor) -> list[Tensor]:
        if ours in self.pairing.mismatched:
            is_first = self.pairing.unpaired.isdisjoint(ours.node.inputs)
            return [self.pairing.mismatched[ours]] * is_first
        return [other for other in self._made_from_the_same(ours) if self.is_twin(ours, other)]

    def is_twin(self, ours: Tensor, theirs: Tensor) -> bool:
        mine, others = data_inputs(ours.node), data_inputs(theirs.node)
        return (
            ours.node.word == theirs.node.word
            and len(mine) == len(others)
            and self.pairing.unpaired.isdisjoint(mine)
            and self.missing.isdisjoint(others)
        )

    def _ranked(self, ours: Tensor, others: Iterable[Tensor]) -> list[Suspect]:
        """The likeliest few counterparts: a namesake, and then the nearest in value."""
        ranked = []
        for theirs in islice(dict.fromkeys(others), 2 * _COUNTERPARTS_WEIGHED):
            expected, gap = value_of(self._reference.run, theirs), math.inf
            array, other = numbers(value_of(self.pairing.run, ours)), numbers(expected)
            if array is not None and other is not None:
                # Between twins, or outputs, another layout is the fault itself.
                exact = self.is_twin(ours, theirs) and ours.node.op == theirs.node.op
                if not (exact or ours in self._outputs or ours in self.pairing.mismatched):
                    expected = other = closest_layout(other, array)
                gap = distance(other, array) if other.shape == array.shape else gap
            ranked.append((theirs.name != ours.name, gap, Suspect(ours, theirs, expected)))
        ranked.sort(key=lambda entry: entry[:2])
        return [suspect for *_, suspect in ranked[:_COUNTERPARTS_TRIED]]

    def forcing(self, suspect: Suspect) -> dict[Tensor, Value]:
        """The reference's value, ready to take the suspect's place."""
        run, ours = self.pairing.run, suspect.ours
        array, like = numbers(suspect.expected), numbers(value_of(run, ours))
        if array is None or like is None:
            return {}
        # Any shape will do, since the candidate's may be the fault.
        free = Tensor(ours.name, ours.node, dtype=like.dtype)
        with np.errstate(all="ignore"):
            return {
                ours: run.backend.from_numpy(array.astype(like.dtype), free, run.root.value(ours))
            }

    def mended(self, suspect: Suspect) -> Pairing:
        old = self.pairing
        return Pairing(old.reference, old.candidate, old.limits, self.forcing(suspect))

    def _mends(self, suspect: Suspect) -> bool:
        later = reach([suspect.theirs], lambda t: [o for n in t.consumers for o in n.outputs])
        proofs = {self._reference.known[tensor] for tensor in later & self.missing}
        again, injected, proved = self.mended(suspect), numbers(suspect.expected), False

        def stop(frame: Frame, node: Node) -> bool:
            nonlocal proved
            for tensor in node.outputs:
                is_back = tensor in self.pairing.mismatched and tensor in again.pairs
                if (is_back or again.pairs.get(tensor) in proofs) and tensor is not suspect.ours:
                    # The injected value in another layout proves nothing, unless it is the output.
                    array = numbers(value_of(again.run, tensor))
                    proved |= tensor in self._outputs or not _same_elements(injected, array)
            return proved

        again.advance(in_turn(self._watch, stop))
        return proved


def _same_elements(first: Array | None, second: Array | None) -> bool:
    if first is None or second is None:
        return False
    return any(distance(layout, second) == 0 for layout in layouts(first, second.shape))
