"""What `diff` says of a quantised model's outputs."""

import json
import pickle

import numpy as np
import pytest

import stepper as st
from stepper.analysis.report import Report
from tests.onnx_support import model, natively, onnx
from tests.quantisation.models import (
    attention,
    convnet,
    feeds_for,
    native_snr,
    node_of,
    pair,
    quantised,
    snr,
    weights,
)
from tests.support import stepper


def detector():
    text = """g (float[1, 3, 8, 8] image) => (float[1, 6, 8, 8] found) <float size = {640}> {
        [trunk] a = Conv <pads = [1, 1, 1, 1]> (image, w0)
        [box_conv] b = Conv (a, w1)
        [box_unit] unit = Sigmoid (b)
        [box_pixels] boxes = Mul (unit, size)
        [score_conv] c = Conv (a, w2)
        [score_unit] scores = Sigmoid (c)
        [join] found = Concat <axis = 1> (boxes, scores)
    }"""
    return model(text, **weights(w0=(8, 3, 3, 3), w1=(4, 8, 1, 1), w2=(2, 8, 1, 1)))


def rounding(step, values, outputs="float[N, M] y", then="y = Identity (r)"):
    """Compares a model with one that first rounds its input."""
    start = f"g (float[N, M] x) => ({outputs})"
    original = model(f"{start} {{ r = Abs (x) {then} }}", 21)
    rounds = "a = Abs (x)  q = QuantizeLinear (a, step, zero)  r = DequantizeLinear (q, step, zero)"
    copy = model(f"{start} {{ {rounds} {then} }}", 21, step=np.float32(step), zero=np.uint16(0))
    return st.diff(original, copy, {"x": np.float32(values)})


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original, copy, feeds = pair(detector, "qdq")
    onnx.save(original, "float.onnx")
    onnx.save(copy, "int8.onnx")
    np.savez("feeds.npz", **feeds)
    return "diff", "float.onnx", "int8.onnx", "--feeds", "feeds.npz"


def test_the_figures_are_those_of_onnxruntimes_own_runs():
    original, copy, feeds = pair(convnet, "qoperator")
    (expected,), (actual,) = natively(original, feeds), natively(copy, feeds)
    report = st.diff(original, copy, feeds)
    cosine = np.vdot(expected, actual) / np.linalg.norm(expected) / np.linalg.norm(actual)
    assert report.ok and report.min_snr == 20
    assert report.snr_db == pytest.approx(snr(expected, actual))
    assert report.cosine == pytest.approx(cosine)
    assert report.top1 == np.mean(expected.argmax(1) == actual.argmax(1))
    assert st.diff(original, copy, feeds, min_snr=report.snr_db - 0.1).ok
    assert st.diff(original, copy, feeds, min_snr=report.snr_db + 0.1).status == 1


def test_hidden_states_have_no_top_1():
    assert st.diff(*pair(attention, "dynamic")).top1 is None


def test_scores_that_share_a_scale_with_boxes():
    original, copy, feeds = pair(detector, "qdq")
    report = st.diff(original, copy, feeds)
    (output,) = report.outputs
    assert output["whole_db"] > 40 and (output["axis"], output["channels"]) == (1, [4, 5])
    assert (report.status, report.node, report.keep) == (1, "join", ["join"])
    assert "found_QuantizeLinear" in report.cause
    assert st.diff(original, quantised(original, "qdq", report.keep), feeds).ok


@pytest.mark.parametrize(
    ("step", "values", "ok"),
    [
        (2, [[300, 200, 500, 400, 0.3, 0.6]], False),
        (2, [[300, 200, 500, 400, 0.6]], False),
        # Probabilities, and a number that is near zero by chance, have no scale of their own.
        (0.004, [[0.99, 0.01, 1e-5, 1e-6]] * 20, True),
        (0.1, [[9, 5, 7, 3, 0.04, 8]], True),
        (0.01, [[9, 5, 1e-30, 3]] * 20, True),
        # No gap sets the smallest apart.
        (5, [[1000, 200, 40, 8, 1.6, 0.4]] * 20, False),
    ],
)
def test_which_channels_are_small(step, values, ok):
    assert rounding(step, values).ok == ok


def test_labels_count_only_without_their_scores():
    values, label = [[5.01, 5.02], [3, 9]], "label = ArgMax <axis = 1> (r)"
    both = rounding(0.1, values, "float[N, M] y, int64[N, 1] label", f"y = Identity (r) {label}")
    assert both.ok and [output["top1"] for output in both.outputs] == [0.5, 0.5]
    assert rounding(0.1, values, "int64[N, 1] label", label).status == 1
    assert rounding(0.001, values, "int64[N, 1] label", label).ok


def test_an_output_of_codes_is_read_as_real_values():
    original = model("g (float[4] x) => (float[4] y) { y = Abs (x) }")
    text = "g (float[4] x) => (uint8[4] y) { a = Abs (x)  y = QuantizeLinear (a, step, zero) }"
    copy = model(text, step=np.float32(0.01), zero=np.uint8(100))
    report = st.diff(original, copy, {"x": [0.123, -0.5, 1, 0.777]})
    assert report.snr_db == pytest.approx(snr([0.123, 0.5, 1, 0.777], [0.12, 0.5, 1, 0.78]), 1e-3)


def test_outputs_that_are_empty_prove_nothing():
    assert rounding(0.1, np.zeros((0, 3))).kind == "cannot_tell"


