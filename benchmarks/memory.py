"""Graphs and models that are bigger than the memory that they may use."""

import tempfile
from pathlib import Path

import numpy as np

import stepper as st
from benchmarks.measuring import Row, in_own_process, megabytes, resident
from stepper.text import counted

LAYERS, WIDTH = 45, 4096
LIMIT = 128_000_000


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


def write_huge_model(folder, layers, width):
    """A chain of square weights in one external file. Returns their bytes."""
    from onnx import TensorProto, helper, save

    weights, element, size = [], TensorProto.FLOAT, 4 * width * width
    with (folder / "weights").open("wb") as file:
        for layer in range(layers):
            for row in range(width):
                file.write(np.eye(1, width, row, np.float32))
            weight = TensorProto(name=f"w{layer}", data_type=element, dims=[width, width])
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": "weights", "offset": layer * size, "length": size}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            weights.append(weight)
    nodes = [
        helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"], f"layer{i}")
        for i in range(layers)
    ]
    first, last = (
        helper.make_tensor_value_info(f"x{i}", element, ["batch", width]) for i in (0, layers)
    )
    graph = helper.make_graph(nodes, "huge", [first], [last], weights)
    opsets = [helper.make_opsetid("", 18)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "huge.onnx")
    return layers * size


def reach_the_prompt(path):
    from stepper.cli import main

    assert main([path, "-c", "lt", "-c", f"pt w{LAYERS - 1}"]) == 0
    return resident()


def peak_of(*arguments):
    from stepper.cli import main

    assert main([*arguments, "--memory-limit", str(LIMIT)]) == 0
    return resident()


def rows_within_the_weights(layers, width, batch):
    """Each use of a 2.15 GB model may take its weights, the limit and 500 MB."""
    with tempfile.TemporaryDirectory() as folder:
        most = write_huge_model(Path(folder), layers, width) + LIMIT + 500e6
        model = f"{folder}/huge.onnx", "--dim", f"batch={batch}"
        commands = "pt w0", "cont", f"extract layer0 layer{layers - 1} -w {folder}/part"
        uses = {
            "`pt`, `cont` and `extract`": [*model, *(f"--command={each}" for each in commands)],
            "`check`": ["check", *model],
        }
        for name, arguments in uses.items():
            used = in_own_process(peak_of, *arguments)
            measure = f"{name}, 2.15 GB in {counted(layers, 'weight')}, limit 128 MB"
            yield Row(measure, megabytes(used), "", "", f"≤ {megabytes(most)}", used <= most)


def rows():
    grown = in_own_process(long_chain)
    measure = "Growth over 200 tensors of 16 MB, limit 128 MB, each then read"
    yield Row(measure, megabytes(grown), "", "", "< 300 MB", grown < 300e6)
    with tempfile.TemporaryDirectory() as folder:
        write_huge_model(Path(folder), LAYERS, WIDTH)
        used = in_own_process(reach_the_prompt, f"{folder}/huge.onnx")
    yield Row("A 3 GB model, to the prompt", megabytes(used), "", "", "< 500 MB", used < 500e6)
    yield from rows_within_the_weights(1, 23200, 2)
    yield from rows_within_the_weights(32, 4096, 512)
