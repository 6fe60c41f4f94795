"""`precision` on the encoder of flan-t5-small: how many nodes it keeps, and how long that takes."""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import stepper as st
from benchmarks.converters import in_float16
from benchmarks.measuring import Row, medians, ratio
from examples.flan_t5_encoder import write

#: On the first the only trouble is overflow. The second loses accuracy too, which no range shows.
PROMPTS = ("0.npz", "2.npz")


def kept_by_range(path, feeds):
    """The nodes that take or give a value past 65,504, masks aside, by onnxruntime's own run."""
    model = onnx.load(path)
    names = [name for node in model.graph.node for name in node.output]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = onnxruntime.InferenceSession(model.SerializeToString()).run(names, feeds)
    large = {
        name
        for name, value in zip(names, values, strict=True)
        if value.dtype == np.float32 and ((abs(value) > 65504) & (value > -1e30)).any()
    }
    return sum(not large.isdisjoint([*node.input, *node.output]) for node in model.graph.node)


def processor_time(work):
    def seconds():
        started = time.process_time()
        work()
        return time.process_time() - started

    return seconds


def rows_for(folder, prompt):
    path, mixed = folder / "encoder.onnx", folder / f"mixed-{prompt}.onnx"
    feeds, sess = dict(np.load(folder / "prompts" / prompt)), st.load(path)
    name = "`precision`, flan-t5-small's encoder, {}×{}".format(*feeds["input_ids"].shape)
    keep = st.precision(sess, feeds, write=mixed).keep
    yield ratio(
        f"{name}: nodes kept", len(keep), "a range rule", kept_by_range(path, feeds), 1, str
    )
    works = (lambda: st.precision(sess, feeds), lambda: sess.run(None, feeds))
    search, one_pass = medians(*map(processor_time, works), rounds=2)
    yield ratio(f"{name}: time", search, "a stepped pass", one_pass, 60)
    (expected,) = onnxruntime.InferenceSession(path).run(None, feeds)

    def decibels(model):
        (actual,) = st.load(model).run(None, feeds)
        return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected))

    proto = onnx.load(path)
    plain = f"all float16: {decibels(in_float16(proto, [])):.0f} dB"
    for how, model in {"`-w`": mixed, "onnxruntime's converter": in_float16(proto, keep)}.items():
        signal = decibels(model)
        yield Row(f"{name}: {how}, stepped", f"{signal:.0f} dB", plain, "", "≥ 40 dB", signal >= 40)


def rows():
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for prompt in PROMPTS:
            yield from rows_for(Path(folder), prompt)
