"""Nodes as text: rows in execution order, trees of edges, one node's details, and its source."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stepper.engine.frame import Frame
from stepper.engine.node_stepper import NodeStepper
from stepper.graph import Node, Role, Tensor
from stepper.prompt.render.tables import (
    columns,
    cropped,
    cropped_at_a_word,
    short_op,
    short_value,
    shortened,
)
from stepper.prompt.render.tensors import summary
from stepper.sources import SavedLine, SourceLine
from stepper.text import one_line
from stepper.values.arrays import shape_text
from stepper.values.dtypes import dtype_name

LEGEND = [
    "Legend: P placeholder, U cannot be injected, H holds a handle,",
    "        I holds an intermediate, O overridden, D dirty variable",
]
_ROWS_AROUND = 5
_SHORTEST_NAME, _SHORTEST_OP = 20, 11
_MOST_TREE_LINES = 1000


def labels(stepper: NodeStepper, frame: Frame, node: Node) -> str:
    """The six columns of letters that `LEGEND` explains."""
    kinds = stepper.feed_types(frame, node)
    overridden = stepper.FEED_TYPE_OVERRIDE in kinds
    flags = (
        node.role is Role.PLACEHOLDER,
        not any(tensor.feedable for tensor in node.outputs),
        stepper.FEED_TYPE_HANDLE in kinds and not overridden,
        stepper.FEED_TYPE_DUMPED_INTERMEDIATE in kinds and not overridden,
        overridden,
        node.role is Role.VARIABLE and stepper.is_dirty(node.reads[0]),
    )
    return "".join(letter if flag else " " for letter, flag in zip("PUHIOD", flags, strict=True))


def brief(stepper: NodeStepper, frame: Frame, tensor: Tensor, items: int = 4) -> str:
    """A summary of a tensor's value if one is held, or else its declared dtype and shape."""
    if tensor.node.role is Role.VARIABLE or tensor in frame.handles.held:
        value = stepper.stored(frame, tensor)
        return "uninitialized" if value is None and tensor.node.reads else summary(value, items)
    if tensor.dtype is None:
        return ""
    return f"{dtype_name(tensor.dtype)} {shape_text(tensor.shape)}".removesuffix(" ?")


