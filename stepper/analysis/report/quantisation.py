"""The section of a report that `diff` fills when a model is quantised."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NotRequired, TypedDict

from stepper.analysis.report.core import CoreSection
from stepper.text import abridged, counted, one_line

#: The signal-to-noise ratio of an exact value, since JSON has no infinity. Negated, it is -inf.
EXACT_DB = 200.0
_WIDTH = 80
_ROWS_SHOWN, _FAULTS_SHOWN, _NAMES_SHOWN = 10, 3, 20


class OutputNoise(TypedDict):
    """How close one output of a quantised model is to the float model's."""

    tensor: str
    #: The lowest of its signal-to-noise ratios: `whole_db`, or one for the parts named below.
    snr_db: float
    whole_db: NotRequired[float]
    cosine: NotRequired[float]
    #: The share of rows with the same best class or, for labels, the share that are the same.
    top1: NotRequired[float]
    #: The channels that `snr_db` was measured on, if they are noisier than the whole tensor.
    axis: NotRequired[int]
    channels: NotRequired[list[int]]
    #: Or it was measured on each row less its mean, or on each row's best class as a label.
    measured_on: NotRequired[Literal["centred rows", "choices"]]


class LayerNoise(TypedDict):
    """The noise that quantising one layer adds."""

    node: str
    #: The float model's node.
    reference: str
    #: That node's module, if the model says.
    module: NotRequired[str]
    #: The outputs' signal-to-noise ratio if nothing else were quantised.
    output_db: float
    #: The ratio of the layer's own result: given float inputs, and inside the quantised model.
    local_db: float
    total_db: float
    #: The shares of its noise that come from weights, from activations, and from clipping.
    weight_share: float
    activation_share: float
    clipped_share: float


class LayerFault(TypedDict):
    """A quantised node whose error is too large for rounding. The ratios are `LayerNoise`'s."""

    node: str
    local_db: float
    output_db: float
    cause: NotRequired[str]


@dataclass
class QuantisationSection(CoreSection):
    """How much noise quantisation adds to the outputs, and which layers it comes from."""

    #: Which side of `diff` is quantised.
    quantised: Literal["candidate", "reference", "both"] | None = None
    #: The worst output's signal-to-noise ratio, and the least that counts as agreement.
    snr_db: float | None = None
    min_snr: float | None = None
    #: The worst output's cosine similarity, and the share of its rows with the same best class.
    cosine: float | None = None
    top1: float | None = None
    outputs: list[OutputNoise] = field(default_factory=list)
    #: The layers, from the one that adds the most noise to the outputs.
    ranking: list[LayerNoise] = field(default_factory=list)
    faults: list[LayerFault] = field(default_factory=list)
    #: The outputs' signal-to-noise ratio if the nodes in `keep` are left unquantised.
    kept_snr_db: float | None = None

    def _quantisation_notes(self, *, keep: list[str] | None, is_made_up: bool) -> Iterator[str]:
        if self.quantised == "reference":
            yield "The reference is the quantised model, so the two have changed places here."
        yield from _fault_lines(self.faults, self.node)
        yield from _output_lines(self.outputs)
        if self.ranking:
            yield from _ranking_lines(self.ranking)
        if keep and self.kept_snr_db is not None:
            yield from _keep_lines(keep, self.kept_snr_db)
        if self.quantised == "both":
            yield "Both models are quantised. To rank the layers, compare with the float model."
        if self.quantised and is_made_up:
            yield "Rounding may cost far more or less on real inputs."
        if self.min_snr is not None and not self.quantised:
            yield "Neither model is quantised, so the least signal-to-noise ratio was not used."


def decibels(db: float) -> str:
    """A signal-to-noise ratio as text, without its unit."""
    if abs(db) >= EXACT_DB:
        return "exact" if db > 0 else "-inf"
    return f"{db:z.1f}"


def _wrapped(text: str, indent: str = "") -> list[str]:
    """Lines that fit a terminal. A name is never broken, so that it can be copied."""
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def worst_respect(output: OutputNoise) -> str:
    """The words that say which part of an output `snr_db` was measured on, or "" for all of it."""
    if "channels" in output:
        channels = abridged([*map(str, output["channels"])])
        return f"in its small channels ({channels} of axis {output['axis']})"
    return {
        "centred rows": f"without the offset that it has along axis {output.get('axis')}",
        "choices": "in its best classes, most of which change",
    }.get(output.get("measured_on", ""), "")


