"""Commands that inject values."""

from __future__ import annotations

from argparse import Namespace

import numpy as np

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.prompt.commands.base import Commands, Selection
from stepper.prompt.render.tensors import summary
from stepper.prompt.syntax import argument, command
from stepper.text import one_line
from stepper.values.conversion import convert


class Changing(Commands):
    """The commands that inject values and take them back."""

    DEFAULT_CATEGORY = "Change"

    @command(
        argument("tensor", metavar="NAME[SLICE]", help="a tensor, or the part of it to change"),
        argument(
            "expression", metavar="EXPRESSION", help="Python with np, and tensors in backticks"
        ),
        aliases=("inject", "override_value", "override"),
        expression_at=lambda words: 1,
        example="inject d 20",
    )
    def do_inject_value(self, args: Namespace) -> None:
        """Give a tensor a value, as if it had been fed. Inside a body it lasts for that pass."""
        stepper, call = self.stepper, self.repl.call
        typed, slices = self.split_slices(args.tensor)
        name = self.resolve(typed)
        frame, tensor = stepper.locate_tensor(name)
        value = self.evaluate(args.expression)
        stepper.override_tensor(
            name, _with_part(self.select(args.tensor), value) if slices else value
        )
        call.standing.discard((frame.path, tensor))
        if call.error is not None:
            call.standing.add((frame.path, tensor))
            call.repaired = True
        self.repl.say(one_line(f"Injected {tensor.name}: {summary(stepper.peek(name))}"))

    @command(
        argument("tensor", metavar="NAME", help="an injected tensor"),
        aliases=("uninject",),
        example="uninject d",
    )
    def do_remove_override(self, args: Namespace) -> None:
        """Take an injection back."""
        key = self.resolve(args.tensor)
        name = key if isinstance(key, str) else self.stepper.locate_tensor(key)[1].name
        self.stepper.remove_override(name)
        self.repl.say(one_line(f"Removed the injection into {name}."))


def _with_part(selection: Selection, part: Value) -> Value:
    if not isinstance(selection.whole, np.ndarray | np.generic):
        raise StepperError(
            f"Only a dense tensor can be changed in part, and {selection.name} is not one."
        )
    whole = np.array(selection.whole)
    # Slicing the positions, not the values, serves masks and slices of slices alike.
    places = selection._replace(whole=np.arange(whole.size).reshape(whole.shape)).value
    try:
        whole.reshape(-1)[places] = convert(part, whole.dtype)[()]
    except ValueError as error:
        raise StepperError(f"Cannot inject into {selection.title}: {error}.") from error
    return whole
