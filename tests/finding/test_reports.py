import json
import pickle

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import LOOP, model

SIGNATURE = "g (float[2] x) => (float[2] y)"
X = {"x": np.float32([1, -1])}


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda: st.check(model(LOOP), None, {"n": 5, **X}), ""),
        (lambda: st.check(model(SIGNATURE + "{ y = Neg (x) }"), None, X), ""),
        (
            lambda: st.check(
                model(SIGNATURE + "{ z = Sub (x, x) i = Div (x, z) y = Mul (i, z) }"), None, X
            ),
            'The Inf becomes NaN at "y_node" (Mul).',
        ),
        (
            lambda: st.diff(
                model(SIGNATURE + "{ y = Neg (x) }"), model(SIGNATURE + "{ y = Abs (x) }"), X
            ),
            "On the reference's own inputs, y differs in 1 element of 2; [0] is 1.0, not -1.0.",
        ),
    ],
)
def test_a_report_survives_json_and_pickle(make, note):
    report = make()
    assert report.notes[:1] == ([note] if note else [])
    text = json.dumps(report.to_dict(), allow_nan=False)
    for copy in (st.Report.from_dict(json.loads(text)), pickle.loads(pickle.dumps(report))):
        assert (copy, str(copy)) == (report, str(report))
