"""What every group of commands shares: the prompt, the stepper, and reading `NAME[SLICE]`."""

from __future__ import annotations

from typing import Any, NamedTuple

import cmd2

from stepper.engine.inspector import Position
from stepper.engine.node_stepper import NodeStepper
from stepper.engine.occurrences import occurrence
from stepper.errors import StepperError
from stepper.graph import Tensor, Value
from stepper.prompt.expressions import Expression
from stepper.prompt.prompt import Prompt
from stepper.values.arrays import read_only


class Selection(NamedTuple):
    """A tensor, or a part of it."""

    name: str
    #: The tensor's own name, with the slices as they were typed.
    title: str
    whole: Value
    slices: list[Any]

    @property
    def value(self) -> Value:
        """The part that the slices pick."""
        value = self.whole
        try:
            for index in self.slices:
                value = value[index]
        except (LookupError, TypeError, ValueError) as error:
            raise StepperError(f"Bad slice {self.title}: {error}") from error
        return value


class Commands(cmd2.CommandSet[Prompt]):
    """The base of each group of commands."""

    @property
    def repl(self) -> Prompt:
        """The prompt that the commands belong to."""
        return self._cmd

    @property
    def stepper(self) -> NodeStepper:
        """The stepper of the call that is stopped."""
        return self.repl.call.stepper

    def evaluate(self, text: str) -> Any:
        """The value of an expression that the user typed."""
        return Expression(text).evaluate(self.stepper.peek)

    def split_slices(self, text: str) -> tuple[str, list[str]]:
        """A name and its slices. A name may hold brackets itself, so the longest one wins."""
        slices: list[str] = []
        while text.endswith("]") and not self.stepper.knows(text):
            depth = 0
            for position in reversed(range(len(text))):
                depth += (text[position] == "]") - (text[position] == "[")
                if not depth:
                    break
            if not position:
                break
            text, slices = text[:position], [text[position:], *slices]
        if "[" in text and not self.stepper.knows(text) and self.stepper.knows(text.split("[")[0]):
            raise StepperError(f"Bad slice {text}: its brackets do not match.")
        return text, slices

    def select(self, text: str) -> Selection:
        """The tensor, or the part of it, that `NAME[SLICE]` stands for."""
        name, slices = self.split_slices(text)
        frame, tensor = self.stepper.locate_tensor(name)
        return self.part_of(name, tensor, self.stepper.view(frame, tensor), slices)

    def select_occurrence(self, text: str, number: int) -> Selection:
        """As `select`, but with the value from one of the times that it has been computed."""
        name, slices = self.split_slices(text)
        if not any(graph.find(name) for graph in self.stepper.run.closure.graph.with_bodies()):
            name = self.select(name).title
        tensor, value = occurrence(self.stepper.run, name, number)
        return self.part_of(name, tensor, read_only(value), slices)

    def part_of(self, name: str, tensor: Tensor, whole: Value, slices: list[str]) -> Selection:
        """The part of a value that some typed slices pick."""
        try:
            # The tensor's own name works bare, as in `x[x > 0]`.
            indices = [
                Expression(f"np.s_{s}").evaluate(self.stepper.peek, {name: whole}) for s in slices
            ]
        except StepperError as error:
            reason = str(error).replace("np.s_", "")
            raise StepperError(f"Bad slice of {tensor.name}. {reason}") from error
        return Selection(name, tensor.name + "".join(slices), whole, indices)

    def node_or_here(self, name: str | None) -> Position:
        """The node named, or else the one last reached, or else the next."""
        if name is not None:
            return self.stepper.locate_node(name)
        frame, reached = self.stepper.frame, self.stepper.reached
        if reached is not None and self.repl.call.error is None:
            return reached
        node = next(frame.pending(), None) or next(reversed(frame.closure.order), None)
        if node is None:
            raise StepperError("This call has no nodes.")
        return Position(frame, node)
