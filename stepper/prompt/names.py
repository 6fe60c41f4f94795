"""Finds the nodes and tensors that a user means by what they type.

That may be a whole name, a unique end or part of one, a row number, a regular expression or a glob,
a module's path, or `FILE.py:LINE`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from pathlib import Path
from typing import TypeAlias

from stepper.closure import Closure
from stepper.engine.frame import Frame
from stepper.engine.node_stepper import NodeStepper
from stepper.errors import StepperError, suggestion
from stepper.graph import Element, Node, Role, Value, node_of
from stepper.prompt.render.tables import GAP, columns, shortened
from stepper.sources import is_users
from stepper.text import one_line

_MOST_LISTED = 12
# A shorter piece of a word is more likely a typo than an abbreviation.
_SHORTEST_PIECE = 3
_GAPS = re.compile(rf"(?:{GAP}|\.\.\.|\*)+")
# Not between two digits, so that layer.1 is no part of layer.10.
_NUMBER_EDGE = r"(?!(?<=\d)\d)"
_FILE_LINE = re.compile(r"(.+\.py):([0-9]{1,9})", re.IGNORECASE)


Test: TypeAlias = Callable[[str], object]


class AmbiguousNameError(StepperError):
    """What was typed may mean several things."""


class NameResolver:
    """Looks up typed names in one call. Row numbers are those of the frame that `rows` gives."""

    def __init__(self, stepper: NodeStepper, rows: Callable[[], Frame]) -> None:
        self._stepper = stepper
        self._rows = rows
        # A breakpoint's condition asks for the same name after every node.
        self._matches: dict[tuple[str, Closure], list[Element]] = {}

    def is_whole(self, text: str) -> bool:
        """Whether text is a whole name in the graph, even of a node that this call does not run."""
        graph = self._stepper.run.closure.graph
        return self._stepper.knows(text) or any(each.find(text) for each in graph.with_bodies())

    def resolve(self, text: str) -> str | Element:
        """The node or tensor that text means, or its whole name, as the stepper's methods take it.

        The innermost open frame is searched first, and bodies that are not running last.
        """
        if self._stepper.knows(text):
            return text
        frames = self._stepper.run.frames
        is_new = (text, frames[0].closure) not in self._matches
        if is_new and self.is_whole(text):
            return text
        if row := re.fullmatch(r"#?([0-9]{1,18})", text):
            return self._row(int(row[1]))
        for frame in reversed(frames):
            if (text, frame.closure) not in self._matches:
                found = matches(text, frame.closure.order)
                if len(found) == 1:
                    self._refuse_a_variable(text, found[0])
                self._matches[text, frame.closure] = found
        for frame in reversed(frames):
            if found := self._matches[text, frame.closure]:
                return self._only(text, found)
        bodies = (body for node in frames[0].closure.order for body in node.bodies)
        if found := matches(text, [node for body in bodies for node in body.all_nodes()]):
            return self._only(text, found).name
        raise StepperError(
            f"{text} is not in the transitive closure of this stepper instance."
            + (self._as_module(text) or self._near(text) + self._as_variable(text))
        )

    def whole_name(self, text: str) -> str:
        """The whole name of the node or tensor that text means."""
        found = self.resolve(text)
        return found if isinstance(found, str) else found.name

    def peek(self, text: str) -> Value:
        """A read-only view of the value of the tensor that a typed name stands for."""
        return self._stepper.peek(self.resolve(text))

    def to_type(self, element: Element) -> str:
        """A short way to type a node in a hint: its name or, if that is long, its row."""
        position = self._rows().closure.position.get(node_of(element))
        if position is None or len(element.name) <= 40:
            return as_typed(element.name)
        return f"#{position + 1}" if self.is_whole(str(position + 1)) else str(position + 1)

    def _row(self, number: int) -> Node:
        order = self._rows().closure.order
        if not 1 <= number <= len(order):
            raise StepperError(f"There is no row {number}. The rows are 1 to {len(order)}.")
        return order[number - 1]

    def _only(self, text: str, found: Sequence[Element]) -> Element:
        if len(found) == 1:
            return found[0]
        listed = found[:_MOST_LISTED]
        rows = [self._row_of(each) for each in listed]
        names = shortened([one_line(each.name) for each in listed], 70)
        lines = [
            f"{text} matches {len(found):,} names. Give more of one, or its row number:",
            *columns([*zip(rows, names, strict=True)], right=(0,), indent="  "),
        ]
        if len(found) > len(listed):
            lines.append(f"  ... and {len(found) - len(listed):,} more. A * stands for any text.")
        raise AmbiguousNameError("\n".join(lines) + self._as_module(text))

    def _row_of(self, element: Element) -> str:
        return str(self._rows().closure.position.get(node_of(element), -1) + 1 or "")

    def _nodes(self) -> list[Node]:
        return [node for frame in self._stepper.run.frames for node in frame.closure.order]

    def _refuse_a_variable(self, text: str, found: Element) -> None:
        """Refuse to take `out` for a part of `dropout` if the program has a variable `out`."""
        if not text.isidentifier() or text in re.split("[./:]", found.name):
            return
        variable = PythonVariable(text, self._nodes())
        if variable.is_set and {*variable.nodes} != {node_of(found)}:
            raise AmbiguousNameError(
                f"{text} is only a part of the name {one_line(found.name)}."
                + self._as_variable(text)
            )

    def _as_variable(self, text: str) -> str:
        """A hint for an error message, if text is the name of a Python variable."""
        name = re.split(r"[.\[]", text)[0]
        variable = PythonVariable(name, self._nodes())
        if not variable.is_set:
            return ""
        lines = ["", f"stepper knows nodes, not Python variables such as {name}."]
        rows = [
            (self._row_of(node), one_line(node.name), one_line(place))
            for node, place in variable.nodes.items()
        ]
        if not rows:
            return "\n".join([*lines, "`list` shows the nodes that each line makes."])
        table = columns(rows[:_MOST_LISTED], right=(0,), indent="  ")
        return "\n".join([*lines, "The last node of each line that sets it, with its row:", *table])

    def _as_module(self, text: str) -> str:
        """A hint for an error message, if text is the path of a module."""
        if text.strip("./") and any(in_module(node, text) for node in self._nodes()):
            return f"\nIt is a module. To list its nodes: lt -m {as_typed(text)}"
        return ""

    def _near(self, text: str) -> str:
        names = {name for node in self._nodes() for name in names_of(node)}
        depth = len(re.findall(r"[./]", text)) + 1
        ends = {"".join(re.split(r"([./])", name)[1 - 2 * depth :]) for name in names}
        return suggestion(text, names | ends)


def matches(text: str, nodes: Sequence[Node]) -> list[Element]:
    """The nodes and tensors whose names contain text, by the strictest rule that finds any."""
    for rule in _match_rules(text):
        found: list[Element] = []
        for node in nodes:
            found += [node] if rule(node.name) else [t for t in node.outputs if rule(t.name)]
        if found:
            return found
    return []


def contains(text: str) -> Callable[[str], object]:
    """A test of whether a name contains text anywhere, in either case. Completion uses it."""
    holds = _pattern(text, flags=re.IGNORECASE)
    # A plain search for one piece rules out most names, and is several times as fast.
    piece = max(re.split("[./]", _GAPS.sub("/", text)), key=len).lower()
    return lambda name: piece in name.lower() and holds(name)


def _match_rules(text: str) -> Iterator[Callable[[str], object]]:
    """Tests of a name, strictest first: its end before its middle, whole words before pieces."""
    if not _GAPS.sub("", text):
        return
    start, end = r"(?<![^./:])" * text[0].isalnum(), r"(?![^./:])" * text[-1].isalnum()
    yield _pattern(text, start, r"\Z")
    yield _pattern(text, start, end)
    if len(text) >= _SHORTEST_PIECE:
        for flags in (re.NOFLAG, re.IGNORECASE):
            yield _pattern(text, _NUMBER_EDGE, r"\Z", flags)
            yield _pattern(text, _NUMBER_EDGE, _NUMBER_EDGE, flags)


def _pattern(text: str, start: str = "", end: str = "", flags: int = 0) -> Callable[[str], object]:
    """A search for text between two regular expressions. `*` is a wildcard; `.` matches `/` too."""
    pieces = ["[./]".join(map(re.escape, re.split("[./]", each))) for each in _GAPS.split(text)]
    whole = start + f"{_NUMBER_EDGE})(?>.*?{_NUMBER_EDGE}".join(pieces) + end
    # Atomic groups, so that many gaps take no longer than one.
    return re.compile(f"(?>.*?{whole})", flags | re.DOTALL).match


def as_typed(name: str) -> str:
    """A name as it must be typed in a command: in quotes, if it has a space."""
    return one_line(f'"{name}"' if re.search(r"\s", name) else name)


def regex(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """A compiled regular expression, or an error that says what is wrong with it."""
    try:
        return re.compile(pattern, flags)
    except re.error as error:
        raise StepperError(f"Bad regular expression {pattern}: {error}") from error


def matcher(pattern: str, texts: Collection[str]) -> Test:
    """A test for a pattern, by the first of these rules that matches any of the texts.

    It is a regular expression that matches from the start, one that matches anywhere, or a glob.
    """
    rules: list[Test] = []
    with suppress(re.error):
        rules += [re.compile(pattern).match, re.compile(pattern).search]
    rules += [lambda text: text == pattern or fnmatchcase(text, pattern)]
    return next((test for test in rules if any(map(test, texts))), None) or regex(pattern).match


def in_module(node: Node, path: str) -> bool:
    """Whether a node's module path contains this path, written with dots or with slashes."""
    return f".{path.replace('/', '.').strip('.')}." in f".{node.module.replace('/', '.')}."


