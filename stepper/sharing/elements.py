"""Finds which elements of its inputs and constants a call reads.

A value that ops only index, slice, reshape or scale is followed until another op takes the result.
To see where an op took its elements from, its own kernel is run on a table of their positions. So
no op's indexing rules are repeated here, and one that does more than move elements is found out.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepper.engine.backend import Backend
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import OpError
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.arrays import leaves
from stepper.values.dtypes import Array, DType, float_info, is_float, is_text, widened

# The ops that move elements, or ignore them, and have no trait that says so.
_PICKING = {
    *("as_strided", "chunk", "compress", "diagonal", "dynamic_slice", "masked_select", "narrow"),
    *("splitv", "stridedslice", "take_along_dim", "tensor_split", "unfold", "unpack", "unstack"),
}
_REARRANGING = {
    *("copy", "dynamic_update_slice", "flip", "moveaxis", "movedim", "mT", "numpy_T", "ravel"),
    *("reshape_as", "rev", "reversev2", "roll", "slice_scatter", "swapaxes", "view_as"),
}
_IGNORING = {"empty", "normal", "oneslike", "shape", "size", "sym_size", "uniform", "zeroslike"}
# Each element of the result needs only the same one of a table, and a zero there does no harm.
_SCALING = {"add", "cast", "div", "mul", "sub"}
_NOT_DENSE = ("is_meta", "is_mkldnn", "is_quantized", "is_sparse", "is_sparse_csr")


def picks(node: Node) -> bool:
    """Whether a node's op may take only some of its input's elements, as indexing does."""
    traits = traits_of(node)
    if node.word in ("stack", "label_loss"):
        return False
    return traits.selects or traits.looks_up or node.word in _PICKING


def moves(node: Node) -> bool:
    """Whether a node's op may only pass on its input's elements, scale them, or ignore them."""
    traits = traits_of(node)
    is_known = traits.layout or traits.fills or node.word in _REARRANGING | _IGNORING | _SCALING
    return node.role is Role.OP and not node.bodies and (is_known or picks(node))


class _TableUse(NamedTuple):
    """One call of an op that moves elements, with the table at index `slot` of its arguments."""

    node: Node
    arguments: Sequence[Value]
    slot: int
    results: list[_Table]

    def run_on(self, table: Value) -> Sequence[Value]:
        assert self.node.compute is not None
        arguments = [*self.arguments[: self.slot], table, *self.arguments[self.slot + 1 :]]
        return self.node.compute(*arguments)[: len(self.results)]


@dataclass(eq=False)
class _Table:
    """A value whose reads are tracked: an input, a constant, or a slice or reshape of one."""

    tensor: Tensor
    value: Value
    #: How many elements that input or constant has.
    source_size: int
    is_scaled: bool = False
    moves: list[_TableUse] = field(default_factory=list)
    #: A mask of the elements that are read, or True for all of them and False for none.
    read: Array | bool = False


class ReadTracker:
    """Finds which elements of some values are read. Tell it of each node, then call `masks`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        #: In the order in which they were made.
        self._tables: list[_Table] = []
        #: Values that are kept alive only so that no other gets the same id.
        self._held: list[Value] = []
        self._by_id: dict[int, _Table] = {}
        self._by_tensor: dict[Tensor, _Table] = {}

    def follow(self, tensor: Tensor, value: Value) -> None:
        """Track an input or a constant. A constant in a loop is given again in each pass."""
        if tensor.form == "dense" and (size := self._size(value)):
            table = self._by_tensor.get(tensor) or self._by_id.get(id(value))
            table = table or self._add(tensor, value, size)
            self._held.append(value)
            self._by_id[id(value)] = self._by_tensor[tensor] = table

    def read_whole(self, values: Iterable[Value]) -> None:
        """Note that all the elements of these values are read."""
        for value in values:
            if table := self._by_id.get(id(value)):
                table.read = True

    def note_result(self, value: Value) -> None:
        """Note a value that the program keeps. That reads a slice, but not a whole buffer."""
        table = self._by_id.get(id(value))
        if table and (table.is_scaled or self._size(value) < table.source_size):
            table.read = True

    def note(
        self, node: Node, arguments: Sequence[Value], results: Sequence[Value], is_outermost: bool
    ) -> None:
        """Note a node that has run, and that has no bodies."""
        slot = self._table_position(node, arguments, results)
        self.read_whole(value for place, value in enumerate(arguments) if place != slot)
        table = None if slot is None else self._by_id.get(id(arguments[slot]))
        if slot is None or table is None or table.read is True:
            return
        made = []
        for tensor, value in zip(node.outputs, results, strict=False):
            result = self._by_id.get(id(value)) or self._add(tensor, value, table.source_size)
            result.is_scaled |= result is not table and (table.is_scaled or node.word in _SCALING)
            if is_outermost:
                self._by_tensor[tensor] = result
            made.append(result)
        if made != [table]:
            table.moves.append(_TableUse(node, arguments, slot, made))

    def note_not_run(self, node: Node, arguments: Sequence[Value]) -> None:
        """Note a node that failed or never ran. It reads all but a table that it indexes."""
        slot = self._table_position(node, arguments) if picks(node) else None
        self.read_whole(value for place, value in enumerate(arguments) if place != slot)

    def masks(self) -> dict[Tensor, Array]:
        """For each tensor of which some elements are not read, a mask of those that are."""
        for table in reversed(self._tables):
            if table.read is not True:
                table.read = self._elements_read(table)
        return {
            tensor: np.broadcast_to(table.read, self._backend.to_numpy(table.value).shape)
            for tensor, table in self._by_tensor.items()
            if table.read is not True
        }

    def _size(self, value: Value) -> int:
        """How many elements a dense array has. A single number is not followed."""
        shape = self._backend.shape_of(value)
        is_dense = not any(getattr(value, flag, False) for flag in _NOT_DENSE)
        return math.prod(shape) if shape and is_dense and None not in shape else 0

    def _add(self, tensor: Tensor, value: Value, source_size: int) -> _Table:
        table = _Table(tensor, value, source_size, read=not self._size(value))
        if not table.read:
            self._by_id[id(value)] = table
            self._tables.append(table)
        return table

    def _table_position(
        self, node: Node, arguments: Sequence[Value], results: Sequence[Value] = ()
    ) -> int | None:
        """Which of a node's arguments is the table, if its op only moves elements."""
        if not (moves(node) and node.inputs and arguments):
            return None
        if node.word in _SCALING:
            shapes = [self._backend.shape_of(value) for value in (arguments[0], *results)]
            return 0 if shapes[1:] == shapes[:1] else None
        if not traits_of(node).selects:
            return 0
        return max(range(len(node.inputs)), key=lambda slot: self._size(arguments[slot]))

    def _elements_read(self, table: _Table) -> Array | bool:
        used = [move for move in table.moves if any(r.read is not False for r in move.results)]
        if not used:
            return False
        scaled = [move for move in used if move.node.word in _SCALING]
        keeping_all = [*scaled, *(move for move in used if traits_of(move.node).layout)]
        if any(move.results[0].read is True for move in keeping_all):
            return True
        array = self._backend.to_numpy(table.value)
        read = np.zeros(array.shape, bool)
        for move in scaled:
            read |= move.results[0].read
        if probed := [move for move in used if move.node.word not in _SCALING]:
            with np.errstate(all="ignore"):
                positions = _positions_read(self._backend, table, array, probed)
            if positions is None:
                return True
            read.flat[positions] = True
        return bool(read.all()) or read


