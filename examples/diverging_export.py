"""Writes a small ONNX model, and what a careless converter might make of it.

Then try: stepper diff original.onnx converted.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnx

ORIGINAL = """
mlp (float[batch, 8] x) => (float[batch, 4] y) {
    [fc1_matmul] product = MatMul (x, w1)
    [fc1_bias] hidden = Add (product, b1)
    [act] activated = LeakyRelu <alpha = 0.2> (hidden)
    [fc2] logits = MatMul (activated, w2)
    [softmax] y = Softmax (logits)
}
"""
# Every name is new, two nodes are fused, and one attribute is lost.
CONVERTED = """
graph (float[batch, 8] input) => (float[batch, 4] output) {
    [node_0] t0 = Gemm (input, p0, p1)
    [node_1] t1 = LeakyRelu (t0)
    [node_2] t2 = MatMul (t1, p2)
    [node_3] output = Softmax (t2)
}
"""


def save(path: str, text: str, names: list[str]) -> None:
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 18]>' + text)
    random = np.random.default_rng(0)
    for name, shape in zip(names, [(8, 16), (16,), (16, 4)], strict=True):
        weight = random.standard_normal(shape).astype(np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    data = model.SerializeToString()
    if Path(path).exists() and Path(path).read_bytes() != data:
        sys.exit(f"Another {path} is here already. Run this in a different folder.")
    Path(path).write_bytes(data)


save("original.onnx", ORIGINAL, ["w1", "b1", "w2"])
save("converted.onnx", CONVERTED, ["p0", "p1", "p2"])
