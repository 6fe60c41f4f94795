"""What `check`, `why`, `diff` and `precision` found."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import groupby
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from stepper.analysis import noise_figures
from stepper.analysis.growth import growth_lines
from stepper.analysis.history import Trend
from stepper.analysis.noise_figures import Fault, LayerNoise, OutputNoise
from stepper.analysis.tolerance import Limits
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import FramePath, Node, Tensor
from stepper.text import abridged, counted, printable

Kind = Literal["nan", "inf", "error", "mismatch", "cannot_tell"]
# Of a folder's failures, so many are printed.
_MOST_LINES = 10


class Site(NamedTuple):
    """A node in one pass."""

    path: FramePath
    node: Node

    @property
    def outermost(self) -> Node:
        """The node of the outermost graph that holds this one, or else this one."""
        return self.path[0].node if self.path else self.node

    @property
    def frames(self) -> list[dict[str, Any]]:
        """The loops, branches and calls around the node, as a report lists them."""
        return [{"node": place.node.name, "iteration": place.iteration} for place in self.path]


class Against(NamedTuple):
    """What `diff` set a call beside: another call, or else its own whole run."""

    reference: Run | None
    limits: Limits


class Gap(TypedDict, total=False):
    """How a tensor differs from what it should be. The values are text, which keeps a NaN."""

    tensor: str
    #: How many elements differ, of how many and, for one array, where the worst is.
    elements: int
    of: int
    index: list[int]
    #: The worst elements or, if no elements correspond, each side's dtype and shape.
    expected: str
    actual: str


class Drift(TypedDict):
    """How far rounding has taken two programs' values of a tensor apart, as a share of its norm."""

    tensor: str
    share: float


class FailureGroup(TypedDict):
    """The feeds of a folder that fail at one node, the worst first."""

    node: str
    op: str
    files: list[str]


def gap_text(gap: Gap) -> str:
    """A gap in words that follow the tensor's name."""
    values = f"is {gap.get('actual')}, not {gap.get('expected')}"
    if "elements" not in gap or gap.get("index") == []:
        return values
    text = f"differs in {counted(gap['elements'], 'element')}"
    text += f" of {gap['of']:,}" if "of" in gap else ""
    return f"{text}; {gap['index']} {values}" if "index" in gap else text


class Kept(TypedDict):
    """A node that must stay float32, and why."""

    node: str
    op: str
    module: NotRequired[str]
    source: NotRequired[str]
    #: Where the user's line only calls a library: the library's line.
    library_source: NotRequired[str]
    reason: Literal["overflow", "underflow", "lost accuracy"]
    cause: str
    #: Nodes that hand float32 values to each other have the same number.
    group: int
    #: Without this one node: a feed that goes wrong, and its worst output or why it has none.
    feed: NotRequired[str]
    gap: NotRequired[Gap]
    failure: NotRequired[str]


