"""What it takes for two models to agree, and which inputs they are compared on."""

import json

import numpy as np
import pytest

import stepper as st
from stepper.analysis.tolerance import Tolerance, compare
from tests.onnx_support import model, natively, onnx
from tests.support import stepper

RANDOM = np.random.default_rng(0)


@pytest.fixture
def run(tmp_path):
    """Runs a command on models that are saved as files, and gives the status and the report."""

    def run(verb, *models, more=()):
        paths = [tmp_path / f"{number}.onnx" for number in range(len(models))]
        for proto, path in zip(models, paths, strict=True):
            onnx.save(proto, path)
        done = stepper(verb, *paths, "--json", *more)
        return done.status, st.Report.from_dict(json.loads(done.out))

    return run


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("dtype", "level"), [("float16", 0), ("float", -4)])
@pytest.mark.parametrize("wrong", ["p = Softplus (s)", "e = Exp (s)  p = Sub (e, e)"])
def test_scores_that_are_joined_to_boxes(dtype, level, rows, wrong):
    text = f"""g ({dtype}[N, 4] b, {dtype}[N, 2] s) => ({dtype}[N, 6] y) {{
        %s  y = Concat <axis = 1> (b, p)
    }}"""
    random = np.random.default_rng(1)
    feeds = {"b": random.uniform(300, 9000, (rows, 4)), "s": random.normal(level, 1, (rows, 2))}
    if dtype == "float":
        feeds["s"][0] = 0
    report = st.diff(model(text % "p = Sigmoid (s)"), model(text % wrong), feeds)
    assert report.node == "p_node", report
    assert report.output_gap["index"][1] >= 4


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("name", "small"), [("float16", 1), ("float", 0.01)])
def test_scores_and_boxes_from_one_op(name, small, rows):
    def head(weights):
        text = f"g ({name}[N, 8] x) => ({name}[N, 6] y) {{ h = Relu (x)  y = MatMul (h, w) }}"
        return model(text, w=weights.astype(np.float16 if name == "float16" else np.float32))

    random = np.random.default_rng(2)
    weights = random.uniform(0.5, 1, (8, 6)) * [200, 200, 200, 200, small / 4, small / 4]
    feeds = {"x": random.random((rows, 8))}
    report = st.diff(head(weights), head(weights * [1, 1, 1, 1, 1, 0]), feeds)
    assert (report.node, report.weight) == ("y_node", "w"), report


@pytest.mark.parametrize("narrowed", ["all", "weights"])
def test_channels_that_are_small_because_terms_cancel_are_no_alarm(narrowed):
    random = np.random.default_rng(3)
    weights = np.float32(10 * random.standard_normal((64, 2000)))
    x = np.float32(np.tile(random.standard_normal(64), (16, 1)))
    signature = "g (float[16, 64] x) => (float[16, 2000] y)"
    body = {
        "all": "h = Cast <to = 10> (x)  p = MatMul (h, w)  y = Cast <to = 1> (p)",
        "weights": "v = Cast <to = 1> (w)  y = MatMul (x, v)",
    }[narrowed]
    half = model(f"{signature} {{ {body} }}", w=np.float16(weights))
    st.testing.assert_same(model(signature + "{ y = MatMul (x, w) }", w=weights), half, {"x": x})


@pytest.mark.parametrize("x", [np.float32([-1, -2]), np.float32([])])
def test_outputs_that_are_all_nan_or_empty_prove_nothing(x):
    text = "g (float[N] x) => (float[N] y, float[1] z) { y = %s (x)  z = ReduceSum (x) }"
    for report in (
        st.diff(model(text % "Sqrt"), model(text % "Log"), {"x": x}),
        st.diff(model(text % "Sqrt"), None, {"x": x}),
    ):
        assert (report.ok, report.status, report.blank_outputs) == (False, 2, ["y"])


def test_other_inputs_are_made_up_when_the_first_prove_nothing(run):
    text = "g (float[4, 8] x) => (float[1, 1] y) { r = %s (x)  y = ReduceSum (r) }"
    assert run("diff", model(text % "Sqrt"), model(text % "Log"))[1].node == "r_node"
    assert run("diff", model(text % "Sqrt"), model(text % "Sqrt"))[0] == 0
    never = model("g (float[2] x) => (float[2] y) { z = Sub (x, x)  y = Div (z, z) }")
    assert run("diff", never, never)[0] == 2


