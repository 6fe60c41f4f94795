"""Saved calls: whether they replay as the original does, and whether ONNX parts stay dynamic."""

import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import stepper as st
from benchmarks.measuring import Row, minilm_path, tokens
from stepper.graph import Role
from stepper.sharing.save import extract, save_call


def parts_of_minilm(every=1):
    """How many one-node parts give the model's own values for another batch and length, of all."""
    import onnxruntime

    sess = st.load(minilm_path())
    first, second = sess.start(None, tokens(2, 9)), sess.start(None, tokens(3, 14))
    first.advance(), second.advance()
    nodes, right = [node for node in first.closure.order if node.role is Role.OP][::every], 0
    for node in nodes:
        with tempfile.TemporaryDirectory() as folder:
            extract(first, first.root, [node], Path(folder))
            part = onnxruntime.InferenceSession(f"{folder}/model.onnx")
            feeds = {
                i.name: second.root.value(sess.graph.tensors[i.name]) for i in part.get_inputs()
            }
            try:
                outputs = part.run(None, feeds)
            except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument:
                continue
        expected = map(second.root.value, node.outputs)
        right += all(
            a.shape == b.shape and np.allclose(a, b, atol=1e-4)
            for a, b in zip(outputs, expected, strict=True)
        )
    return right, len(nodes)


def outcome_once_saved(call):
    """ "same", "named" or "wrong", or None for a call that fails or does not replay at all."""
    from benchmarks.replay import same_bits

    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        try:
            original = st.record(call).start()
            original.advance()
        except Exception:
            return None
        try:
            save_call(original, Path(folder))
            (saved := st.load(folder).start()).advance()
        except st.errors.StepperError:
            return "named"
    ends = [
        [*map(run.root.value, run.fetches), *map(run.root.state, run.closure.states)]
        for run in (saved, original)
    ]
    return "same" if all(same_bits(*pair) for pair in zip(*ends, strict=True)) else "wrong"


def training_step(name):
    import torch

    from benchmarks.replay import tiny_model

    model, batch = tiny_model(name)
    optimizer = torch.optim.AdamW(model.train().parameters())

    def step():
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        return loss

    step()
    return step


def rows():
    from benchmarks.replay import ARCHITECTURES, operator_calls

    right, count = parts_of_minilm()
    measure = "One-node parts of MiniLM that onnxruntime runs rightly on another batch and length"
    yield Row(measure, str(right), f"{count} nodes", "", "all", right == count)
    for measure, calls in {
        "Training steps": map(training_step, ARCHITECTURES),
        "Calls from torch's operator database": (call for _, call in operator_calls(1)),
    }.items():
        found = Counter(map(outcome_once_saved, calls))
        against = f"{found['same']:,} bit for bit, {found['named']} refused by name"
        measure += " that replay wrongly once saved"
        yield Row(measure, str(found["wrong"]), against, "", "0", not found["wrong"])