def rows(
    stepper: NodeStepper,
    frame: Frame,
    nodes: Sequence[Node],
    pointer: Node | None,
    width: int | None = None,
) -> list[str]:
    """A row for each node, such as `-->(5 / 7)  [  H   ] c  Add`, with the arrow on `pointer`.

    To fit a width, a value shows fewer elements, ops and dtypes are abbreviated, and names lose
    their middles.
    """
    if not nodes:
        return []
    closure = frame.closure

    def start(node: Node) -> str:
        place = f"({closure.position[node] + 1} / {len(closure.order)})"
        return f"  {'-->' if node is pointer else '   '}{place}  [{labels(stepper, frame, node)}] "

    def value(node: Node, items: int) -> str:
        used = [tensor for tensor in node.outputs if tensor in closure.tensors]
        text = one_line(brief(stepper, frame, used[0], items)) if len(used) == 1 else ""
        return text or "skipped" * (node in frame.schedule.skipped and node not in frame.done)

    def widest(texts: Sequence[str]) -> int:
        return max(map(len, texts))

    starts = [*map(start, nodes)]
    margin = widest(starts)
    names, ops = [one_line(node.name) for node in nodes], [one_line(node.op) for node in nodes]
    values, gap = [value(node, 4) for node in nodes], "  "
    if width is not None:
        room = width - margin - 4
        if widest(names) + widest(ops) + widest(values) > room:
            ops = [*map(short_op, ops)]
            values = [value(node, 1) for node in nodes]
        if widest(names) + widest(ops) + widest(values) > room:
            values, gap, room = [*map(short_value, values)], " ", room + 2
        for_ops = room - min(widest(names), _SHORTEST_NAME) - widest(values)
        ops = [cropped(op, max(for_ops, _SHORTEST_OP)) for op in ops]
        # One long value, such as a string's, must not take the room of every name.
        for_names = max(room - widest(ops) - widest(values), min(room * 2 // 7, 24), 8)
        names = shortened(names, for_names)
    lines = columns([*zip(names, ops, values, strict=True)], gap=gap)
    lines = [head.rjust(margin) + line for head, line in zip(starts, lines, strict=True)]
    return lines if width is None else [cropped_at_a_word(line, width) for line in lines]


def around(frame: Frame, node: Node | None, count: int) -> Sequence[Node]:
    """`count` consecutive nodes of a frame, centred on this one. With None, the last `count`."""
    order = frame.closure.order
    middle = len(order) if node is None else frame.closure.position[node]
    first = max(0, min(middle - count // 2, len(order) - count))
    return order[first : first + count]


def place_of(frame: Frame) -> list[str]:
    """A heading that names the loops, branches and functions that a frame is inside, if any."""
    return [f"In {' > '.join(map(str, frame.path))}:"] if frame.path else []


def context_rows(
    stepper: NodeStepper, frame: Frame, node: Node | None, width: int | None
) -> list[str]:
    """What a move prints: the few rows around a node, with the arrow on it, under any heading."""
    return [*place_of(frame), *rows(stepper, frame, around(frame, node, _ROWS_AROUND), node, width)]


def node_lines(
    stepper: NodeStepper,
    frame: Frame,
    node: Node,
    attributes: bool,
    traceback: bool,
    width: int | None,
) -> list[str]:
    """What `node_info` prints of one node."""
    closure = frame.closure
    state = "has run" if node in frame.done else "not run"
    facts = [
        ("Op", node.op),
        (
            "State",
            "skipped" if node in frame.schedule.skipped and node not in frame.done else state,
        ),
        ("Computed by", node.computed_by),
        ("Module", node.module),
        ("Gradient of", node.forward.name if node.forward else ""),
        ("Source", str(node.source or "")),
        ("Updates", ", ".join(s.name for s in node.updates if s.tensor is not None)),
        ("Bodies", ", ".join(body.name or "unnamed" for body in node.bodies)),
        ("Undo", "cannot be undone" if node.role is Role.EFFECT else ""),
    ]
    lines = [f"Node {one_line(node.name)}", *(f"  {k}: {one_line(v)}" for k, v in facts if v)]

    def tensors(items: Sequence[Tensor]) -> list[list[str]]:
        known, most = closure.position, 4 if width is None or width >= 100 else 2
        return [[t.name, brief(stepper, frame, t, most) if t.node in known else ""] for t in items]

    sections = {
        "Inputs": tensors(node.inputs),
        "Control inputs": [[other.name, other.op] for other in node.control_inputs],
        "Outputs": tensors(node.outputs),
        "Recipients": [[other.name, other.op] for other in closure.successors[node]],
    }
    if attributes:
        sections["Attributes"] = [[f"{k}:", f"{v!s:.200}"] for k, v in node.attrs.items()] or [
            ["none"]
        ]
    if traceback:
        sections["Traceback"] = [[str(line)] for line in node.trace] or [["none was recorded"]]
    for title, table in sections.items():
        more = [[f"... and {len(table) - 50:,} more"]] * (len(table) > 50)
        fit = None if title in ("Attributes", "Traceback") else width
        listed = columns(table[:50] + more, indent="    ", width=fit)
        lines += [f"  {title}:", *listed] if table else []
    return lines


def tree(root: Node, children: Callable[[Node], list[tuple[str, Node]]], depth: int) -> list[str]:
    """Draw a node's inputs or consumers as a tree. A repeated node is expanded only once."""
    lines, opened = [f"{one_line(root.name)} ({one_line(root.op)})"], {root}
    stack = [("", 1, children(root)[::-1])]
    while stack and len(lines) < _MOST_TREE_LINES:
        indent, level, remaining = stack[-1]
        if not remaining:
            stack.pop()
            continue
        label, node = remaining.pop()
        below = children(node) if level < depth else []
        again = " (see above)" if below and node in opened else ""
        lines.append(
            f"{indent}{'|-' if remaining else '`-'} {one_line(f'{label} ({node.op})')}{again}"
        )
        if below and not again:
            opened.add(node)
            stack.append((indent + ("|  " if remaining else "   "), level + 1, below[::-1]))
    return lines + ["... and more. Use -d to limit the depth."] * any(rest for *_, rest in stack)


def source_lines(
    source: SourceLine, nodes: Sequence[Node], context: int, width: int | None
) -> list[str]:
    """The source around a node's line, with an arrow on it, unless the file has changed since."""
    code = dict(enumerate(source.file_lines(), 1))
    if not isinstance(source, SavedLine) and (
        source.line not in code or source.recorded not in code[source.line]
    ):
        return [f"{source.file} is missing or has changed. The model recorded:", f"  {source}"]
    return file_lines(source, nodes, context, width, arrow="->")


def file_lines(
    source: SourceLine, nodes: Sequence[Node], context: int, width: int | None, arrow: str = ""
) -> list[str]:
    """The source around a line. Each line has a comment that names the nodes that it made."""
    code = dict(enumerate(source.file_lines(), 1))
    if isinstance(source, SavedLine):
        # Only the lines that led to a node are saved.
        known = (line for node in nodes for line in node.trace if line.file == source.file)
        code = {line.line: line.code for line in (*known, source)}
    made: dict[int, list[str]] = {}
    for node in nodes:
        if node.source is not None and node.source.file == source.file:
            made.setdefault(node.source.line, []).append(node.name)
    lines = [f"{source.file}:"]
    for number in sorted(each for each in code if abs(each - source.line) <= context):
        names = made.get(number, [])
        line = f"{arrow * (number == source.line):2} {number:>4}  {code[number].rstrip()}"
        note = one_line(f"    # {', '.join(names[:3])}{', ...' * (len(names) > 3)}")
        room = len(note) if width is None else width - len(line)
        lines.append(line + cropped(note, room) if names and room >= min(len(note), 12) else line)
    return lines
