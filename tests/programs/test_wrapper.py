import json
import re
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as some

import stepper as st


@pytest.fixture
def v(sess):
    variable = st.Variable(10.0, name="v")
    sess.run(variable.initializer)
    return variable


@pytest.fixture
def inc_v(v):
    return st.assign_add(v, 1, name="inc_v")


@pytest.fixture
def wrapped(sess):
    wrapper = st.LocalCLIDebugWrapperSession(sess)
    yield wrapper
    wrapper.close()


def stops(text, kind):
    return [*map(int, re.findall(rf"^Run #(\d+): {kind}$", text, re.M))]


@pytest.mark.parametrize(
    ("commands", "calls", "starts", "ends"),
    [
        (["run"] * 3, 2, [1], [1, 2]),
        (["run -n"] * 3, 3, [1, 2, 3], []),
        (["run -n", "run -n", "run", "run"], 3, [1, 2, 3], [3]),
        (["run -t 3", "run"], 3, [1], [3]),
        (["run -t 3"], 2, [1], []),
        (["run -n", "run -t 2", "run", "run"], 4, [1, 2], [3, 4]),
        (["run -f F", "run -f F", "run"], 5, [1], [4, 5]),
        (["run -f G --filter_exclude_node_names inc_v.*", "run"], 4, [1], [4]),
        (["run", "invoke_stepper", "step", "run -n", "run -n"], 3, [1, 2, 3], [1]),
        (["run", "run -n", "run -n"], 3, [1, 3], [1]),
        (["cont", "run -t 2", "restart", "step", "run", "run"], 2, [1], [2, 2]),
        (["run -f G --op_type_filter Var --tensor_dtype_filter float", "run"], 4, [1], [4]),
    ],
)
def test_the_stops(sess, wrapped, v, inc_v, typing, capsys, commands, calls, starts, ends):
    wrapped.add_tensor_filter("F", lambda datum, tensor: datum.node_name == "v" and tensor > 12)
    wrapped.add_tensor_filter("G", lambda datum, tensor: False)
    wrapped.add_tensor_filter("G", lambda datum, tensor: tensor > 12)
    typing(*commands)
    assert [wrapped.run(inc_v) for _ in range(calls)] == [11 + n for n in range(calls)]
    out = capsys.readouterr().out
    assert (stops(out, "start"), stops(out, "end")) == (starts, ends)
    assert "no input" not in out
    assert sess.run(v) == 10 + calls


@pytest.mark.parametrize(("first", "result"), [("run", 11), ("run --keep", 15)])
def test_run_drops_injections_unless_they_are_kept(wrapped, inc_v, typing, capsys, first, result):
    typing(f"inject {inc_v.node.inputs[1].name} 5", first, "run")
    assert wrapped.run(inc_v) == result
    assert ("Dropped the injections" in capsys.readouterr().out) == (result == 11)


@pytest.mark.parametrize("order", ["run", "run -t 9", "run -n", "run -f has_inf_or_nan"])
def test_an_error_stops_the_run_whatever_was_asked(wrapped, typing, capsys, order):
    x = st.placeholder(st.float32, name="x")
    y = st.matmul(x, x, name="y")
    typing(order, "pt x", "run", "inject x [[3]]", "run", "run")
    with pytest.raises(st.errors.InvalidArgumentError) as caught:
        wrapped.run(y, {x: [[1, 2]]})
    assert caught.value.op.name == "y"
    assert "array([[1., 2.]])" in capsys.readouterr().out
    assert wrapped.run(y, {x: [[1, 2]]}).tolist() == [[9]]


def test_an_error_in_a_call_that_goes_by_prints_once(wrapped, typing, capsys):
    x = st.placeholder(st.float32, name="x")
    with st.control_dependencies([st.print("seen", output_stream=sys.stdout)]):
        y = st.matmul(x, x, name="y")
    typing("run -t 9", "inject y 7", "run -n")
    assert [wrapped.run(y, {x: value}) for value in ([[1]], [[1, 2]])] == [1, 7]
    assert capsys.readouterr().out.count("seen\n") == 2


def test_why_and_restart_after_a_filter(sess, wrapped, v, typing, capsys):
    step = st.assign(v, st.log(v, name="log"))
    typing("run -f has_inf_or_nan", "why", "restart", "pt v", "quit")
    with pytest.raises(SystemExit):
        for _ in range(9):
            wrapped.run(step)
    out, before = capsys.readouterr().out, np.log(np.log(np.log(np.float32(10))))
    assert stops(out, "end") == [4]
    assert 'NaN starts at node "log"' in out
    assert out.endswith(f"\n{before!s}\n")
    assert sess.run(v) == before


def test_with_no_input_the_program_runs_undebugged(wrapped, inc_v, capsys):
    assert [wrapped.run(inc_v) for _ in range(3)] == [11, 12, 13]
    assert capsys.readouterr().out.count("no input") == 1


def test_callables_metadata_and_the_default_session(wrapped, v, inc_v, typing, capsys):
    x, metadata = st.placeholder(st.float32, name="x"), st.RunMetadata()
    typing(*["run -n"] * 3, "run -p", "ri", "pf x", "run")
    with wrapped.as_default():
        assert inc_v.eval() == 11
        inc_v.op.run()
    assert wrapped.run({"none": [], "more": ()}) == {"none": [], "more": ()}
    assert wrapped.make_callable(st.add(x, v, name="y"), [x])(3, run_metadata=metadata) == 15
    assert [stats.node_name for stats in metadata.step_stats] == ["v", "v/read", "x", "y"]
    out = capsys.readouterr().out
    assert stops(out, "start") == [1, 2, 3, 4]
    for part in ("Profile of 4 nodes", "Call number: 4", 'Tensor "x:0 (feed)":'):
        assert part in out
    assert wrapped.graph is v.graph
    with pytest.raises(ValueError, match="should_stop"):
        wrapped.should_stop()


