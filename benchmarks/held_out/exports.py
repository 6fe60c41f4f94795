"""Modules against their exports, and against optimised, float16 and quantised copies."""

import copy
import tempfile
import zlib
from itertools import product

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_static

from benchmarks.converters import Samples
from benchmarks.held_out.families import FAMILIES
from benchmarks.verdicts import conversions, faults
from benchmarks.verdicts.families import build
from benchmarks.verdicts.faults import at_nodes, copied, pick
from benchmarks.verdicts.judging import Tally, differ

# How many faults are planted in each pair.
EACH = 15
#: Each reference with its candidate, and the rows of the table that count them.
PAIRS = {
    ("module", "module"): "float32",
    ("module", "dynamo"): "float32",
    ("module", "optimised"): "float32",
    ("TorchScript", "dynamo"): "float32",
    ("dynamo", "TorchScript"): "float32",
    ("module", "module in float16"): "float16",
    ("dynamo", "float16"): "float16",
    ("TorchScript", "int8"): "int8",
}
# An attribute with its wrong value, by op.
_SETTINGS = {
    "Resize": ("mode", "linear"),
    "GRU": ("linear_before_reset", 0),
    "TopK": ("largest", 0),
    "HardSigmoid": ("alpha", 0.2),
    "LogSoftmax": ("axis", 1),
    "Elu": ("alpha", 0.9),
}


def wrong_setting(model, random):
    model, nodes = copied(model)
    node = pick(random, [node for node in nodes if node.op_type in _SETTINGS])
    name, value = _SETTINGS[node.op_type]
    kept = [each for each in node.attribute if each.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])
    return at_nodes(model, node)


def reversed_concat(model, random):
    model, nodes = copied(model)
    node = pick(random, [node for node in nodes if node.op_type == "Concat"])
    node.input.reverse()
    return at_nodes(model, node)


def dropped_operand(model, random):
    """A residual connection, a bias or a factor is lost."""
    model, nodes = copied(model)
    node = pick(random, [node for node in nodes if node.op_type in ("Add", "Mul")])
    node.op_type = "Identity"
    del node.input[random.integers(2)]
    # A step that is missing lies between two nodes, and either is its place.
    around = [n for n in nodes if node.input[0] in n.output or node.output[0] in n.input]
    return at_nodes(model, node, *around)


def flipped_weight(model, random):
    model, weight, users = faults.change_a_weight(model, random, lambda w, _: np.flip(w))
    return at_nodes(model, weight, *users)


def lost_bias(model, random):
    layer, fault = faults.in_a_layer(model, random, lambda m: "bias" in dict(m.named_parameters()))
    layer.bias = None
    return fault


def reflected_padding(model, random):
    layer, fault = faults.in_a_layer(model, random, lambda m: hasattr(m, "transposed"))
    layer.padding_mode = "zeros" if layer.transposed else "reflect"
    return fault


def shifted_layer(model, random):
    return faults.end_a_layer_with(model, random, lambda x: x.roll(1, 1))


def slight_gain(model, random):
    return faults.end_a_layer_with(model, random, lambda x: x * 1.02)


def wrong_scale(model, random):
    """Integers are read with three times the scale that they were written with."""
    model, nodes = copied(model)
    node = pick(random, [node for node in nodes if node.op_type == "DequantizeLinear"])
    weights = model.proto.graph.initializer
    scale = onnx.numpy_helper.to_array(next(w for w in weights if w.name == node.input[1]))
    weights.append(onnx.numpy_helper.from_array(np.asarray(3 * scale), "tripled"))
    node.input[1] = "tripled"
    # The layers that write and read these integers are as good a place.
    writers = [n for n in nodes if node.input[0] in n.output]
    writers += [n for n in nodes for writer in writers if writer.input[0] in n.output]
    return at_nodes(model, node, *writers, *(n for n in nodes if node.output[0] in n.input))


KINDS = {
    "ONNX": [wrong_setting, reversed_concat, dropped_operand, flipped_weight, *faults.ONNX["diff"]],
    "PyTorch": [lost_bias, reflected_padding, shifted_layer, slight_gain, *faults.TORCH["diff"]],
    "int8": [wrong_scale, wrong_setting, reversed_concat, faults.other_op],
}


def in_int8(model):
    """What onnxruntime's static quantiser makes of the products, calibrated on the inputs."""
    onnxruntime.set_seed(1)
    with tempfile.TemporaryDirectory() as folder:
        path, ops = f"{folder}/model.onnx", ["Conv", "MatMul", "Gemm"]
        proto = copy.deepcopy(model.proto)
        quantize_static(proto, path, Samples(model.feeds), op_types_to_quantize=ops)
        return conversions.Onnx(onnx.load(path), model.inputs)


def views(expected, actual):
    """Two outputs as matrices: whole, without an offset that rows share, and in small columns."""
    a, b = (np.float64(x).reshape(-1, x.shape[-1]) for x in (expected, actual))
    yield a, b
    if abs(a.mean()) > 4 * a.std():
        yield a - a.mean(1, keepdims=True), b - b.mean(1, keepdims=True)
    if (small := np.abs(a).max(0) < np.abs(a).max() / 1000).any():
        yield a[:, small], b[:, small]


def decibels(expected, actual):
    """The lowest signal-to-noise ratio of an output's views."""
    ratios = [np.sum(a**2) / np.sum((a - b) ** 2) for a, b in views(expected, actual)]
    return 10 * np.log10(np.min(ratios))


class Int8Tally(Tally):
    """A fault counts if it alone takes an output 6 dB below the 20 dB that `diff` asks."""

    def _shows(self, healthy, outputs, is_float16):
        pairs = zip(healthy, outputs, strict=True)
        return any(a.shape != b.shape or not decibels(a, b) > 14 for a, b in pairs)


def is_close(expected, actual, precision):
    """Whether a narrower copy has at most half the error that `diff` allows."""
    if precision == "int8":
        return decibels(expected, actual) > 26
    return not any(differ(*view, 5e-3) for view in views(expected, actual))


def tallies(seeds):
    """The outcomes, by the precision of the candidate."""
    counts = {"float32": Tally("diff"), "float16": Tally("diff"), "int8": Int8Tally("diff")}
    for seed, family in product(seeds, FAMILIES):
        models = {"module": conversions.Torch(*build(family, seed, FAMILIES))}
        models["dynamo"] = conversions.by_dynamo(models["module"])
        models["TorchScript"] = conversions.by_torchscript(models["module"])
        models["optimised"] = conversions.optimised(models["TorchScript"])
        models["module in float16"] = conversions.in_float16(models["module"])
        models["float16"] = conversions.in_float16(models["dynamo"])
        models["int8"] = in_int8(models["TorchScript"])
        for names, precision in PAIRS.items():
            title, sides = (
                f"{family} {seed}, {' to '.join(names)}",
                [models[name] for name in names],
            )
            outputs = zip(*(side.run() for side in sides), strict=True)
            # Where rounding alone does harm, neither the verdict nor the place has one answer.
            if precision != "float32" and not all(is_close(*each, precision) for each in outputs):
                continue
            counts[precision].healthy(title, *sides)
            counts[precision].faulty(
                title,
                *sides,
                count=EACH,
                random=np.random.default_rng([seed, zlib.crc32(title.encode())]),
                is_float16=precision == "float16",
                kinds=KINDS.get(precision) or KINDS[sides[1].framework],
            )
    return counts
