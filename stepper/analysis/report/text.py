"""A report in words, made from its fields alone."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from stepper.analysis.growth import growth_lines
from stepper.analysis.report import quantisation as noise_figures
from stepper.analysis.report.fields import Fields, Gap
from stepper.text import abridged, counted, printable

# Of a folder's failures, so many are printed.
_MOST_LINES = 10


def text_of(report: Fields) -> str:
    """The whole account: the verdict, the evidence and the notes."""
    rows = rows_of(report)
    width = max((len(label) for label, _ in rows), default=0)
    lines = [f"  {label:<{width}}  {text}" for label, text in rows]
    lines += _kept_lines(report)
    return printable("\n".join([report.summary, *lines, *notes_of(report), *caveats_of(report)]))


def caveats_of(report: Fields) -> list[str]:
    """What the whole verdict rests on."""
    return [f"This rests on made-up inputs: {', '.join(report.made_up)}."] * bool(report.made_up)


def rows_of(report: Fields) -> list[tuple[str, str]]:
    """The evidence under the verdict, each piece with its label."""
    reference = report.reference or {}
    rows = [
        ("run", report.run and _run_text(report)),
        ("run", report.while_initializing and "one that sets up, and so has no number"),
        ("run", report.after_last_call and "after the last call"),
        ("process", report.process),
        *(("in", f"{frame['node']}, pass {frame['iteration']}") for frame in report.frames),
        ("gradient of", report.forward),
        ("module", report.module),
        ("source", report.source),
        ("cause", report.cause),
        ("first at", report.index and f"{report.tensor}{report.index}"),
        *(("input", f"{name}: {value}") for name, value in report.inputs.items()),
        ("reference", reference and f"{reference['node']} ({reference['op']})"),
        ("  module", reference.get("module")),
        ("  source", reference.get("source")),
        ("path", len(report.path) > 1 and abridged(report.path, " -> ")),
    ]
    return [(label, str(text)) for label, text in rows if text]


def notes_of(report: Fields) -> list[str]:
    """The last lines of the account."""
    return [
        *_check_notes(report),
        *_script_notes(report),
        *_diff_notes(report),
        *_program_notes(report),
        *_precision_notes(report),
        *_quantisation_notes(report),
        *_folder_notes(report),
        *([f"When it was saved: {report.when_saved}"] if report.when_saved else []),
    ]


def gap_text(gap: Gap) -> str:
    """A gap in words that follow the tensor's name."""
    values = f"is {gap.get('actual')}, not {gap.get('expected')}"
    if "elements" not in gap or gap.get("index") == []:
        return values
    text = f"differs in {counted(gap['elements'], 'element')}"
    text += f" of {gap['of']:,}" if "of" in gap else ""
    return f"{text}; {gap['index']} {values}" if "index" in gap else text


def _check_notes(report: Fields) -> Iterator[str]:
    if report.becomes_nan:
        yield 'The Inf becomes NaN at "{node}" ({op}).'.format_map(report.becomes_nan)
    if report.masks:
        yield f"The infinities in its input come from {abridged(report.masks)}."
    yield from (f"  made at {source}" for source in report.mask_sources[:3])
    if report.decision:
        yield 'Node "{node}" ({op}) decides by it, and a result depends on that.'.format_map(
            report.decision
        )
    if report.handed_to:
        yield 'It changes what node "{node}" ({op}) prints, logs or stores.'.format_map(
            report.handed_to
        )
    if report.at_any_scale:
        yield "The loss scaler skips this step, but no scale would cure it."
    if report.later_failure:
        yield 'Later, node "{node}" ({op}) fails: {reason}'.format_map(report.later_failure)
    if report.changes:
        yield f"{report.changes} stays finite, but is different without it."
    if report.reaches:
        yield f"It reaches {report.reaches}, which ends up not finite."
    if report.other_origins:
        yield "These origins matter too:"
    for origin in report.other_origins:
        yield f"  {origin['node']} ({origin['op']})  {origin.get('source', '')}".rstrip()
    if report.untried_origins:
        yield f"{counted(report.untried_origins, 'later origin')} had no trial."
    if report.harmless:
        names = abridged(report.harmless_nodes)
        yield f"{counted(report.harmless, 'harmless origin')} of NaN or Inf: {names}."


