"""Reads the inputs that `--feed` and `--feeds` give: expressions, .npy and .npz files, folders."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from stepper.engine.backend import Backend
from stepper.engine.capabilities import SideFiles
from stepper.errors import StepperError, suggestion
from stepper.graph import Graph, Tensor, Value, only_tensor
from stepper.prompt.expressions import Expression
from stepper.text import abridged
from stepper.values.archives import load_archive, load_array


def is_data_set(path: Path | None) -> bool:
    """Whether `--feeds` names a folder of many feeds."""
    return path is not None and path.is_dir() and not _is_test_data(path)


def feeds_in(folder: Path) -> list[Path]:
    """The .npz files in a folder of feeds, and its folders of ONNX test data, sorted by name."""
    paths = [path for path in _entries(folder) if _is_feed(path)]
    if not paths:
        raise StepperError(f"{folder} has no .npz files, and no test_data_set_N folders.")
    return paths


def passed_over(folder: Path) -> list[str]:
    """The names of the entries of a folder of feeds that are neither feeds nor a model."""
    others = (path for path in _entries(folder) if not _is_feed(path))
    return [f"{p.name}/" if p.is_dir() else p.name for p in others if p.suffix.lower() != ".onnx"]


def _entries(folder: Path) -> list[Path]:
    # File managers leave hidden files, such as .DS_Store.
    return sorted(folder.glob("[!.]*"))


def _is_feed(path: Path) -> bool:
    return path.suffix.lower() == ".npz" or _is_test_data(path)


def _is_test_data(path: Path) -> bool:
    return path.is_dir() and (
        path.name.startswith("test_data_set_") or any(path.glob("input_0.pb"))
    )


def given_feeds(
    backend: Backend, archive: Path | None, assignments: Sequence[str], tell: Callable[[str], None]
) -> dict[Tensor, Value]:
    """The feeds in an archive, overridden by the `NAME=VALUE` assignments of `--feed`."""
    feeds = {} if archive is None else _feeds_from_archive(backend, archive, tell)
    return feeds | _feeds_from_options(backend.graph, assignments)


def _feeds_from_archive(
    backend: Backend, path: Path, tell: Callable[[str], None]
) -> dict[Tensor, Value]:
    """A model's inputs, out of a .npz file or a folder of ONNX test data."""
    if is_data_set(path):
        raise StepperError(f"{path} is a folder of feeds, and this command takes just one.")
    if path.is_dir():
        if not isinstance(backend, SideFiles):
            raise StepperError(f"{path} is ONNX's test data, which only an ONNX model takes.")
        return backend.read_test_data(path)
    graph = backend.graph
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


def _feeds_from_options(graph: Graph, options: Sequence[str]) -> dict[Tensor, Value]:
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
        feeds[only_tensor(graph.get(name))] = _value_of(text)
    return feeds


def _value_of(text: str) -> Value:
    is_file = text.lower().endswith((".npy", ".npz")) or names_a_file(text)
    return load_array(Path(text)) if is_file else Expression(text).evaluate()


def shapes_fed(options: Sequence[str], archive: Path | None) -> dict[str, tuple[int, ...]]:
    """The shapes of the feeds by name, for a model that needs them before it has a graph."""
    if archive is not None and is_data_set(archive):
        archive = feeds_in(archive)[0]
    values = {} if archive is None or archive.is_dir() else load_archive(archive, bool)[0]
    for name, equals, text in (option.partition("=") for option in options):
        if equals:
            values[name.strip()] = _value_of(text.strip())
    return {name: np.shape(value) for name, value in values.items()}


def names_a_file(text: str) -> bool:
    """Whether text is the path of an existing file. A number such as `1.5` never is."""
    return os.path.splitext(text)[1][1:2].isalpha() and os.path.isfile(os.path.expanduser(text))
