"""Picking nodes by the patterns that the user types."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TypeAlias

from stepper.errors import StepperError
from stepper.graph import Node

Test: TypeAlias = Callable[[str], object]


def regex(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """A compiled regular expression, or an error that says what is wrong with it."""
    try:
        return re.compile(pattern, flags)
    except re.error as error:
        raise StepperError(f"Bad regular expression {pattern}: {error}") from error


def matcher(pattern: str, texts: Collection[str]) -> Test:
    """The narrowest reading that picks something: a regex from the start, anywhere, or a glob."""
    readings: list[Test] = []
    with suppress(re.error):
        readings += [re.compile(pattern).match, re.compile(pattern).search]
    readings += [lambda text: text == pattern or fnmatchcase(text, pattern)]
    return next((test for test in readings if any(map(test, texts))), None) or regex(pattern).match


def in_module(node: Node, path: str) -> bool:
    """Whether the path, with dots or slashes, is some whole components of the node's module."""
    return f".{path.replace('/', '.').strip('.')}." in f".{node.module.replace('/', '.')}."


def modules_of(nodes: Iterable[Node]) -> Iterator[str]:
    """The paths of the nodes' modules, and of those that they are in."""
    for path in dict.fromkeys(node.module for node in nodes if node.module):
        yield from (path[:end] for end, character in enumerate(path) if end and character in "./")
        yield path


def node_filter(
    nodes: Iterable[Node], name: str | None = None, op: str | None = None, module: str | None = None
) -> Callable[[Node], bool]:
    """Picks by name (a node's or its outputs'), op type and module, as read against `nodes`."""
    nodes = list(nodes) if name or op else []
    by_op = matcher(op, {node.op for node in nodes}) if op else None
    by_name = matcher(name, [text for node in nodes for text in names_of(node)]) if name else None
    return lambda node: (
        (by_op is None or bool(by_op(node.op)) or node.word == op)
        and (by_name is None or any(map(by_name, names_of(node))))
        and (module is None or in_module(node, module))
    )


def names_of(node: Node) -> list[str]:
    """A node's own name, and those of its outputs."""
    return [node.name, *(tensor.name for tensor in node.outputs)]
