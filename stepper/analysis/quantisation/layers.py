"""Groups segments into layers, ranks those by their noise, and finds which to leave in float."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from stepper.analysis.diff.sides import on_outputs, share_of_memory, stand_in
from stepper.analysis.quantisation.match import Segments
from stepper.analysis.quantisation.noise import ExpectedOutputs, Powers, is_signal, powers
from stepper.analysis.quantisation.segments import Segment, as_theirs
from stepper.analysis.report.quantisation import EXACT_DB, LayerNoise
from stepper.closure import reach
from stepper.engine.frame import Frame, Stop, in_turn
from stepper.errors import StepperError
from stepper.graph import Node, Tensor, Value
from stepper.values.dtypes import Array, is_float, widened

_MOST_DROPPED = 40
_MARGIN_DB = 1.0


@dataclass(eq=False)
class Layer:
    """A segment with the quantise nodes that round for it. Any faulty segment is a layer too."""

    segment: Segment
    #: Its result, which is the segment's own unless a quantise node follows.
    end: Tensor
    #: The inputs that are rounded for it, and not by the layer before, each with its codes.
    rounded: dict[Tensor, Tensor] = field(default_factory=dict)


class Layers:
    """The layers of a quantised model, and how codes pass between them."""

    def __init__(self, segments: Segments) -> None:
        self.segments = segments
        self._codes = segments.codes
        computing = [
            segment for segment in segments.ending_in.values() if not segment.is_conversion
        ]
        #: The segments that take each tensor of codes, as it is or as real values again.
        self.readers: dict[Tensor, list[Segment]] = {}
        for segment in computing:
            for codes in filter(None, map(self.codes_behind, segment.inputs)):
                self.readers.setdefault(codes, []).append(segment)

        quantisers = [
            segment
            for segment in segments.ending_in.values()
            if segment.is_conversion and segment.end in self._codes.written
        ]
        ends = {q.inputs[0]: q.end for q in quantisers if self._rounds_a_result(q)}
        for_readers = {quantiser.end for quantiser in quantisers}.difference(ends.values())
        self.of_segment: dict[Segment, Layer] = {}
        for segment in segments.ending_in.values():
            behind = {t: self.codes_behind(t) for t in segment.inputs if not segment.is_conversion}
            rounded = {t: codes for t, codes in behind.items() if codes and codes in for_readers}
            is_unread = segment.end in for_readers and segment.end not in self.readers
            is_quantised = segment.rounds and not segment.is_conversion
            if (
                is_quantised
                or rounded
                or segment.end in ends
                or is_unread
                or not segment.is_explained
            ):
                self.of_segment[segment] = Layer(
                    segment, ends.get(segment.end, segment.end), rounded
                )

    def codes_behind(self, tensor: Tensor) -> Tensor | None:
        """The codes that a tensor holds, or has the real values of."""
        segment = self.segments.ending_in.get(tensor)
        if tensor not in self._codes.written and segment is not None and segment.is_conversion:
            tensor = segment.inputs[0]
        return tensor if tensor in self._codes.written else None

    def only_passes_on(self, layer: Layer) -> bool:
        """Whether a layer only moves values that are on its grid already, and so adds no noise."""
        segment, grid = layer.segment, self.segments.grid_of(layer.end)
        if grid is None or not segment.is_explained or segment.weights or layer.rounded:
            return False
        moves = (self._codes.keeps_the_grid(n) or n.op_kind == "concat" for n in segment.nodes)
        others = [self.segments.grid_of(c) for c in map(self.codes_behind, segment.inputs) if c]
        return all(moves) and bool(others) and all(map(grid.is_same, others))

    def their_core(self, segment: Segment) -> Node:
        """The reference's node that stands for a segment in a report."""
        core, nodes = segment.core, self.segments.their_nodes(segment)
        same_name = self.segments.reference.closure.graph.nodes.get(self._codes.float_name(core))
        word = self._codes.op_kind(core)
        # A quantiser keeps the name of a node, also of one that changes nothing on these inputs.
        if same_name is not None and same_name.op_kind == word and _is_beside(same_name, nodes):
            return same_name
        return next((node for node in nodes if node.op_kind == word), nodes[0])

    def names_to_exclude(self, segment: Segment) -> list[str]:
        """The node names that make onnxruntime's quantiser leave a segment in float."""
        backend, codes = self.segments.backend, self._codes
        quantised = (
            node
            for node in segment.parts
            if node in codes.ops or any(codes.is_conversion(t.node) for t in node.inputs)
        )
        ours = [*map(codes.float_name, dict.fromkeys([segment.core, *quantised]))]
        theirs = self.their_core(segment).name
        # onnxruntime turns a Gemm into a MatMul, and adds to its name, before it reads the list.
        if ours[0].startswith(theirs) or type(backend) is not type(self.segments.reference.backend):
            return ours
        return [node.name for node in self.segments.their_nodes(segment)] if ours[1:] else [theirs]

    def _rounds_a_result(self, quantiser: Segment) -> bool:
        """Whether a quantise node belongs to the layer before it, and not to those after it."""
        segments, source = self.segments, quantiser.inputs[0]
        producer = segments.ending_in.get(source)
        if producer is None or producer.is_conversion:
            return False
        if quantiser.end not in self.readers:
            return True
        takers = [node for node in source.consumers if node.op_kind not in ("shape", "size")]
        is_undone = all(map(self._codes.is_conversion, quantiser.end.consumers))
        floats = [t for t in producer.inputs if is_float(segments.real(t).dtype)]
        is_quantised = producer.rounds or (floats and all(map(self.codes_behind, floats)))
        return len(takers) == 1 and is_undone and bool(is_quantised)


