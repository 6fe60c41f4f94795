"""The modules as rows that fold, with those that the report is about in sight."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from stepper.analysis.modules.tree import Module, module_tree
from stepper.graph import Node

_MOST_ROWS, _MOST_CHILDREN, _DEEPEST = 2000, 250, 16


@dataclass
class Row:
    """A module, with the counts of all that is inside it."""

    name: str
    nodes: int
    unhealthy: int
    #: What the report says of its nodes, and of how many.
    marks: dict[str, int]
    #: Whether the node that the report names is inside it.
    has_site: bool
    children: list[Row] = field(default_factory=list)
    #: How many of its children have no row.
    hidden: int = 0


def rows_of(
    nodes: Iterable[Node], named: Node | None, marks: Mapping[Node, str], unhealthy: Container[Node]
) -> Row | None:
    """The root's row, or None if there are no modules. Outer levels are the last to be cut."""

    def row_of(module: Module, name: str) -> Row:
        inside = module.all_nodes()
        own = [marks[node] for node in inside if node in marks]
        counts = {mark: own.count(mark) for mark in dict.fromkeys(own)}
        bad = sum(node in unhealthy for node in inside)
        return Row(name, len(inside), bad, counts, named in inside)

    tree = module_tree(nodes)
    if not tree.children:
        return None
    root, left = row_of(tree, "all"), _MOST_ROWS
    queue = deque([(tree, root, 0)])
    while queue:
        module, row, depth = queue.popleft()
        for child in module.children.values() if depth < _DEEPEST else ():
            inner = _past_empty(child)
            child_row = row_of(inner, inner.path[len(child.path) - len(child.name) :])
            has_room = (left > 0 or row.has_site) and len(row.children) < _MOST_CHILDREN
            if has_room or child_row.has_site or child_row.marks:
                left -= 1
                row.children.append(child_row)
                queue.append((inner, child_row, depth + 1))
        row.hidden = len(module.children) - len(row.children)
    return root


def _past_empty(module: Module) -> Module:
    """A module that only holds another shares that one's row, unless it is one of a list."""
    while len(module.children) == 1 and not (module.nodes or module.name.isdigit()):
        (module,) = module.children.values()
    return module
