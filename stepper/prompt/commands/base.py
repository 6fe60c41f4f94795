"""What every group of commands shares: the prompt, the stepper, and reading `NAME[SLICE]`."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import cmd2

from stepper.engine.inspector import Position
from stepper.engine.node_stepper import NodeStepper
from stepper.engine.occurrences import occurrence
from stepper.errors import StepperError
from stepper.graph import Element, Tensor, Value
from stepper.prompt.expressions import Expression
from stepper.prompt.prompt import Prompt
from stepper.prompt.syntax import words
from stepper.text import abridged, one_line
from stepper.values.arrays import read_only


class TensorSlice(NamedTuple):
    """A tensor's value, with the slices that the user typed after its name."""

    #: The name as it was typed.
    name: str
    #: The tensor's own name, with the slices as they were typed.
    title: str
    whole: Value
    slices: list[Any]

    @property
    def heading(self) -> str:
        """The line above a picture or a table of it."""
        return f'Tensor "{one_line(self.title)}":'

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
        return Expression(text).evaluate(self.repl.call.names.peek)

    def resolve(self, name: str) -> str | Element:
        """What to give the stepper for a whole name, a part of one, or a row number."""
        return self.repl.call.names.resolve(name)

    def tensor_name(self, name: str) -> str:
        """The whole name of the tensor that a whole name, a part of one, or a row number means."""
        found = self.resolve(name)
        return found if isinstance(found, str) else self.stepper.locate_tensor(found)[1].name

    def as_name(self, text: str) -> str | None:
        """The text without any quotes if it is `NAME[SLICE]`, or None if it is an expression."""
        if self.stepper.knows(text):
            return text
        found = [word.text for word in words(text)]
        if len(found) != 1:
            return None
        try:
            name, _ = self.split_slices(found[0])
        except StepperError:
            return None
        if self.repl.call.names.is_whole(name) or re.fullmatch(r"#?\d+", name):
            return found[0]
        try:
            return None if all(map(self.stepper.knows, Expression(text).unbound)) else found[0]
        except StepperError:
            return found[0]

    def split_slices(self, text: str) -> tuple[str, list[str]]:
        """Split `NAME[SLICE]` into a name and slices. A known name may contain brackets itself."""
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

    def select(self, text: str | None) -> TensorSlice:
        """The tensor or the part of it that `NAME[SLICE]` stands for, or the current node's."""
        if text is None:
            frame, node = self.repl.call.current
            tensor = self._main_tensor(Position(frame, node))
            if not node.outputs:
                frame = self.stepper.run.root
            return self.part_of(tensor.name, tensor, self.stepper.view(frame, tensor), [])
        name, slices = self.split_slices(text)
        frame, tensor = self.stepper.locate_tensor(self.resolve(name))
        return self.part_of(name, tensor, self.stepper.view(frame, tensor), slices)

    def select_occurrence(self, text: str | None, number: int) -> TensorSlice:
        """As `select`, but with the value from the `number`-th time that a loop computed it."""
        if text is None:
            name, slices = self._main_tensor(self.repl.call.current).name, list[str]()
        else:
            name, slices = self.split_slices(text)
            name = self.tensor_name(name)
        tensor, value = occurrence(self.stepper.run, name, number)
        return self.part_of(name, tensor, read_only(value), slices)

    def _main_tensor(self, position: Position) -> Tensor:
        """A node's first output that is used or, if it has none, the variable that it updates."""
        frame, node = position
        used = [tensor for tensor in node.outputs if tensor in frame.closure.tensors]
        tensors = used or node.outputs or [s.tensor for s in node.updates if s.tensor is not None]
        if not tensors:
            raise StepperError(f"The current node, {node.name}, has no output. Give a NAME.")
        if len(tensors) > 1:
            others = one_line(abridged([tensor.name for tensor in tensors[1:]]))
            self.repl.say(f"The current node also gives {others}.")
        return tensors[0]

    def part_of(self, name: str, tensor: Tensor, whole: Value, slices: list[str]) -> TensorSlice:
        """The part of a value that some typed slices pick."""
        try:
            # The tensor's own name works bare, as in `x[x > 0]`.
            peek = self.repl.call.names.peek
            indices = [Expression(f"np.s_{s}").evaluate(peek, {name: whole}) for s in slices]
        except StepperError as error:
            reason = str(error).replace("np.s_", "")
            raise StepperError(f"Bad slice of {tensor.name}. {reason}") from error
        return TensorSlice(name, tensor.name + "".join(slices), whole, indices)

    def node_or_here(self, name: str | None) -> Position:
        """The node named, or else the current one."""
        if name is None:
            return self.repl.call.current
        return self.stepper.locate_node(self.resolve(name))
