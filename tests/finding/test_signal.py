"""What an output's error is measured against, in `diff`, quantisation and `precision`."""

import numpy as np
import pytest

import stepper as st
from stepper.analysis.tolerance import Signal, Tolerance
from tests.onnx_support import model, natively


def normal(*args, **kwargs):
    return np.random.default_rng(0).normal(*args, **kwargs)


HEAD = normal(size=(32, 100)) / 3
HIDDEN = {"x": np.float32(0.13 * normal(size=(8, 32)))}


def language_model(dtype, offset, epsilon=1e-5):
    to = {np.float32: 1, np.float16: 10}[dtype]
    text = f"""g (float[8, 32] x) => (float[8, 100] logits) {{
        c = Cast <to = {to}> (x)
        n = LayerNormalization <epsilon = {epsilon:f}> (c, gain)
        h = Gemm (n, head, bias)
        logits = Cast <to = 1> (h)
    }}"""
    weights = {"gain": np.ones(32), "head": HEAD, "bias": np.full(100, offset)}
    return model(text, **{name: value.astype(dtype) for name, value in weights.items()})


@pytest.mark.parametrize("offset", [0, -75, 40, -120])
def test_an_offset_that_a_row_shares_hides_no_fault_and_is_none(offset):
    reference = language_model(np.float32, offset)
    assert st.diff(reference, language_model(np.float16, offset), HIDDEN).ok
    report = st.diff(reference, language_model(np.float16, offset, epsilon=2e-3), HIDDEN)
    assert (report.node, "epsilon" in report.cause) == ("n_node", True), report


def test_one_nan_does_not_make_its_whole_row_wrong():
    logits = np.float32(normal(-75, 2, (4, 50)))
    spoiled = logits.copy()
    spoiled[2, 7] = np.nan
    gap = st.diff({"y": logits}, {"y": spoiled}).output_gap
    assert (gap["elements"], gap["index"]) == (1, [2, 7])


def test_a_wrong_offset_is_still_a_fault():
    report = st.diff(language_model(np.float32, -75), language_model(np.float32, -74), HIDDEN)
    assert (report.node, report.weight) == ("h_node", "bias")


def test_precision_keeps_the_nodes_whose_offset_costs_the_logits_their_digits():
    assert st.precision(language_model(np.float32, 0), HIDDEN).keep == []
    assert "h_node" in st.precision(language_model(np.float32, -1000), HIDDEN).keep


def rounded(step, shape):
    signature = f"g (float[{shape}] x) => (float[{shape}] y)"
    coded = "q = QuantizeLinear (x, step, zero)  y = DequantizeLinear (q, step, zero)"
    return (
        model(signature + "{ y = Identity (x) }"),
        model(f"{signature} {{ {coded} }}", step=np.float32(step), zero=np.uint8(128)),
    )


def decibels(signal, noisy):
    return 10 * np.log10(np.sum(np.square(signal)) / np.sum(np.square(signal - noisy)))


def test_the_ratio_of_quantised_logits_leaves_out_their_offset():
    x = np.float32(normal(-75, 1.5, (2, 3, 200)))
    centred = [each - each.mean(-1, keepdims=True) for each in (x, np.rint(x))]
    report = st.diff(*rounded(1, "2, 3, 200"), {"x": x})
    assert report.status == 1 and report.snr_db == pytest.approx(decibels(*centred), abs=0.01)
    assert report.outputs[0]["whole_db"] == pytest.approx(decibels(x, np.rint(x)), abs=0.01)
    assert "without the offset that it has along axis 2" in str(report)