@pytest.mark.parametrize("shape", ["N, L", "1, 5"])
def test_a_made_up_mask_has_padding(run, shape):
    signature = f"g (float[{shape}] x, bool[{shape}] keep) => (float[{shape}] y)"
    masked = model(signature + "{ y = Where (keep, x, zero) }", zero=np.float32(0))
    assert run("diff", masked, model(signature + "{ y = Identity (x) }"))[0] == 1


@pytest.mark.parametrize("rows", ["N", "1"])
@pytest.mark.parametrize("changed", range(5))
def test_made_up_text_goes_through_the_models_categories(run, rows, changed):
    def encoder(codes):
        return model(f"""g (string[{rows}] colour) => (int64[{rows}] y) {{
            y = ai.onnx.ml.LabelEncoder <
                keys_strings = ["red", "green", "blue", "cyan", "grey"], values_int64s = {codes}
            > (colour)
        }}""")

    codes = [1, 2, 3, 4, 5]
    assert (
        run("diff", encoder(codes), encoder([*codes[:changed], 9, *codes[changed + 1 :]]))[0] == 1
    )


def test_a_failure_on_made_up_inputs_is_no_finding(run):
    text = "g (float[N] x) => (float[M] y) { y = %s }"
    fussy = model(text % "Reshape (x, size)", size=np.int64([77]))
    easy = model(text % "Identity (x)")
    for arguments in (
        ("check", fussy),
        ("diff", fussy),
        ("diff", fussy, easy),
        ("diff", easy, fussy),
    ):
        status, report = run(*arguments)
        assert (status, report.kind, report.made_up) == (2, "cannot_tell", ["x"]), report
        assert "y_node" in str(report)
    assert run("check", fussy, more=["--feed", "x=[1]"])[0] == 1


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("y = Log (x)", 2),
        ("s = Sqrt (w)  y = Add (x, s)", 1),
        ("z = Sub (x, x)  y = Div (z, z)", 1),
    ],
)
def test_a_nan_on_made_up_inputs_is_a_finding_only_if_they_are_not_the_cause(run, body, status):
    proto = model(f"g (float[9] x) => (float[9] y) {{ {body} }}", w=np.float32(-1))
    assert run("check", proto)[0] == status


def classifier(op, zipped, labels='"dog", "cat"'):
    last = f"ai.onnx.ml.ZipMap <classlabels_strings = [{labels}]>" if zipped else "Identity"
    output = "seq(map(string, float))" if zipped else "float[N, 2]"
    return model(f"g (float[N, 2] x) => ({output} y) {{ p = {op} (x)  y = {last} (p) }}")


ROWS = {"x": np.float32(RANDOM.standard_normal((64, 2)))}


@pytest.mark.parametrize("zipped", [(True, False), (False, True), (True, True)])
def test_labels_on_the_probabilities_are_no_difference(zipped):
    reference = classifier("Softmax", zipped[0])
    st.testing.assert_same(reference, classifier("Softmax", zipped[1]), ROWS)
    report = st.diff(reference, classifier("Exp", zipped[1]), ROWS)
    assert (report.node, report.output_gap["elements"]) == ("p_node", 128)


@pytest.mark.parametrize("labels", ['"cat", "dog"', '"dog", "cow"'])
def test_other_labels_are_a_difference(labels):
    report = st.diff(classifier("Softmax", True), classifier("Softmax", True, labels), ROWS)
    assert (report.node, "classlabels_strings" in report.cause) == ("y_node", True)


def test_wrong_elements_are_counted_over_a_whole_sequence():
    text = "g (float[N, 2] x) => (seq(float[1, 2]) y) { p = %s (x)  y = SplitToSequence (p) }"
    reference, candidate = model(text % "Exp"), model(text % "Neg")
    wrong = np.not_equal(natively(reference, ROWS)[0], natively(candidate, ROWS)[0]).sum()
    report = st.diff(reference, candidate, ROWS)
    assert (report.node, report.output_gap["elements"]) == ("p_node", wrong)


