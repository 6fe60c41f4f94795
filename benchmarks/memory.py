"""Graphs and models that are bigger than the memory that they may use."""

import tempfile
from pathlib import Path

import numpy as np

import stepper as st
from benchmarks.measuring import Row, in_own_process, megabytes, resident

LAYERS, WIDTH = 45, 4096


def long_chain():
    y = x = st.placeholder(st.float32)
    for number in range(1, 201):
        y = st.add(y, 1.0, name=f"y{number}")
    before = resident("VmRSS")
    feed = {x: np.zeros(4_000_000, np.float32)}
    with st.NodeStepper(st.Session(), y, feed, memory_limit=128_000_000) as stepper:
        while not stepper.at_end:
            stepper.step()
        for number in range(1, 201):
            assert stepper.peek(f"y{number}")[-1] == number
    return resident() - before


def write_huge_model(folder):
    from onnx import TensorProto, helper, save

    weights, size = [], 4 * WIDTH * WIDTH
    with (folder / "weights").open("wb") as file:
        for layer in range(LAYERS):
            file.write(np.eye(WIDTH, dtype=np.float32))
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in {
                "location": "weights",
                "offset": layer * size,
                "length": size,
            }.items():
                weight.external_data.add(key=key, value=str(value))
            weights.append(weight)
    nodes = [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(LAYERS)]
    first, last = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["batch", WIDTH])
        for i in (0, LAYERS)
    )
    save(
        helper.make_model(helper.make_graph(nodes, "huge", [first], [last], weights)),
        folder / "huge.onnx",
    )


def reach_the_prompt(path):
    from stepper.cli import main

    assert main([path, "-c", "lt", "-c", f"pt w{LAYERS - 1}"]) == 0
    return resident()


def rows():
    grown = in_own_process(long_chain)
    measure = "Growth over 200 tensors of 16 MB, limit 128 MB, each then read"
    yield Row(measure, megabytes(grown), "", "", "< 300 MB", grown < 300e6)
    with tempfile.TemporaryDirectory() as folder:
        write_huge_model(Path(folder))
        used = in_own_process(reach_the_prompt, f"{folder}/huge.onnx")
    yield Row("A 3 GB model, to the prompt", megabytes(used), "", "", "< 500 MB", used < 500e6)