@dataclass
class Report:
    """A verdict and its evidence. `str()` gives it in words, and `to_dict()` as `--json` does."""

    ok: bool
    summary: str
    kind: Kind | None = None
    node: str | None = None
    op: str | None = None
    tensor: str | None = None
    #: The loops, branches and calls around the node, from the outside in.
    frames: list[dict[str, Any]] = field(default_factory=list)
    module: str | None = None
    source: str | None = None
    #: For a gradient node, the node that it is the gradient of.
    forward: str | None = None
    cause: str | None = None
    #: The first bad element, and what each input held there.
    index: list[int] | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    #: A node that fails further on, and its `reason`.
    later_failure: dict[str, str] | None = None

    #: From `check`: the nodes from this one to the fetch that it spoils.
    path: list[str] = field(default_factory=list)
    #: The node at which the Inf becomes NaN, and the masks that a NaN was made from.
    becomes_nan: dict[str, str] | None = None
    masks: list[str] = field(default_factory=list)
    mask_sources: list[str] = field(default_factory=list)
    #: A node that decides by the bad value, where only its other outcome would change a result.
    decision: dict[str, str] | None = None
    #: The later origins that matter too, and how many more were not tried.
    other_origins: list[dict[str, str]] = field(default_factory=list)
    untried_origins: int | None = None
    #: Whether the step was skipped by a loss scaler, and lower scales were tried in vain.
    at_any_scale: bool | None = None
    #: A result that stays finite but is changed, and one that a deliberate Inf reaches.
    changes: str | None = None
    reaches: str | None = None
    #: How many origins do no harm, and their nodes.
    harmless: int | None = None
    harmless_nodes: list[str] = field(default_factory=list)

    #: From `diff`: the reference's counterpart, a weight that differs, and the pairing's counts.
    reference: dict[str, str] | None = None
    weight: str | None = None
    paired: int | None = None
    unpaired: int | None = None
    #: Where no single node can be named: each side's nodes between the last tensors that pair.
    stretch: list[str] = field(default_factory=list)
    reference_stretch: list[str] = field(default_factory=list)
    #: The node's error on the reference's own inputs, and an output's in the end.
    local_gap: Gap | None = None
    output_gap: Gap | None = None
    #: With one model: a stepped output against the whole run's, and whether it draws numbers.
    whole_run_gap: Gap | None = None
    draws_random: bool | None = None
    #: Whether nodes after the stretch differ too, and why a cut of the model could not be run.
    differs_later: bool | None = None
    cut_refused: str | None = None
    extra_outputs: list[str] = field(default_factory=list)
    #: The outputs that prove nothing, and the inputs that the two sides have other values for.
    blank_outputs: list[str] = field(default_factory=list)
    differing_inputs: list[str] = field(default_factory=list)
    #: For two recordings: the variables that began with other values, each setting of the optimizer
    #: that differs, and the results that have no counterpart.
    differing_weights: list[str] = field(default_factory=list)
    differing_settings: dict[str, str] = field(default_factory=dict)
    uncompared: list[str] = field(default_factory=list)

    #: From `diff` of two programs: how many calls agree, and how many of each had no counterpart.
    agreeing_calls: int | None = None
    unpaired_calls: dict[str, int] = field(default_factory=dict)
    #: The first call that agrees only up to rounding, and the variable that has drifted furthest.
    rounds_since: int | None = None
    drift: Drift | None = None
    #: The reference's call, if it has another number, and whether they part only after the last.
    reference_run: int | None = None
    after_last_call: bool | None = None

    #: From `precision`: the narrow dtype, and the nodes that must stay float32.
    to: str | None = None
    keep: list[str] | None = None
    kept: list[Kept] = field(default_factory=list)
    #: The error as a share of the tolerance, and the share aimed for if that was not 1.
    tolerance_used: float | None = None
    goal: float | None = None
    #: The other nodes that are left in float32: they have no narrow form, or no feed ran them.
    unsupported: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    #: The names in `keep` that the file does not have, and the constants too large for the dtype.
    unnamed: list[str] = field(default_factory=list)
    clamped: list[str] = field(default_factory=list)
    already_narrow: int | None = None
    #: The mixed model's file, and whether it was checked in its framework's own run too.
    written: str | None = None
    ran_whole: bool | None = None

    #: From `diff`, if a model is quantised: which is, the worst output's figures, and each one's.
    quantised: Literal["candidate", "reference", "both"] | None = None
    snr_db: float | None = None
    min_snr: float | None = None
    cosine: float | None = None
    top1: float | None = None
    outputs: list[OutputNoise] = field(default_factory=list)
    #: The layers, the costliest first, and those that are further off than rounding explains.
    ranking: list[LayerNoise] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    #: What the outputs reach if the nodes in `keep` are left unquantised.
    kept_snr_db: float | None = None

    #: The number of the script's call.
    run: int | None = None
    #: Where it has another number, the optimizer's step that the call is, or that it comes after.
    optimizer_step: int | None = None
    after_optimizer_step: int | None = None
    #: In a training program: the loss and each module's norms, from the start to this call.
    history: Trend | None = None
    #: In a distributed program: this process's rank, and whether the fault came from another's.
    rank: int | None = None
    was_received: bool | None = None
    #: Whether the call came before the first and only initialized, and its process if not the main.
    while_initializing: bool | None = None
    process: str | None = None
    #: The worst in the results of the program's own run and, if it was better, of stepping.
    real_results: Literal["finite", "inf", "nan"] | None = None
    stepped: Literal["finite", "inf", "nan"] | None = None
    #: Whether a result that stays finite is another in that run than in stepping.
    real_results_differ: bool | None = None
    #: Whether the Inf is a float16 one, and all that was not seen of a script.
    in_float16: bool | None = None
    unseen: list[str] = field(default_factory=list)
    made_up: list[str] = field(default_factory=list)
    #: For a folder of feeds: how many were checked, and why each that failed or was not read did.
    checked: int | None = None
    failures: dict[str, str] = field(default_factory=dict)
    read_errors: dict[str, str] = field(default_factory=dict)
    #: The failures by node, and the file that the rest of the report is about.
    groups: list[FailureGroup] = field(default_factory=list)
    worst: str | None = None
    #: What ended the work early, and how many files it had not come to.
    stopped_by: str | None = None
    not_reached: int | None = None

    #: For a saved call whose verdict is another here, the summary that it was saved with.
    when_saved: str | None = None

    #: The live objects behind `node` and `cause`, for the prompt. They stay in this process.
    site: Site | None = field(default=None, repr=False, compare=False)
    error: OpError | None = field(default=None, repr=False, compare=False)
    #: From `diff` at a command line or a prompt: the other side, to be saved with this one.
    against: Against | None = field(default=None, repr=False, compare=False)

    @classmethod
    def at(cls, site: Site, kind: Kind, summary: str, tensor: Tensor | None = None) -> Report:
        """A finding at a node."""
        node, forward = site.node, site.node.forward
        tensor = next(iter(node.outputs), None) if tensor is None else tensor
        source = (forward and forward.source) or node.source
        return cls(
            ok=False,
            summary=summary,
            kind=kind,
            node=node.name,
            op=node.op,
            tensor=None if tensor is None else tensor.name,
            frames=site.frames,
            module=node.module or None,
            source=str(source) if source else None,
            forward=forward.name if forward else None,
            site=site,
        )

    @classmethod
    def parting(
        cls, node: Node, counterpart: Node, cause: str, tensor: Tensor | None = None
    ) -> Report:
        """The finding that a candidate's node is unlike the reference's."""
        summary = f"The models part at node {called(node)}."
        report = cls.at(Site((), node), "mismatch", summary, tensor)
        report.reference, report.cause = about(counterpart), cause or None
        return report

    @classmethod
    def cannot_tell(cls, reason: str) -> Report:
        """Neither a finding nor clean. The reason says what was not seen, and what to do."""
        return cls(False, f"Cannot tell: {reason}", "cannot_tell")

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """The report that gave this `to_dict()`."""
        return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})

    def to_dict(self) -> dict[str, Any]:
        """The fields that say something, as plain JSON values."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        always = () if self.ok else ("kind", "node", "op", "tensor", "frames")
        data = {k: v for k, v in values.items() if k in always or v not in (None, [], {})}
        if self.index is not None:
            data["index"] = self.index
        if self.keep is not None:
            data["keep"] = self.keep
        if self.checked is not None:
            data |= {"failed": [*self.failures], "unread": [*self.read_errors]}
        return data | ({"notes": notes} if (notes := self.notes) else {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Report.from_dict, (self.to_dict(),)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def status(self) -> int:
        """The exit status: 0 for clean, 1 for a finding, 2 for "cannot tell"."""
        return 2 if self.kind == "cannot_tell" else int(not self.ok)

    @property
    def notes(self) -> list[str]:
        """The last lines of the account, made from the fields."""
        return [
            *self._check_notes(),
            *self._script_notes(),
            *self._diff_notes(),
            *self._program_notes(),
            *self._precision_notes(),
            *self._quantisation_notes(),
            *self._folder_notes(),
            *([f"When it was saved: {self.when_saved}"] if self.when_saved else []),
        ]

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

    def _script_notes(self) -> Iterator[str]:
        if self.stepped:
            yield "Node by node it has none, so no node can be named."
        elif self.real_results == "finite" and (self.real_results_differ or not self.changes):
            results = "other" if self.changes else "finite"
            whose = "The program's own" if self.run else "The whole model's"
            yield f"That is node by node. {whose} run gave {results} results."
            if self.in_float16:
                yield "A CPU may keep float32 between nodes. Half-precision hardware does not."
        if self.history and self.kind in ("nan", "inf"):
            yield from growth_lines(self.history)
        yield from (f"Also, {reason}" for reason in self.unseen[1:])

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
        if self.draws_random:
            yield "The model draws random numbers, which may be all that differs."
        if gap := self.whole_run_gap:
            yield f"Stepped, the output {gap['tensor']} {gap_text(gap)} as in the whole run."
        if self.whole_run_gap and len(self.stretch) > 1:
            yield "The fewest nodes that show it:"
            yield from (f"  {name}" for name in abridged(self.stretch, "\n").splitlines())
        if self.differs_later:
            yield "Later nodes differ too, on their stepped inputs."
        if self.cut_refused:
            yield f"The search could not go further. {self.cut_refused}"
        if self.extra_outputs:
            yield f"The reference has nothing to set beside {', '.join(self.extra_outputs)}."
        if self.paired is not None:
            unpaired = f"; {self.unpaired:,} could not be paired" if self.unpaired else ""
            yield f"Paired {counted(self.paired, 'tensor')} of the candidate{unpaired}."

    def _program_notes(self) -> Iterator[str]:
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

    def _precision_notes(self) -> Iterator[str]:
        if self.tolerance_used is not None:
            yield f"The outputs then use {self.tolerance_used:.0%} of the tolerance."
        if self.goal:
            yield f"The search aimed for {self.goal:.0%}, since the written model was further off."
        others = {f"with no {self.to} form": self.unsupported, "that no feed ran": self.not_run}
        for which, names in others.items():
            if names:
                yield f"Leave in float32 too the nodes {which}: {abridged(names)}."
        if self.clamped:
            yield f"Constants too large for {self.to} are clamped: {abridged(self.clamped)}."
        if self.unnamed:
            yield f"A block list cannot name these, as the file does not: {abridged(self.unnamed)}."
        if self.already_narrow:
            yield f"Left as they are: {counted(self.already_narrow, 'node')} of 16 bits."
        if self.written:
            how = "node by node, and in a whole run" if self.ran_whole else "node by node"
            yield f"Wrote {self.written}, whose outputs agree {how}."
        if self.to and self.made_up:
            yield "Made-up inputs prove little: real ones may overflow elsewhere. Give --feeds."

    def _kept_lines(self) -> Iterator[str]:
        width = max((len(row["reason"]) for row in self.kept), default=0)
        keys = ("module", "source", "library_source")
        for place, rows in groupby(self.kept, lambda row: [row.get(key) for key in keys]):
            yield from (f"  {line}" for line in place if line)
            for row in rows:
                text = "{reason:<{0}}  {node} ({op}): {cause}".format(width, **row)
                yield "  " * (1 + any(place)) + text

    def _quantisation_notes(self) -> Iterator[str]:
        if self.quantised == "reference":
            yield "The reference is the quantised model, so the two have changed places here."
        yield from noise_figures.fault_lines(self.faults, self.node)
        yield from noise_figures.output_lines(self.outputs)
        if self.ranking:
            yield from noise_figures.ranking_lines(self.ranking)
        if self.keep and self.kept_snr_db is not None:
            yield from noise_figures.keep_lines(self.keep, self.kept_snr_db)
        if self.quantised == "both":
            yield "Both models are quantised. To rank the layers, compare with the float model."
        if self.quantised and self.made_up:
            yield "Rounding may cost far more or less on real inputs."
        if self.min_snr is not None and not self.quantised:
            yield "Neither model is quantised, so the least signal-to-noise ratio was not used."

    def _folder_notes(self) -> Iterator[str]:
        if self.failures:
            share = f"{len(self.failures):,} of {counted(self.checked or 0, 'file')} fail:"
            yield f"That is {self.worst}. {share}" if self.worst else f"In float32, {share}"
        failures = [f"  {name}: {text}" for name, text in self.failures.items()]
        groups = [
            f"  {len(g['files']):,} at "
            + (f'"{g["node"]}" ({g["op"]})' if g["node"] else "no one node")
            + f": {', '.join(g['files'][:3])}{', ...' * (len(g['files']) > 3)}"
            for g in self.groups
        ]
        unread = [f"Could not check {name}: {text}" for name, text in self.read_errors.items()]
        for lines in (groups or failures, unread):
            yield from lines[:_MOST_LINES]
            if len(lines) > _MOST_LINES:
                yield f"  and {len(lines) - _MOST_LINES:,} more, which --json lists."
        if self.stopped_by:
            left = counted(self.not_reached or 0, "file")
            yield f"Stopped by {self.stopped_by}, with {left} to go."

    def _run_text(self) -> str:
        steps = {
            "optimizer step": self.optimizer_step,
            "after optimizer step": self.after_optimizer_step,
            "the reference's call": self.reference_run,
        }
        parts = (
            f"{words} {number}"
            for words, number in (steps | {"rank": self.rank}).items()
            if number is not None
        )
        return ", ".join([f"#{self.run}", *parts])

    def __str__(self) -> str:
        reference = self.reference or {}
        rows = [
            ("run", self.run and self._run_text()),
            ("run", self.while_initializing and "one that initializes, before #1"),
            ("run", self.after_last_call and "after the last call"),
            ("process", self.process),
            *(("in", f"{frame['node']}, pass {frame['iteration']}") for frame in self.frames),
            ("gradient of", self.forward),
            ("module", self.module),
            ("source", self.source),
            ("cause", self.cause),
            ("first at", self.index and f"{self.tensor}{self.index}"),
            *(("input", f"{name}: {value}") for name, value in self.inputs.items()),
            ("reference", reference and f"{reference['node']} ({reference['op']})"),
            ("  module", reference.get("module")),
            ("  source", reference.get("source")),
            ("path", len(self.path) > 1 and abridged(self.path, " -> ")),
        ]
        width = max((len(label) for label, text in rows if text), default=0)
        lines = [f"  {label:<{width}}  {text}" for label, text in rows if text]
        lines += self._kept_lines()
        made_up = [f"This rests on made-up inputs: {', '.join(self.made_up)}."] * bool(self.made_up)
        return printable("\n".join([self.summary, *lines, *self.notes, *made_up]))


def called(node: Node) -> str:
    """A node as a sentence names it, such as `"log_p" (Log)`."""
    return f'"{node.name}" ({node.op})'


def report_error(error: OpError) -> Report:
    """The finding that a node fails, with its kernel's own reason."""
    report = Report.at(Site(error.path, error.op), "error", f"Node {called(error.op)} fails.")
    report.cause, report.inputs, report.error = error.reason, dict(error.inputs), error
    return report


def about(node: Node) -> dict[str, str]:
    """A node's name, op, module and source line, as a report's fields hold them."""
    facts = {
        "node": node.name,
        "op": node.op,
        "module": node.module,
        "source": str((node.forward and node.forward.source) or node.source or ""),
    }
    return {key: text for key, text in facts.items() if text}


def about_failure(error: OpError) -> dict[str, str]:
    """A failure as `later_failure` holds it."""
    return about(error.op) | {"reason": error.reason}
