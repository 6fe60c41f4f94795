"""The rules by which torch's branches and loops pass through their bodies."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from itertools import count
from typing import TypeAlias

import torch

from stepper.graph import Graph, Pass, Value

Values: TypeAlias = Sequence[Value]
Passes: TypeAlias = Generator[Pass, Values, Values]


def _cond(predicate: Value, if_true: Graph, if_false: Graph, operands: Values) -> Passes:
    return (yield Pass(if_true if predicate else if_false, operands))


def _while_loop(test: Graph, body: Graph, carried: Values, shared: Values) -> Passes:
    for iteration in count():
        (goes_on,) = yield Pass(test, [*carried, *shared], iteration)
        if not goes_on:
            break
        carried = yield Pass(body, [*carried, *shared], iteration)
    return carried


def _scan(body: Graph, carried: Values, sequences: Values, shared: Values) -> Passes:
    rows = []
    for iteration, items in enumerate(zip(*sequences, strict=True)):
        outputs = yield Pass(body, [*carried, *items, *shared], iteration)
        rows.append(outputs[len(carried) :])
        carried = outputs[: len(carried)]
    columns = zip(*rows, strict=True)
    return [*carried, *(None if column[0] is None else torch.stack(column) for column in columns)]


def _map(body: Graph, sequences: Values, shared: Values) -> Passes:
    return _scan(body, (), sequences, shared)


#: Each takes the arguments of the op of its name, with a `Graph` in the place of each function.
RULES: dict[str, Callable[..., Passes]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
