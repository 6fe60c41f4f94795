"""What `modules` prints: a table of one level of modules, and the faults found at any depth."""

from __future__ import annotations

from collections.abc import Sequence

from stepper.analysis.modules.health import ModuleFault, ModuleHealth, ModuleOverview
from stepper.analysis.modules.tree import Module
from stepper.analysis.statistics import Extent
from stepper.prompt.render.tables import shortened
from stepper.prompt.render.tensors import MARK, UNMARK
from stepper.text import counted, one_line

_HEADINGS = ("Module", "Nodes", "Params", "Time", "Outputs", "Zero", "|Grad|", "Zero", "Health")
_SHORTEST_NAME = 10
#: Each fault's word in the Health column, and the start of its line under the table.
_WORDS = {
    ModuleFault.NAN_OUTPUT: ("NaN", "NaN in outputs"),
    ModuleFault.INF_OUTPUT: ("Inf", "Inf in outputs"),
    ModuleFault.NAN_GRADIENT: ("NaN", "NaN in gradients"),
    ModuleFault.INF_GRADIENT: ("Inf", "Inf in gradients"),
    ModuleFault.DEAD: ("dead", "Dead, every output is 0"),
    ModuleFault.NO_GRADIENT: ("no grad", "Trainable, but has no gradient"),
    ModuleFault.ZERO_GRADIENT: ("vanished", "Vanished, every gradient is 0"),
    ModuleFault.TINY_GRADIENT: ("vanished", "Vanished, every gradient is under {least:.0e}"),
}


def overview_lines(survey: ModuleOverview, module: Module, width: int | None) -> list[str]:
    """What `modules` prints of one module: a row for each of its children, and one for it all."""
    parent, children = _level(survey, module)
    summary = survey.summaries[module]
    rows = [_row(_name(child, parent), child, survey.summaries[child]) for child in children]
    in_rows = {node for child in children for node in child.all_nodes()}
    if children and (rest := [node for node in module.all_nodes() if node not in in_rows]):
        parameters = module.parameters() - sum(child.parameters() for child in children)
        rows.append(
            ["(other)", f"{len(rest):,}", _count(parameters), _time(survey.seconds_of(rest))]
        )
    rows.append(_row("(all)", module, summary))
    title = one_line(module.path or "The graph")
    inside = "" if parent is module else f", in {one_line(parent.path)}"
    lines = [
        f"{title} has {counted(len(children), 'module')}{inside}:"
        if children
        else f"{title} has no modules in it:",
        *_table(rows, width),
        *(_fault_line(survey, *each, width) for each in summary.places.items()),
        _hint(survey, module, children),
    ]
    return [line for line in lines if line]


def _level(survey: ModuleOverview, module: Module) -> tuple[Module, list[Module]]:
    """The parent and the modules to list. If it has only one child, that child's are listed."""

    def children_of(parent: Module) -> list[Module]:
        # TensorFlow opens a scope for one op's constants, and for a variable's read.
        return [
            child
            for child in parent.children.values()
            if child.parameters() or any(map(survey.flow.computes, child.all_nodes()))
        ]

    children = children_of(module)
    while len(children) == 1 and (below := children_of(children[0])):
        module, children = children[0], below
    return module, children


def _name(module: Module, parent: Module) -> str:
    """A module's name in a row. A bare index comes with its container's name: `layers.3`."""
    start = len(parent.path) - len(parent.name)
    return module.path[start:] if module.name.isdecimal() else module.name


def _row(name: str, module: Module, summary: ModuleHealth) -> list[str]:
    outputs, gradients = summary.outputs, summary.gradients
    return [
        one_line(name),
        f"{len(module.all_nodes()):,}",
        _count(module.parameters()),
        _time(summary.seconds),
        _range(outputs),
        _zeros(outputs),
        _number(gradients.largest) if gradients and gradients.finite else "",
        _zeros(gradients),
        _health(summary),
    ]