def _positions_read(
    backend: Backend, table: _Table, array: Array, used: Sequence[_TableUse]
) -> Array | None:
    """The flat positions that some ops' used results come from, or None if the ops do more."""
    results = [result for move in used for result in move.results]

    def used_parts(values: Iterable[Value]) -> Array:
        pairs = zip(values, results, strict=True)
        arrays = ((np.asarray(backend.to_numpy(value)), result.read) for value, result in pairs)
        return np.concatenate(
            [
                (each.ravel() if read is True else each[read]).astype(array.dtype)
                for each, read in arrays
                if read is not False
            ]
        )

    def probe(numbers: Array) -> Array:
        """What the ops give for a table that has these numbers, over and over."""
        filled = np.resize(numbers, array.shape)
        value = backend.from_numpy(filled, table.tensor, table.value)
        return used_parts(result for move in used for result in move.run_on(value))

    def written(numbers: Array) -> Array:
        return (
            numbers.astype(str).astype(object)
            if is_text(array.dtype)
            else numbers.astype(array.dtype)
        )

    def numbers_in(values: Array) -> Array:
        return np.asarray(values if is_text(array.dtype) else widened(values).real, np.int64)

    real, base = used_parts(result.value for result in results), _base(array.dtype)
    zeros, ones = (probe(written(np.full(min(array.size, 4096), n))) for n in (0, 1))
    is_moved = ~_same(zeros, ones)
    if numbers_in(zeros[is_moved]).any() or not _same(real, zeros)[~is_moved].all():
        return None
    positions, weight = np.zeros(is_moved.sum(), np.int64), 1
    while weight < array.size:
        digits = written(np.arange(min(base, -(-array.size // weight))))
        positions += weight * numbers_in(probe(digits.repeat(weight))[is_moved])
        weight *= base
    positions = positions.clip(0, array.size - 1)
    return positions if _same(real[is_moved], array.flat[positions]).all() else None


def _base(dtype: DType) -> int:
    """How many whole numbers, from 0 on, a dtype is sure to hold exactly."""
    if is_float(dtype):
        return 1 << min(int(float_info(dtype).nmant) + 1, 24)
    if dtype.kind in "iu":
        return min(int(np.iinfo(dtype).max) + 1, 2**24)
    return 2**24 if is_text(dtype) else 2


def _same(first: Array, second: Array) -> Array:
    return np.asarray((first == second) | ((first != first) & (second != second)))


def elements_read(run: Run, sources: Iterable[Tensor]) -> dict[Tensor, Array]:
    """A mask for each input or constant that a call reads only in part, and for its views.

    This runs the call once more, unless the graph alone shows that each one is read whole.
    """
    closure, feeds = run.closure, run.context.feeds

    def computes(node: Node) -> bool:
        return (
            node in closure.position
            and node not in closure.cut
            and not (moves(node) or node.bodies)
        )

    followed = {tensor for tensor in sources if not any(map(computes, tensor.consumers))}
    if not followed:
        return {}
    tracker = ReadTracker(run.backend)
    for tensor, value in feeds.items():
        if tensor in followed:
            tracker.follow(tensor, value)
    # Values are known by their ids, so none may go to disk and come back as another object.
    trial = run.trial(muted=True, memory_limit=sys.maxsize)
    try:
        trial.advance(_ReadObserver(tracker, trial, followed))
    except OpError:
        for frame in trial.frames:
            for node in frame.pending():
                if frame.descent is None or node is not frame.descent.node:
                    known = [frame.value(t) if frame.has_value(t) else None for t in node.inputs]
                    tracker.note_not_run(node, known)
    return tracker.masks()


class _ReadObserver:
    """Tells a tracker of each node that runs, and of what loops and branches hand on."""

    def __init__(self, tracker: ReadTracker, run: Run, followed: set[Tensor]) -> None:
        self._tracker, self._followed = tracker, followed
        self._fetched, self._results = set(leaves(run.fetches)), set(run.closure.targets)
        #: For each loop or branch that is open: the ids that each body took, and what they gave.
        self._taken: dict[Node, dict[object, list[int]]] = {}
        self._given: dict[Node, dict[Tensor, Value]] = {}

    def __call__(self, frame: Frame, node: Node) -> None:
        tracker, arguments = self._tracker, frame.arguments(node)
        outputs = {t: frame.value(t) for t in node.outputs if frame.has_value(t)}
        if node.role is Role.CONSTANT and node.outputs[0] in self._followed:
            tracker.follow(node.outputs[0], outputs[node.outputs[0]])
        elif node.bodies:
            self._leave(node, arguments, [*outputs.values()])
        else:
            tracker.note(node, arguments, [*outputs.values()], not frame.path)
        if frame.path:
            self._note_pass(frame, outputs)
        for tensor, value in outputs.items():
            if tensor in self._fetched:
                tracker.read_whole([value])
            elif tensor in self._results:
                tracker.note_result(value)

    def _note_pass(self, frame: Frame, outputs: dict[Tensor, Value]) -> None:
        owner, body, _ = frame.path[-1]
        taken = self._taken.setdefault(owner, {})
        if body not in taken:
            taken[body] = [*map(id, frame.feeds.values())]
        for tensor, value in outputs.items():
            if tensor in body.outputs:
                # What a loop carries is the same in each pass. Anything else may be stacked.
                last = self._given.setdefault(owner, {}).setdefault(tensor, value)
                if last is not value:
                    self._tracker.read_whole([last, value])

    def _leave(self, node: Node, arguments: Sequence[Value], results: Sequence[Value]) -> None:
        taken, given = self._taken.pop(node, {}).values(), self._given.pop(node, {}).values()
        ids = [*map(id, arguments)]
        self._tracker.read_whole(
            value
            for value in arguments
            if sum(each.count(id(value)) for each in taken) < ids.count(id(value))
        )
        self._tracker.read_whole(value for value in given if id(value) not in map(id, results))