def test_steppers_keep_their_feeds_unless_diff_is_given_some():
    def stepping(op, x):
        proto = model(f"g (float[2] x) => (float[2] y) {{ y = {op} (x) }}")
        return st.NodeStepper(st.load(proto), None, {"x": x})

    report = st.diff(stepping("Exp", [1, 2]), stepping("Exp", [1, 3]))
    assert (report.status, report.node, report.differing_inputs) == (1, "x", ["x"])
    assert report.cause == "on the same inputs the models agree"
    assert st.diff(stepping("Exp", [1, 2]), stepping("Exp", [1, 3]), {"x": [0, 1]}).ok
    report = st.diff(stepping("Exp", [1, 2]), stepping("Cos", [1, 3]))
    assert (report.node, report.differing_inputs) == ("y_node", ["x"])
    assert "different values for x" in str(
        st.diff(stepping("Abs", [1, 2]), stepping("Abs", [1, -2]))
    )


def test_a_slight_change_in_a_float16_weight_that_grows_on_the_way():
    text = """g (float16[64] x) => (float16[64] y) {
        m = Mul (x, k)  a = Add (m, x)  p = Mul (a, a)  q = Mul (p, p)
        r = Mul (q, q)  y = Mul (r, r)
    }"""
    reference, candidate = (model(text, k=np.float16(k)) for k in (0.25, 0.254))
    report = st.diff(reference, candidate, {"x": np.linspace(0.8, 0.9, 64)})
    assert (report.node, report.weight) == ("m_node", "k"), report


def test_text_for_a_table_whose_keys_cannot_be_seen_proves_nothing(tmp_path):
    tf = pytest.importorskip("tensorflow")
    for name, codes in {"a": [1, 2], "b": [1, 3]}.items():
        saved = tf.Module()
        saved.table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["oak", "elm"], codes), -1
        )
        saved.f = tf.function(saved.table.lookup, [tf.TensorSpec([None], tf.string, "tree")])
        tf.saved_model.save(saved, str(tmp_path / name), saved.f)
    assert stepper("diff", tmp_path / "a", tmp_path / "b").status == 2
    assert stepper("diff", tmp_path / "a", tmp_path / "b", "--feed", "tree=['elm']").status == 1


def test_small_channels_count_against_the_whole_run_too():
    # Node by node, x * x overflows and the score is 0. The whole run keeps float32 in between.
    text = """g (float16[8, 4] b, float16[8, 1] x) => (float16[8, 5] y) {
        s = Mul (x, x)  r = Sqrt (s)  p = Div (x, r)  y = Concat <axis = 1> (b, p)
    }"""
    report = st.diff(model(text), None, {"b": np.full((8, 4), 640), "x": np.full((8, 1), 300)})
    assert (report.kind, report.whole_run_gap["elements"]) == ("mismatch", 8), report


def test_a_few_elements_that_rounding_takes_just_past_the_tolerance():
    body = "m = Mul (%s, k)  a = Add (m, big)  %s = Sub (a, big)"
    signature = "g (float[1000] x) => (float[1000] y)"
    half = f"h = Cast <to = 10> (x)  {body % ('h', 's')}  y = Cast <to = 1> (s)"
    big = np.where(np.arange(1000) < 5, 64, 0)
    reference = model(
        f"{signature} {{ {body % ('x', 'y')} }}", k=np.float32(1), big=np.float32(big)
    )
    candidate = model(f"{signature} {{ {half} }}", k=np.float16(1), big=np.float16(big))
    # Beside 64, float16 rounds to a sixteenth, so five elements are off by 0.03.
    feeds = {"x": np.full(1000, 1.03)}
    assert st.diff(reference, candidate, feeds).ok
    assert st.diff(reference, candidate, feeds, rtol=1e-2).summary.startswith("No single node")


@pytest.mark.filterwarnings("error")
def test_values_near_the_largest_float_are_compared_without_a_warning():
    huge = np.float32([3e38, -2e38, 1e38])
    assert compare(huge, huge * np.float32(0.5), Tolerance.of([huge])).elements == 3
