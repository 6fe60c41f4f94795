"""Finds which elements of its inputs and constants a call reads.

A value is followed through the ops that index, rearrange or join it, or that work on each element
alone, until another op takes the result. To see where an op took its elements from, its own kernel
is run on a table of their positions. So no op's indexing rules are repeated here, and one that does
more than move elements is found out.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepper.engine.backend import Backend
from stepper.engine.frame import Frame
from stepper.engine.run import Run
from stepper.engine.traits import traits_of
from stepper.errors import OpError
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.arrays import largest_difference, leaves
from stepper.values.dtypes import Array, DType, float_info, is_float, is_text, widened

# The ops that move elements, or ignore them, and have no trait that says so.
_PICKING = {
    *("as_strided", "chunk", "compress", "diagonal", "dynamic_slice", "masked_select", "narrow"),
    *("splitv", "stridedslice", "take_along_dim", "tensor_split", "unfold", "unpack", "unstack"),
}
_REARRANGING = {
    *("dynamic_update_slice", "flip", "moveaxis", "movedim", "mT", "numpy_T", "ravel"),
    *("reshape_as", "rev", "reversev2", "roll", "slice_scatter", "swapaxes", "view_as"),
    *("constant_pad_nd", "mirrorpad", "pad", "padv2", "repeat", "repeat_interleave", "tile"),
}
_JOINING = {"hstack", "pack", "stack", "vstack"}
# These write their other inputs over the first. A recording's `view` does so within one storage.
_OVERWRITING = {"copy", "view"}
_IGNORING = {"empty", "normal", "oneslike", "shape", "size", "sym_size", "uniform", "zeroslike"}
# Each element of the result needs only the same one of a table, and a zero there does no harm.
_SCALING = {"add", "cast", "div", "mul", "sub"}
# These work on each element alone too, as do the ops with that trait.
_ELEMENTWISE = {
    *("abs", "ceil", "clip", "cos", "floor", "nan_to_num", "neg", "relu", "round", "sigmoid"),
    *("sign", "sin", "tanh"),
}
_NOT_DENSE = ("is_meta", "is_mkldnn", "is_quantized", "is_sparse", "is_sparse_csr")


def picks(node: Node) -> bool:
    """Whether a node's op may take only some of its input's elements, as indexing does."""
    traits = traits_of(node)
    if node.op_kind in ("stack", "label_loss"):
        return False
    return traits.selects or traits.looks_up or node.op_kind in _PICKING


def moves(node: Node) -> bool:
    """Whether a node's op may only pass on its input's elements, map each, or ignore them."""
    traits = traits_of(node)
    is_known = (
        traits.layout or traits.fills or node.op_kind in _REARRANGING | _IGNORING | _OVERWRITING
    )
    is_known = is_known or picks(node) or _joins(node) or _is_elementwise(node)
    return node.role is Role.OP and not node.bodies and is_known


def _joins(node: Node) -> bool:
    return traits_of(node).joins or node.op_kind in _JOINING


def _keeps_all(node: Node) -> bool:
    """Whether every element of a node's tables reaches its result."""
    return _joins(node) or traits_of(node).layout or _is_elementwise(node)


def _is_elementwise(node: Node) -> bool:
    # A slope is any op of a backward pass, that of a softmax too.
    has_trait = traits_of(node).elementwise and "slope" not in node.op_kind
    return has_trait or node.op_kind in _ELEMENTWISE


class Reads(NamedTuple):
    """What a call reads of the tensors that it reads only in part."""

    #: For each such tensor, a mask of the elements that are read.
    masks: dict[Tensor, Array]
    #: The tensors whose other elements must become 1, since an op such as `log` cannot take a 0.
    needing_ones: Collection[Tensor] = ()

    def trim(
        self, backend: Backend, tensor: Tensor, value: Value, keeps_faults: bool = False
    ) -> Value:
        """A tensor's value without the elements that are not read. See `masked`."""
        mask, filler = self.masks.get(tensor, True), int(tensor in self.needing_ones)
        return masked(backend, tensor, value, mask, keeps_faults, filler)


