"""Runs recorded from TensorFlow 1.13's NodeStepper."""

import json

import numpy as np
import pytest

import stepper as st
from tests.support import ROOT

CASES = [*map(json.loads, (ROOT / "tests/cases/stepping.jsonl").read_text().splitlines())]


@pytest.mark.parametrize("limit", [None, 0])
@pytest.mark.parametrize("case", CASES)
def test_case(sess, case, limit):
    tensors, feeds = {}, {}
    for node in case["nodes"]:
        name, op = node["name"], node["op"]
        if op == "placeholder":
            tensors[name] = st.placeholder(st.float32, (2, 2), name=name)
            feeds[tensors[name]] = node["value"]
        else:
            inputs = [node["value"]] if "value" in node else map(tensors.get, node["inputs"])
            tensors[name] = getattr(st, op)(*inputs, name=name)
    sess.run(st.global_variables_initializer())
    with st.NodeStepper(sess, case["fetches"], feeds, memory_limit=limit) as stepper:
        assert set(stepper.sorted_nodes()) == {n for n in case["closure"] if "/perm" not in n}
        for action in case["actions"]:
            arguments = [action[key] for key in ("name", "value") if key in action]
            result = getattr(stepper, action["do"])(*arguments)
            if "gives" in action:
                np.testing.assert_allclose(result, action["gives"], rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(stepper.finalize(), case["finalize"], rtol=1e-5, atol=1e-6)