def _is_beside(node: Node, others: list[Node]) -> bool:
    return node in others or any(tensor.node in others for tensor in node.inputs)


# Ranking


class LayerError(NamedTuple):
    """A layer's error on the reference's inputs, and how much of it each rounding makes."""

    local: Powers
    #: From rounding its inputs, from that and rounding its result, and from clipping alone.
    of_inputs: float = 0.0
    of_activations: float = 0.0
    of_clipping: float = 0.0

    def share(self, part: float) -> float:
        """One of those parts as a share of the layer's whole noise."""
        return min(part / self.local.noise, 1.0) if 0 < self.local.noise < np.inf else 0.0


class RankedLayer(NamedTuple):
    """A layer, its error, and its row in the report."""

    layer: Layer
    noise: LayerError
    row: LayerNoise


def rank(
    layers: Layers, among: Iterable[Layer], outputs: ExpectedOutputs, watch: Stop | None
) -> list[RankedLayer]:
    """Those of these layers that add noise, by what each alone costs the outputs, worst first."""
    segments, ranked = layers.segments, []
    noisy = [layer for layer in among if not layers.only_passes_on(layer)]
    totals = _in_own_run(segments, {layer.end for layer in noisy}, watch)
    for layer in noisy:
        noise, result = _measure(segments, layer)
        if not noise.local.noise:
            continue
        activation = noise.share(noise.of_activations)
        if layer.segment.is_explained and not layer.segment.weights:
            activation = 1.0
        elif layer.end is layer.segment.end and segments.codes.keeps_the_grid(layer.segment.core):
            # Rows from a table of codes: their grid is the weight's.
            activation = 0.0
        theirs = layers.their_core(layer.segment)
        row = LayerNoise(
            node=layer.segment.core.name,
            reference=theirs.name,
            output_db=_cost(segments, outputs, layer.end, result, watch),
            local_db=noise.local.db,
            total_db=totals.get(layer.end, -EXACT_DB),
            weight_share=1 - activation if layer.segment.weights else 0.0,
            activation_share=activation,
            clipped_share=noise.share(noise.of_clipping),
        )
        if theirs.module:
            row["module"] = theirs.module
        ranked.append(RankedLayer(layer, noise, row))
    return sorted(ranked, key=lambda each: (each.row["output_db"], each.row["local_db"]))


