"""The sections of a report that `check` and `why` fill, for a call and for a whole script."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from stepper.analysis.report.core import CoreSection
from stepper.analysis.training.growth import growth_lines
from stepper.analysis.training.history import Trend
from stepper.text import abridged, counted


@dataclass
class CheckSection(CoreSection):
    """How a NaN or an Inf spreads from the node where it starts, and where others start."""

    #: The nodes that carry the bad value from the report's node to a result.
    path: list[str] = field(default_factory=list)
    #: The node at which the Inf becomes NaN.
    becomes_nan: dict[str, str] | None = None
    #: The deliberate infinities, such as attention masks, that the NaN was made from, and the
    #: source lines that make them.
    masks: list[str] = field(default_factory=list)
    mask_sources: list[str] = field(default_factory=list)
    #: A node that compares or selects by the bad value, and whose other outcome changes a result.
    decision: dict[str, str] | None = None
    #: If no result changes: a node that prints, logs or stores a value that does.
    handed_to: dict[str, str] | None = None
    #: Later nodes where a harmful NaN or Inf starts too, and how many more were not examined.
    other_origins: list[dict[str, str]] = field(default_factory=list)
    untried_origins: int | None = None
    #: Whether a loss scaler skips the step, and it overflows at lower scales too.
    at_any_scale: bool | None = None
    #: A result that stays finite, but that the bad value changes.
    changes: str | None = None
    #: A result that a deliberate Inf makes not finite.
    reaches: str | None = None
    #: How many NaNs and Infs start without affecting any result, and at which nodes.
    harmless: int | None = None
    harmless_nodes: list[str] = field(default_factory=list)

    def _check_notes(self) -> Iterator[str]:
        if self.becomes_nan:
            yield 'The Inf becomes NaN at "{node}" ({op}).'.format_map(self.becomes_nan)
        if self.masks:
            yield f"The infinities in its input come from {abridged(self.masks)}."
        yield from (f"  made at {source}" for source in self.mask_sources[:3])
        if self.decision:
            yield 'Node "{node}" ({op}) decides by it, and a result depends on that.'.format_map(
                self.decision
            )
        if self.handed_to:
            yield 'It changes what node "{node}" ({op}) prints, logs or stores.'.format_map(
                self.handed_to
            )
        if self.at_any_scale:
            yield "The loss scaler skips this step, but no scale would cure it."
        if self.later_failure:
            yield 'Later, node "{node}" ({op}) fails: {reason}'.format_map(self.later_failure)
        if self.changes:
            yield f"{self.changes} stays finite, but is different without it."
        if self.reaches:
            yield f"It reaches {self.reaches}, which ends up not finite."
        if self.other_origins:
            yield "These origins matter too:"
        for origin in self.other_origins:
            yield f"  {origin['node']} ({origin['op']})  {origin.get('source', '')}".rstrip()
        if self.untried_origins:
            yield f"{counted(self.untried_origins, 'later origin')} had no trial."
        if self.harmless:
            names = abridged(self.harmless_nodes)
            yield f"{counted(self.harmless, 'harmless origin')} of NaN or Inf: {names}."


@dataclass
class ScriptSection(CoreSection):
    """Which of a script's calls the report is about, and what the script's own run showed."""

    #: The number of the call.
    run: int | None = None
    #: The optimizer step that the call takes or that it follows, if that has another number.
    optimizer_step: int | None = None
    after_optimizer_step: int | None = None
    #: In training: the loss and each module's norms, from the first step to this call.
    history: Trend | None = None
    #: In a distributed job: this process's rank, and whether the bad value came from another rank.
    rank: int | None = None
    was_received: bool | None = None
    #: Whether the call only initializes variables, and so has no number.
    while_initializing: bool | None = None
    #: The process that made the call, if it was not the main one.
    process: str | None = None
    #: The worst kind of value in the results of the framework's own run and, if they are
    #: healthier, in those computed node by node.
    real_results: Literal["finite", "inf", "nan"] | None = None
    stepped: Literal["finite", "inf", "nan"] | None = None
    #: Whether the result named in `changes` differs between those two runs.
    real_results_differ: bool | None = None
    #: Whether the Inf is in a float16 tensor.
    in_float16: bool | None = None
    #: A sentence for each part of the script that stepper could not watch.
    unseen: list[str] = field(default_factory=list)

    def _script_notes(self, *, changes_a_result: bool) -> Iterator[str]:
        if self.stepped:
            yield "Node by node it has none, so no node can be named."
        elif self.real_results == "finite" and (self.real_results_differ or not changes_a_result):
            results = "other" if changes_a_result else "finite"
            whose = "The program's own" if self.run else "The whole model's"
            yield f"That is node by node. {whose} run gave {results} results."
            if self.in_float16:
                yield "A CPU may keep float32 between nodes. Half-precision hardware does not."
        if self.history and self.kind in ("nan", "inf"):
            yield from growth_lines(self.history)
        yield from (f"Also, {reason}" for reason in self.unseen[1:])
