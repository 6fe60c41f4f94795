"""What a report holds. All of it but the live objects survives JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from stepper.analysis.history import Trend
from stepper.analysis.report.quantisation import LayerFault, LayerNoise, OutputNoise
from stepper.analysis.tolerance import Limits
from stepper.engine.run import Run
from stepper.errors import OpError
from stepper.graph import FramePath, Node, Value

Kind = Literal["nan", "inf", "error", "mismatch", "cannot_tell"]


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


class Compared(NamedTuple):
    """The two values, in numpy's form, that a gap was measured between."""

    gap: Gap
    expected: Value
    actual: Value


class Drift(TypedDict):
    """How far rounding has taken two programs' values of a tensor apart, as a share of its norm."""

    tensor: str
    share: float


class FailureGroup(TypedDict):
    """The feeds of a folder that fail at one node, the worst first."""

    node: str
    op: str
    files: list[str]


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
class Fields:
    """A verdict and its evidence."""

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
    #: A node that prints, logs or stores what it changes, if it changes no other result.
    handed_to: dict[str, str] | None = None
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
    #: With one model: a stepped output against the whole run's.
    whole_run_gap: Gap | None = None
    #: Whether the two sides draw random numbers that could not be shared.
    draws_random: bool | None = None
    #: Whether nodes after the stretch differ too, and why a cut of the model could not be run.
    differs_later: bool | None = None
    cut_refused: str | None = None
    extra_outputs: list[str] = field(default_factory=list)
    #: The inputs that the reference uses and the candidate does not have.
    missing_inputs: list[str] = field(default_factory=list)
    #: The inputs' shapes at a second size of their dynamic axes, or whether none could be tried.
    second_size: dict[str, list[int]] = field(default_factory=dict)
    only_one_size: bool | None = None
    #: The outputs that prove nothing, and the inputs that the two sides have other values for.
    blank_outputs: list[str] = field(default_factory=list)
    differing_inputs: list[str] = field(default_factory=list)
    #: For two recordings: the variables that began with other values, each setting of the optimizer
    #: that differs, and the results that have no counterpart.
    differing_weights: list[str] = field(default_factory=list)
    differing_settings: dict[str, str] = field(default_factory=dict)
    uncompared: list[str] = field(default_factory=list)
    #: The objects that either returned, and that are of a class that stepper cannot look into.
    opaque: list[str] = field(default_factory=list)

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
    faults: list[LayerFault] = field(default_factory=list)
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
    #: What else the folder holds, which was not read.
    passed_over: list[str] = field(default_factory=list)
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
    #: From `diff`: the values behind the gap that is nearest to the fault, for a page to draw.
    compared: Compared | None = field(default=None, repr=False, compare=False)