def _in_own_run(
    segments: Segments, tensors: set[Tensor], watch: Stop | None
) -> dict[Tensor, float]:
    """The signal-to-noise ratio of these tensors when the candidate runs on its own."""
    found = {}

    def measure(frame: Frame, tensor: Tensor) -> None:
        if tensor in tensors and (actual := segments.codes.real(frame, tensor)) is not None:
            found[tensor] = powers(segments.reference_value(tensor), actual).db

    trial = segments.call.trial(muted=True, memory_limit=share_of_memory(segments.call))
    trial.advance(in_turn(on_outputs(measure), watch))
    return found


def _measure(segments: Segments, layer: Layer) -> tuple[LayerError, Array]:
    """A layer's noise, and the reference's value with just that noise in it."""
    segment, match, grid = layer.segment, segments.matches[layer.end], segments.grid_of(layer.end)
    own = {tensor: segments.real(codes) for tensor, codes in layer.rounded.items()}
    coded = segments.rounded_inputs(segment)
    trial = segments.replay(
        segment.nodes, {t: v for t, v in own.items() if t not in coded}, segment.end
    )
    trial.advance()
    actual = np.asarray(segments.backend.to_numpy(trial.root.value(segment.end)))
    if grid is not None:
        actual = grid.decode(actual) if layer.end is segment.end else grid.rounded(actual)
    right = segments.reference_value(layer.end)
    if right.shape != actual.shape or not is_float(right.dtype):
        return LayerError(powers(right, actual)), actual

    # Codes that the layer before wrote have that layer's noise, which must not count twice.
    inherited = {t: v for t, v in coded.items() if t in segments.codes.written and t not in own}
    expected = segments.as_reference(match, inherited)
    on_grid = segments.as_reference(match, coded | own)
    in_range = segments.as_reference(match, inherited | _clipped(segments, layer))
    noise = LayerError(
        powers(expected, actual),
        powers(expected, on_grid).noise,
        powers(expected, on_grid if grid is None else grid.rounded(on_grid)).noise,
        powers(expected, in_range if grid is None else grid.clipped(in_range)).noise,
    )
    if inherited:
        with np.errstate(all="ignore"):
            actual = np.where(is_signal(expected), actual + (widened(right) - expected), actual)
    return noise, actual


def _clipped(segments: Segments, layer: Layer) -> dict[Tensor, Array]:
    """The layer's inputs that go beyond their grids' bounds, brought within them."""
    found = {}
    for tensor, codes in layer.rounded.items():
        grid, right = segments.grid_of(codes), segments.reference_value(codes)
        if grid is not None and (np.abs(grid.clipped(right) - right) > grid.scale).any():
            found[tensor] = grid.clipped(right)
    return found


def _cost(
    segments: Segments, outputs: ExpectedOutputs, ours: Tensor, value: Array, watch: Stop | None
) -> float:
    """The outputs' signal-to-noise ratio when the reference has this value for one tensor."""
    reference, match = segments.reference, segments.matches[ours]
    value = as_theirs(reference, match, value)
    results: dict[Tensor, Value] = {match.theirs: value}
    wanted = set(segments.outputs.values())

    def collect(frame: Frame, tensor: Tensor) -> None:
        if tensor in wanted:
            results[tensor] = reference.backend.to_numpy(frame.value(tensor))

    successors = reference.closure.successors
    later = reach(successors[match.theirs.node], successors.__getitem__)
    # Noise can change a decision, and so make a node fail.
    with suppress(StepperError):
        trial = reference.replay(reference.closure.sorted(later), {match.theirs: value})
        trial.advance(in_turn(on_outputs(collect), watch))
        return outputs.snr_db({o: results[t] for o, t in segments.outputs.items() if t in results})
    return -EXACT_DB


# Which layers to leave in float


