"""The feeds that a command line gives."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from stepper.errors import StepperError, suggestion
from stepper.graph import Graph, Tensor, Value, only_tensor
from stepper.prompt.expressions import Expression
from stepper.text import abridged
from stepper.values.archives import load_archive, load_array


def archives_in(folder: Path) -> list[Path]:
    """The .npz files of a folder of feeds, in order."""
    # Names that begin with a dot are the litter of file managers.
    files = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".npz")
    if not files:
        raise StepperError(f"{folder} has no .npz files.")
    return files


def feeds_from_archive(
    graph: Graph, path: Path, tell: Callable[[str], None]
) -> dict[Tensor, Value]:
    """The graph's inputs, out of a .npz file."""
    if path.is_dir():
        raise StepperError(f"{path} is a folder, which only `check` and `precision` take.")
    inputs = graph.placeholders()
    named = {name: tensor for tensor in inputs for name in graph.names_of(tensor)}
    values, others = load_archive(path, named.__contains__)
    if not values:
        raise StepperError(
            f"{path} has none of the model's inputs ({abridged([t.name for t in inputs])}). "
            f"It holds {abridged(others) or 'nothing'}."
        )
    if others:
        tell(f"Left out of {path}, since they are not inputs: {abridged(others)}.")
    return {named[name]: value for name, value in values.items()}


def feeds_from_options(graph: Graph, options: Sequence[str]) -> dict[Tensor, Value]:
    """Each option is `NAME=FILE.npy` or `NAME=EXPRESSION`."""
    feeds = {}
    for option in options:
        # A name may hold an equals sign itself.
        splits = [
            (option[:at].strip(), option[at + 1 :].strip())
            for at, c in enumerate(option)
            if c == "="
        ]
        if not splits:
            raise StepperError(f"--feed takes NAME=VALUE, not {option}.")
        name, text = next((s for s in splits if graph.find(s[0]) is not None), splits[0])
        if graph.find(name) is None:
            inputs = [graph.names_of(tensor)[0] for tensor in graph.inputs]
            near = suggestion(name, inputs).replace("\n", " ")
            raise StepperError(
                f"The model has no tensor named {name}. Its inputs: {abridged(inputs)}.{near}"
            )
        is_file = text.lower().endswith((".npy", ".npz")) or _names_a_file(text)
        feeds[only_tensor(graph.get(name))] = (
            load_array(Path(text)) if is_file else Expression(text).evaluate()
        )
    return feeds


def _names_a_file(text: str) -> bool:
    """A file such as `in.json`. A number is a number, even beside a file of that name."""
    return os.path.splitext(text)[1][1:2].isalpha() and os.path.isfile(os.path.expanduser(text))
