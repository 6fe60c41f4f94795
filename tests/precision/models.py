"""Small models whose plans follow from arithmetic, and ways to judge a plan from outside."""

import numpy as np

import stepper as st
from tests.onnx_support import model

X = np.random.default_rng(0).standard_normal((4, 16)).astype(np.float32)
W = np.random.default_rng(1).standard_normal((16, 16)).astype(np.float32) / 4


def norm():
    """Squares overflow past 256. Their mean does only if most of a row is that large."""
    text = """g (float[4, 16] x) => (float[4, 16] y) {
        square = Mul (x, x)
        mean = ReduceMean (square, last)
        root = Sqrt (mean)
        unit = Div (x, root)
        y = MatMul (unit, w)
    }"""
    return model(text, w=W, last=np.int64([-1]))


def one_large():
    x = X.copy()
    x[0, 0] = 300
    return {"x": x}


def stepped(proto, feeds):
    """Outputs from real float16 kernels, with nothing kept in float32 between nodes."""
    return st.load(proto).run(None, feeds)


def is_close(outputs, expected, rtol=1e-2):
    return all(
        np.allclose(got, want, rtol=rtol, atol=rtol * np.abs(want).max())
        for got, want in zip(outputs, expected, strict=True)
    )


def reasons(report):
    return {row["node"]: row["reason"] for row in report.kept}