def modules_of(nodes: Iterable[Node]) -> Iterator[str]:
    """The paths of the nodes' modules, and of those modules' parents."""
    for path in dict.fromkeys(node.module for node in nodes if node.module):
        yield from (path[:end] for end, character in enumerate(path) if end and character in "./")
        yield path


def node_filter(
    nodes: Iterable[Node], name: str | None = None, op: str | None = None, module: str | None = None
) -> Callable[[Node], bool]:
    """A test of a node by name, op type and module. Patterns are read to match among `nodes`."""
    nodes = list(nodes) if name or op else []
    by_op = matcher(op, {node.op for node in nodes}) if op else None
    by_name = matcher(name, [text for node in nodes for text in names_of(node)]) if name else None
    return lambda node: (
        (by_op is None or bool(by_op(node.op)) or node.op_kind == op)
        and (by_name is None or any(map(by_name, names_of(node))))
        and (module is None or in_module(node, module))
    )


def names_of(node: Node) -> list[str]:
    """A node's own name, and those of its outputs."""
    return [node.name, *(tensor.name for tensor in node.outputs)]


def _computes_forward(node: Node) -> bool:
    return node.forward is None and node.role not in (Role.CONSTANT, Role.VARIABLE)


class PythonVariable:
    """Where the user's files assign to a Python name, for an error that points to its nodes."""

    def __init__(self, name: str, nodes: Sequence[Node]) -> None:
        files = {line.file: line for node in nodes for line in node.trace if is_users(line.file)}
        spans = {
            file: _assignments("".join(line.file_lines())).get(name, [])
            for file, line in files.items()
        }
        self.is_set = any(spans.values())
        last = {
            (line.file, span.start): node
            for node in nodes
            if _computes_forward(node) and node.role is not Role.PLACEHOLDER
            for line in node.trace
            for span in spans.get(line.file, ())
            if line.line in span
        }
        #: The last node of each statement that sets it, with that statement's place.
        self.nodes = {node: f"{Path(file).name}:{line}" for (file, line), node in last.items()}


