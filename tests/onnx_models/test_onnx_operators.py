"""ONNX's own test cases for its operators, which the onnx package generates."""

import re
import warnings

import numpy as np

import stepper as st
from tests.onnx_support import natively, onnx, tokens

# Random numbers, and the cases in which onnxruntime itself differs from the standard.
ONNXRUNTIMES_OWN = re.compile(
    "bernoulli|training_dropout(?!_zero)|small_lo|dft|stft|geglu_tanh_exp|attention_4d_causal_fp16"
    "|qk_matmul_bias_.d_mask_causal$|mask4d_padded_kv$|averagepool_1d_dilations_same"
    "|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    "|convinteger_with_padding|maxunpool_export_4d|reduce_max_empty_set_bool"
)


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


def test_every_operator_case():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if not ONNXRUNTIMES_OWN.search(case.name)]
    failures = []
    for case in cases:
        sess = st.load(case.model)
        for inputs, outputs in case.data_sets:
            try:
                results = sess.run(
                    None, dict(zip(sess.graph.inputs, plain([*inputs]), strict=True))
                )
                assert_close(plain([*outputs]), plain(results), case.rtol, case.atol)
            except Exception as error:
                failures.append(f"{case.name}: {error}")
    assert len(cases) > 1500
    assert failures == []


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
