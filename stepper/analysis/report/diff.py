"""The sections of a report that `diff` fills, for two calls and for two programs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypedDict

from stepper.analysis.report.core import CoreSection
from stepper.text import abridged, counted


class Gap(TypedDict, total=False):
    """How a tensor differs from its expected value. Values are text, since JSON has no NaN."""

    tensor: str
    #: How many elements differ, out of how many, and the index of the one that differs most.
    elements: int
    of: int
    index: list[int]
    #: That element on each side or, if the elements do not correspond, each side's dtype and shape.
    expected: str
    actual: str


def gap_text(gap: Gap) -> str:
    """The end of a sentence that begins with the tensor's name, such as "is 3, not 2"."""
    values = f"is {gap.get('actual')}, not {gap.get('expected')}"
    if "elements" not in gap or gap.get("index") == []:
        return values
    text = f"differs in {counted(gap['elements'], 'element')}"
    text += f" of {gap['of']:,}" if "of" in gap else ""
    return f"{text}; {gap['index']} {values}" if "index" in gap else text


@dataclass
class DiffSection(CoreSection):
    """How the candidate differs from the reference, and what could not be compared."""

    #: The reference's node that corresponds to the report's node.
    reference: dict[str, str] | None = None
    #: A weight that has different values in the two models.
    weight: str | None = None
    #: How many of the candidate's tensors were matched with one of the reference's, and were not.
    paired: int | None = None
    unpaired: int | None = None
    #: If no single node can be named: each side's nodes between the nearest matched tensors.
    stretch: list[str] = field(default_factory=list)
    reference_stretch: list[str] = field(default_factory=list)
    #: The node's error when it is given the reference's inputs, and the error of a model's output.
    local_gap: Gap | None = None
    output_gap: Gap | None = None
    #: With one model: an output computed node by node, against the framework's own run.
    whole_run_gap: Gap | None = None
    #: Whether the two sides draw random numbers that could not be made the same.
    draws_random: bool | None = None
    #: With one model: whether nodes after `stretch` differ too, and the runtime's error if it
    #: would not run a part of the model, which ends the search.
    differs_later: bool | None = None
    cut_refused: str | None = None
    #: The candidate's outputs that the reference does not have.
    extra_outputs: list[str] = field(default_factory=list)
    #: The inputs that the reference uses and the candidate does not have.
    missing_inputs: list[str] = field(default_factory=list)
    #: Models that agree are compared again at another size of their dynamic axes. These are the
    #: inputs' shapes then, and whether the reference failed at every other size.
    second_size: dict[str, list[int]] = field(default_factory=dict)
    only_one_size: bool | None = None
    #: In words, the axes that are dynamic in one model only, and so were not varied.
    fixed_axes: list[str] = field(default_factory=list)
    #: The outputs whose agreement proves nothing, such as those that are empty or all NaN.
    blank_outputs: list[str] = field(default_factory=list)
    #: The inputs for which the two sides were given different values.
    differing_inputs: list[str] = field(default_factory=list)
    #: For two recorded calls: the variables that began with different values, and the optimizer's
    #: settings that differ.
    differing_weights: list[str] = field(default_factory=list)
    differing_settings: dict[str, str] = field(default_factory=dict)
    #: The results that only one side has.
    uncompared: list[str] = field(default_factory=list)
    #: The returned objects whose class stepper cannot look into for tensors.
    opaque: list[str] = field(default_factory=list)

    def _diff_notes(self) -> Iterator[str]:
        if self.differing_inputs:
            yield f"The sides were given different values for {abridged(self.differing_inputs)}."
        if self.differing_weights:
            yield f"The sides began with different values of {abridged(self.differing_weights)}."
        if self.uncompared:
            yield f"Only one side has {abridged(self.uncompared)}, so that was not compared."
        if gap := self.local_gap:
            yield f"On the reference's own inputs, {gap['tensor']} {gap_text(gap)}."
        if gap := self.output_gap:
            yield f"In the end, {gap['tensor']} {gap_text(gap)}."
        if gap := self.whole_run_gap:
            yield f"Stepped, the output {gap['tensor']} {gap_text(gap)} as in the whole run."
        is_refusal = self.kind in ("error", "cannot_tell") and not self.reference
        if (self.whole_run_gap or is_refusal) and len(self.stretch) > 1:
            yield "The fewest nodes that show it:"
            yield from (f"  {name}" for name in abridged(self.stretch, "\n").splitlines())
        if self.differs_later:
            yield "Later nodes differ too, on their stepped inputs."
        if self.cut_refused:
            yield f"The search could not go further. {self.cut_refused}"
        if self.extra_outputs:
            yield f"The reference has nothing to set beside {', '.join(self.extra_outputs)}."
        if self.missing_inputs:
            names = abridged(self.missing_inputs)
            yield f"The candidate has no input {names}, which the reference uses."
        if self.second_size:
            shapes = abridged(
                [f"{name} {tuple(shape)}" for name, shape in self.second_size.items()]
            )
            verdict = (
                "They agree at a second size too"
                if self.ok
                else "They differ only at a second size"
            )
            yield f"{verdict}: {shapes}."
        if self.only_one_size:
            yield "Only one size was tried: the reference failed on others. Give one with --feeds."
        if self.fixed_axes:
            yield f"A dynamic axis was tried at one size only: {abridged(self.fixed_axes)}."
        if self.paired is not None:
            unpaired = f"; {self.unpaired:,} could not be paired" if self.unpaired else ""
            yield f"Paired {counted(self.paired, 'tensor')} of the candidate{unpaired}."


class Drift(TypedDict):
    """The rounding error that has built up between two programs, as a share of a tensor's norm."""

    tensor: str
    share: float


@dataclass
class TwoProgramsSection(CoreSection):
    """How far two programs agreed, when `diff` compares them call by call."""

    agreeing_calls: int | None = None
    #: For each program, how many of its calls the other does not make.
    unpaired_calls: dict[str, int] = field(default_factory=dict)
    #: The first call that agrees only up to rounding, and the variable that has drifted furthest.
    rounds_since: int | None = None
    drift: Drift | None = None
    #: The number of the reference's call, if it is not the same as the candidate's.
    reference_run: int | None = None
    #: Whether the programs differ only in what they compute after their last call.
    after_last_call: bool | None = None

    def _two_programs_notes(self) -> Iterator[str]:
        if self.agreeing_calls and not self.ok:
            yield f"Until then the two sides agree, on {counted(self.agreeing_calls, 'call')}."
        if self.rounds_since:
            yield f"From call #{self.rounds_since} on they round differently, which is no fault."
        if drift := self.drift:
            yield (
                f"That adds up: {drift['tensor']} differs by {drift['share']:.2g} of its norm. "
                "So each call was judged on the reference's own values."
            )
        for program, count in self.unpaired_calls.items():
            yield f"Not compared: {counted(count, 'inference call')} that only {program} makes."