def _script_notes(report: Fields) -> Iterator[str]:
    if report.stepped:
        yield "Node by node it has none, so no node can be named."
    elif report.real_results == "finite" and (report.real_results_differ or not report.changes):
        results = "other" if report.changes else "finite"
        whose = "The program's own" if report.run else "The whole model's"
        yield f"That is node by node. {whose} run gave {results} results."
        if report.in_float16:
            yield "A CPU may keep float32 between nodes. Half-precision hardware does not."
    if report.history and report.kind in ("nan", "inf"):
        yield from growth_lines(report.history)
    yield from (f"Also, {reason}" for reason in report.unseen[1:])


def _diff_notes(report: Fields) -> Iterator[str]:
    if report.differing_inputs:
        yield f"The sides were given different values for {abridged(report.differing_inputs)}."
    if report.differing_weights:
        yield f"The sides began with different values of {abridged(report.differing_weights)}."
    if report.uncompared:
        yield f"Only one side has {abridged(report.uncompared)}, so that was not compared."
    if gap := report.local_gap:
        yield f"On the reference's own inputs, {gap['tensor']} {gap_text(gap)}."
    if gap := report.output_gap:
        yield f"In the end, {gap['tensor']} {gap_text(gap)}."
    if gap := report.whole_run_gap:
        yield f"Stepped, the output {gap['tensor']} {gap_text(gap)} as in the whole run."
    is_refusal = report.kind in ("error", "cannot_tell") and not report.reference
    if (report.whole_run_gap or is_refusal) and len(report.stretch) > 1:
        yield "The fewest nodes that show it:"
        yield from (f"  {name}" for name in abridged(report.stretch, "\n").splitlines())
    if report.differs_later:
        yield "Later nodes differ too, on their stepped inputs."
    if report.cut_refused:
        yield f"The search could not go further. {report.cut_refused}"
    if report.extra_outputs:
        yield f"The reference has nothing to set beside {', '.join(report.extra_outputs)}."
    if report.missing_inputs:
        names = abridged(report.missing_inputs)
        yield f"The candidate has no input {names}, which the reference uses."
    if report.second_size:
        shapes = abridged([f"{name} {tuple(shape)}" for name, shape in report.second_size.items()])
        verdict = (
            "They agree at a second size too" if report.ok else "They differ only at a second size"
        )
        yield f"{verdict}: {shapes}."
    if report.only_one_size:
        yield "Only one size was tried: the reference failed on others. Give one with --feeds."
    if report.paired is not None:
        unpaired = f"; {report.unpaired:,} could not be paired" if report.unpaired else ""
        yield f"Paired {counted(report.paired, 'tensor')} of the candidate{unpaired}."


def _program_notes(report: Fields) -> Iterator[str]:
    if report.agreeing_calls and not report.ok:
        yield f"Until then the two sides agree, on {counted(report.agreeing_calls, 'call')}."
    if report.rounds_since:
        yield f"From call #{report.rounds_since} on they round differently, which is no fault."
    if drift := report.drift:
        yield (
            f"That adds up: {drift['tensor']} differs by {drift['share']:.2g} of its norm. "
            "So each call was judged on the reference's own values."
        )
    for program, count in report.unpaired_calls.items():
        yield f"Not compared: {counted(count, 'inference call')} that only {program} makes."


