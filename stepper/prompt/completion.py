"""What Tab offers for a name or a module, and how the menu shows it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import cmd2

from stepper.engine.frame import Frame
from stepper.graph import Role
from stepper.prompt.names import contains, modules_of, names_of
from stepper.prompt.render.tables import shortened, without_shared_start

_MOST_COMPLETIONS = 500


def names_with(frames: Sequence[Frame], text: str) -> Iterator[str]:
    """The names that contain some text. A node with one output is offered by its own name only."""
    holds = contains(text)
    graph = frames[0].closure.graph
    yield from (
        a for a in (*graph.input_aliases, *graph.output_aliases) if holds(a) and a.isprintable()
    )
    nodes = [node for frame in reversed(frames) for node in frame.closure.order]
    by_output = {node for node in nodes for tensor in node.outputs if holds(tensor.name)}
    for node in (node for node in nodes if node in by_output or holds(node.name)):
        names = [name for name in names_of(node) if holds(name) and name.isprintable()]
        redundant = len(node.outputs) == 1 and len(names) == 2 and names[1].startswith(names[0])
        yield from names[:1] if redundant or node.role is Role.CONSTANT else names


def modules_with(frames: Sequence[Frame], text: str) -> Iterator[str]:
    """The module paths that contain some text."""
    holds = contains(text)
    paths = modules_of(node for frame in frames for node in frame.closure.order)
    return (path for path in paths if holds(path) and path.isprintable())


def menu(
    names: Iterable[str], text: str, as_inserted: Callable[[str], str], columns: int
) -> cmd2.Completions:
    """The completion menu, with the names that begin with the typed text first.

    Names are shortened to fit two columns, unless two of them would then look the same.
    """
    found = sorted(dict.fromkeys(names), key=lambda name: not name.startswith(text))
    found = found[:_MOST_COMPLETIONS]
    half = max(columns // 2 - 4, 10)
    ends = without_shared_start(found) if any(len(name) > half for name in found) else found
    shown = shortened(ends, half)
    if len(set(shown)) < len(found):
        shown = shortened(ends, 2 * half)
    items = [
        cmd2.CompletionItem(as_inserted(name), display=short)
        for name, short in zip(found, shown, strict=True)
    ]
    return cmd2.Completions(items=items, is_sorted=True)
