"""The real values of a session's calls, of which only the feeds and the results can be seen."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepper.analysis.tolerance import Tolerance, compare
from stepper.engine.run import Run
from stepper.engine.summary import Origin, Summary
from stepper.errors import StepperError
from stepper.graph import Tensor
from stepper.programs.real_results import health
from stepper.values.arrays import arrays_in
from stepper.values.checksums import checksum


@dataclass
class _SessionWitness:
    results: Summary
    #: The checksums of what earlier calls computed.
    carried: set[int]

    def summary(self) -> Summary:
        return self.results

    def checksums(self, run: Run) -> Mapping[Tensor, int]:
        return {}

    def origins(self, run: Run) -> Mapping[Tensor, Origin]:
        starts = {
            state.tensor: v
            for state, v in run.root.journal.start.items()
            if state.tensor is not None
        }
        return {
            tensor: Origin(is_carried=checksum(run.backend.to_numpy(value)) in self.carried)
            for tensor, value in {**starts, **run.context.feeds}.items()
        }


def check_replay(run: Run, results: Any) -> None:
    """Refuse a call whose replay would not stand for what the program got."""
    if run.closure.effects:
        raise StepperError(f"Its node {run.closure.effects[0].name} cannot run a second time.")
    stepped = run.trial(muted=True)
    stepped.advance()
    expected = [*arrays_in(stepped.results())]
    if compare(expected, [*arrays_in(results)], Tolerance.of(expected)).excess > 1:
        raise StepperError("Node by node it gives other results than the program's session did.")


class SessionCalls:
    """Remembers what one program's calls have computed, which later ones may be given."""

    def __init__(self) -> None:
        self._outputs: list[int] = []
        self._variables: dict[str, int] = {}

    def checksums_of(self, run: Run, results: Any) -> _SessionWitness:
        """The witness of a call that has just been made. `run` was started before it was."""
        carried = {*self._outputs, *self._variables.values()}
        states = [*run.closure.updated_variables]
        values = [*map(run.backend.to_numpy, run.backend.read(states))] if states else []
        updates = {state.name: checksum(v) for state, v in zip(states, values, strict=True)}
        self._outputs = [*map(checksum, arrays_in(results))]
        self._variables |= updates
        summary = Summary(
            self._outputs,
            sorted(updates.values()),
            is_training=bool(states),
            is_spoiled=health([results, values]) == "nan",
        )
        return _SessionWitness(summary, carried)