def _precision_notes(report: Fields) -> Iterator[str]:
    if report.tolerance_used is not None:
        worst = f", on {report.worst}" if report.worst else ""
        yield f"The outputs then use {report.tolerance_used:.0%} of the tolerance{worst}."
    if report.goal:
        yield f"The search aimed for {report.goal:.0%}, since the written model was further off."
    others = {f"with no {report.to} form": report.unsupported, "that no feed ran": report.not_run}
    for which, names in others.items():
        if names:
            yield f"Leave in float32 too the nodes {which}: {abridged(names)}."
    if report.clamped:
        yield f"Constants too large for {report.to} are clamped: {abridged(report.clamped)}."
    if report.unnamed:
        yield f"A block list cannot name these, as the file does not: {abridged(report.unnamed)}."
    if report.already_narrow:
        yield f"Left as they are: {counted(report.already_narrow, 'node')} of 16 bits."
    if report.written:
        how = "node by node, and in a whole run" if report.ran_whole else "node by node"
        yield f"Wrote {report.written}, whose outputs agree {how}."
    if report.to and report.made_up:
        yield "Made-up inputs prove little: real ones may overflow elsewhere. Give --feeds."


def _kept_lines(report: Fields) -> Iterator[str]:
    width = max((len(row["reason"]) for row in report.kept), default=0)
    keys = ("module", "source", "library_source")
    for place, rows in groupby(report.kept, lambda row: [row.get(key) for key in keys]):
        yield from (f"  {line}" for line in place if line)
        for row in rows:
            text = "{reason:<{0}}  {node} ({op}): {cause}".format(width, **row)
            yield "  " * (1 + any(place)) + text


def _quantisation_notes(report: Fields) -> Iterator[str]:
    if report.quantised == "reference":
        yield "The reference is the quantised model, so the two have changed places here."
    yield from noise_figures.fault_lines(report.faults, report.node)
    yield from noise_figures.output_lines(report.outputs)
    if report.ranking:
        yield from noise_figures.ranking_lines(report.ranking)
    if report.keep and report.kept_snr_db is not None:
        yield from noise_figures.keep_lines(report.keep, report.kept_snr_db)
    if report.quantised == "both":
        yield "Both models are quantised. To rank the layers, compare with the float model."
    if report.quantised and report.made_up:
        yield "Rounding may cost far more or less on real inputs."
    if report.min_snr is not None and not report.quantised:
        yield "Neither model is quantised, so the least signal-to-noise ratio was not used."


def _folder_notes(report: Fields) -> Iterator[str]:
    if report.failures:
        share = f"{len(report.failures):,} of {counted(report.checked or 0, 'file')} fail:"
        yield f"In float32, {share}" if report.to else f"That is {report.worst}. {share}"
    elif report.worst and report.quantised:
        yield f"Those figures are of {report.worst}, the noisiest file."
    if report.passed_over:
        yield f"Not read, as they are not .npz files: {abridged(report.passed_over)}."
    groups = [
        f"  {len(g['files']):,} at "
        + (f'"{g["node"]}" ({g["op"]})' if g["node"] else "no one node")
        + f": {', '.join(g['files'][:3])}{', ...' * (len(g['files']) > 3)}"
        for g in report.groups
    ]
    unread = [f"Could not check {name}: {text}" for name, text in report.read_errors.items()]
    for lines in (groups, unread):
        yield from lines[:_MOST_LINES]
        if len(lines) > _MOST_LINES:
            yield f"  and {len(lines) - _MOST_LINES:,} more, which --json lists."
    if report.stopped_by:
        left = f", with {counted(report.not_reached, 'file')} to go" if report.not_reached else ""
        yield f"Stopped by {report.stopped_by}{left}."


def _run_text(report: Fields) -> str:
    steps = {
        "optimizer step": report.optimizer_step,
        "after optimizer step": report.after_optimizer_step,
        "the reference's call": report.reference_run,
    }
    parts = (
        f"{words} {number}"
        for words, number in (steps | {"rank": report.rank}).items()
        if number is not None
    )
    return ", ".join([f"#{report.run}", *parts])