def masked(
    backend: Backend,
    tensor: Tensor,
    value: Value,
    mask: Array | bool,
    keeps_faults: bool = False,
    filler: int = 0,
) -> Value:
    """A value with `filler` outside a mask. With `keeps_faults`, NaNs and Infs stay."""
    array = np.asarray(backend.to_numpy(value))
    if is_text(array.dtype):
        kept = np.full(array.shape, array.flat[0][:0] if array.size else "", array.dtype)
    else:
        kept = np.full(array.shape, filler, array.dtype)
    if keeps_faults and is_float(array.dtype):
        numbers = widened(array)
        np.copyto(kept, array, where=np.isinf(numbers))
        # A NaN's own bits can hold anything.
        kept[np.isnan(numbers)] = np.nan
    np.copyto(kept, array, where=mask)
    result = backend.with_elements(value, kept)
    if largest_difference(backend.to_numpy(result), kept):
        # Its elements share memory, as sliding windows do, so a zero fell on one that is read.
        return backend.from_numpy(kept, tensor, value)
    return result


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
    #: Whether it has new numbers or a new arrangement, and so is more than a buffer or its view.
    is_new: bool = False
    moves: list[_TableUse] = field(default_factory=list)
    #: A mask of the elements that are read, or True for all of them and False for none.
    read: Array | bool = False


