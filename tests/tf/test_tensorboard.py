"""What the writer leaves for the Debugger V2 dashboard, read back by TensorBoard's own code."""

import json
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import numpy as np
import pytest

import stepper as st
from stepper.errors import OpError, StepperError
from stepper.graph import Graph, Node, Tensor
from stepper.sources import SourceLine

tf = pytest.importorskip("tensorflow")
pytest.importorskip("tensorboard")

from tensorflow.core.protobuf.debug_event_pb2 import FULL_HEALTH  # noqa: E402
from tensorflow.python.debug.lib.debug_events_reader import DebugDataReader  # noqa: E402

from stepper.importers.tensorflow.tensorboard import TensorBoardWriter  # noqa: E402


def write(logdir, sess, *calls):
    writer = TensorBoardWriter(logdir)
    try:
        for fetches, feeds in calls:
            run = sess.start(fetches, feeds, keep=False)
            writer.begin(run)
            try:
                run.finish(writer.observe)
            finally:
                writer.end()
    finally:
        writer.close()
    return writer.logdir


def read(logdir):
    reader = DebugDataReader(str(logdir))
    reader.update()
    return reader


def constants(values, trace=()):
    """A session whose graph has a node for each of these names and values, and one after them."""
    graph = Graph()
    for name, value in {**values, "last": None}.items():
        inputs = [*graph.tensors.values()] if value is None else []
        node = Node(name, "Give", inputs, lambda *_, value=value: (value,), trace=trace)
        node.outputs = [Tensor(name, node)]
        graph.add(node)
    return st.Session(graph)


@tf.function
def roots(x):
    for _ in tf.range(3):
        x = tf.sqrt(x - 1, name="planted")
    return x


def test_tensorboard_shows_a_planted_nan_with_its_node(tmp_path):
    write(tmp_path, st.load(roots, np.float32([2, 100])), (None, None))
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", tmp_path, "--load_fast=false"]
    server = subprocess.Popen(
        [*command, "--host=127.0.0.1", "--port=0"], stderr=subprocess.PIPE, text=True
    )
    try:
        addresses = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
        address = next(filter(None, addresses))[0]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def get(route, **query):
            query = urllib.parse.urlencode({"run": "__default_debugger_run__", **query})
            with direct.open(f"{address}/data/plugin/debugger-v2/{route}?{query}") as response:
                return json.load(response)

        deadline = time.monotonic() + 30
        while not get("execution/digests")["num_digests"] and time.monotonic() < deadline:
            time.sleep(0.1)
        alert = get("alerts")["alerts"][0]
        assert (alert["op_type"], alert["num_nan"], alert["size"]) == ("Sqrt", 1, 2)
        index = alert["graph_execution_trace_index"]
        (trace,) = get("graph_execution/data", begin=index, end=index + 1)["graph_executions"]
        assert trace["op_name"] == "while/planted"
        op = get("graphs/op_info", graph_id=trace["graph_id"], op_name=trace["op_name"])
        assert [given["op_name"] for given in op["inputs"]] == ["while/sub"]
        assert len(op["graph_ids"]) == 2
        frames = get("stack_frames/stack_frames", stack_frame_ids=op["stack_frame_ids"][-1])
        ((host, file, line, _),) = frames["stack_frames"]
        source = get("source_files/file", index=get("source_files/list").index([host, file]))
        assert 'name="planted"' in source["lines"][line - 1]
    finally:
        server.terminate()
        server.communicate()


def test_health_is_what_tensorflows_own_op_gives(tmp_path):
    numbers = np.array([[-np.inf, np.inf, np.inf], [np.nan, 0, -0.0], [-1, 2, 3]])
    values = {name: numbers.astype(name) for name in ("float16", "float32", "float64")}
    values["int32"] = np.array([-1, 0, 0, 5], np.int32)
    reader = read(write(tmp_path, constants(values), ("last", None)))
    traces = reader.graph_execution_traces()
    assert [trace.op_name for trace in traces] == list(values)
    for trace, value in zip(traces, values.values(), strict=True):
        expected = tf.raw_ops.DebugNumericSummaryV2(input=value, tensor_debug_mode=FULL_HEALTH)
        assert list(trace.debug_tensor_value) == expected.numpy().tolist()


def test_any_name_and_any_value(tmp_path):
    values = {
        "onnx::Add_5": np.array([b"text"], object),
        "onnx__Add_5": [np.array([np.nan]), np.array([1j, np.nan])],
        "\x1b[1m\ud800": np.array([True, False]),
        "": np.zeros((0, 3), tf.bfloat16.as_numpy_dtype),
    }
    gone = SourceLine("/elsewhere/model.py", 3, "forward", "y = x + 1")
    reader = read(write(tmp_path, constants(values, [gone]), ("last", None)))
    traces = reader.graph_execution_traces()
    assert len({trace.op_name for trace in traces}) == 4
    assert [trace.debug_tensor_value[7] for trace in traces] == [0, 2, 0, 0]
    assert reader.source_lines(*reader.source_file_list()[0]) == ["", "", "y = x + 1"]


def test_calls_share_a_graph_and_a_failed_one_is_written_too(tmp_path, capfd):
    function = tf.function(lambda x: tf.reshape(x * 2, [2]), input_signature=[tf.TensorSpec(None)])
    calls = [(None, {"x": [1, 2]})] * 600 + [(None, {"x": [1, 2, 3]})]
    with pytest.raises(OpError):
        write(tmp_path, st.load(function), *calls)
    reader = read(tmp_path)
    executions = reader.executions()
    assert [execution.num_outputs for execution in executions] == [1] * 600 + [0]
    assert len({execution.graph_id for execution in executions}) == 1
    assert [trace.op_name for trace in reader.graph_execution_traces(True)].count("mul") == 601
    assert capfd.readouterr().out == ""


def test_later_programs_get_folders_of_their_own(tmp_path):
    folders = [write(tmp_path, constants({name: np.ones(1)}), ("last", None)) for name in "abc"]
    assert folders == [tmp_path, tmp_path / "run-2", tmp_path / "run-3"]
    assert [read(folder).graph_execution_traces()[0].op_name for folder in folders] == [*"abc"]


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(StepperError, match="Cannot write to"):
        TensorBoardWriter(tmp_path / "notes")
