"""Kernels that run a recorded op again, without altering any value that they are given."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from stepper.errors import RecordedPathWarning, UnimplementedError
from stepper.graph import Kernel, Value
from stepper.importers.torch import private
from stepper.importers.torch.layouts import Layout, assemble, copy_in_place_of, is_dense, write
from stepper.importers.torch.recording.schemas import given
from stepper.importers.torch.recording.screen import is_same
from stepper.importers.torch.recording.tape import Entry, layout_in, refs_in
from stepper.sources import SourceLine

# These leave out what their backward needs, unless an input requires a gradient.
_KEEP_MORE_FOR_GRADIENTS = ("_sparse_mm_reduce_impl",)


def input_refs(entry: Entry) -> list[Any]:
    """The tensors that an op reads, in the order in which its kernel takes them."""
    named = [value for name, value in entry.kwargs.items() if name not in entry.facts.outs]
    return [*refs_in([*entry.args, *named])]


def written_refs(entry: Entry) -> list[Any]:
    """The arguments that an op wrote to. They are its node's last outputs."""
    places, outs = entry.facts.written(entry.args, entry.kwargs), entry.outs or {}
    return [*refs_in([outs.get(p[1]) or given(p, entry.args, entry.kwargs) for p in places])]


def replaying(entry: Entry, kept: Sequence[int]) -> Kernel:
    """A kernel that gives the op's flat results in these positions, and then all that it wrote."""
    facts, places = entry.facts, entry.facts.written(entry.args, entry.kwargs)

    def compute(*values: Value) -> Sequence[Value]:
        inputs = iter(values)
        args = [_filled(value, lambda ref: next(inputs)) for value in entry.args]
        kwargs = {
            name: _filled((entry.outs or entry.kwargs)[name], _blank)
            if name in facts.outs
            else _filled(value, lambda ref: next(inputs))
            for name, value in entry.kwargs.items()
        }
        for position, name in places:
            if position < len(args):
                args[position] = _copied(args[position])
            elif name in kwargs and name not in facts.outs:
                kwargs[name] = _copied(kwargs[name])
        if facts.name in _KEEP_MORE_FOR_GRADIENTS and entry.has_grad_enabled:
            args = [a.detach().requires_grad_() if isinstance(a, torch.Tensor) else a for a in args]
        # The tape has the casts of autocast already. Some kernels keep more for a backward pass.
        with private.without_autocast(), torch.set_grad_enabled(entry.has_grad_enabled):
            result = facts.op(*args, **kwargs)
        if facts.is_uninitialized and is_dense(result):
            is_known = entry.garbage is not None and entry.garbage.shape == result.shape
            write(result, entry.garbage if is_known else result.new_zeros(()))  # type: ignore[arg-type]
        results = [*flat(result)]
        results = [r.detach() if getattr(r, "requires_grad", False) else r for r in results]
        written = flat([given(place, args, kwargs) for place in places])
        return [*(results[position] for position in kept), *(t for t in written if t is not None)]

    return compute


def flat(result: Any) -> Iterator[Any]:
    """The leaves of an op's real result. A recorded one has the same, with a `Ref` for a tensor."""
    if isinstance(result, list) or (isinstance(result, tuple) and not _is_ref(result)):
        for item in result:
            yield from flat(item)
    else:
        yield result


def _is_ref(value: tuple[Any, ...]) -> bool:
    return bool(value) and callable(value[0])


def _filled(value: Any, fill: Callable[[Any], Value]) -> Any:
    if type(value) is tuple:
        return fill(value)
    return [_filled(item, fill) for item in value] if type(value) is list else value


def _blank(ref: Any) -> torch.Tensor:
    if (layout := layout_in(ref)) is None:
        raise UnimplementedError(
            "it writes to an `out` tensor that is not dense, so it cannot be replayed"
        )
    return assemble(layout, [])


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_copied, value)]
    return None if value is None else copy_in_place_of(value)


def assembling(wanted: Layout, pieces: Sequence[Layout]) -> Kernel:
    """A kernel that reads a layout from memory in which several values were written in turn."""
    return lambda *values: (assemble(wanted, [*zip(pieces, values, strict=True)]),)


def comparing(
    is_as_recorded: Callable[..., bool],
    name: Callable[[], str],
    line: SourceLine | None,
    refuses: bool,
) -> Kernel:
    """A kernel for a value that Python read. The tape holds only the path that Python then took."""

    def compute(*values: Value) -> Sequence[Value]:
        if not is_as_recorded(*values):
            where = f" at {line.file}:{line.line}" if line else ""
            text = f"Python read {name()}{where}, and may have branched on it. It has changed"
            if refuses:
                raise UnimplementedError(f"{text}, so open the model again with these inputs")
            warnings.warn(
                f"{text}, but the replay follows the recorded path.", RecordedPathWarning, 1
            )
        return ()

    return compute


def gives_recorded(entry: Entry) -> Callable[..., bool]:
    """A test of whether an op that gave Python a number gives the same one for these inputs."""
    compute = replaying(entry, range(len([*flat(entry.result)])))
    # By their text, so that a NaN equals a NaN.
    return lambda *values: repr([*compute(*values)]) == repr([*flat(entry.result)])


def has_fingerprint(recorded: torch.Tensor | None) -> Callable[..., bool]:
    """A test of whether a tensor is the one that Python read."""
    return lambda value: is_same(recorded, value)


def raising(error: Exception) -> Kernel:
    """A kernel that fails as the program did."""

    def compute(*values: Value) -> Sequence[Value]:
        raise error

    return compute


def refusing(reason: str) -> Kernel:
    """A kernel for an op whose replay is known to go wrong."""

    def compute(*values: Value) -> Sequence[Value]:
        raise UnimplementedError(f"it cannot be replayed: {reason}. Inject its outputs to go on.")

    return compute
