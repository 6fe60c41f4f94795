"""Small ONNX models from text, and onnxruntime's own answers."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def model(text, opset=18, **weights):
    """A model from ONNX's text syntax. A node with no name is named after its first output."""
    imports = f'["" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3, "local" : 1]'
    parsed = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}>\n{text}")
    for name, value in weights.items():
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    _name_nodes([*parsed.graph.node, *(node for f in parsed.functions for node in f.node)])
    return parsed


def needs_opset(version):
    """Skips a test of an op or a type that an older onnx does not have."""
    if onnx.defs.onnx_opset_version() < version:
        pytest.skip(f"this onnx has no opset {version}")


def _name_nodes(nodes):
    for node in nodes:
        node.name = node.name or f"{next(filter(None, node.output))}_node"
        for attribute in node.attribute:
            _name_nodes(attribute.g.node)


def natively(proto, feeds, prepack=True):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "0" if prepack else "1")
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def tokens(batch=2, length=9):
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.ones_like(ids)
    mask[-1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


#: total = x; each pass: total = total * 2 + log(3 - pass), so pass 3 takes the log of 0.
LOOP = """
g (int64 n, float[2] x) => (float[2] y, float[N, 2] all) <float three = {3}> {
    y, all = Loop (n, "", x) <body = body (int64 i, bool go, float[2] total)
            => (bool on, float[2] next, float[2] each) {
        on = Identity (go)
        count = Cast <to = 1> (i)
        left = Sub (three, count)
        logged = Log (left)
        doubled = Add (total, total)
        next = Add (doubled, logged)
        each = Identity (next)
    }>
}
"""