def _health(summary: ModuleHealth) -> str:
    if summary.places:
        # Its own fault comes before one of a module inside it.
        word = _WORDS[(summary.faults or [*summary.places])[0]][0]
        return word if summary.faults else f"has {word}"
    has_values = summary.outputs or summary.gradients
    if summary.seconds is None and not has_values:
        return "not run"
    if summary.is_unfinished:
        return "partly run"
    return "?" if summary.is_opaque else "ok" if has_values else ""


def _table(rows: Sequence[Sequence[str]], width: int | None) -> list[str]:
    """Lay out the rows, without empty columns. Gaps and then names shrink to fit the width."""
    filled = [[*row, *[""] * (len(_HEADINGS) - len(row))] for row in rows]
    names, *figures, healths = (
        [heading, *cells]
        for heading, *cells in zip(_HEADINGS, *filled, strict=True)
        if any(cells) or heading == _HEADINGS[-1]
    )
    figures = [[cell.rjust(max(map(len, column))) for cell in column] for column in figures]
    taken = sum(len(column[0]) for column in figures) + max(map(len, healths))
    gaps, longest = len(figures) + 2, max(map(len, names))
    gap = 2 if width is None or longest + taken + 2 * gaps <= width else 1
    if width is not None:
        names = shortened(names, max(width - taken - gap * gaps, _SHORTEST_NAME))
    alarms = {word for word, _ in _WORDS.values()}
    lines = []
    for name, *cells, health in zip(names, *figures, healths, strict=True):
        shown = f"{MARK}{health}{UNMARK}" if health.removeprefix("has ") in alarms else health
        lines.append(
            (" " * gap).join(["", name.ljust(max(map(len, names))), *cells, shown]).rstrip()
        )
    return lines


def _fault_line(
    survey: ModuleOverview, fault: ModuleFault, places: Sequence[Module], width: int | None
) -> str:
    """A line that names a fault, and as many of the modules that have it as fit."""
    paths = [one_line(place.path or "the graph") for place in places]
    title = _WORDS[fault][1].format(least=survey.least_gradient)
    for count in range(min(len(paths), 4), 0, -1):
        more = f" and {len(paths) - count:,} more" if paths[count:] else ""
        line = f"{title}: {', '.join(paths[:count])}{more}"
        if width is None or len(line) <= width:
            return line
    room = max((width or 0) - len(f"{title}: {more}"), _SHORTEST_NAME)
    return f"{title}: {shortened(paths, room)[0]}{more}"


def _hint(survey: ModuleOverview, module: Module, children: Sequence[Module]) -> str:
    if survey.summaries[module].seconds is None:
        return "None of it has run. `cont` runs the call."

    def severity(child: Module) -> tuple[int, bool, bool]:
        worst = min(
            map([*ModuleFault].index, survey.summaries[child].places), default=len(ModuleFault)
        )
        return worst, not child.parameters(), not _level(survey, child)[1]

    chosen = min(children, key=severity, default=module)
    if chosen is not module and _level(survey, chosen)[1]:
        return f"Look inside: modules {one_line(chosen.path)}"
    return f"List its nodes: lt -m {one_line(chosen.path)}" if chosen.path else ""


def _count(count: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.{1 if count < 99.95 * size else 0}f}{unit}"
    return str(count or "")


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    size, unit = (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms")
    return f"{size:.{1 if size < 9.95 else 0}f}{unit}" if size >= 0.1 else f"{size * 1e3:.0f}us"


def _number(value: float) -> str:
    """A number with about two significant digits, in as few characters as possible."""
    size = abs(float(value))
    if not size or 10 <= size < 1e4:
        return f"{float(value) or 0:.0f}"
    if 0.01 <= size < 10:
        return f"{float(value):.2g}"
    digit, _, exponent = f"{float(value):.0e}".partition("e")
    return f"{digit}e{int(exponent)}"


def _range(found: Extent | None) -> str:
    ends = {found.low: None, found.high: None} if found and found.finite else {}
    return "..".join(map(_number, ends))


def _zeros(found: Extent | None) -> str:
    """The share of zeros. It is never rounded to 0% or to 100%."""
    if found is None:
        return ""
    share = found.zeros / found.elements
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
