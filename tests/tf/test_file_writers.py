"""Opening, checking or comparing a model file writes no file that the model names."""

import os
from pathlib import Path

import pytest

import stepper as st
from tests.support import stepper

tf = pytest.importorskip("tensorflow")
v1, raw = tf.compat.v1, tf.raw_ops


def summary():
    writer = raw.SummaryWriter(shared_name="writer")
    return raw.CreateSummaryFileWriter(
        writer=writer, logdir="out", max_queue=1, flush_millis=1, filename_suffix=""
    )


def total(dataset):
    return dataset.reduce(tf.constant(0, tf.int64), lambda a, b: a + b)


def write_file():
    return tf.io.write_file("out", "text")


def in_a_loop():
    def body(i):
        with tf.control_dependencies([write_file()]):
            return [i + 1]

    return tf.nest.flatten(tf.while_loop(lambda i: i < 2, body, [0]))[0]


def in_a_pipeline():
    def each(number):
        with tf.control_dependencies([write_file()]):
            return number + 1

    return total(tf.data.Dataset.range(2).map(each))


WRITERS = {
    "WriteFile": write_file,
    "SaveV2": lambda: raw.SaveV2(
        prefix="out", tensor_names=["a"], shape_and_slices=[""], tensors=[1.0]
    ),
    "CreateSummaryFileWriter": summary,
    "PrintV2": lambda: raw.PrintV2(input="text", output_stream="file://out"),
    "DebugIdentityV2": lambda: raw.DebugIdentityV2(input=1.0, debug_urls=["file://out"]),
    "CacheDataset": lambda: total(tf.data.Dataset.range(2).cache("out")),
    "SnapshotDataset": lambda: total(tf.data.Dataset.range(2).snapshot("out")),
    "WriteFile in a loop": in_a_loop,
    "WriteFile in a pipeline": in_a_pipeline,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def after(effect, x):
    with tf.control_dependencies([effect()]):
        return tf.negative(x, name="y")


def frozen(effect, initializer=None):
    with tf.Graph().as_default() as graph:
        after(effect, v1.placeholder(tf.float32, [2], "x"))
        if initializer:
            tf.group(initializer(), name="init_all_tables")
    Path("model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return "model.pb"


def saved_by_a_session(effect, initializer=None):
    with tf.Graph().as_default(), v1.Session() as sess:
        x, w = v1.placeholder(tf.float32, [2], "x"), v1.Variable(1.0, name="w")
        sess.run(w.initializer)
        setup = tf.group(initializer()) if initializer else None
        v1.saved_model.simple_save(sess, "model", {"x": x}, {"y": after(effect, x * w)}, setup)
    return "model"


def saved_objects(effect, initializer=None):
    class Resource(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            return raw.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64)

        def _initialize(self):
            initializer()

    module = tf.Module()
    module.w, module.resource = tf.Variable(1.0), Resource() if initializer else None
    call = lambda x: after(effect, x * module.w)  # noqa: E731
    module.call = tf.function(call, [tf.TensorSpec([2], name="x")], autograph=False)
    tf.saved_model.save(module, "model", module.call)
    return "model"


formats = pytest.mark.parametrize("save", [frozen, saved_by_a_session, saved_objects])


@formats
@pytest.mark.parametrize("name", WRITERS)
def test_a_model_that_writes_is_not_run(save, name):
    model = save(WRITERS[name])
    for command in (["check", model], ["diff", model], ["diff", model, model]):
        done = stepper(*command, "--feed", "x=[1, 2]")
        assert done.status == 2 and f"({name.split()[0]}" in done.err + done.out
        assert "would write a file" in done.err + done.out
    backend = st.load(model).backend
    with pytest.raises(ValueError, match="would write a file"):
        backend.run_whole({backend.graph.inputs[0]: [1.0, 2.0]})
    assert os.listdir() == [model]


@formats
@pytest.mark.parametrize("name", ["WriteFile", "WriteFile in a pipeline"])
def test_a_model_whose_initializer_writes_is_not_opened(save, name):
    model = save(tf.no_op, WRITERS[name])
    with pytest.raises(ValueError, match=r"Cannot open .*\(WriteFile\) would write a file"):
        st.load(model)
    assert os.listdir() == [model]


@formats
def test_a_saver_that_is_not_run_and_a_print_to_the_screen_do_no_harm(save):
    model = save(lambda: raw.PrintV2(input="text"))
    assert stepper("check", model, "--feed", "x=[1, 2]").status == 0


def test_a_cache_in_memory_does_no_harm():
    model = saved_objects(tf.no_op, lambda: total(tf.data.Dataset.range(2).cache()))
    assert stepper("check", model, "--feed", "x=[1, 2]").status == 0


def test_the_users_own_function_may_write():
    st.load(tf.function(lambda x: after(write_file, x), autograph=False), tf.ones(2)).run()
    assert Path("out").read_text() == "text"


def test_no_command_writes_over_a_part_of_a_saved_model():
    model = saved_objects(tf.no_op)
    for part in ("saved_model.pb", "variables/variables.index"):
        assert "Name another file" in stepper(model, "-c", "cont", "-c", f"dump model/{part}").out