def test_every_kind_of_value_goes_through_the_prompt_and_the_filter(wrapped, typing, capsys):
    sparse = st.sparse_placeholder(st.float32, (2, 2), name="sparse")
    others = [
        st.constant(["a"]),
        st.constant(True),
        st.constant(1j),
        st.zeros([0]),
        st.ragged.constant([[1.0], []]),
    ]
    total = st.sparse_add(sparse, sparse)
    looks = [f"{command} {t.name}" for t in (total, *others) for command in ("pt", "stats", "hist")]
    typing("run -f has_inf_or_nan", *looks, "list_tensors", "lt", "why", "run")
    assert wrapped.run([total, others], {sparse: ([[0, 1]], [1])})[0].values.tolist() == [2]
    wrapped.run([total, others], {"sparse:0": ([[0, 1]], [np.nan], (2, 2))})
    out = capsys.readouterr().out
    assert stops(out, "end") == [2]
    assert "2 tensors passed the filter" in out
    assert 'NaN comes from "sparse"' in out
    assert "ERROR" not in out


def test_a_filter_that_raises_is_an_error_at_the_prompt(wrapped, inc_v, typing, capsys):
    wrapped.add_tensor_filter("bad", lambda datum, tensor: 1 / 0)
    typing("run -f bad", "run -n")
    assert wrapped.run(inc_v) == 11
    assert "The filter bad failed on v:0: ZeroDivisionError" in capsys.readouterr().out


def test_dump_root(sess, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="dump_root path points to a file"):
        st.LocalCLIDebugWrapperSession(sess, dump_root=tmp_path / "file")
    with pytest.raises(ValueError, match="dump_root path points to a non-empty directory"):
        st.LocalCLIDebugWrapperSession(sess, dump_root=tmp_path)
    (tmp_path / "mine").mkdir()
    for name in ("mine", "new/deep"):
        st.LocalCLIDebugWrapperSession(sess, dump_root=tmp_path / name).close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "mine"]


def test_settings_are_kept_in_the_file(sess, tmp_path, typing, capsys):
    path, third = tmp_path / "settings.json", st.constant([1 / 3], name="third")
    path.write_bytes(b'\xef\xbb\xbf{"other": 1}\r\n')
    typing("set precision 2", "run -n", "pt third", "run -n")
    for _ in range(2):
        st.LocalCLIDebugWrapperSession(sess, config_file_path=path).run(third)
    assert "array([0.33])" in capsys.readouterr().out
    assert json.loads(path.read_text()) == {"other": 1, "precision": 2}
    path.write_text('{"precison": 3}')
    with pytest.raises(ValueError, match="Did you mean precision"):
        st.LocalCLIDebugWrapperSession(sess, config_file_path=path)


@pytest.mark.parametrize("how", ["hook", "wrapper"])
def test_a_monitored_session(sess, v, inc_v, typing, capsys, how):
    class StopAt12(st.train.SessionRunHook):
        def before_run(self, run_context):
            return st.train.SessionRunArgs({"twice": twice})

        def after_run(self, run_context, run_values):
            if run_values.results["twice"] == 24:
                run_context.request_stop()

    twice = st.multiply(inc_v, 2, name="twice")
    monitored = st.train.MonitoredSession(
        hooks=[StopAt12(), *[st.LocalCLIDebugHook()] * (how == "hook")]
    )
    typing("run", "pt twice", "run", "run")
    with st.LocalCLIDebugWrapperSession(monitored) if how == "wrapper" else monitored as session:
        results = []
        while not session.should_stop():
            results.append(session.run(inc_v))
    assert results == [11, 12]
    assert "\n22.0\n" in capsys.readouterr().out


MOVES = [
    "step -t 7",
    "back -t 3",
    "cont loss",
    "cont",
    "restart",
    "inject loss 0",
    "check",
    "cont -i",
]


@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(some.integers(0, 99), some.lists(some.sampled_from(MOVES), max_size=8))
def test_training_ends_with_the_same_bits_however_it_is_debugged(typing, seed, moves):
    def train(*commands):
        with st.Session(st.Graph()) as sess:
            st.set_random_seed(seed)
            w1, w2 = (st.Variable(st.random_normal(shape)) for shape in ([3, 4], [4, 1]))
            hidden = st.nn.dropout(st.tanh(st.random_uniform([5, 3]) @ w1), rate=0.2)
            step = st.train.AdamOptimizer(0.1).minimize(
                st.reduce_mean((hidden @ w2) ** 2, name="loss")
            )
            sess.run(st.global_variables_initializer())
            typing(*commands)
            runner = st.LocalCLIDebugWrapperSession(sess) if commands else sess
            for _ in range(4):
                runner.run(step)
            values = [value.tobytes() for value in sess.run(st.global_variables())]
            runner.close()
        return values

    expected = train()
    assert train("run -t 3", "run -n") == expected
    assert train("run -f has_inf_or_nan") == expected
    assert train(*[*moves, "run -n"] * 4) == expected
