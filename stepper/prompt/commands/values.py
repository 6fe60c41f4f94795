"""Commands that show, save or inject values."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from stepper.analysis.statistics import statistics
from stepper.engine.frame import Frame
from stepper.errors import StepperError
from stepper.graph import Tensor, Value
from stepper.prompt.commands.base import Commands, TensorSlice
from stepper.prompt.expressions import Expression
from stepper.prompt.names import node_filter
from stepper.prompt.render import pictures
from stepper.prompt.render.tensors import (
    Ranges,
    statistics_lines,
    summary,
    tensor_lines,
    value_text,
)
from stepper.prompt.syntax import EVERYTHING, PICTURE, argument, command, flag, from_zero, positive
from stepper.saving.folder import partial_note
from stepper.sharing.calls import elements_read_so_far, values_from_zeroed_memory, whole_table_notes
from stepper.sharing.elements import Reads
from stepper.text import counted, one_line
from stepper.values.archives import save_archive, save_array
from stepper.values.arrays import describe
from stepper.values.conversion import convert

TENSOR = argument(
    "tensor",
    nargs="?",
    metavar="NAME[SLICE]",
    help="a tensor, or a part of one; by default, the current node's",
)
EXPRESSION = argument(
    "expression", metavar="EXPRESSION", help="Python with np, and tensors in backticks"
)
SAVE = argument(
    "-w", "--write", "--write_path", type=Path, metavar="FILE.npy", help="save the value too"
)
_MOST_PIXELS = 600


def _after_options(words: Sequence[str]) -> int:
    """Where the expression of `eval` begins."""
    position = 0
    while position < len(words) and words[position] in (*EVERYTHING.names, *SAVE.names):
        position += 2 if words[position] in SAVE.names else 1
    return position


def _ranges(text: str | None) -> Ranges:
    if text is None:
        return ()
    try:
        bounds = np.array(Expression(text).evaluate(), float, ndmin=2)
        if bounds.shape[1:] == (2,) and (bounds[:, 0] <= bounds[:, 1]).all():
            return [(low, high) for low, high in bounds]
    except (ValueError, TypeError):
        pass
    raise StepperError(f"Bad ranges {text}. Write [LOW, HIGH], or [[LOW, HIGH], [LOW, HIGH]].")


class ValueCommands(Commands):
    """The commands that show or save values."""

    DEFAULT_CATEGORY = "Look at values"

    @command(
        TENSOR,
        EVERYTHING,
        argument(
            "-r", "--ranges", metavar="RANGES", help="highlight and count values, as in [0, 1]"
        ),
        argument(
            "-n",
            "--number",
            type=from_zero,
            metavar="N",
            help="in a loop, which of its values so far, from 0",
        ),
        flag("-s", "--numeric_summary", help="add what `stats` shows"),
        SAVE,
        aliases=("pt",),
        example="pt ph[:, 1]",
    )
    def do_print_tensor(self, args: Namespace) -> None:
        """Print a tensor's value."""
        if args.number is None:
            selection = self.select(args.tensor)
        else:
            selection = self.select_occurrence(args.tensor, args.number)
        value, ranges = selection.value, _ranges(args.ranges)
        self._save(args.write, value)
        lines = tensor_lines(selection.heading, value, self.repl.format(), args.all, ranges)
        if args.numeric_summary:
            lines[-2:-2] = statistics_lines(statistics(value))
        self.repl.page(lines)

    def _save(self, path: Path | None, value: Value) -> None:
        if path is not None:
            save_array(path, value)
            self.repl.say(f"Saved to {path}")

    @command(
        EXPRESSION,
        EVERYTHING,
        SAVE,
        aliases=("ev",),
        expression_at=_after_options,
        example="eval `a` + `b`",
    )
    def do_eval(self, args: Namespace) -> None:
        """Print the value of an expression."""
        # tfdbg wants an expression with spaces in quotes.
        quoted = re.fullmatch(
            r"""(["'])((?:(?!\1).)*(?:`|np\.)(?:(?!\1).)*)\1""", args.expression.strip()
        )
        value = self.evaluate(quoted[2] if quoted else args.expression)
        self._save(args.write, value)
        self.repl.page([value_text(value, self.repl.format(), args.all)])

    @command(
        argument(
            "what",
            nargs="?",
            metavar="NAME[SLICE] | EXPRESSION",
            help="by default, the current node",
        ),
        aliases=("p",),
        expression_at=lambda words: 0,
        example="p ph.sum() + a",
    )
    def do_print(self, args: Namespace) -> None:
        """Print a tensor, or an expression in which a plain name needs no backticks."""
        text = (args.what or "").strip()
        name, style = self.as_name(text), self.repl.format()
        if text and name is None:
            self.repl.page([value_text(self.repl.value_of(Expression(text)), style)])
        else:
            selection = self.select(name)
            self.repl.page(tensor_lines(selection.heading, selection.value, style))

    @command(TENSOR, example="stats ph")
    def do_stats(self, args: Namespace) -> None:
        """Show a tensor's range, mean and deviation, and count its zeros, NaNs and Infs.

        The figures are those of the finite elements. Complex ones count by their magnitude.
        """
        selection = self.select(args.tensor)
        value = selection.value
        self.repl.say(
            f"{selection.heading} {describe(value)}", *statistics_lines(statistics(value))
        )

    @command(
        TENSOR,
        argument("-b", "--bins", type=positive, metavar="N", help="the number of bins"),
        PICTURE,
        example="hist ph",
    )
    def do_hist(self, args: Namespace) -> None:
        """Draw a histogram of a tensor."""
        selection = self.select(args.tensor)
        value = selection.value
        found, bins = statistics(value), min(args.bins or (60 if args.write else 12), 1000)
        if args.write:
            pictures.save_histogram(args.write, selection.title, value, found, bins)
            self.repl.say(f"Saved to {args.write}")
        else:
            lines = pictures.histogram_lines(value, found, bins, self.repl.screen.columns)
            self.repl.say(selection.heading, *lines)

    @command(TENSOR, PICTURE, example="heat ph")
    def do_heat(self, args: Namespace) -> None:
        """Draw a tensor as a heat map, with NaN and Inf marked. Leading axes are stacked."""
        selection, screen = self.select(args.tensor), self.repl.screen
        if args.write:
            cells = pictures.heat_cells(selection.value, _MOST_PIXELS, _MOST_PIXELS)
            pictures.save_heat(args.write, selection.title, cells)
            self.repl.say(f"Saved to {args.write}")
        else:
            cells = pictures.heat_cells(
                selection.value, max(screen.lines - 5, 4), max(screen.columns - 4, 8)
            )
            self.repl.say(selection.heading, *pictures.heat_lines(cells))

    @command(
        argument("file", type=Path, metavar="FILE.npz", help="the file to write"),
        argument("pattern", nargs="?", metavar="RE", help="only tensors with such a name"),
        example="dump values.npz",
    )
    def do_dump(self, args: Namespace) -> None:
        """Save the feeds and the tensors computed so far. `--feeds` reads the file back."""
        stepper, frames = self.stepper, self.stepper.run.frames
        given = [(frame, tensor) for frame in frames for tensor in frame.given]
        at_hand = {tensor.name: (frame, tensor) for frame, tensor in (*given, *stepper.computed())}
        picks = node_filter((tensor.node for _, tensor in at_hand.values()), args.pattern)
        chosen = {n: (f, t) for n, (f, t) in at_hand.items() if picks(t.node) and t.feedable}
        if not chosen:
            raise StepperError("No tensor with a value matches, so nothing was written.")
        run, tensors = stepper.run, [tensor for _, tensor in chosen.values()]
        reads = Reads({}) if args.pattern else elements_read_so_far(run)
        clean = values_from_zeroed_memory(run, tensors)

        def shared(frame: Frame, tensor: Tensor) -> Value:
            if tensor not in clean and tensor not in reads.masks:
                return stepper.stored(frame, tensor)
            value = clean[tensor] if tensor in clean else frame.value(tensor)
            return run.backend.to_numpy(reads.trim(run.backend, tensor, value))

        count = save_archive(args.file, ((name, shared(*at)) for name, at in chosen.items()))
        self.repl.say(f"Saved {counted(count, 'tensor')} to {args.file}")
        if partial := [tensor.name for tensor in tensors if tensor in reads.masks]:
            self.repl.say(partial_note(partial), "To save one whole, give a pattern that names it.")
        for note in [] if args.pattern else whole_table_notes(tensors, reads.masks):
            self.repl.say(note)


class InjectionCommands(Commands):
    """The commands that inject values and take them back."""

    DEFAULT_CATEGORY = "Change"

    @command(
        argument("tensor", metavar="NAME[SLICE]", help="a tensor, or the part of it to change"),
        EXPRESSION,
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
        call.kept_injections.discard((frame.path, tensor))
        if call.error is not None:
            call.kept_injections.add((frame.path, tensor))
            call.repaired = True
        self.repl.say(one_line(f"Injected {tensor.name}: {summary(stepper.peek(name))}"))

    @command(
        argument("tensor", metavar="NAME", help="an injected tensor"),
        aliases=("uninject",),
        example="uninject d",
    )
    def do_remove_override(self, args: Namespace) -> None:
        """Take an injection back."""
        name = self.tensor_name(args.tensor)
        self.stepper.remove_override(name)
        self.repl.say(one_line(f"Removed the injection into {name}."))


def _with_part(selection: TensorSlice, part: Value) -> Value:
    """A copy of the whole tensor, with new values in the sliced part."""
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
