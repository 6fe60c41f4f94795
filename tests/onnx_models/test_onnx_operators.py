"""ONNX's own test cases for its operators, which the onnx package generates."""

import re
import warnings
from copy import deepcopy

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import natively, onnx, onnxruntime, tokens

ml_dtypes = pytest.importorskip("ml_dtypes")

#: The newest opset that onnxruntime opens.
NEWEST = 28
ARE_OLDEST = (onnx.__version__, onnxruntime.__version__) == ("1.19.0", "1.20.0")


def plain(value):
    if isinstance(value, list):
        return [*map(plain, value)]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value, object if isinstance(value, str) else None)


def assert_close(expected, actual, rtol, atol):
    if isinstance(expected, list):
        for pair in zip(expected, actual, strict=True):
            assert_close(*pair, rtol, atol)
    elif expected is None or expected.dtype.kind in "OUiub":
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        # The standard's own runner allows bfloat16 two units in the last place.
        rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
        np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), rtol, atol)


def passes(case, run):
    """Whether `run(model, feeds)` gives what the standard expects."""
    try:
        for inputs, outputs in case.data_sets:
            results = run(case.model, feeds_of(case, inputs))
            assert_close(plain([*outputs]), plain(results), case.rtol, case.atol)
    except Exception:
        return False
    return True


def feeds_of(case, inputs=None):
    names = [each.name for each in case.model.graph.input]
    return dict(zip(names, plain([*(inputs or case.data_sets[0][0])]), strict=True))


def stepped(model, feeds):
    return st.load(model).run(None, feeds)


def by_onnxruntime(model, feeds):
    """Its whole run. Python cannot exchange integers under 8 bits with it, so they are cast."""
    model, feeds, dtypes = deepcopy(model), dict(feeds), []
    model.opset_import[0].version = min(model.opset_import[0].version, NEWEST)
    for formal in list(model.graph.input):
        if re.fullmatch("u?int[24]", feeds[formal.name].dtype.name):
            model.graph.input.remove(formal)
            weight = onnx.numpy_helper.from_array(feeds.pop(formal.name), formal.name)
            model.graph.initializer.append(weight)
    for output in model.graph.output:
        dtypes.append(onnx.helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type))
        if re.fullmatch("u?int[24]", dtypes[-1].name):
            int8 = output.type.tensor_type.elem_type = onnx.TensorProto.INT8
            model.graph.node.append(onnx.helper.make_node("Cast", [output.name], ["wide"], to=int8))
            output.name = "wide"
    return [*map(np.ndarray.astype, natively(model, feeds), dtypes)]


def onnxruntime_gives_the_same(case):
    feeds = feeds_of(case)
    assert_close(by_onnxruntime(case.model, feeds), plain(stepped(case.model, feeds)), 0, 0)


def onnxruntime_fails_alike(case):
    with pytest.raises(st.errors.InvalidArgumentError) as ours:
        stepped(case.model, feeds_of(case))
    with pytest.raises(Exception, match=re.escape(ours.value.reason)):
        by_onnxruntime(case.model, feeds_of(case))


def onnxruntime_fails_without_a_reason(case):
    with pytest.raises(st.errors.InvalidArgumentError, match="RuntimeException"):
        stepped(case.model, feeds_of(case))
    with pytest.raises(Exception, match=r"Status Message: $"):
        by_onnxruntime(case.model, feeds_of(case))


def the_reference_gives_the_same(case):
    from onnx.reference import ReferenceEvaluator

    expected = ReferenceEvaluator(case.model).run(None, feeds_of(case))
    for theirs, ours in zip(expected, stepped(case.model, feeds_of(case)), strict=True):
        np.testing.assert_array_equal(ours, theirs.astype(ours.dtype))


def it_is_refused(case):
    with pytest.raises(st.errors.UnimplementedError, match="Install onnx"):
        stepped(case.model, feeds_of(case))


def it_draws_other_numbers(case):
    [expected], [drawn] = plain([*case.data_sets[0][1]]), stepped(case.model, feeds_of(case))
    assert (drawn.dtype, drawn.shape) == (expected.dtype, expected.shape)
    assert set(drawn.tolist()) <= {0, 1}


