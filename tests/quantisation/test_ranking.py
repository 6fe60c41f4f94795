"""The ranking of layers, and the nodes to leave unquantised."""

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model, natively, onnx, onnxruntime
from tests.quantisation.models import (
    DYNAMIC,
    STATIC,
    WEIGHT_ONLY,
    attention,
    convnet,
    feeds_for,
    native_snr,
    pair,
    quantised,
    renamed,
    snr,
    weights,
)

FORMS = [(convnet, form) for form in STATIC + DYNAMIC]
FORMS += [(attention, form) for form in ["qdq", "qoperator", "dynamic", *WEIGHT_ONLY]]


def by_name(report):
    return {row["reference"]: row for row in report.ranking}


@pytest.mark.parametrize(("make", "form"), FORMS)
def test_quantising_again_without_the_nodes_gives_what_was_promised(make, form):
    if make is convnet and form in DYNAMIC and onnxruntime.__version__.startswith("1.20."):
        pytest.skip("this onnxruntime has no ConvInteger for signed weights")
    original, copy, feeds = pair(make, form)
    least = native_snr(original, copy, feeds) + 4
    report = st.diff(original, copy, feeds, min_snr=least)
    again = native_snr(original, quantised(original, form, report.keep), feeds)
    assert not report.faults and min(again, report.kept_snr_db) >= least
    # A static quantiser chooses some grids anew.
    assert again == pytest.approx(report.kept_snr_db, abs=1 if form in STATIC else 0.01)


@pytest.mark.parametrize("form", ["dynamic", "4 bits"])
def test_a_layers_cost_is_that_of_quantising_it_alone(form):
    original, copy, feeds = pair(attention, form)
    ranking = st.diff(original, copy, feeds).ranking
    names = {row["reference"] for row in ranking}
    assert names == {"query", "key", "value", "up", "down"}
    alone = [quantised(original, form, names - {row["reference"]}) for row in ranking]
    costs = [native_snr(original, each, feeds) for each in alone]
    assert [row["output_db"] for row in ranking] == pytest.approx(sorted(costs), abs=0.01)
    assert costs == sorted(costs)


def test_the_shares_of_weight_and_activation():
    w = weights(w=(64, 64))["w"]
    original = model("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul (x, w) }", w=w)
    x = np.float32(np.random.default_rng(1).standard_t(3, (32, 64)))
    (row,) = st.diff(original, quantised(original, "dynamic"), {"x": x}).ranking
    step, weight_step = np.ptp(x) / 255, np.abs(w).max() / 64
    of_x = np.sum(((np.rint(x / step) * step - x) @ w) ** 2)
    of_w = np.sum((x @ (np.rint(w / weight_step) * weight_step - w)) ** 2)
    assert row["weight_share"] == pytest.approx(of_w / (of_w + of_x), abs=0.03)
    assert row["activation_share"] == pytest.approx(of_x / (of_w + of_x), abs=0.03)
    assert {row["weight_share"] for row in st.diff(*pair(attention, "4 bits")).ranking} == {1}


def test_the_figures_are_those_of_qdq_loss_debug(tmp_path):
    from benchmarks.quantisation import errors_by_qdq_loss_debug

    original, copy, feeds = pair(convnet, "qdq")
    onnx.save(original, tmp_path / "float.onnx")
    onnx.save(copy, tmp_path / "qdq.onnx")
    errors = errors_by_qdq_loss_debug(tmp_path / "float.onnx", tmp_path / "qdq.onnx", feeds)
    rows = by_name(st.diff(original, copy, feeds))
    # The stem's result is that of the ReLU which was folded into it.
    results = {node.name: node.output[0] for node in original.graph.node} | {"stem": "b"}
    assert len(rows) == 8
    for name, row in rows.items():
        assert row["total_db"] == pytest.approx(errors[results[name]]["xmodel_err"], abs=0.01)
    # Where there is no weight, a layer's own noise is the rounding of its result.
    for name in ("act", "skip", "gate", "gated"):
        assert rows[name]["local_db"] == pytest.approx(errors[results[name]]["qdq_err"], abs=1)


@pytest.mark.parametrize("form", ["qdq", "qoperator", "dynamic"])
def test_names_are_not_needed(form):
    original, copy, feeds = pair(attention, form)
    named = st.diff(original, copy, feeds).ranking
    nameless = st.diff(original, renamed(copy), feeds).ranking
    assert [row | {"node": ""} for row in nameless] == [row | {"node": ""} for row in named]


def test_the_memory_limit_changes_nothing():
    models = pair(convnet, "qoperator")
    assert st.diff(*models, min_snr=35, memory_limit=1) == st.diff(*models, min_snr=35)


