"""Measures each layer's own noise, and what that alone would cost the outputs."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.sides import on_outputs, share_of_memory
from stepper.analysis.quantisation.layers import Layer, Layers
from stepper.analysis.quantisation.noise import Powers, is_signal, powers
from stepper.analysis.quantisation.outputs import Outputs
from stepper.analysis.quantisation.steps import Steps
from stepper.analysis.report.quantisation import EXACT_DB, LayerNoise
from stepper.closure import reach
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.errors import StepperError
from stepper.graph import Tensor, Value
from stepper.values.dtypes import Array, is_float, widened


class Noise(NamedTuple):
    """A layer's error on the reference's inputs, and the parts that it has."""

    local: Powers
    #: From rounding its inputs, from that and rounding its result, and from clipping alone.
    of_inputs: float = 0.0
    of_activations: float = 0.0
    of_clipping: float = 0.0

    def share(self, part: float) -> float:
        """A part as a share of the whole."""
        return min(part / self.local.noise, 1.0) if 0 < self.local.noise < np.inf else 0.0


class Ranked(NamedTuple):
    """A layer with what was measured of it."""

    layer: Layer
    noise: Noise
    row: LayerNoise


def rank(
    layers: Layers, among: Iterable[Layer], outputs: Outputs, watch: Stop | None
) -> list[Ranked]:
    """Those of these layers that add noise, the costliest first."""
    steps, ranked = layers.steps, []
    noisy = [layer for layer in among if not layers.only_passes_on(layer)]
    totals = _in_own_run(steps, {layer.end for layer in noisy}, watch)
    for layer in noisy:
        noise, result = _measure(steps, layer)
        if not noise.local.noise:
            continue
        activation = noise.share(noise.of_activations)
        if layer.step.is_explained and not layer.step.weights:
            activation = 1.0
        elif layer.end is layer.step.end and steps.codes.keeps_the_grid(layer.step.core):
            # Rows from a table of codes: their grid is the weight's.
            activation = 0.0
        theirs = layers.their_core(layer.step)
        row = LayerNoise(
            node=layer.step.core.name,
            reference=theirs.name,
            output_db=_cost(steps, outputs, layer.end, result, watch),
            local_db=noise.local.db,
            total_db=totals.get(layer.end, -EXACT_DB),
            weight_share=1 - activation if layer.step.weights else 0.0,
            activation_share=activation,
            clipped_share=noise.share(noise.of_clipping),
        )
        if theirs.module:
            row["module"] = theirs.module
        ranked.append(Ranked(layer, noise, row))
    return sorted(ranked, key=lambda each: (each.row["output_db"], each.row["local_db"]))


def _in_own_run(steps: Steps, tensors: set[Tensor], watch: Stop | None) -> dict[Tensor, float]:
    """The signal-to-noise ratio of these tensors when the candidate runs on its own."""
    found = {}

    def measure(frame: Frame, tensor: Tensor) -> None:
        if tensor in tensors and (actual := steps.codes.real(frame, tensor)) is not None:
            found[tensor] = powers(steps.right_value(tensor), actual).db

    trial = steps.call.trial(muted=True, memory_limit=share_of_memory(steps.call))
    trial.advance(in_turn(on_outputs(measure), watch))
    return found


def _measure(steps: Steps, layer: Layer) -> tuple[Noise, Array]:
    """A layer's noise, and the reference's value with just that noise in it."""
    step, pair, grid = layer.step, steps.pairs[layer.end], steps.grid_of(layer.end)
    own = {tensor: steps.real(codes) for tensor, codes in layer.rounded.items()}
    coded = steps.rounded_inputs(step)
    trial = steps.replay(step.nodes, {t: v for t, v in own.items() if t not in coded}, step.end)
    trial.advance()
    actual = np.asarray(steps.backend.to_numpy(trial.root.value(step.end)))
    if grid is not None:
        actual = grid.decode(actual) if layer.end is step.end else grid.rounded(actual)
    right = steps.right_value(layer.end)
    if right.shape != actual.shape or not is_float(right.dtype):
        return Noise(powers(right, actual)), actual

    # Codes that the layer before wrote have that layer's noise, which must not count twice.
    inherited = {t: v for t, v in coded.items() if t in steps.codes.written and t not in own}
    expected = steps.as_reference(pair, inherited)
    on_grid = steps.as_reference(pair, coded | own)
    in_range = steps.as_reference(pair, inherited | _clipped(steps, layer))
    noise = Noise(
        powers(expected, actual),
        powers(expected, on_grid).noise,
        powers(expected, on_grid if grid is None else grid.rounded(on_grid)).noise,
        powers(expected, in_range if grid is None else grid.clipped(in_range)).noise,
    )
    if inherited:
        with np.errstate(all="ignore"):
            actual = np.where(is_signal(expected), actual + (widened(right) - expected), actual)
    return noise, actual


def _clipped(steps: Steps, layer: Layer) -> dict[Tensor, Array]:
    """The layer's inputs that go beyond their grids' bounds, brought within them."""
    found = {}
    for tensor, codes in layer.rounded.items():
        grid, right = steps.grid_of(codes), steps.right_value(codes)
        if grid is not None and (np.abs(grid.clipped(right) - right) > grid.scale).any():
            found[tensor] = grid.clipped(right)
    return found


def _cost(steps: Steps, outputs: Outputs, ours: Tensor, value: Array, watch: Stop | None) -> float:
    """The outputs' signal-to-noise ratio when the reference has this value for one tensor."""
    reference, pair = steps.reference, steps.pairs[ours]
    value = pair.as_theirs(value)
    results: dict[Tensor, Value] = {pair.tensor: value}
    wanted = set(steps.outputs.values())

    def collect(frame: Frame, tensor: Tensor) -> None:
        if tensor in wanted:
            results[tensor] = reference.backend.to_numpy(frame.value(tensor))

    successors = reference.closure.successors
    later = reach(successors[pair.tensor.node], successors.__getitem__)
    # Noise can change a decision, and so make a node fail.
    with suppress(StepperError):
        trial = reference.replay(reference.closure.sorted(later), {pair.tensor: value})
        trial.advance(in_turn(on_outputs(collect), watch))
        return outputs.snr_db({o: results[t] for o, t in steps.outputs.items() if t in results})
    return -EXACT_DB