@pytest.mark.parametrize("mask", [-1e9, -1e4])
def test_masked_logits_are_no_part_of_the_offset(mask):
    def masked(proto):
        proto.graph.node[-1].output[0] = "scores"
        masking = model("g (float[4, 50] scores) => (float[4, 50] y) { y = Add (scores, m) }", m=m)
        proto.graph.node.extend(masking.graph.node)
        proto.graph.node[-1].name = "masking"
        proto.graph.initializer.extend(masking.graph.initializer)
        return proto

    m, x = np.float32([0] * 40 + [mask] * 10), np.float32(normal(-120, 1.5, (4, 50)))
    centred = [each[:, :40] - each[:, :40].mean(1, keepdims=True) for each in (x, np.rint(x))]
    report = st.diff(*map(masked, rounded(1, "4, 50")), {"x": x})
    assert report.snr_db == pytest.approx(decibels(*centred), abs=0.01)


@pytest.mark.parametrize(("shape", "axis"), [((64, 1), 0), ((64, 3), 0), ((1, 5, 6, 6), 1)])
def test_an_offset_along_another_axis_is_no_signal_either(shape, axis):
    """As in a regression's samples, or the classes of a segmentation."""
    offsets = 100 - 30 * np.arange(np.prod(shape) // shape[axis]) % 90
    x = np.float32(
        normal(0, 0.3, shape) + offsets.reshape(np.zeros(shape).sum(axis, keepdims=True).shape)
    )
    centred = [each - each.mean(axis, keepdims=True) for each in (x, np.rint(x))]
    reference, copy = rounded(1, ", ".join(map(str, shape)))
    assert st.diff(reference, copy, {"x": x}).snr_db == pytest.approx(decibels(*centred), abs=0.01)


def test_precision_keeps_what_tells_the_samples_of_a_regression_apart():
    text = "g (float[64, 1] x) => (float[64, 1] y) { t = Tanh (x)  y = Add (t, mean) }"
    report = st.precision(model(text, mean=np.float32(1012)), {"x": normal(size=(64, 1))})
    assert report.keep == ["y_node"]


def test_a_flat_image_has_no_offset():
    x = np.float32(normal(0.5, 0.004, (1, 3, 8, 8)))
    assert st.diff(*rounded(1 / 128, "1, 3, 8, 8"), {"x": x}).ok


def test_quantised_models_whose_choices_mostly_differ_do_not_agree():
    # Each row has ten likely classes, which are not those of the row before.
    likely = np.outer(np.resize([8, -8], 200), np.repeat([1, -1], 10))
    x = np.float32(likely + normal(0, 0.3, (200, 20)))
    report = st.diff(*rounded(2, "200, 20"), {"x": x})
    assert report.top1 == np.mean(x.argmax(1) == np.rint(x / 2).argmax(1)) < 0.5
    assert report.status == 1 and report.outputs[0]["whole_db"] > 20
    assert "most of which change" in str(report)


def test_rounding_does_not_excuse_choices_that_mostly_differ():
    signature = "g (float[64, 20] x) => (float[64, 20] y)"
    narrow = model(signature + "{ h = Cast <to = 10> (x)  y = Cast <to = 1> (h) }")
    feeds = {"x": np.float32(normal(1200, 0.2, (64, 20)))}
    assert np.mean(natively(narrow, feeds)[0].argmax(1) == feeds["x"].argmax(1)) < 0.5
    assert st.diff(model(signature + "{ y = Identity (x) }"), narrow, feeds).status == 1


def test_ties_are_no_choices():
    text = "g (float[64, 20] x) => (float[64, 20] y) { %s }"
    narrow = "h = Cast <to = 10> (x)  t = Tanh (h)  y = Cast <to = 1> (t)"
    feeds = {"x": np.float32(normal(0, 8, (64, 20)))}
    assert st.diff(model(text % "y = Tanh (x)"), model(text % narrow), feeds).ok


@pytest.mark.parametrize("shape", [(200, 3), (1, 3), (3, 50, 1), (2, 3, 6, 6)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_small_channel_has_its_own_scale(dtype, shape):
    def sized(last):
        kind = f"{'float16' if dtype is np.float16 else 'float'}{[*shape]}"
        size = dtype([1280, 720, last]).reshape([3 if each == 3 else 1 for each in shape])
        return model(f"g ({kind} x) => ({kind} y) {{ p = Sigmoid (x)  y = Mul (p, s) }}", s=size)

    report = st.diff(sized(1), sized(0.5), {"x": dtype(normal(size=shape))})
    assert (report.node, report.weight) == ("y_node", "s"), report


def test_saved_tensors_are_judged_by_their_signal_too():
    boxes = np.float16(normal(0.7, 0.1, (50, 3)) * [1280, 720, 1])
    assert st.diff({"y": boxes}, {"y": boxes * np.float16([1, 1, 0.5])}).status == 1
    assert st.diff({"y": boxes}, {"y": np.nextafter(boxes, np.float16(0))}).ok


@pytest.mark.parametrize(("factor", "agrees"), [(1.0, True), (1.005, True), (1.015, False)])
def test_an_output_that_is_too_large_all_over(factor, agrees):
    text = "g (float16[200] x) => (float16[200] y) { s = Sin (x)  y = %s }"
    scaled = model(text % "Mul (s, k)", k=np.float16(factor))
    report = st.diff(model(text % "Identity (s)"), scaled, {"x": normal(size=200)})
    assert (report.ok, report.node) == (agrees, None if agrees else "y_node")


@pytest.mark.parametrize(("big", "agrees"), [(2.0**13, True), (2.0**22, False)])
def test_magnified_rounding_agrees_while_the_outputs_are_near(big, agrees):
    """The other runtime computes in float64, so adding and taking off `big` costs it nothing."""
    text = "g (float[500] x) => (float[500] y) { h = Mul (x, k)  a = Add (h, b)  y = Sub (a, b) }"
    proto = model(text, k=np.float32(0.7), b=np.float32(big))
    x = np.float32(normal(size=500))
    exact = np.float32(np.float64(x) * 0.7)
    assert np.abs(natively(proto, {"x": x})[0] - exact).max() > 3e-4
    assert st.diff(proto, {"x": x, "y": exact}).ok == agrees


def test_a_fault_is_found_behind_a_node_that_only_magnifies_rounding():
    """In float16 a wholly masked row keeps some of its scores, while float32 rounds them away."""

    def attending(dtype, to, gain):
        text = f"""g (float[2, 8] x) => (float[1, 8] y) {{
            c = Cast <to = {to}> (x)  masked = Add (c, mask)  p = Softmax (masked)
            g = Mul (p, gain)  last = Gather (g, one)  y = Cast <to = 1> (last)
        }}"""
        mask = dtype([[np.finfo(dtype).min / 2], [0]])
        return model(text, mask=mask, gain=dtype(gain), one=np.int64([1]))

    feeds = {"x": np.float32(30 * normal(size=(2, 8)))}
    assert st.diff(attending(np.float32, 1, 2), attending(np.float16, 10, 2), feeds).ok
    report = st.diff(attending(np.float32, 1, 2), attending(np.float16, 10, 3), feeds)
    assert (report.node, report.weight) == ("g_node", "gain"), report


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_any_array_agrees_with_its_neighbouring_numbers_and_not_with_its_negative(dtype):
    random, tolerance = np.random.default_rng(0), Tolerance.of_dtype(np.dtype(dtype))
    odd = [np.nan, np.inf, -np.inf, np.finfo(dtype).min / 2, 0]
    for _ in range(300):
        shape = random.choice([1, 2, 3, 17], random.integers(5))
        sizes = 10.0 ** random.integers(-2, 3, shape[-1:])
        array = np.array(random.choice([0, 50]) + sizes * random.normal(size=shape), dtype)
        array[random.random(shape) < random.choice([0, 0.2, 1])] = random.choice(odd)
        signal, is_finite = Signal(array), np.isfinite(array)
        near = np.where(is_finite, np.nextafter(array, dtype(0)), array)
        assert signal.compare(near, tolerance).excess <= 1
        assert signal.compare(-array, tolerance).excess > 1 or not (np.abs(array) > 0.01).any()