def layers_to_keep(
    layers: Layers,
    ranked: Sequence[Layer],
    outputs: ExpectedOutputs,
    min_snr: float,
    watch: Stop | None,
) -> tuple[list[Layer], float] | None:
    """A few layers to leave in float so that the outputs reach `min_snr`, and the ratio reached.

    A layer is tried in float by injecting what the reference's nodes make of its inputs. The result
    is None if leaving all in float is not enough.
    """

    @cache
    def snr_db(kept: frozenset[Layer]) -> float:
        with suppress(StepperError):
            return outputs.snr_db(_outputs_with(layers, kept, watch))
        return -EXACT_DB

    # A layer that shares its input's grid is given one of its own, once the input is float.
    if any(map(layers.only_passes_on, layers.of_segment.values())):
        min_snr += _MARGIN_DB
    groups = [[*_with_readers(layers, layer)] for layer in ranked] + [[*layers.of_segment.values()]]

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
    return [layer for layer in layers.of_segment.values() if layer in kept], snr_db(kept)


def _with_readers(layers: Layers, layer: Layer) -> Iterator[Layer]:
    """A layer, and those that must be float too for its tensors to go unrounded."""

    def readers(codes: Tensor) -> list[Layer]:
        return [*filter(None, map(layers.of_segment.get, layers.readers.get(codes, ())))]

    def next_codes(codes: Tensor) -> list[Tensor]:
        return [reader.end for reader in readers(codes) if layers.only_passes_on(reader)]

    yield layer
    shared = [codes for tensor, codes in layer.rounded.items() if tensor is not codes]
    for codes in layers.segments.in_order(reach([layer.end, *shared], next_codes)):
        yield from readers(codes)


def _float_segments(layers: Layers, kept: frozenset[Layer]) -> set[Segment]:
    """The segments that would round nothing if these layers were left unquantised.

    As in onnxruntime's quantiser, a tensor stays rounded if a layer on either side is quantised.
    """
    segments = layers.segments
    quantised = {layer for layer in layers.of_segment.values() if layer not in kept}
    rounded = {layer.end for layer in quantised}
    quantised_segments = {layer.segment for layer in quantised}
    floats = {layer.segment for layer in kept}
    for segment in segments.ending_in.values():
        if segment.is_conversion and segment not in quantised_segments:
            source = segment.inputs[0]
            if segment.end in segments.codes.written:
                is_float = segment.end not in rounded
            else:
                readers = (
                    each for each in layers.readers.get(source, ()) if segment.end in each.inputs
                )
                is_float = segments.ending_in.get(source) in floats
                is_float &= quantised_segments.isdisjoint(readers)
            if is_float:
                floats.add(segment)
    return floats


def _outputs_with(
    layers: Layers, kept: frozenset[Layer], watch: Stop | None
) -> dict[Tensor, Value]:
    """The candidate's outputs, when these layers give what the reference's nodes would."""
    segments, codes = layers.segments, layers.segments.codes
    floats = _float_segments(layers, kept)
    uses = Counter(tensor for segment in floats for tensor in segment.inputs)
    # Real values as a float layer would have them, which codes in the run cannot hold.
    unrounded: dict[Tensor, Array] = {}

    def take(frame: Frame, tensor: Tensor) -> Array:
        uses[tensor] -= 1
        if tensor in frame.given:
            return np.asarray(codes.real_value(frame, tensor))
        return unrounded[tensor] if uses[tensor] else unrounded.pop(tensor)

    def inject(frame: Frame, tensor: Tensor) -> None:
        segment = segments.ending_in.get(tensor)
        if segment is not None and segment in floats:
            inputs = {earlier: take(frame, earlier) for earlier in segment.inputs}
            value = segments.as_reference(segments.matches[tensor], inputs)
            grid = codes.grid_of(frame, tensor)
            stored = stand_in(frame, tensor, value if grid is None else grid.encode(value))
            frame.substitute(tensor.node, tensor.slot, stored)
            if uses[tensor]:
                unrounded[tensor] = value
        elif uses[tensor]:
            unrounded[tensor] = np.asarray(codes.real_value(frame, tensor))

    trial = segments.call.trial(muted=True, memory_limit=share_of_memory(segments.call))
    trial.advance(in_turn(on_outputs(inject), watch))
    return {tensor: codes.real_value(trial.root, tensor) for tensor in segments.outputs}
