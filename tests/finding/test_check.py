import numpy as np
import pytest

import stepper as st

INF, NAN = np.inf, np.nan


def fed(value, dtype=np.float32):
    x = st.placeholder(dtype, name="x")
    return x, {x: np.array(value, dtype)}


def guarded_log(x):
    return st.where(x > 0, st.log(x, name="log"), st.zeros_like(x))


def replaced_nan(x):
    y = st.sqrt(x)
    return st.where(st.is_nan(y), st.zeros_like(y), y)


def replaced_inf(x):
    y = 1 / x
    return st.where(st.is_finite(y), y, st.zeros_like(y))


@pytest.mark.parametrize(
    ("build", "value", "harmless"),
    [
        (guarded_log, [-1, 0, 2], 1),
        (lambda x: st.nn.softmax(x + st.constant([0, -INF, 0])), [1, 2, 3], 0),
        (lambda x: st.nn.softmax(x), [1, -INF, 3], 0),
        (lambda x: 1 / (1 + st.exp(-x)), [-200], 1),
        (replaced_nan, [-1, 4], 1),
        (replaced_inf, [0, 4], 1),
        (lambda x: st.where(st.not_equal(y := st.sqrt(x), y), x, y), [-1, 4], 1),
        (lambda x: st.where(x > 0, x * st.log(x), x), [0, 2], 2),
        (lambda x: st.where((e := st.exp(x)) < INF, e, x), [1000], 1),
        (lambda x: x[1:], [NAN, 1], 1),
    ],
)
def test_healthy_graphs_are_clean(sess, build, value, harmless):
    x, feed = fed(value)
    report = st.check(sess, build(x), feed)
    assert (report.ok, report.harmless) == (True, harmless), report


def test_a_sigmoid_by_hand_in_float16_is_clean(sess):
    x, feed = fed([-20], np.float16)
    assert st.check(sess, st.cast(1 / (1 + st.exp(-x)), st.float32), feed).ok


def test_a_harmless_origin_does_not_hide_a_later_one(sess):
    x, feed = fed([2, -1, 0])
    y = st.identity(st.sqrt(guarded_log(x) - 0.5, name="root"), name="y")
    report = st.check(sess, y, feed)
    assert (report.kind, report.node, report.op, report.tensor) == ("nan", "root", "Sqrt", "root:0")
    assert (report.index, report.inputs, report.path) == ([1], {"sub:0": "-0.5"}, ["root", "y"])
    assert report.cause == "square root of a negative number"
    assert "st.sqrt(guarded_log(x)" in report.source
    assert "1 harmless origin of NaN or Inf: log." in str(report)


def test_an_overflow_that_becomes_nan(sess):
    x, feed = fed([1000, 1])
    e = st.exp(x, name="e")
    report = st.check(sess, st.divide(e, st.reduce_sum(e), name="p"), feed)
    assert (report.kind, report.node, report.cause) == ("inf", "e", "overflows float32")
    assert 'The Inf becomes NaN at "p"' in str(report)


def test_a_wholly_masked_row_names_the_mask(sess):
    x, feed = fed([[1, 2], [3, 4]])
    mask = st.constant([[0, -INF], [-INF, -INF]], name="mask")
    report = st.check(sess, st.nn.softmax(x + mask, name="p"), feed)
    assert (report.kind, report.node, report.index) == ("nan", "p", [1, 0])
    assert "come from mask:0" in str(report)


def test_an_overflow_that_gives_finite_zeros(sess):
    x, feed = fed([300, 300], np.float16)
    y = x / st.sqrt(st.reduce_mean(st.multiply(x, x, name="square")))
    assert sess.run(y, feed).tolist() == [0, 0]
    report = st.check(sess, y, feed)
    assert (report.node, report.cause) == ("square", "overflows float16")
    assert "stays finite" in str(report)


@pytest.mark.parametrize(("value", "dtype"), [(300, np.float16), (3e20, np.float32)])
def test_an_overflow_whose_repair_overflows_again(sess, value, dtype):
    x, feed = fed([value, value], dtype)
    y = x / st.sqrt(st.reduce_sum(st.multiply(x, x, name="square")))
    assert st.check(sess, y, feed).node == "square"


def test_a_float16_origin_does_not_loosen_other_results(sess):
    x, feed = fed([-1])
    sigmoid = 1 / (1 + st.exp(st.constant(200, st.float16)))
    small = st.cast(st.sqrt(x, name="root") > 0, st.float32) * 1e-4
    assert st.check(sess, [sigmoid, small], feed).node == "root"


