"""The page's two views of a graph: a diagram around the reported node, and a tree of modules."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from stepper.analysis.modules.tree import Module, module_tree
from stepper.analysis.report import Report, Site
from stepper.closure import Closure
from stepper.graph import Element, Node, Tensor, node_of
from stepper.page.summaries import ValueSummary

BOX_WIDTH, BOX_HEIGHT = 148, 60
_COLUMNS, _MOST_BOXES_IN_A_COLUMN, _LONGEST_NAME = 5, 4, 20
_GAP_ACROSS, _GAP_DOWN, _WIDE_GAP = 22, 8, 62


@dataclass(eq=False)
class Box:
    """A box in the diagram: a tensor that feeds the reported node, or that node or a later one."""

    element: Element
    x: float = 0
    y: float = 0
    is_origin: bool = False
    is_on_path: bool = False
    summary: ValueSummary | None = None
    #: How many of its inputs are not drawn, if any are.
    hidden_inputs: int = 0

    @property
    def node(self) -> Node:
        return node_of(self.element)

    @property
    def name(self) -> str:
        """Its name, shortened from the front. A node's only output has the node's name."""
        name, node = self.element.name, self.node
        name = node.name if len(node.outputs) == 1 and name.startswith(node.name) else name
        return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"


class Edge(NamedTuple):
    """An arrow between two boxes. It may stand for several nodes of the fault's path."""

    start: Box
    end: Box
    is_on_path: bool = False
    #: Says what it leaves out, such as "3 more".
    label: str = ""


@dataclass
class Diagram:
    """Boxes in columns, from left to right."""

    columns: list[list[Box]]
    edges: list[Edge] = field(default_factory=list)
    width: float = 0
    height: float = 0

    @property
    def boxes(self) -> list[Box]:
        return [box for column in self.columns for box in column]

    def label(self, summaries: Mapping[Element, ValueSummary]) -> None:
        """Give each box the summary of its value, where there is one."""
        for box in self.boxes:
            box.summary = summaries.get(box.element)


def draw(report: Report, site: Site, closure: Closure) -> Diagram:
    """A diagram of the reported node, its inputs, and the fault's path or else its consumers."""
    origin = Box(site.node, is_origin=True)
    diagram = Diagram([[origin]])
    nodes = closure.graph.nodes
    # The path begins with the site's own name, which in a body may be that of an outer node too.
    path = [nodes[name] for name in report.path[1:] if name in nodes]
    if path:
        _add_path(diagram, site, path)
    else:
        _add_consumers(diagram, origin, None if site.path else closure)
    while len(diagram.columns) < _COLUMNS and _add_inputs(diagram, None if site.path else closure):
        pass
    _lay_out(diagram)
    return diagram


def _add_path(diagram: Diagram, site: Site, path: list[Node]) -> None:
    shown = path if len(path) <= 2 else [path[0], path[-1]]
    boxes = [diagram.columns[0][0], *(Box(node, is_on_path=True) for node in shown)]
    labels = ["inside" if site.path else "", f"{len(path) - 2:,} more" if len(path) > 2 else ""]
    diagram.columns += [[box] for box in boxes[1:]]
    diagram.edges += [
        Edge(*ends, True, label) for ends, label in zip(pairwise(boxes), labels, strict=False)
    ]


def _add_consumers(diagram: Diagram, origin: Box, closure: Closure | None) -> None:
    users = dict.fromkeys(node for tensor in origin.node.outputs for node in tensor.consumers)
    running = [node for node in users if closure is None or node in closure.position]
    if boxes := [*map(Box, running[:_MOST_BOXES_IN_A_COLUMN])]:
        diagram.columns.append(boxes)
        diagram.edges += [Edge(origin, box) for box in boxes]


def _add_inputs(diagram: Diagram, closure: Closure | None) -> bool:
    """Add a first column for the inputs of the present one. Returns whether it had any."""

    def inputs_of(box: Box) -> Iterable[Tensor]:
        is_cut = closure is not None and box.node in closure.cut
        return () if is_cut else dict.fromkeys(box.node.inputs)

    column: dict[Tensor, Box] = {}
    for box in diagram.columns[0]:
        for tensor in inputs_of(box):
            if tensor in column or len(column) < _MOST_BOXES_IN_A_COLUMN:
                diagram.edges.append(Edge(column.setdefault(tensor, Box(tensor)), box))
            else:
                box.hidden_inputs += 1
    if column:
        diagram.columns.insert(0, [*column.values()])
    return bool(column)


def _lay_out(diagram: Diagram) -> None:
    pitch, labelled = BOX_HEIGHT + _GAP_DOWN, {edge.end for edge in diagram.edges if edge.label}
    rows = max(map(len, diagram.columns))
    x = -_GAP_ACROSS
    for column in diagram.columns:
        x += _WIDE_GAP if column[0] in labelled else _GAP_ACROSS
        for row, box in enumerate(column):
            box.x, box.y = x, (row + (rows - len(column)) / 2) * pitch
        x += BOX_WIDTH
    diagram.width, diagram.height = x, rows * pitch - _GAP_DOWN


# The tree of modules

_MOST_ROWS, _MOST_CHILDREN, _DEEPEST = 2000, 250, 16


@dataclass
class Row:
    """A module's row in the tree, with counts of the nodes inside it."""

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
    """The tree's root row, or None if there are no modules. A large tree loses inner rows first.

    `named` is the reported node and `marks` has a label for some others, whose modules always get
    rows. `unhealthy` are the nodes that gave a NaN or an Inf.
    """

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
    """Skip down through modules that only wrap another, unless they are items of a list."""
    while len(module.children) == 1 and not (module.nodes or module.name.isdigit()):
        (module,) = module.children.values()
    return module
