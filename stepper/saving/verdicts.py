"""Sets the verdict on a saved call beside the one that it was saved with."""

from __future__ import annotations

from dataclasses import fields, replace
from weakref import WeakKeyDictionary

from stepper.analysis.report import Report
from stepper.engine.backend import Backend
from stepper.engine.run import Run
from stepper.errors import UnimplementedError

#: The report of `check` that each open call was saved with.
CHECKED: WeakKeyDictionary[Backend, Report] = WeakKeyDictionary()


def is_as_saved(run: Run) -> bool:
    """Whether a run has its backend's own feeds and fetches, and no injection."""
    feeds, own, graph = run.context.feeds, run.backend.example_feeds, run.backend.graph
    return (
        all(own.get(tensor) is value for tensor, value in feeds.items())
        and not any(run.context.overrides.values())
        and {*run.closure.targets} == {*graph.outputs, *graph.targets}
    )


def with_saved_check(run: Run, fresh: Report) -> Report:
    """What `check` has found of a run, in the light of what it found when that was saved."""
    saved = CHECKED.get(run.backend)
    return beside_saved(fresh, saved) if saved is not None and is_as_saved(run) else fresh


def beside_saved(fresh: Report, saved: Report) -> Report:
    """The verdict of a replay, with all that only the program's own run could tell.

    A fault that was seen and does not show here is not gone, so that is never clean.
    """
    if saved.run and saved.differing_inputs and fresh.kind == saved.kind == "mismatch":
        # Only the programs' own runs could tell where their data began to differ.
        return replace(saved, site=fresh.site if fresh.node == saved.node else None)
    if (fresh.kind, fresh.node) == (saved.kind, saved.node):
        lacking = (f.name for f in fields(Report) if getattr(fresh, f.name) in (None, [], {}))
        return replace(fresh, **{name: getattr(saved, name) for name in lacking})
    if saved.kind == "cannot_tell" and saved.made_up:
        return replace(saved, site=fresh.site if fresh.node == saved.node else None)
    if saved.stepped or (saved.real_results and saved.node is None):
        # It showed only in the program's own run, so no replay could give it.
        return replace(saved) if fresh.ok else replace(fresh, when_saved=saved.summary)
    if isinstance(fresh.error, UnimplementedError):
        fresh = Report.cannot_tell(f"the node {fresh.node} fails: {fresh.cause}")
    elif fresh.ok and saved.status == 1:
        fresh = Report.cannot_tell(
            "the fault does not show in this replay. It may depend on the device, on the versions "
            "of the libraries, or on an op that is not deterministic."
        )
    return replace(fresh, when_saved=saved.summary, made_up=saved.made_up)
