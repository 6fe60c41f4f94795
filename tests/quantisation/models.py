"""Small float models, and what onnxruntime's quantisers make of them."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.onnx_support import model, natively, onnx

STATIC = ["qdq", "qdq per channel", "qdq int8", "qoperator", "qoperator per channel"]
DYNAMIC = ["dynamic", "dynamic per channel"]
WEIGHT_ONLY = ["4 bits", "4 bits qdq", "bnb4"]


def weights(**shapes):
    draw = np.random.default_rng(0)
    arrays = {name: draw.normal(size=shape) for name, shape in shapes.items()}
    return {name: np.float32(a / np.sqrt(max(a[0].size, 9))) for name, a in arrays.items()}


def convnet():
    text = """g (float[N, 3, 8, 8] x) => (float[N, 10] y) {
        [stem] a = Conv <pads = [1, 1, 1, 1]> (x, w0, b0)
        [stem_relu] b = Relu (a)
        [first] c = Conv <pads = [1, 1, 1, 1]> (b, w1, b1)
        [act] d = LeakyRelu <alpha = 0.2> (c)
        [second] e = Conv <pads = [1, 1, 1, 1]> (d, w2, b2)
        [skip] f = Add (e, b)
        [pool] g = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f)
        [gate] h = Sigmoid (g)
        [gated] i = Mul (g, h)
        [flat] j = Flatten (i)
        [head] y = Gemm <transB = 1> (j, w3, b3)
    }"""
    shapes = {"w0": (8, 3, 3, 3), "w1": (8, 8, 3, 3), "w2": (8, 8, 3, 3), "w3": (10, 128)}
    return model(text, 21, **weights(**shapes, b0=8, b1=8, b2=8, b3=10))


def attention():
    text = """g (float[N, 6, 32] x) => (float[N, 6, 32] y) <float root = {5.6}> {
        [query] q = MatMul (x, w0)
        [key] k = MatMul (x, w1)
        [value] v = MatMul (x, w2)
        [turn] kt = Transpose <perm = [0, 2, 1]> (k)
        [score] s = MatMul (q, kt)
        [scale] t = Div (s, root)
        [soft] p = Softmax (t)
        [mix] m = MatMul (p, v)
        [skip] r = Add (m, x)
        [norm] n = LayerNormalization (r, gain, b0)
        [up] u = MatMul (n, w3)
        [up_bias] ub = Add (u, b1)
        [gate] h = Sigmoid (ub)
        [down] d = MatMul (h, w4)
        [out] y = Add (d, n)
    }"""
    square = {f"w{i}": (32, 32) for i in range(5)}
    return model(text, 21, **weights(**square, b0=32, b1=32), gain=np.ones(32, np.float32))


def feeds_for(proto, seed=0):
    (info,) = proto.graph.input
    shape = [dim.dim_value or 4 for dim in info.type.tensor_type.shape.dim]
    return {info.name: np.float32(np.random.default_rng(seed).normal(size=shape))}


def quantised(proto, form, exclude=(), samples=None, **options):
    """A model as onnxruntime quantises it. A static form is calibrated on `samples`."""
    from onnxruntime import quantization as q
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    from benchmarks.converters import Samples, four_bit_quantiser

    proto, options = copied(proto), {"nodes_to_exclude": list(exclude), **options}
    layout = q.QuantFormat.QDQ if "qdq" in form else q.QuantFormat.QOperator
    if form in WEIGHT_ONLY:
        if form == "bnb4":
            quantiser = MatMulBnb4Quantizer(proto, MatMulBnb4Quantizer.NF4, 16, **options)
        else:
            quantiser = four_bit_quantiser(proto, block_size=16, quant_format=layout, **options)
        quantiser.process()
        return quantiser.model.model
    # With 7 bits, sums of products cannot overflow on any processor.
    options |= {"per_channel": "per channel" in form, "reduce_range": "qdq" not in form}
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(folder, "float.onnx"), Path(folder, "quantised.onnx")
        onnx.save(proto, source)
        if form in DYNAMIC:
            q.quantize_dynamic(source, path, **options)
        else:
            codes = q.QuantType.QInt8 if "int8" in form else q.QuantType.QUInt8
            reader = Samples(*(samples or (feeds_for(proto, seed) for seed in range(3))))
            q.quantize_static(source, path, reader, layout, activation_type=codes, **options)
        return onnx.load(path)


@cache
def _pair(make, form):
    return make(), quantised(make(), form)


def pair(make, form):
    """A float model, a quantised copy that may be changed, and inputs that it was calibrated on."""
    original, copy = _pair(make, form)
    return original, copied(copy), feeds_for(original)


def copied(proto):
    return onnx.load_from_string(proto.SerializeToString())


def renamed(proto):
    """A model in which no inner name says what anything is."""
    graph, names = proto.graph, {"": ""}
    names |= {info.name: info.name for info in (*graph.input, *graph.output, *graph.initializer)}
    del graph.value_info[:]
    for number, node in enumerate(graph.node):
        node.name = f"n{number}"
        for each in (node.input, node.output):
            each[:] = [names.setdefault(name, f"tensor{len(names)}") for name in each]
    return proto


def node_of(proto, name):
    """The node that does the work of the float model's node of this name."""
    conversions = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
    endings = ("", "_quant", "_Q4", "_matmul_Q4", "_Bnb4", "_MatMul_quant")
    names = [name + ending for ending in endings]
    return next(n for n in proto.graph.node if n.name in names and n.op_type not in conversions)


def change_weight(proto, name, change):
    (weight,) = (w for w in proto.graph.initializer if w.name == name)
    array = onnx.numpy_helper.to_array(weight)
    weight.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(array), array.dtype), name))


@np.errstate(divide="ignore")
def snr(expected, actual):
    expected = np.float64(expected)
    return 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))


def native_snr(original, copy, feeds):
    return snr(natively(original, feeds)[0], natively(copy, feeds)[0])
