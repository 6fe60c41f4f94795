"""Kernels for ops that cannot run where a call is opened, made from what they gave when saved."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from stepper.engine.host import replaced
from stepper.errors import UnimplementedError
from stepper.graph import Kernel, Node, Value
from stepper.importers.torch.tensors import largest_difference
from stepper.values.arrays import size_of

#: What the results of a check's trials may take. Those of the call itself are always kept.
_MOST_FOR_TRIALS = 1 << 28


class Case(NamedTuple):
    """One run of an op."""

    arguments: Sequence[Value]
    results: Sequence[Value]


@dataclass(eq=False, slots=True)
class Lookup:
    """Gives what an op gave for the same arguments, and for any others says that it cannot."""

    cases: Sequence[Case]
    #: The share of a tensor's largest element that another machine's rounding may account for.
    slack: float

    def __call__(self, *values: Value) -> Sequence[Value]:
        for slack in (0.0, self.slack):
            for case in self.cases:
                if _are_near(case.arguments, values, slack):
                    return case.results
        raise UnimplementedError(
            "it cannot run here, and its saved results are for other inputs. "
            "Inject its outputs to go on."
        )


@dataclass(eq=False, slots=True)
class Masking:
    """Dropout, with the mask that another device's generator gave."""

    mask: torch.Tensor
    scale: float

    def __call__(self, value: Value) -> Sequence[Value]:
        return value * self.mask * self.scale, self.mask


@dataclass(eq=False, slots=True)
class Moved:
    """An op that ran well on another kind of device, so that its failure here is no finding."""

    compute: Kernel

    def __call__(self, *values: Value) -> Sequence[Value]:
        try:
            return self.compute(*values)
        except NotImplementedError as error:
            reason = str(error).partition("\n")[0]
            raise UnimplementedError(f"a CPU cannot run it: {reason:.200}") from error


def _are_near(firsts: Sequence[Value], seconds: Sequence[Value], slack: float) -> bool:
    def is_near(first: Value, second: Value) -> bool:
        if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
            return type(first) is type(second) and repr(first) == repr(second)
        if not (gap := largest_difference(first, second)):
            return True
        if not (slack and first.is_floating_point() and first.numel()):
            return False
        largest = float(first.to_dense().double().nan_to_num(0, 0, 0).abs().max())
        return gap <= max(slack, 2 * torch.finfo(first.dtype).eps) * largest

    return len(firsts) == len(seconds) and all(map(is_near, firsts, seconds))


@dataclass
class Rehearsal:
    """What some nodes took and gave, or how they failed, while a call ran."""

    cases: dict[Node, list[Case]] = field(default_factory=dict)
    errors: dict[Node, Exception] = field(default_factory=dict)
    _room: int = _MOST_FOR_TRIALS

    def watch(self, nodes: Collection[Node], rehearse: Callable[[], None]) -> None:
        """Have the call run, if there is any node to watch."""
        with ExitStack() as undo:
            for node in nodes:
                undo.enter_context(replaced(node, "compute", self._noting(node)))
            if nodes:
                rehearse()

    def _noting(self, node: Node) -> Kernel:
        compute, cases = node.compute, self.cases.setdefault(node, [])
        assert compute is not None

        def note(*values: Value) -> Sequence[Value]:
            try:
                results = compute(*values)
            except Exception as error:
                self.errors.setdefault(node, error)
                raise
            if not any(_are_near(case.arguments, values, 0.0) for case in cases):
                self._room -= size_of([*values, *results]) if cases else 0
                if not cases or self._room >= 0:
                    cases.append(Case(values, [*results]))
            return results

        return note
