"""Finds layers to leave unquantised, by injecting what the float model makes of their inputs."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from stepper.analysis.diff.sides import on_outputs, share_of_memory, stand_in
from stepper.analysis.quantisation.layers import Layer, Layers
from stepper.analysis.quantisation.outputs import Outputs
from stepper.analysis.quantisation.step import Step
from stepper.analysis.report.quantisation import EXACT_DB
from stepper.closure import reach
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.errors import StepperError
from stepper.graph import Tensor, Value
from stepper.values.dtypes import Array

_MOST_DROPPED = 40
_MARGIN_DB = 1.0


def layers_to_keep(
    layers: Layers, ranked: Sequence[Layer], outputs: Outputs, min_snr: float, watch: Stop | None
) -> tuple[list[Layer], float] | None:
    """Few layers with which in float the outputs reach `min_snr`, in order, and what they reach."""

    @cache
    def snr_db(kept: frozenset[Layer]) -> float:
        with suppress(StepperError):
            return outputs.snr_db(_outputs_with(layers, kept, watch))
        return -EXACT_DB

    # A layer that shares its input's grid is given one of its own, once the input is float.
    if any(map(layers.only_passes_on, layers.of_step.values())):
        min_snr += _MARGIN_DB
    groups = [[*_with_readers(layers, layer)] for layer in ranked] + [[*layers.of_step.values()]]

    def first(count: int) -> list[Layer]:
        return [*dict.fromkeys(layer for group in groups[:count] for layer in group)]

    def is_enough(count: int) -> bool:
        return snr_db(frozenset(first(count))) >= min_snr

    count = bisect_left(range(len(groups) + 1), True, lo=1, key=is_enough)
    if count > len(groups):
        return None
    kept = frozenset(first(count))
    for layer in first(count)[::-1][:_MOST_DROPPED]:
        if snr_db(kept - {layer}) >= min_snr:
            kept -= {layer}
    return [layer for layer in layers.of_step.values() if layer in kept], snr_db(kept)


def _with_readers(layers: Layers, layer: Layer) -> Iterator[Layer]:
    """A layer, and those that must be float too for its tensors to go unrounded."""

    def readers(codes: Tensor) -> list[Layer]:
        return [*filter(None, map(layers.of_step.get, layers.readers.get(codes, ())))]

    def next_codes(codes: Tensor) -> list[Tensor]:
        return [reader.end for reader in readers(codes) if layers.only_passes_on(reader)]

    yield layer
    shared = [codes for tensor, codes in layer.rounded.items() if tensor is not codes]
    for codes in layers.steps.in_order(reach([layer.end, *shared], next_codes)):
        yield from readers(codes)


def _float_steps(layers: Layers, kept: frozenset[Layer]) -> set[Step]:
    """The steps that would round nothing if these layers were left unquantised.

    As in onnxruntime's quantiser, a tensor stays rounded if a layer on either side is quantised.
    """
    steps = layers.steps
    quantised = {layer for layer in layers.of_step.values() if layer not in kept}
    rounded = {layer.end for layer in quantised}
    quantised_steps = {layer.step for layer in quantised}
    floats = {layer.step for layer in kept}
    for step in steps.ending_in.values():
        if step.is_conversion and step not in quantised_steps:
            source = step.inputs[0]
            if step.end in steps.codes.written:
                is_float = step.end not in rounded
            else:
                readers = (
                    each for each in layers.readers.get(source, ()) if step.end in each.inputs
                )
                is_float = steps.ending_in.get(source) in floats
                is_float &= quantised_steps.isdisjoint(readers)
            if is_float:
                floats.add(step)
    return floats


def _outputs_with(
    layers: Layers, kept: frozenset[Layer], watch: Stop | None
) -> dict[Tensor, Value]:
    """The candidate's outputs, when these layers give what the reference's nodes would."""
    steps, codes = layers.steps, layers.steps.codes
    floats = _float_steps(layers, kept)
    uses = Counter(tensor for step in floats for tensor in step.inputs)
    # Real values as a float layer would have them, which codes in the run cannot hold.
    unrounded: dict[Tensor, Array] = {}

    def take(frame: Frame, tensor: Tensor) -> Array:
        uses[tensor] -= 1
        if tensor in frame.given:
            return np.asarray(codes.real_value(frame, tensor))
        return unrounded[tensor] if uses[tensor] else unrounded.pop(tensor)

    def inject(frame: Frame, tensor: Tensor) -> None:
        step = steps.ending_in.get(tensor)
        if step is not None and step in floats:
            inputs = {earlier: take(frame, earlier) for earlier in step.inputs}
            value = steps.as_reference(steps.pairs[tensor], inputs)
            grid = codes.grid_of(frame, tensor)
            stored = stand_in(frame, tensor, value if grid is None else grid.encode(value))
            frame.substitute(tensor.node, tensor.slot, stored)
            if uses[tensor]:
                unrounded[tensor] = value
        elif uses[tensor]:
            unrounded[tensor] = np.asarray(codes.real_value(frame, tensor))

    trial = steps.call.trial(muted=True, memory_limit=share_of_memory(steps.call))
    trial.advance(in_turn(on_outputs(inject), watch))
    return {tensor: codes.real_value(trial.root, tensor) for tensor in steps.outputs}