def test_a_gradient_names_its_forward_node_and_line(sess):
    x, feed = fed([0, 1])
    y = st.sqrt(x, name="root")
    report = st.check(sess, st.gradients(y, x), feed)
    assert report.node.startswith("gradients/root_grad/")
    assert report.forward == "root"
    assert 'y = st.sqrt(x, name="root")' in report.source


def test_a_mask_does_not_hide_an_overflow_in_the_same_addition(sess):
    x, feed = fed([3e38, 1, 1])
    y = st.nn.softmax(st.add(x, st.constant([3e38, -INF, 0]), name="sum"))
    report = st.check(sess, y, feed)
    assert (report.kind, report.node, report.index) == ("inf", "sum", [0])


def test_a_nan_that_a_comparison_swallows(sess):
    x, feed = fed([-1])
    assert st.check(sess, st.log(x, name="log") > 0, feed).node == "log"


def test_an_overflow_that_a_repair_cannot_mend(sess):
    x, feed = fed([1000])
    assert st.check(sess, [guarded_log(-x), st.exp(x, name="e") * 2], feed).node == "e"


@pytest.mark.parametrize(("bad", "kind"), [(NAN, "nan"), (INF, "inf")])
@pytest.mark.parametrize("source", ["x", "w", "k"])
def test_a_source_is_named(sess, source, bad, kind):
    def value(name):
        return [1.0, bad if name == source else 1.0]

    x, feed = fed(value("x"))
    masked = st.nn.softmax(st.constant([0, -INF]))
    y = masked + x + st.Variable(value("w"), name="w") + st.constant(value("k"), name="k")
    sess.run(st.global_variables_initializer())
    report = st.check(sess, y, feed)
    assert (report.kind, report.node, report.index) == (kind, source, [1])


def test_an_update_counts_and_is_not_made(sess):
    v = st.Variable(3e38, name="v")
    sess.run(v.initializer)
    assert st.check(sess, st.assign_add(v, 3e38, name="grow").op).node == "grow"
    assert sess.run(v) == np.float32(3e38)


def test_an_error_is_a_finding(sess):
    x, feed = fed([[1, 2]])
    report = st.check(sess, st.matmul(x, x, name="y"), feed)
    assert (report.kind, report.node, report.inputs) == ("error", "y", {"x:0": "float32 (1, 2)"})


def test_a_nan_that_leads_to_an_error_is_the_finding(sess):
    x, feed = fed([-1])
    picked = st.gather([1.0, 2.0], st.cast(st.sqrt(x, name="root"), st.int32))
    assert st.check(sess, picked, feed).node == "root"


def test_trials_do_not_print(sess, capsys):
    x, feed = fed([-1])
    y = st.log(x)
    assert not st.check(sess, [y, st.print(y)], feed)
    assert capsys.readouterr().err == "[nan]\n"


def test_why_looks_at_one_tensor(sess):
    x, feed = fed([-1, 2])
    y = guarded_log(x)
    assert st.why(sess, y, feed).ok
    assert st.why(sess, "log", feed).cause == "log of a negative number"
    with st.NodeStepper(sess, y, feed) as s:
        s.override_tensor("log", [1, NAN])
        assert "injected value log:0" in st.why(s, y).cause


def test_at_the_prompt_check_goes_to_the_node_and_why_stays(sess):
    x, feed = fed([0])
    y = st.negative(st.log(x, name="log"), name="y")
    assert st.debug(sess, y, feed, commands=["check", "pt log"]).endswith("array([-inf])\n")
    out = st.debug(sess, y, feed, commands=["why y", "pt log"])
    assert "log of 0" in out
    assert "does not have access" in out


def test_assert_finite_fails_with_the_report(sess):
    x, feed = fed([0])
    st.log(x, name="log")
    st.testing.assert_finite(sess, feed_dict={x: [1]})
    with pytest.raises(AssertionError, match=r'(?s)node "log" \(Log\).*log of 0'):
        st.testing.assert_finite(sess, feed_dict=feed)


def test_dividing_an_inf_by_zero_only_passes_it_on(sess):
    x, feed = fed([1])
    assert st.check(sess, st.divide(x, x - x, name="first") / (x - x), feed).node == "first"


def test_why_judges_a_variable_by_the_value_at_hand(sess):
    v = st.Variable(NAN, name="v")
    sess.run(v.initializer)
    with st.NodeStepper(sess, st.assign(v, 1.0)) as s:
        assert st.why(s, v).node == "v"
        s.cont()
        assert st.why(s, v).ok
