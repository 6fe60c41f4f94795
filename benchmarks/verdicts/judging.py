"""Asks stepper for verdicts, and holds each against the framework's own run."""

import sys
from collections import Counter
from contextlib import suppress

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import stepper as st
from benchmarks.verdicts.faults import kinds_for, plant

# A fault counts if it moves an output by this share of its largest element.
_REAL, _REAL_IN_FLOAT16 = 1e-3, 5e-2
# A stretch is the right place if it holds the fault, and a reader can take it in.
LONGEST_STRETCH = 10
_FAILURES = (runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph, runtime.RuntimeException)
_FAILURES += (runtime.NotImplemented,)


class Tally(Counter):
    """Counts the outcomes of one command's verdicts, and prints each miss."""

    def __init__(self, command):
        super().__init__()
        self.command = command

    def healthy(self, title, *models):
        """Judges a model, or a pair, in which nothing is wrong."""
        report, _ = self._ask(models)
        self["healthy"] += 1
        if not report.ok:
            self._miss("false alarm" if report.status == 1 else "cannot tell", title, report)

    def faulty(self, title, *models, count, random, is_float16=False, kinds=None):
        """Plants faults in the last model, and judges those that show in its own run."""
        healthy, kinds = models[-1].run(), kinds or kinds_for(models[-1], self.command)
        for _ in range(count):
            fault, outputs = plant(models[-1], kinds, random), None
            with suppress(*_FAILURES):
                outputs = fault.model.run()
            self["planted"] += 1
            if outputs and self._shows(healthy, outputs, is_float16):
                self["faults"] += 1
                self._judge(f"{title}, {fault.kind} at {fault.place}", models[:-1], fault)

    def _shows(self, healthy, outputs, is_float16):
        if self.command == "check":
            return not all(np.isfinite(output).all() for output in outputs)
        share = _REAL_IN_FLOAT16 if is_float16 else _REAL
        return any(differ(*pair, share) for pair in zip(healthy, outputs, strict=True))

    def _judge(self, title, references, fault):
        report, nodes = self._ask([*references, fault.model])
        if report.status != 1:
            self._miss("false clean" if report.ok else "cannot tell", title, report)
        elif not fault.is_at(report.node or "", report.module):
            modules = {name: name in nodes and nodes[name].module for name in report.stretch}
            if len(modules) <= LONGEST_STRETCH and any(map(fault.is_at, modules, modules.values())):
                self["stretch"] += 1
            else:
                self._miss("wrong place", title, report)

    def _ask(self, models):
        """The report, and the last model's nodes."""
        calls = [model.opened for model in models]
        return getattr(st, self.command)(*calls), calls[-1].run.closure.graph.nodes

    def _miss(self, outcome, title, report):
        self[outcome] += 1
        print(f"\n{outcome.upper()} of {self.command}: {title}\n{report}", file=sys.stderr)


def differ(expected, actual, share):
    """Whether an element has moved by more than this share of the largest."""
    if expected.shape != actual.shape:
        return True
    expected, actual = (np.float64(a).reshape(-1, a.shape[-1]) for a in (expected, actual))
    # With rows enough, each column has its own scale, as scores have beside boxes.
    scale = np.abs(expected).max(axis=0 if len(expected) >= 16 else None)
    return not (np.abs(expected - actual) <= share * scale).all()
