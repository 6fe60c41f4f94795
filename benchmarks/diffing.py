"""How the time of `diff` grows with the outputs, and its memory under a limit."""

import time

import numpy as np
import onnx

import stepper as st
from benchmarks.measuring import in_own_process, medians, megabytes, ratio, resident

LIMIT = 128 << 20


def model(signature, lines, **weights):
    text = f'<ir_version: 10, opset_import: ["" : 18]> g {signature} {{ {" ".join(lines)} }}'
    parsed = onnx.parser.parse_model(text)
    tensors = (onnx.numpy_helper.from_array(np.float32(v), name) for name, v in weights.items())
    parsed.graph.initializer.extend(tensors)
    return parsed


def many_outputs(count, form="y{0} = Add (x, k{0})", wrong=0.0):
    """Each output is the input plus a number of its own. The last one's is off by `wrong`."""
    outputs = ", ".join(f"float[8] y{i}" for i in range(count))
    weights = {f"k{i}": i + 1 + wrong * (i == count - 1) for i in range(count)}
    return model(f"(float[8] x) => ({outputs})", map(form.format, range(count)), **weights)


def comparing(count, **changes):
    """Gives the processor time of one comparison."""
    reference, candidate = st.load(many_outputs(count)), st.load(many_outputs(count, **changes))
    feeds = {"x": np.linspace(0, 1, 8)}

    def seconds():
        started = time.process_time()
        report = st.diff(reference, candidate, feeds)
        assert report.weight == (f"k{count - 1}" if "wrong" in changes else None), report
        assert report.ok == ("wrong" not in changes), report
        return time.process_time() - started

    return seconds


def growth_in_memory(limit):
    """The peak of a comparison whose tensors come to 800 MB a side, over that before it."""

    def chain(wrong):
        lines = [f"t{i + 1} = {wrong if i == 90 else 'Sin'} (t{i})" for i in range(100)]
        return st.load(model("(float[N] t0) => (float[N] t100)", lines))

    reference, candidate = chain("Sin"), chain("Cos")
    st.diff(reference, candidate, {"t0": np.float32([1, 2])})
    feeds, before = {"t0": np.linspace(0, 1, 2_000_000, dtype=np.float32)}, resident("VmRSS")
    assert st.diff(reference, candidate, feeds, memory_limit=limit).tensor == "t91"
    return resident() - before


def rows():
    cases = {
        "that agree": {},
        "written in other ops, one wrong": {
            "form": "s{0} = Sum (k{0}, x)  y{0} = Identity (s{0})",
            "wrong": 100.5,
        },
    }
    for name, changes in cases.items():
        few, many = medians(*(comparing(count, **changes) for count in (1000, 10_000)), rounds=3)
        yield ratio(f"`diff`, 10,000 outputs {name}", many, "1,000 outputs", few, 13)
    peak = in_own_process(growth_in_memory, LIMIT)
    yield ratio("`diff`'s memory, 1.6 GB of tensors", peak, "the limit", LIMIT, 2, megabytes)