def float16_is_rounded_after_every_node(case):
    """A whole run on the CPU passes by keeping float32 between nodes, which stepping must not."""
    model, values = case.model, feeds_of(case)
    assert passes(case, by_onnxruntime)
    for node in model.graph.node:
        feeds = {name: values[name] for name in node.input if name}
        element = onnx.helper.np_dtype_to_tensor_dtype
        inputs = [
            onnx.helper.make_tensor_value_info(name, element(value.dtype), value.shape)
            for name, value in feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        graph = onnx.helper.make_graph([node], "alone", inputs, outputs)
        alone = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=10)
        values.update(zip(node.output, natively(alone, feeds), strict=True))
    expected = [values[output.name] for output in model.graph.output]
    assert_close(expected, plain(stepped(model, feeds_of(case))), 0, 0)


#: The cases that do not give what the standard expects, under the check that shows why.
DEPARTURES = {
    onnxruntime_gives_the_same: [
        "attention_4d_causal_fp16",
        "attention_4d_with_past_and_present_qk_matmul_bias_[34]d_mask_causal",
        "averagepool_1d_dilations_same_(lower|upper)",
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        "cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?",
        "dft(_axis|_inverse|_i?rfft)?(_opset19)?",
        "geglu_tanh_expanded",
        "logsoftmax_small_log_probability_float(32|64)_axis_-?[01](_expanded(_ver18)?)?",
        "sce_small_loss_float(32|64)_(none|sum|mean)(_expanded)?",
        "stft(_with_window)?",
        "training_dropout(_default)?(_mask)?",
    ],
    onnxruntime_fails_alike: [
        "attention_4d_diff_heads_mask4d_padded_kv",
        "convinteger_with_padding",
        "maxunpool_export_4d",
        "reduce_max_empty_set_bool",
    ],
    it_draws_other_numbers: ["bernoulli(_double|_seed)?(_expanded)?"],
    float16_is_rounded_after_every_node: [
        "attention_4d_causal_fp16_expanded",
        "logsoftmax_small_log_probability_float16_axis_-?[01]_expanded(_ver18)?",
    ],
}
if ARE_OLDEST:
    # The oldest that setup.cfg allows have other cases, and other faults.
    DEPARTURES = {
        onnxruntime_gives_the_same: [
            "dft(_axis|_inverse)?(_opset19)?",
            "qlinearmatmul_[23]D_int8_float(16|32)",
            "resize_downsample_scales_(linear|cubic)_align_corners",
            "stft(_with_window)?",
        ],
        # They want the locale en_US, which a bare system lacks.
        onnxruntime_fails_alike: ["strnormalizer_export_monday_(casesensintive_.*|empty_output)"],
        onnxruntime_fails_without_a_reason: ["reduce_max_empty_set"],
        the_reference_gives_the_same: ["adam_multiple"],
        it_is_refused: ["attention_(?!.*_expanded).*"],
        it_draws_other_numbers: DEPARTURES[it_draws_other_numbers],
    }
LISTED = [(check, pattern) for check, patterns in DEPARTURES.items() for pattern in patterns]


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def matching(cases, pattern):
    return [case for case in cases if re.fullmatch(f"test_{pattern}", case.name)]


def test_every_operator_case_passes_unless_it_is_listed(cases):
    listed = {case.name for _, pattern in LISTED for case in matching(cases, pattern)}
    others = [case for case in cases if case.name not in listed]
    assert len(others) > 1500
    assert [case.name for case in others if not passes(case, stepped)] == []


@pytest.mark.parametrize(("check", "pattern"), LISTED, ids=[pattern for _, pattern in LISTED])
def test_a_listed_case_departs_for_the_reason_given(cases, check, pattern):
    assert matching(cases, pattern)
    for case in matching(cases, pattern):
        # Ten unseeded draws are now and then the expected ones.
        assert check is it_draws_other_numbers or not passes(case, stepped), case.name
        check(case)


def retyped(case, dtype):
    """The case's model, for inputs of another dtype where it has float32."""
    model = deepcopy(case.model)
    for formal in model.graph.input:
        if formal.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            formal.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(
                np.dtype(dtype)
            )
    for output in model.graph.output:
        output.ClearField("type")
    return model


