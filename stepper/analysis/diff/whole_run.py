"""Compares one model's stepped outputs with those of a run of the whole model.

That is its framework's own optimised run, unless a `runner` is given.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import islice, permutations
from typing import Any

import numpy as np

from stepper.analysis.diff.judge import WrongOutput, agreement, gap_from, wrong_outputs
from stepper.analysis.diff.sides import Side, is_weight, with_feeds
from stepper.analysis.diff.signatures import draws_of, is_random, left_to_chance
from stepper.analysis.nonfinite.check import check
from stepper.analysis.report import Compared, Report, Site, called, report_error
from stepper.analysis.tolerance import Limits, compare
from stepper.closure import needs, reach
from stepper.engine.backend import Backend
from stepper.engine.capabilities import Cuts, WholeRun, quantised_op
from stepper.engine.frame import Stop, in_turn
from stepper.engine.run import Run
from stepper.errors import OpError, RunnerCrashError, RunnerError, StepperError
from stepper.graph import Node, Role, Tensor, Value
from stepper.text import counted

# Each cut is compiled anew, which takes some runtimes many seconds.
_MOST_CUTS = 120
# So many single nodes are tried, to see that the runtime can get anything right.
_MOST_CONTROLS = 3

#: Whether a cut has the fault, from its outputs or from the error that it ended in.
CutTest = Callable[[Mapping[Tensor, Value] | StepperError], bool]


def against_whole_run(
    run: Run, limits: Limits, watch: Stop | None = None, runner: Any = None
) -> Report:
    """Whether stepping a model gives what a runtime gives when it runs the model whole."""
    if runner is not None:
        run = run.trial(backend=Cuts.of(run.backend).with_runtime(runner))
    if isinstance(run.backend, Cuts):
        run = with_feeds(run, draws_of(run))
    backend, side = run.backend, Side(run, muted=run.context.muted)
    outputs = backend.graph.outputs
    try:
        side.run.advance(in_turn(side.precision.note, watch))
    except OpError as error:
        return report_error(error)
    try:
        with np.errstate(all="ignore"):
            whole = map(backend.to_numpy, WholeRun.of(backend).run_whole(run.context.feeds))
    except RunnerError as error:
        return _report_refusal(side, error)
    results = dict(zip(outputs, whole, strict=True))
    for wrong in wrong_outputs(side, results, limits, watch):
        if (report := _report_mismatch(wrong, results, watch)) is not None:
            stepped = side.value(wrong.tensor)
            gap = gap_from(wrong.tensor.name, wrong.other, stepped, wrong.difference)
            report.whole_run_gap, report.compared = gap, Compared(gap, wrong.other, stepped)
            return report
    return agreement(f"Stepping and {_run_name(side)}", side.run, outputs)


def _run_name(side: Side) -> str:
    return WholeRun.of(side.backend).whole_run_name


def _report_mismatch(
    wrong: WrongOutput, whole: Mapping[Tensor, Value], watch: Stop | None
) -> Report | None:
    """None if no node is wrong, and rounding explains the difference."""

    def spoils_the_output(result: Mapping[Tensor, Value] | StepperError) -> bool:
        return not isinstance(result, StepperError) and wrong.is_caused_by(result, watch)

    side, search = wrong.side, CutSearch(wrong.side, spoils_the_output)
    search.check_order(whole)
    stretch = search.smallest() if isinstance(side.backend, Cuts) else []
    if (not stretch or search.only_rounds(stretch)) and wrong.only_rounds(watch):
        return None
    suspects = stretch or side.closure.sorted(_computed_for(wrong.tensor, side))
    if (drawing := next(filter(is_random, suspects), None)) is not None:
        return left_to_chance(drawing)
    # A NaN or Inf that only stepping makes shows where fusing changes the arithmetic.
    origin = check(side.call, watch=watch)
    if origin.site and stretch and origin.site.outermost not in stretch:
        origin = Report(True, "")
    site = origin.site or Site((), _first_with_data(stretch) if stretch else wrong.tensor.node)
    where = (
        f"at node {called(site.node)}" if stretch else f"from node {called(site.node)} or before"
    )
    summary = f"Stepping and {_run_name(side)} differ, {where}."
    report = Report.at(site, "mismatch", summary, None if origin.site or stretch else wrong.tensor)
    if origin.cause:
        report.cause = f"node by node, {origin.cause}"
    elif stretch:
        report.cause = _cause(stretch, search, side.backend)
    if stretch:
        report.stretch = [node.name for node in stretch]
        report.differs_later = search.is_faulty_after(stretch) or None
    if search.refusal is not None and len(stretch) != 1:
        report.cut_refused = str(search.refusal)
    return report


def _computed_for(output: Tensor, side: Side) -> set[Node]:
    """The nodes that an output comes from, as far back as the tensors that are fed."""
    given = side.run.root.given
    tensors = reach([output], lambda tensor: [t for t in tensor.node.inputs if t not in given])
    return {tensor.node for tensor in tensors}


def _report_refusal(side: Side, error: RunnerError) -> Report:
    is_crash = isinstance(error, RunnerCrashError)
    kind = RunnerCrashError if is_crash else StepperError
    search = CutSearch(side, lambda result: isinstance(result, kind))
    if not (stretch := search.smallest()):
        raise error
    node, does = _first_with_data(stretch), "crashes" if is_crash else "fails in"
    summary = f"Node {called(node)} can be stepped, but {does} {_run_name(side)}."
    report = Report.at(Site((), node), "error", summary)
    report.cause, report.stretch = error.reason, [node.name for node in stretch]
    return report


def _first_with_data(stretch: Sequence[Node]) -> Node:
    """The first node that does more than prepare a weight."""
    return next((node for node in stretch if not all(map(is_weight, node.outputs))), stretch[0])


def _cause(stretch: Sequence[Node], search: CutSearch, backend: Backend) -> str:
    if search.only_rounds(stretch):
        if any(quantised_op(backend, node) for node in stretch):
            return "its codes are one step off at most, as when fused nodes round differently"
        return "the difference here is as small as rounding, and later nodes magnify it"
    if len(stretch) == 1:
        return "run alone on the stepped inputs, it gives another value"
    together = f"{counted(len(stretch), 'node')}, run together on the stepped inputs, give"
    if search.is_exhausted or search.refusal is not None:
        return f"{together} another value"
    return f"{together} another value, and no fewer do: they may be fused"


class CutSearch:
    """Finds the fewest nodes that another runtime gets wrong, by having it run cuts of the model.

    A cut is a few nodes as a model of their own, fed with their stepped inputs. It has no outputs
    but those that the rest of the model needs, so the runtime is free to fuse its nodes as in the
    whole. `side` has been stepped to its end.
    """

    def __init__(self, side: Side, has_fault: CutTest) -> None:
        self._side = side
        self._has_fault = has_fault
        self._nodes = [node for node in side.closure.order if self._is_computed(node)]
        self._verdicts: dict[tuple[Node, ...], bool] = {}
        #: The cuts whose outputs are as near to the stepped ones as rounding leaves them.
        self._only_round: set[tuple[Node, ...]] = set()
        #: Whether any cut ran and had no fault. If none did, a faulty one proves nothing.
        self._has_control = False
        #: The error of a cut that could not be run, and so may hide the fault.
        self.refusal: StepperError | None = None

    def smallest(self) -> list[Node]:
        """The first stretch that has the fault, or none if cuts cannot tell.

        One that only rounds otherwise gives way to a later one that does worse.
        """
        first = stretch = self._first_in(self._nodes)
        while self.only_rounds(stretch) and not self.is_exhausted:
            stretch = self._first_in(self._after(stretch))
        return stretch if stretch and not self.only_rounds(stretch) else first

    def _after(self, stretch: Sequence[Node]) -> list[Node]:
        return self._nodes[self._nodes.index(stretch[-1]) + 1 :]

    def _first_in(self, nodes: list[Node]) -> list[Node]:
        if not self.is_faulty(nodes):
            return []
        end = bisect_left(range(len(nodes)), True, 1, key=lambda n: self.is_faulty(nodes[:n]))
        start = bisect_left(range(end), True, 1, key=lambda n: not self.is_faulty(nodes[n:end]))
        stretch = self._thinned(nodes[start - 1 : end])
        for node in [node for node in self._nodes if node not in stretch][:_MOST_CONTROLS]:
            if not self._has_control:
                self.is_faulty([node])
        return stretch if self._has_control or len(stretch) == len(self._nodes) else []

    def is_faulty_after(self, stretch: Sequence[Node]) -> bool:
        """Whether the nodes that come later have such a fault too."""
        return self.is_faulty(self._after(stretch))

    @property
    def is_exhausted(self) -> bool:
        """Whether the search stopped short, so that a smaller stretch may have the fault."""
        return len(self._verdicts) >= _MOST_CUTS

    def is_faulty(self, nodes: Sequence[Node]) -> bool:
        """Whether the runtime has the fault when it runs just these nodes."""
        key = tuple(nodes)
        if nodes and key not in self._verdicts:
            result = self._run(nodes)
            if not isinstance(result, StepperError):
                self.check_order(result, nodes)
                if all(
                    self._is_close(*each) or self._is_one_code_off(*each) for each in result.items()
                ):
                    self._only_round.add(key)
            self._verdicts[key] = is_faulty = self._has_fault(result)
            if not is_faulty and isinstance(result, StepperError):
                self.refusal = result
            elif not is_faulty:
                self._has_control = True
        return self._verdicts.get(key, False)

    def only_rounds(self, nodes: Sequence[Node]) -> bool:
        """Whether a cut that was tried gave the stepped values, but for rounding."""
        return tuple(nodes) in self._only_round

    def check_order(self, results: Mapping[Tensor, Value], nodes: Sequence[Node] = ()) -> None:
        """Refuse a runtime that mixes up the outputs of a cut, or by default of the whole model.

        The proof is that an output whose value came in another's place is right when it is alone.
        """
        wrong = [tensor for tensor, value in results.items() if not self._is_close(tensor, value)]
        swaps = ((a, b) for a, b in permutations(wrong, 2) if self._is_close(a, results[b]))
        for tensor, place in islice(swaps, 1):
            alone = self._run(nodes or self._nodes, tensor)
            if not isinstance(alone, StepperError) and self._is_close(tensor, alone[tensor]):
                raise StepperError(
                    f"The outputs of {_run_name(self._side)} are out of order: it gave "
                    f"{tensor.name} in the place of {place.name}. They must be in the order of "
                    "`graph.output`, in each model that it is given."
                )

    def _is_close(self, tensor: Tensor, value: Value) -> bool:
        return compare(self._side.value(tensor), value, self._side.precision[tensor]).excess <= 1

    def _is_one_code_off(self, tensor: Tensor, value: Value) -> bool:
        """Whether a tensor of codes, or of their real values, is at most one step off."""
        op, stepped = quantised_op(self._side.backend, tensor.node), self._side.array(tensor)
        if op is None or stepped is None or np.shape(value) != stepped.shape:
            return False
        if op.gives and op.gives.codes is tensor and op.gives.scale:
            step = 1.0
        elif op.op_kind == "dequantize" and op.takes[0].scale:
            step = float(np.max(self._side.value(op.takes[0].scale)))
        else:
            return False
        return bool(np.all(np.abs(stepped.astype(float) - value) < 1.5 * step))

    def _run(
        self, nodes: Sequence[Node], only: Tensor | None = None
    ) -> Mapping[Tensor, Value] | StepperError:
        """What the runtime gives for a cut's outputs, or for `only` one, or why it does not."""
        side, inside = self._side, set(nodes)
        taken = (t for node in nodes for t in node.inputs if t.node not in inside)
        feeds = {
            t: side.stored(t)
            for t in taken
            if t.node.role is not Role.CONSTANT or t in side.run.root.given
        }
        made = (tensor for node in nodes for tensor in node.outputs)
        leaving = [only] if only else (t for t in made if self._leaves(t, inside))
        outputs = {t: side.stored(t) for t in leaving}
        try:
            results = Cuts.of(side.backend).run_cut(nodes, feeds, outputs)
            return dict(zip(outputs, results, strict=True))
        except StepperError as error:
            return error

    def _is_computed(self, node: Node) -> bool:
        return node.role in (Role.OP, Role.EFFECT) and node not in self._side.closure.cut

    def _leaves(self, tensor: Tensor, inside: set[Node]) -> bool:
        closure = self._side.closure
        users = (node for node in tensor.consumers if node in closure.position)
        return tensor in closure.graph.outputs or not inside.issuperset(users)

    def _thinned(self, nodes: list[Node]) -> list[Node]:
        """A faulty stretch, without the nodes that only happen to lie between those that matter."""
        nodes = self._without(nodes, [])
        size = len(nodes) // 2
        while size and not self.is_exhausted:
            listed = nodes[:-1]
            for at in range(0, len(listed), size):
                if not self.is_exhausted:
                    nodes = self._without(nodes, listed[at : at + size])
            size = min(size, len(nodes)) // 2
        return nodes

    def _without(self, nodes: list[Node], dropped: Sequence[Node]) -> list[Node]:
        """What still leads to the last node without those dropped, if that has the fault."""
        allowed = set(nodes) - set(dropped)
        kept = reach(nodes[-1:], lambda node: allowed.intersection(needs(node)))
        fewer = [node for node in nodes if node in kept]
        return fewer if self.is_faulty(fewer) else nodes