class ReadTracker:
    """Finds which elements of some values are read. Tell it of each node, then call `reads`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        #: In the order in which they were made.
        self._tables: list[_Table] = []
        #: Values that are kept alive only so that no other gets the same id.
        self._held: list[Value] = []
        #: The inputs and constants among the tables, and every use of a table, in order.
        self._sources: list[_Table] = []
        self._uses: list[_TableUse] = []
        self._by_id: dict[int, _Table] = {}
        self._by_tensor: dict[Tensor, _Table] = {}

    def follow(self, tensor: Tensor, value: Value) -> None:
        """Track an input or a constant. A constant in a loop is given again in each pass."""
        if tensor.form == "dense" and (size := self._size(value)):
            table = self._by_tensor.get(tensor) or self._by_id.get(id(value))
            if table is None:
                self._sources.append(table := self._add(tensor, value, size))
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
        if table and (table.is_new or self._size(value) < table.source_size):
            table.read = True

    def note(
        self, node: Node, arguments: Sequence[Value], results: Sequence[Value], is_outermost: bool
    ) -> None:
        """Note a node that has run, and that has no bodies."""
        slots = self._table_slots(node, arguments, results)
        self.read_whole(value for slot, value in enumerate(arguments) if slot not in slots)
        for slot in slots:
            table = self._by_id.get(id(arguments[slot]))
            if table is None or table.read is True:
                continue
            # What is written into a buffer is new, but the buffer that it lands in is not.
            is_new = table.is_new or _is_elementwise(node) or _joins(node)
            is_new = node.op_kind == "copy" if slot and node.op_kind in _OVERWRITING else is_new
            made = []
            for tensor, value in zip(node.outputs, results, strict=False):
                result = self._by_id.get(id(value)) or self._add(tensor, value, table.source_size)
                result.is_new |= result is not table and is_new
                result.source_size = max(result.source_size, table.source_size)
                if is_outermost:
                    self._by_tensor[tensor] = result
                made.append(result)
            if made != [table]:
                table.moves.append(use := _TableUse(node, arguments, slot, made))
                self._uses.append(use)

    def note_not_run(self, node: Node, arguments: Sequence[Value]) -> None:
        """Note a node that failed or never ran. It reads all but a table that it indexes."""
        slots = self._table_slots(node, arguments) if picks(node) else ()
        self.read_whole(value for slot, value in enumerate(arguments) if slot not in slots)

    def reads(self) -> Reads:
        """What has been read of each tensor that is not read whole."""
        for table in reversed(self._tables):
            if table.read is not True:
                table.read = self._elements_read(table)
        fragile = self._fragile_sources()
        filler = next((n for n in (0, 1) if self._is_harmless(fragile, n)), None)
        if filler is None:
            for table in fragile:
                table.read = True
        masks = {
            tensor: np.broadcast_to(table.read, self._backend.to_numpy(table.value).shape)
            for tensor, table in self._by_tensor.items()
            if table.read is not True
        }
        return Reads(masks, {t for t in masks if filler and self._by_tensor[t] in fragile})

    def _fragile_sources(self) -> list[_Table]:
        """The partly read sources that reach an op, such as `log`, which may not take a zero."""
        fragile: set[_Table] = set()
        for use in reversed(self._uses):
            only_scales = use.node.op_kind in _SCALING and use.slot == 0
            is_risk = _is_elementwise(use.node) and not only_scales
            if (is_risk and use.results[0].read is not True) or fragile.intersection(use.results):
                fragile.add(self._by_id[id(use.arguments[use.slot])])
        return [table for table in self._sources if table in fragile and table.read is not True]

    def _is_harmless(self, sources: Sequence[_Table], filler: int) -> bool:
        """Whether this filler in some sources changes nothing that is read, and makes no NaN."""
        backend = self._backend
        new = {t: masked(backend, t.tensor, t.value, t.read, filler=filler) for t in sources}
        for use in self._uses:
            tables = [self._by_id.get(id(value)) for value in use.arguments]
            if new.keys() >= {*use.results} or new.keys().isdisjoint(tables):
                continue
            assert use.node.compute is not None
            pairs = zip(tables, use.arguments, strict=True)
            try:
                with np.errstate(all="ignore"):
                    results = use.node.compute(*(new.get(t, old) if t else old for t, old in pairs))
            except Exception:  # such as for an integer that is divided by 0
                return False
            new.update(zip(use.results, results, strict=False))
            result = use.results[0]
            if _is_elementwise(use.node):
                then, now = (np.asarray(backend.to_numpy(v)) for v in (result.value, results[0]))
                is_spoiled = is_float(now.dtype) and np.isfinite(then) & ~np.isfinite(now)
                if np.any(is_spoiled | (result.read & ~_same(then, now))):
                    return False
        return True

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

    def _table_slots(
        self, node: Node, arguments: Sequence[Value], results: Sequence[Value] = ()
    ) -> Sequence[int]:
        """The indices of the arguments whose elements a node only moves or maps, if any."""
        if not (moves(node) and node.inputs and arguments):
            return ()
        slots, shape_of = range(len(node.inputs)), self._backend.shape_of
        if _is_elementwise(node):
            return [
                slot for slot in slots if [shape_of(arguments[slot])] == [*map(shape_of, results)]
            ]
        if _joins(node) or node.op_kind in _OVERWRITING:
            return slots
        if traits_of(node).selects:
            return [max(slots, key=lambda slot: self._size(arguments[slot]))]
        return [0]

    def _elements_read(self, table: _Table) -> Array | bool:
        used = [move for move in table.moves if any(r.read is not False for r in move.results)]
        if not used:
            return False
        mapped = [move for move in used if _is_elementwise(move.node)]
        if any(move.results[0].read is True for move in used if _keeps_all(move.node)):
            return True
        array = self._backend.to_numpy(table.value)
        read = np.zeros(array.shape, bool)
        for move in mapped:
            read |= move.results[0].read
        if probed := [move for move in used if not _is_elementwise(move.node)]:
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


def elements_read(run: Run, sources: Iterable[Tensor]) -> Reads:
    """What a call reads of some tensors, such as its inputs, and of their slices and views.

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
        return Reads({})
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
    return tracker.reads()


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
        if node.bodies:
            self._leave(node, arguments, [*outputs.values()])
        else:
            tracker.note(node, arguments, [*outputs.values()], not frame.path)
        for tensor in self._followed.intersection(outputs):
            tracker.follow(tensor, outputs[tensor])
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
