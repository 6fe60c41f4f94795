"""What a report holds on a quantised model, and the lines that are made of it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import Literal, NotRequired, TypedDict

from stepper.text import abridged, counted, one_line

#: Stands for no noise at all, and its negative for nothing but noise. JSON has no infinity.
EXACT_DB = 200.0
_WIDTH = 80
_ROWS_SHOWN, _FAULTS_SHOWN, _NAMES_SHOWN = 10, 3, 20


class OutputNoise(TypedDict):
    """How near one output is to the reference's."""

    tensor: str
    #: The lowest of its signal-to-noise ratios: the whole tensor's, or one of those below.
    snr_db: float
    whole_db: NotRequired[float]
    cosine: NotRequired[float]
    #: The share of rows with the same best class or, for labels, the share that are the same.
    top1: NotRequired[float]
    #: The channels that `snr_db` is that of, if they are worse than the whole.
    axis: NotRequired[int]
    channels: NotRequired[list[int]]
    #: What else `snr_db` is that of: each row less its mean, or each row's best class as a label.
    measured_on: NotRequired[Literal["centred rows", "choices"]]


class LayerNoise(TypedDict):
    """One row of the ranking."""

    node: str
    #: The float model's node.
    reference: str
    #: That node's module, if the model says.
    module: NotRequired[str]
    #: The outputs' signal-to-noise ratio if nothing else were quantised.
    output_db: float
    #: That of the layer's own result: on the reference's inputs, and in the candidate's whole run.
    local_db: float
    total_db: float
    #: How its own noise divides, and how much of it is values beyond a calibrated range.
    weight_share: float
    activation_share: float
    clipped_share: float


class LayerFault(TypedDict):
    """A node that is further off than rounding explains, with its figures in the ranking."""

    node: str
    local_db: float
    output_db: float
    cause: NotRequired[str]


def decibels(db: float) -> str:
    """A signal-to-noise ratio, without its unit."""
    if abs(db) >= EXACT_DB:
        return "exact" if db > 0 else "-inf"
    return f"{db:z.1f}"


def wrapped(text: str, indent: str = "") -> list[str]:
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
    """Where an output's ratio is lower than its whole tensor's, in words that follow the ratio."""
    if "channels" in output:
        channels = abridged([*map(str, output["channels"])])
        return f"in its small channels ({channels} of axis {output['axis']})"
    return {
        "centred rows": "without the offset that all of a row shares",
        "choices": "in its best classes, most of which change",
    }.get(output.get("measured_on", ""), "")


def output_lines(outputs: Sequence[OutputNoise]) -> Iterator[str]:
    """A line for each of the worst outputs."""
    for output in sorted(outputs, key=lambda each: each["snr_db"])[:_ROWS_SHOWN]:
        facts = []
        if "whole_db" in output:
            facts.append(f"{decibels(output['whole_db'])} dB".replace("exact dB", "exact"))
        if "cosine" in output:
            facts.append(f"cosine {output['cosine']:z.4f}")
        if "top1" in output:
            facts.append(f"{'top-1 agreement' if facts else 'the same in'} {output['top1']:.1%}")
        yield from wrapped(f"{one_line(output['tensor'])}: {', '.join(facts) or 'of another form'}")
        if respect := worst_respect(output):
            yield from wrapped(f"but {decibels(output['snr_db'])} dB {respect}", "  ")
    if len(outputs) > _ROWS_SHOWN:
        yield f"{counted(len(outputs) - _ROWS_SHOWN, 'better output')} not shown."


def layer_name(row: LayerNoise) -> str:
    """A layer by the float model's node, and by its module unless the node's name shows that."""
    name, module = row["reference"], row.get("module", "")
    is_shown = all(part in name for part in module.split("."))
    return one_line(name if is_shown else f"{name} in {module}")


def ranking_lines(ranking: Sequence[LayerNoise]) -> Iterator[str]:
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


def fault_lines(faults: Sequence[LayerFault], named: str | None) -> Iterator[str]:
    """A sentence for each of the first faults. The one that is `named` has its cause above."""
    for fault in faults[:_FAULTS_SHOWN]:
        local, output = decibels(fault["local_db"]), decibels(fault["output_db"])
        text = f"{one_line(fault['node'])} is further off than rounding explains"
        text += f": {local} dB on the reference's own inputs" * (fault["local_db"] > -EXACT_DB)
        if abs(fault["output_db"]) < EXACT_DB:
            text += f", which alone leaves the outputs at {output} dB"
        if fault["node"] != named and "cause" in fault:
            text += f"; {fault['cause']}"
        yield from wrapped(f"{text}.")
    if len(faults) > _FAULTS_SHOWN:
        yield f"So are {len(faults) - _FAULTS_SHOWN:,} more, which --json lists."


def keep_lines(names: Sequence[str], snr_db: float) -> Iterator[str]:
    """The nodes to leave unquantised, and the proof."""
    reached = "are exact" if snr_db >= EXACT_DB else f"reach {decibels(snr_db)} dB"
    these = "this node" if len(names) == 1 else f"these {len(names):,} nodes"
    yield f"Leave {these} unquantised. Injected in float, the outputs {reached}:"
    more = f" and {len(names) - _NAMES_SHOWN:,} more, which --json lists"
    listed = ", ".join(map(one_line, names[:_NAMES_SHOWN]))
    yield from wrapped(listed + more * (len(names) > _NAMES_SHOWN), "  ")