def _output_lines(outputs: Sequence[OutputNoise]) -> Iterator[str]:
    """A line for each of the worst outputs."""
    for output in sorted(outputs, key=lambda each: each["snr_db"])[:_ROWS_SHOWN]:
        facts = []
        if "whole_db" in output:
            facts.append(f"{decibels(output['whole_db'])} dB".replace("exact dB", "exact"))
        if "cosine" in output:
            facts.append(f"cosine {output['cosine']:z.4f}")
        if "top1" in output:
            facts.append(f"{'top-1 agreement' if facts else 'the same in'} {output['top1']:.1%}")
        yield from _wrapped(
            f"{one_line(output['tensor'])}: {', '.join(facts) or 'of another form'}"
        )
        if respect := worst_respect(output):
            yield from _wrapped(f"but {decibels(output['snr_db'])} dB {respect}", "  ")
    if len(outputs) > _ROWS_SHOWN:
        yield f"{counted(len(outputs) - _ROWS_SHOWN, 'better output')} not shown."


def layer_name(row: LayerNoise) -> str:
    """The float model's name for a layer, with its module unless the name already shows that."""
    name, module = row["reference"], row.get("module", "")
    is_shown = all(part in name for part in module.split("."))
    return one_line(name if is_shown else f"{name} in {module}")


def _ranking_lines(ranking: Sequence[LayerNoise]) -> Iterator[str]:
    """The worst layers as a table, by the float model's names."""

    def cells(row: LayerNoise) -> list[str]:
        ratios = row["output_db"], row["local_db"], row["total_db"]
        shares = row["weight_share"], row["activation_share"]
        return [layer_name(row), *map(decibels, ratios), *(f"{s:.0%}" for s in shares)]

    heads = ["layer", "output", "local", "total", "weight", "activ."]
    rows = [heads, *map(cells, ranking[:_ROWS_SHOWN])]
    widths = [1 + max(map(len, column)) for column in [*zip(*rows, strict=True)][1:]]
    width = min(max(len(row[0]) for row in rows), _WIDTH - 2 - sum(widths))
    yield "Layers by what each alone costs the outputs, in dB, and whose noise it is:"
    for name, *figures in rows:
        if len(name) > width:
            yield f"  {name}"
            name = ""
        yield f"  {name:<{width}}" + "".join(map(str.rjust, figures, widths))
    if len(ranking) > _ROWS_SHOWN:
        yield f"  and {len(ranking) - _ROWS_SHOWN:,} more, which --json lists"


def _fault_lines(faults: Sequence[LayerFault], named: str | None) -> Iterator[str]:
    """A sentence for each of the first faults. The `named` node's cause is printed already."""
    for fault in faults[:_FAULTS_SHOWN]:
        local, output = decibels(fault["local_db"]), decibels(fault["output_db"])
        text = f"{one_line(fault['node'])} is further off than rounding explains"
        text += f": {local} dB on the reference's own inputs" * (fault["local_db"] > -EXACT_DB)
        if abs(fault["output_db"]) < EXACT_DB:
            text += f", which alone leaves the outputs at {output} dB"
        if fault["node"] != named and "cause" in fault:
            text += f"; {fault['cause']}"
        yield from _wrapped(f"{text}.")
    if len(faults) > _FAULTS_SHOWN:
        yield f"So are {len(faults) - _FAULTS_SHOWN:,} more, which --json lists."


def _keep_lines(names: Sequence[str], snr_db: float) -> Iterator[str]:
    """The nodes to leave unquantised, and the signal-to-noise ratio that was measured then."""
    reached = "are exact" if snr_db >= EXACT_DB else f"reach {decibels(snr_db)} dB"
    these = "this node" if len(names) == 1 else f"these {len(names):,} nodes"
    yield f"Leave {these} unquantised. Injected in float, the outputs {reached}:"
    more = f" and {len(names) - _NAMES_SHOWN:,} more, which --json lists"
    listed = ", ".join(map(one_line, names[:_NAMES_SHOWN]))
    yield from _wrapped(listed + more * (len(names) > _NAMES_SHOWN), "  ")