@lru_cache(maxsize=64)
def _assignments(source: str) -> dict[str, list[range]]:
    """The lines of each statement that assigns to a name."""
    found: dict[str, list[range]] = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return found
    for statement in ast.walk(tree):
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
            lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
            for each in ast.walk(statement):
                if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                    found.setdefault(each.id, []).append(lines)
    return found


class FileLine:
    """A source line as gdb and pdb name it: `train.py:21`. Any end of the file's path will do."""

    def __init__(self, file: str, line: int) -> None:
        self.file, self.line = file, line
        parts = Path(file).parts
        self._is_file: Callable[[str], bool] = cache(
            lambda path: Path(path).absolute().parts[-len(parts) :] == parts
        )

    @classmethod
    def parse(cls, text: str) -> FileLine | None:
        """The line that some text names, or None if it is not `FILE.py:LINE`."""
        found = _FILE_LINE.fullmatch(text)
        return cls(found[1], int(found[2])) if found else None

    def file_made(self, node: Node) -> bool:
        """Whether any line of the file is in the stack that made a node."""
        return any(self._is_file(line.file) for line in node.trace)

    def made(self, node: Node) -> bool:
        """Whether the line made a node that is not a gradient, a constant or a variable."""
        return _computes_forward(node) and any(
            line.line == self.line and self._is_file(line.file) for line in node.trace
        )
