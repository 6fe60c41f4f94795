"""TensorFlow at the prompt, under the wrapper, and in `check` and `diff`."""

import numpy as np
import pytest

import stepper as st
from tests.support import EXAMPLES, python, stepper

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1


def test_check_sees_past_a_tensor_list():
    mapped = tf.function(lambda x: tf.map_fn(tf.math.log, x))
    report = st.check(mapped, tf.constant([2.0, 1.0, 0.0, 3.0]))
    assert (report.op, report.frames[-1]["iteration"]) == ("Log", 2)


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_model_pairs_with_its_export_by_the_signatures_names(tmp_path, version):
    from tests.onnx_support import model

    if version == 1:
        with tf.Graph().as_default(), v1.Session() as sess:
            a, b = v1.placeholder(tf.float32, [1]), v1.placeholder(tf.float32, [1])
            outputs = {"score": a - b, "aux": a * 2}
            v1.saved_model.simple_save(sess, str(tmp_path / "m"), {"query": a, "key": b}, outputs)
    else:
        function = tf.function(lambda query, key: {"score": query - key, "aux": query * 2})
        signature = function.get_concrete_function(tf.TensorSpec([1]), tf.TensorSpec([1]))
        tf.saved_model.save(tf.Module(), str(tmp_path / "m"), signature)
    export = model(
        """g (float[1] query, float[1] key) => (float[1] score, float[1] aux) {
            score = Sub (query, key)
            aux = Add (query, query)
        }"""
    )
    st.testing.assert_same(tmp_path / "m", export, {"query": [5], "key": [3]})
    feeds = "--feed", "query=[5]", "--feed", "key=[3]"
    assert stepper(tmp_path / "m", *feeds, typed="cont\npt score").out.endswith("array([2.])\n")


def test_a_wrapped_session_behaves_as_tensorflows_own(tmp_path, typing):
    with tf.Graph().as_default(), v1.Session() as sess:
        x, w = v1.placeholder(tf.float32, name="x"), v1.Variable(1.0)
        tf.multiply(x, w, name="y")
        sess.run(w.initializer)
        wrapped = st.LocalCLIDebugWrapperSession(sess)
        typing(*["run"] * 9)
        assert wrapped.run(["y", "y:0"], {x: 2}) == [None, 2]
        with pytest.raises(tf.errors.InvalidArgumentError):
            wrapped.run("y:0")
        with pytest.raises(TypeError):
            wrapped.run(3)
        saved = v1.train.Saver().save(wrapped, str(tmp_path / "w"), write_meta_graph=False)
    assert tf.train.load_variable(saved, w.op.name) == np.float32(1)


def test_an_unmodified_script_and_its_clean_up_after_quit(tmp_path):
    (tmp_path / "train.py").write_text(
        "import tensorflow.compat.v1 as tf\n"
        "tf.disable_eager_execution()\n"
        "v = tf.Variable(10.0, name='v')\n"
        "inc, sess = tf.assign_add(v, 1), tf.Session()\n"
        "sess.run(v.initializer)\n"
        "try:\n"
        "    while True: sess.run(inc)\n"
        "finally:\n"
        "    print('left', sess.run(v))\n"
    )
    done = python("-m", "stepper", tmp_path / "train.py", typed="run -t 3\npt v\nquit\n")
    assert "Run #3: end" in done.stdout
    assert done.stdout.endswith("\n13.0\nleft 12.0\n")


def test_the_fibonacci_example_writes_for_tensorboard(tmp_path):
    done = python(EXAMPLES / "debug_fibonacci.py", "--tensorboard", tmp_path / "logs")
    assert f"tensorboard --logdir {tmp_path / 'logs'}\n" in done.stdout
    assert done.stdout.endswith("[[6765]]\n")
    assert len([*(tmp_path / "logs").glob("tfdbg_events.*")]) == 6


def test_a_monitored_session_is_wrapped_with_its_hooks(tmp_path, typing, capsys):
    class Hook(v1.train.SessionRunHook):
        def before_run(self, context):
            return v1.train.SessionRunArgs(total)

        def after_run(self, context, values):
            seen.append(values.results)

        def end(self, session):
            seen.append(session.run(w))

    seen, given = [], []
    typing("cont x", "inject x 10", "run --keep", "run", "run", "run")
    with tf.Graph().as_default():
        batch = v1.data.make_one_shot_iterator(tf.data.Dataset.range(1, 3)).get_next()
        x, w = tf.cast(batch, tf.float32, name="x"), tf.Variable(0.0)
        total = w.assign_add(x).read_value()
        v1.train.get_or_create_global_step()
        monitored = v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path), hooks=[Hook()])
        with st.LocalCLIDebugWrapperSession(monitored) as sess:
            while not sess.should_stop():
                given.append(sess.run(x))
    assert (given, seen) == ([10, 2], [10, 12, 12])
    assert sess.should_stop() and (tmp_path / "checkpoint").exists()
    assert "Run #2: end" in capsys.readouterr().out