def test_a_reference_that_gives_nan_proves_nothing():
    report = rounding(0.1, [[1, np.nan]])
    assert report.kind == "cannot_tell" and "NaN in y" in report.summary


def test_quantisation_within_a_branch():
    def branching(body):
        return model(
            f"""g (float[8] x) => (float[8] y) <bool go = {{1}}, float step = {{0.5}}> {{
                [branch] y = If (go) <then_branch = t () => (float[8] a) {{ {body} }},
                    else_branch = e () => (float[8] b) {{ b = Neg (x) }}> }}"""
        )

    copy = branching("q = QuantizeLinear (x, step)  a = DequantizeLinear (q, step)")
    x = np.linspace(0, 2, 8, dtype=np.float32)
    report = st.diff(branching("a = Identity (x)"), copy, {"x": x})
    assert report.snr_db == pytest.approx(snr(x, np.rint(2 * x) / 2))
    assert (report.keep, report.faults) == (["branch"], [])


def test_a_quantised_reference_changes_places():
    original, copy, feeds = pair(detector, "qdq")
    forward, backward = st.diff(original, copy, feeds), st.diff(copy, original, feeds)
    assert (backward.quantised, backward.status) == ("reference", 1)
    assert backward.ranking == forward.ranking and "changed places" in str(backward)


def test_two_quantised_models():
    _, first, feeds = pair(convnet, "qdq")
    _, second, _ = pair(convnet, "qoperator per channel")
    assert st.diff(first, first, feeds).summary == "The models agree on 1 output."
    report = st.diff(first, second, feeds)
    assert report.ok and report.quantised == "both"
    assert report.snr_db == pytest.approx(native_snr(first, second, feeds))
    assert st.diff(first, second, feeds, min_snr=60).status == 1
    _, wrong, _ = pair(convnet, "qdq")
    node_of(wrong, "act").attribute[0].f = 0.25
    report = st.diff(first, wrong, feeds)
    assert report.snr_db > 20 and (report.status, report.node) == (1, "act")


def test_a_tolerance_asks_for_the_comparison_by_elements():
    original, copy, feeds = pair(convnet, "qdq")
    loose, tight = (st.diff(original, copy, feeds, rtol=rtol) for rtol in (0.5, 1e-3))
    assert loose.ok and loose.snr_db is None
    assert tight.status == 1 and tight.output_gap and not tight.ranking


@pytest.mark.parametrize("options", [{"min_snr": np.nan}, {"min_snr": 10, "rtol": 0.1}])
def test_a_threshold_that_cannot_be_used_is_refused(options):
    with pytest.raises(ValueError, match="signal-to-noise"):
        st.diff(*pair(convnet, "qdq"), **options)


def test_a_threshold_does_not_loosen_a_float_comparison():
    wrong = convnet()
    node_of(wrong, "act").attribute[0].f = 0.21
    report = st.diff(convnet(), wrong, feeds_for(wrong), min_snr=10)
    assert report.node == "act" and "was not used" in str(report)


def test_a_report_survives_json_and_pickle():
    report = st.diff(*pair(detector, "qdq"))
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert str(Report.from_dict(data)) == str(pickle.loads(pickle.dumps(report))) == str(report)


def test_the_command(files):
    done = stepper(*files)
    lines = done.out.splitlines()
    assert done.status == 1 and max(map(len, lines)) <= 80
    heads = next(at for at, line in enumerate(lines) if line.startswith("  layer"))
    assert lines[heads + 1].split()[0] == "join"
    assert stepper(*files, "--min-snr", "-10").status == 0
    assert json.loads(stepper(*files, "--json").out)["ranking"][0]["reference"] == "join"
    at_prompt = stepper("int8.onnx", "--feeds", "feeds.npz", "-c", "diff float.onnx --min-snr 30")
    assert "below 30 dB" in at_prompt.out


def test_a_saved_comparison_keeps_its_threshold(files):
    first = json.loads(stepper(*files, "--min-snr", "30", "--save", "bug", "--json").out)
    again = json.loads(stepper("diff", "bug", "--json").out)
    assert (again["min_snr"], again["ranking"]) == (30, first["ranking"])


def test_the_plot_names_the_layers(files, monkeypatch):
    figures = pytest.importorskip("matplotlib.figure")
    drawn = []
    monkeypatch.setattr(figures.Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    ranking = json.loads(stepper(*files, "--json", "--plot", "layers.png").out)["ranking"]
    axes = drawn[0].axes[0]
    names = [label.get_text().split()[0] for label in axes.get_yticklabels()]
    assert names == [row["reference"] for row in ranking]
    assert [bar.get_width() for bar in axes.patches] == [row["output_db"] for row in ranking]


def test_made_up_inputs_beyond_the_calibrated_range_cannot_tell(tmp_path):
    samples = [{"x": np.abs(feeds_for(convnet())["x"]) / 4}]
    onnx.save(convnet(), tmp_path / "float.onnx")
    onnx.save(quantised(convnet(), "qdq", samples=samples), tmp_path / "int8.onnx")
    np.savez(tmp_path / "wide.npz", **feeds_for(convnet()))
    command = "diff", tmp_path / "float.onnx", tmp_path / "int8.onnx"
    assert stepper(*command).status == 2
    done = stepper(*command, "--feeds", tmp_path / "wide.npz")
    assert done.status == 1 and "is clipped to between 0 and" in done.out