def cast(feeds, before, after):
    return {k: v.astype(after) if v.dtype == before else v for k, v in feeds.items()}


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_every_op_in_half_precision_is_its_float64_result_rounded(cases, half):
    """Each float32 case of one node that is valid in the narrow type, against the reference."""
    from onnx.reference import ReferenceEvaluator

    ops, wrong = set(), []
    departing = {case.name for _, pattern in LISTED for case in matching(cases, pattern)}
    for case in cases:
        given, [node, *others] = feeds_of(case), case.model.graph.node
        if others or case.name in departing or NOT_ARITHMETIC.search(node.op_type):
            continue
        dtypes = [getattr(value, "dtype", None) for value in given.values()]
        if np.float32 not in dtypes or not all(isinstance(v, np.ndarray) for v in given.values()):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                feeds, model = cast(given, np.float32, half), retyped(case, half)
                onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
                wide = ReferenceEvaluator(retyped(case, np.float64))
                expected = wide.run(None, cast(feeds, half, np.float64))
        except Exception:
            continue
        if node.op_type == "QuantizeLinear" and np.isinf(feeds["x"].astype(np.float32)).any():
            # The reference gives an Inf the wrong sign. Saturation has a test of its own.
            continue
        try:
            results = stepped(model, feeds)
        except st.errors.InvalidArgumentError as error:
            # That onnxruntime opens some such models, and then refuses as it runs.
            assert ARE_OLDEST and "16 data type is not supported with Scatter" in error.reason
            continue
        ops.add(node.op_type)
        try:
            for exact, result in zip(expected, results, strict=True):
                assert_within_rounding(np.asarray(exact), np.asarray(result), half)
        except AssertionError as error:
            # Some of onnxruntime's own float16 kernels round on the way.
            own = half is np.float16 and natively(model, feeds)
            if not (own and all(map(np.array_equal, own, results))):
                wrong.append(f"{case.name}: {' '.join(str(error).split()):.200}")
    assert len(ops) > 100
    assert not wrong, "\n".join(wrong)


#: Ops that are about types or sequences, or hold a body that declares its own types.
NOT_ARITHMETIC = re.compile("Cast|Sequence|If|Loop|Scan")


def assert_within_rounding(exact, result, half):
    if exact.dtype.kind != "f":
        return np.testing.assert_array_equal(result.astype(exact.dtype), exact)
    with np.errstate(all="ignore"):
        rounded = exact.astype(result.dtype).astype(np.float64)
    unit = float(ml_dtypes.finfo(half).eps)
    # One unit in the last place, and float32's own noise where big terms cancel.
    noise = 1e-5 * np.abs(rounded[np.isfinite(rounded)]).max(initial=0.1)
    return np.testing.assert_allclose(result.astype(np.float64), rounded, unit, noise)


def test_every_tensor_of_minilm_agrees_with_onnxruntime(minilm):
    proto = onnx.load(minilm)
    names = [name for node in proto.graph.node for name in node.output]
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    with st.NodeStepper(st.load(minilm), feed_dict=tokens()) as s:
        s.cont()
        # Packing weights ahead of time changes the order of sums, and so the last digit.
        unpacked, packed = natively(proto, tokens(), prepack=False), natively(proto, tokens())
        for name, exact, close in zip(names, unpacked, packed, strict=True):
            np.testing.assert_array_equal(s.get_tensor_value(name), exact, name)
            np.testing.assert_allclose(s.get_tensor_value(name), close, 1e-4, 1e-4, err_msg=name)


def test_injecting_into_minilm_is_cutting_the_model(minilm):
    name = "/encoder/layer.2/output/LayerNorm/Add_1_output_0"
    value = np.random.default_rng(1).standard_normal((2, 9, 384)).astype(np.float32)
    cut = onnx.load(minilm)
    next(node for node in cut.graph.node if name in node.output).output[0] = "unused"
    cut.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    with st.NodeStepper(st.load(minilm), feed_dict=tokens()) as s:
        s.override_tensor(name, value.astype(np.float64))
        np.testing.assert_allclose(s.cont(), natively(cut, tokens() | {name: value}), atol=1e-4)


def test_a_speech_model_agrees_and_is_clean():
    from huggingface_hub import hf_hub_download

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = hf_hub_download("rhasspy/piper-voices", file)
    quiet = np.float32([0, 1, 0])
    feeds = {"input": np.arange(1, 30)[None], "input_lengths": np.array([29]), "scales": quiet}
    sess = st.load(path)
    with st.NodeStepper(sess, feed_dict=feeds) as s:
        np.testing.assert_allclose(s.cont(), natively(onnx.load(path), feeds), atol=1e-4)
    st.testing.assert_finite(sess, None, feeds)
