"""The errors that stepper raises on purpose. Each message is written for the user."""

from __future__ import annotations

import difflib
import importlib
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any


class StepperError(ValueError):
    """A wrong call, name, value or file."""


class BadCallError(StepperError):
    """A call's fetches or feeds do not fit its graph."""


class NotComputedError(StepperError):
    """The tensor is in the closure, but its node has not run."""

    #: The `Tensor`, so that the prompt can say how to compute it.
    tensor: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


class RunnerError(StepperError):
    """Another runtime raised an error when it was given a model."""

    def __init__(self, runtime: str, reason: str) -> None:
        super().__init__(f"The model cannot be run by {runtime}: {reason}")
        self.runtime, self.reason = runtime, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.runtime, self.reason)


class RunnerCrashError(RunnerError):
    """Another runtime crashed the process that it had to itself."""


class OpError(StepperError):
    """A node failed. A kernel may raise one with a reason alone; the engine fills in the rest."""

    def __init__(
        self,
        reason: str,
        op: Any = None,
        path: tuple[Any, ...] = (),
        inputs: Sequence[tuple[str, str]] = (),
    ) -> None:
        lines = [reason if op is None else f'Node "{op.name}" ({op.op}) failed: {reason}']
        lines += [f"  in {place}" for place in reversed(path)]
        lines += [f"  input {name}: {kind}" for name, kind in inputs]
        if op is not None and op.source is not None:
            lines.append(f"  at {op.source}")
        self.message = "\n".join(lines)
        super().__init__(self.message)
        self.reason = reason
        #: The `Node` that failed, and the passes that lead to it.
        self.op = op
        self.path = path
        #: Each input's name, with its dtype and shape.
        self.inputs = inputs


class InvalidArgumentError(OpError):
    """A kernel refused its inputs, or a placeholder was not fed."""


class FailedPreconditionError(OpError):
    """A variable was used before it was initialized."""


class UnimplementedError(OpError):
    """Nothing can compute this op."""


class NotStoredError(UnimplementedError):
    """An op of a saved call cannot run here, and its stored results are for other inputs."""


def uninitialized(name: str) -> FailedPreconditionError:
    """The error for using a variable that has no value yet."""
    return FailedPreconditionError(f"Attempting to use uninitialized value {name}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A second line for an error, naming the nearest known name, or nothing."""
    # difflib is slow on a huge graph, so it sees only the names of the most similar length.
    candidates = sorted(known, key=lambda other: abs(len(other) - len(name)))[:5000]
    near = difflib.get_close_matches(name, candidates, n=1, cutoff=0.7)
    return f"\nDid you mean {near[0]}?" if near else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that needs an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise StepperError(f"{error.name} is not installed. Run: {_installer(extra)}") from error


def _installer(extra: str) -> str:
    """The command that adds an extra to this very installation.

    No index has stepper. Only this Python's pip knows that it is installed, and so looks in none.
    """
    folder = Path(__file__).parent.parent
    is_checkout = (folder / "setup.cfg").exists()
    target = ["-e", f"{folder}[{extra}]"] if is_checkout else [f"node-stepper[{extra}]"]
    return shlex.join([sys.executable, "-m", "pip", "install", *target])


class RecordedPathWarning(UserWarning):
    """A value that Python may have branched on has changed, and a replay has only one path."""


class SavedCallWarning(UserWarning):
    """A saved call does not run here just as it did where it was saved."""
