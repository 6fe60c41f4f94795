"""Runs a report's call once more, for the values that its page shows. It keeps none of them."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from stepper.analysis.nonfinite.check import unscaled
from stepper.analysis.nonfinite.origins import argument_tensors, result_tensors
from stepper.analysis.report import Report, Site
from stepper.engine.frame import Frame
from stepper.errors import OpError, StepperError
from stepper.graph import Element, Node, Value
from stepper.page.heat_map import HeatMap, map_of_nonfinite
from stepper.page.readings import Reading, read
from stepper.sharing.calls import Trimmed


class Replay:
    """What some elements held, in the pass that the report is about. The run is left as it is."""

    def __init__(
        self, report: Report, site: Site, call: Trimmed, wanted: Collection[Element]
    ) -> None:
        self.readings: dict[Element, Reading] = {}
        #: The nodes that gave a NaN or an Inf, in any pass.
        self.unhealthy: set[Node] = set()
        self.heat_map: HeatMap | None = None
        run = call.run
        #: The range of these would be that of the zeros that stand for what is not read.
        self._partial = {*call.masks, *(tensor.node for tensor in call.masks)}
        self._report, self._site, self._backend = report, site, run.backend
        self._wanted = set(wanted)
        trial = (unscaled(run) if report.at_any_scale else run).trial(muted=True)
        # What comes after a failure has no value, and so none is shown.
        with suppress(StepperError):
            try:
                trial.advance(self._watch)
            except OpError as error:
                frame = trial.frames[-1]
                if Site(frame.path, error.op) == site:
                    self._note_arguments(frame, site.node)

    def _watch(self, frame: Frame, node: Node) -> None:
        results = frame.results(node)
        bad = [value for value in results if not self._backend.all_finite(value)]
        if bad:
            self.unhealthy.add(node)
        if frame.path not in ((), self._site.path):
            return
        for tensor, value in zip(node.outputs, results, strict=False):
            self._note(tensor, value)
        if results:
            self._note(node, (bad or results)[0])
        is_site = Site(frame.path, node) == self._site
        if is_site or not self._wanted.isdisjoint(node.outputs):
            self._note_arguments(frame, node)
        if is_site:
            self._note_results(node, results)

    def _note(self, element: Element | None, value: Value) -> None:
        if element is not None and element in self._wanted:
            reading = read(self._backend.to_numpy(value))
            has_no_range = element in self._partial and not reading.health
            self.readings[element] = Reading(reading.kind) if has_no_range else reading

    def _note_arguments(self, frame: Frame, node: Node) -> None:
        """A variable may have been updated since its own node ran."""
        for tensor, value in zip(argument_tensors(node), frame.arguments(node), strict=False):
            self._note(tensor, value)

    def _note_results(self, node: Node, results: list[Value]) -> None:
        report = self._report
        for tensor, value in zip(result_tensors(node), results, strict=False):
            if tensor is not None and tensor.name == report.tensor:
                self._note(node, value)
                if report.index is not None:
                    array = self._backend.to_numpy(value)
                    self.heat_map = map_of_nonfinite(tensor.name, array, report.index)