def test_the_ops_that_onnxruntime_fuses_rank_as_their_parts_do(tmp_path):
    original, copy, feeds = pair(attention, "dynamic")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(copy.SerializeToString(), options)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= {
        n.op_type for n in fused.graph.node
    }
    expected, actual = (by_name(st.diff(original, each, feeds)) for each in (copy, fused))
    for figure in ("output_db", "weight_share"):
        figures = [{name: row[figure] for name, row in rows.items()} for rows in (expected, actual)]
        assert figures[1] == pytest.approx(figures[0], abs=0.01)


@pytest.mark.parametrize("codes", ["int4", "uint16", "float8_e4m3fn"])
def test_other_kinds_of_codes_in_blocks_and_by_channel(codes):
    import ml_dtypes

    text = "g (float[N, 8] x) => (float[N, 8] y) {{ {} [layer] y = MatMul ({}) }}"
    rounds = """
        xq = QuantizeLinear <axis = 1> (x, steps, zeros)
        xr = DequantizeLinear <axis = 1> (xq, steps, zeros)
        wq = QuantizeLinear <axis = 0, block_size = 4> (w, blocks, block_zeros)
        wr = DequantizeLinear <axis = 0, block_size = 4> (wq, blocks, block_zeros)"""
    w, dtype = np.abs(weights(w=(8, 8))["w"]), getattr(ml_dtypes, codes, codes)
    original = model(text.format("", "x, w"), 21, w=w)
    grids = {"steps": np.linspace(0.5, 1, 8, dtype="f"), "zeros": np.zeros(8, dtype)}
    grids |= {"blocks": np.float32([[0.2] * 8, [0.15] * 8]), "block_zeros": np.zeros((2, 8), dtype)}
    copy = model(text.format(rounds, "xr, wr"), 21, w=w, **grids)
    feeds = {"x": np.abs(feeds_for(original)["x"])}
    report = st.diff(original, copy, feeds, min_snr=100)
    (row,) = report.ranking
    assert row["local_db"] == pytest.approx(native_snr(original, copy, feeds), abs=0.01)
    assert 0 < row["weight_share"] < 1 and (report.keep, report.faults) == (["layer"], [])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["qdq", "qoperator", "dynamic"])
def test_a_pytorch_reference_whose_batch_norm_was_folded(form, tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(4, 3, 8, 8)
    block = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(2)
    net = nn.Sequential(*block, nn.Linear(16, 5))
    net(3 * x + 1)
    torch.onnx.export(net.eval(), (x,), tmp_path / "net.onnx", dynamo=False, input_names=["x"])
    exported, feeds = onnx.load(tmp_path / "net.onnx"), {"x": x.numpy()}
    copy = quantised(exported, form, samples=[feeds])
    least = snr(net(x).detach().numpy(), natively(copy, feeds)[0]) + 5
    report = st.diff(net, copy, (x,), min_snr=least)
    assert report.snr_db == pytest.approx(least - 5, abs=0.01)
    assert len(report.ranking) == 3 and not report.faults
    again = quantised(exported, form, report.keep, samples=[feeds])
    assert native_snr(exported, again, feeds) >= least


def test_minilm_against_its_published_int8_file(minilm):
    pytest.importorskip("tokenizers")
    from huggingface_hub import hf_hub_download

    from examples.quantised_encoder import REPOSITORY, sentence_feeds

    published, feeds = hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx"), sentence_feeds()
    report = st.diff(minilm, published, feeds, min_snr=0)
    original, copy = onnx.load(minilm), onnx.load(published)
    assert report.snr_db == pytest.approx(native_snr(original, copy, feeds), abs=0.5)
    # Six products in each of six layers, and three tables.
    assert len(report.ranking) == 39 and not report.faults
    assert report.ranking[0]["reference"] == "/encoder/layer.0/output/dense/MatMul"


def test_rows_name_the_module_where_the_nodes_name_does_not():
    text = "g (float[4, 8] x) => (float[4, 8] y) { %s  [node_7] y = MatMul (h, w) }"
    weight = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
    original = model(text % "h = Relu (x)", w=weight)
    original.graph.node[1].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'down', 'linear']"
    )
    copy = model(
        text % "h = Relu (x)  w = DequantizeLinear (codes, step)",
        codes=np.rint(weight * 32).astype(np.int8),
        step=np.float32(1 / 32),
    )
    report = st.diff(original, copy, {"x": np.ones((4, 8))})
    assert report.ranking[0]["module"] == "down" and "node_7 in down" in str(report)
