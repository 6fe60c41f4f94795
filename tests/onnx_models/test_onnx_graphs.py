"""The awkward things that real files have."""

import os
import re

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model, natively, needs_opset, onnx

X = {"x": np.float32([1, -2])}
LINEAR = "g (float[2] x) => (float[2] y) { t = Relu (x)  y = Mul (t, w) }"


def agrees(proto, feeds):
    np.testing.assert_equal(st.load(proto).run(None, feeds), natively(proto, feeds))


def test_weights_come_just_before_their_first_use_and_are_readable_at_once():
    s = st.NodeStepper(st.load(model(LINEAR, w=np.float32([3, 4]))), feed_dict=X)
    assert s.sorted_nodes() == ["x", "t_node", "w", "y_node"]
    assert s.get_tensor_value("w").tolist() == [3, 4]
    s.next(3)
    assert s.at_end


def test_unnamed_repeated_and_shared_names():
    proto = model(
        "g (float[2] x) => (float[2] c) { a = Neg (x)  b = Abs (a)  c = Neg (b)  d = Neg(c) }"
    )
    proto.graph.output[0].name = "d"
    for node, name in zip(proto.graph.node, ["", "a", "a", "Neg"], strict=True):
        node.name = name
    s = st.NodeStepper(st.load(proto), feed_dict=X)
    assert s.sorted_nodes() == ["x", "Neg_1", "a", "a_1", "Neg"]
    assert s.cont("a").tolist() == [-1, 2]


def test_nodes_out_of_order_and_an_output_that_is_an_input():
    proto = model("g (float[2] x) => (float[2] y, float[2] x) { y = Neg (t)  t = Abs (x) }")
    assert st.NodeStepper(st.load(proto), feed_dict=X).sorted_nodes() == ["x", "t_node", "y_node"]
    agrees(proto, X)


def test_empty_optional_inputs_and_outputs():
    text = """g (float[2] x) => (float[2] y, int64[N] counts) <float top = {0.5}> {
        y = Clip (x, "", top)
        values, "", "", counts = Unique (x)
    }"""
    agrees(model(text), X)


def test_a_weight_listed_as_an_input_may_be_fed():
    proto = model(LINEAR.replace("x)", "x, float[2] w)", 1), w=np.float32([3, 4]))
    assert [tensor.name for tensor in st.load(proto).graph.inputs] == ["x"]
    agrees(proto, X)
    agrees(proto, X | {"w": np.float32([5, 6])})


def test_feeds_are_converted_or_refused():
    sess = st.load(model("g (float[2] x, int64[N] i) => (float[N] y) { y = Gather (x, i) }"))
    assert sess.run("y", {"x": np.float64([1, 2]), "i": np.int32([1])}).dtype == np.float32
    with pytest.raises(ValueError, match=r"0\.5 does not fit int64"):
        sess.run(None, X | {"i": [0.5]})
    with pytest.raises(ValueError, match=r"\(3,\) does not fit the declared shape \(2,\)"):
        sess.run(None, {"x": [1, 2, 3]})
    with pytest.raises(ValueError, match="xx is not in the graph"):
        sess.run(None, {"xx": 1})


def test_an_untyped_tensor_that_has_not_run_takes_its_inferred_dtype():
    s = st.NodeStepper(st.load(model(LINEAR, w=np.float32([3, 4]))), feed_dict=X)
    s.override_tensor("t", [1, 2])
    assert s.cont()[0].tolist() == [3, 8]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg (t)  t = Abs (y)", "has a cycle: "),
        ("y = Neg (ghost)", "uses ghost, which nothing in it produces"),
        ("y = Neg (x)  y = Abs (x)", "produces y twice"),
        ("i = Cast <to = 7> (x)  y = Add (x, i)", "y_node.*inconsistent type"),
    ],
)
def test_a_broken_model(body, message):
    with pytest.raises(ValueError, match=message):
        st.load(model(f"g (float[2] x) => (float[2] y) {{ {body} }}")).run(None, X)


def test_an_op_that_nothing_has_stops_the_run_until_it_is_injected():
    proto = model("g (float[2] x) => (float[2] y) { t = local.Mystery (x)  y = Neg (t) }")
    s = st.NodeStepper(st.load(proto), feed_dict=X)
    with pytest.raises(st.errors.UnimplementedError, match=r"local\.Mystery"):
        s.cont()
    s.override_tensor("t", [1.0, 2.0])
    assert s.cont()[0].tolist() == [-1, -2]


def test_node_info_says_what_computed_a_node():
    needs_opset(29)
    text = """g (float[2] x) => (bfloat16[2] y) {
        t = Neg (x)  e = Log1p (x)  b = Cast <to = 16> (t)  y = Add (b, b)
    }"""
    commands = ["cont", "ni t", "ni e", "ni y", "pt y"]
    out = st.debug(st.load(model(text, 29)), ["y", "e"], X, commands=commands)
    assert re.findall("Computed by: (.*)", out) == [
        "onnxruntime",
        "onnx.reference",
        "onnxruntime, in float32",
    ]
    assert out.endswith("dtype: bfloat16\n  shape: (2,)\n\narray([-2, 4])\n")


def test_microsoft_ops_even_on_four_bit_weights():
    import ml_dtypes

    agrees(model("g (float[2] x) => (float[2] y) { y = com.microsoft.Gelu (x) }"), X)
    text = """g (int64[2] i) => (float[2, 16] y) {
        y = com.microsoft.GatherBlockQuantized <block_size = 16> (table, i, scales)
    }"""
    table = (np.arange(48).reshape(3, 16) % 15 - 7).astype(ml_dtypes.int4)
    agrees(
        model(text, 21, table=table, scales=np.float32([[1], [2], [3]])), {"i": np.int64([2, 0])}
    )


def test_a_quantised_model(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    weight = np.random.default_rng(0).standard_normal((2, 3)).astype(np.float32)
    quantize_dynamic(
        model("g (float[1, 2] x) => (float[1, 3] y) { y = MatMul (x, w) }", w=weight),
        tmp_path / "q.onnx",
    )
    agrees(onnx.load(tmp_path / "q.onnx"), {"x": X["x"][None]})


def test_strings_sequences_maps_and_optionals():
    text = """g (string[N] words, seq(float[M]) rows, map(string, float) bag,
                 optional(float[2]) maybe)
            => (string[N] joined, int64 count, float[1, 2] dense, bool there,
                seq(map(int64, float)) zipped) {
        joined = StringConcat (words, words)
        count = SequenceLength (rows)
        dense = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (bag)
        there = OptionalHasElement (maybe)
        zipped = ai.onnx.ml.ZipMap <classlabels_int64s = [5, 6]> (dense)
    }"""
    sess = st.load(model(text, 20))
    feeds = {"words": ["é", ""], "rows": [[1.0], []], "bag": {"b": 2}, "maybe": None}
    with st.NodeStepper(sess, feed_dict=feeds, memory_limit=0) as s:
        np.testing.assert_equal(
            s.cont(), [np.array(["éé", ""], object), 2, [[0, 2]], False, [{5: 0, 6: 2}]]
        )
        s.override_tensor("rows", [])
        s.override_tensor("maybe", [1, 2])
        assert (s.cont("count"), s.cont("there")) == (0, True)
    out = st.debug(
        sess,
        None,
        feeds,
        commands=[
            "cont",
            "pt zipped",
            "pt rows[0]",
            "pt maybe",
            "inject words[0] 'long'",
            "list_tensors",
        ],
    )
    assert "{5: 0.0, 6: 2.0}" in out
    assert "ERROR" not in out
    assert st.check(sess, None, feeds).ok
    assert st.check(sess, None, feeds | {"bag": {"a": np.nan}}).node == "bag"


def test_sparse_weights():
    proto = model(LINEAR)
    parts = [
        onnx.numpy_helper.from_array(a, n)
        for a, n in ((np.float32([7]), "w"), (np.int64([0]), "i"))
    ]
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2]))
    agrees(proto, X)


@pytest.mark.parametrize("op", ["RandomNormalLike", "RandomUniformLike", "Bernoulli"])
def test_a_random_op_keeps_its_value_for_a_run(op):
    sess = st.load(
        model(f"g (float[64] x) => (float[64] a, float[64] b) {{ a = {op} (x)  b = {op} (x) }}")
    )
    feeds = {"x": np.full(64, 0.5)}
    with st.NodeStepper(sess, feed_dict=feeds, memory_limit=0) as s:
        first = s.cont()
        s.back(2)
        np.testing.assert_equal(s.cont(), first)
    np.testing.assert_equal(sess.run(None, feeds), first)
    assert not np.array_equal(*first)
    assert not np.array_equal(sess.run(None, feeds)[0], first[0])


def test_a_changed_proto_does_not_change_the_loaded_model():
    proto = model(LINEAR, w=np.float32([3, 4]))
    sess = st.load(proto)
    proto.graph.initializer[0].raw_data = bytes(8)
    assert sess.run("y", X).tolist() == [3, 0]


class TestExternalWeights:
    @pytest.fixture
    def path(self, tmp_path):
        path = tmp_path / "my models" / "M.ONNX"
        path.parent.mkdir()
        proto = model(LINEAR, w=np.float32([3, 4]))
        onnx.save(
            proto, path, "protobuf", save_as_external_data=True, location="w.bin", size_threshold=0
        )
        return path

    def point(self, path, location):
        proto = onnx.load(path, "protobuf", load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = str(location)
        path.write_bytes(proto.SerializeToString())

    def test_a_big_file_is_mapped(self, path):
        os.truncate(path.parent / "w.bin", 1 << 20)
        sess = st.load(path)
        assert sess.run("y", X).tolist() == [3, 0]
        base = sess.graph.nodes["w"].compute()[0]
        while isinstance(base, np.ndarray) and not isinstance(base, np.memmap):
            base = base.base
        assert isinstance(base, np.memmap)

    @pytest.mark.parametrize("how", ["dots", "absolute", "link"])
    def test_a_location_outside_the_folder_is_refused(self, path, how):
        outside = (path.parent / "w.bin").rename(path.parent.parent / "w.bin")
        (path.parent / "link").symlink_to(outside)
        self.point(path, {"dots": "../w.bin", "absolute": outside, "link": "link"}[how])
        with pytest.raises(ValueError, match="outside the model's folder"):
            st.load(path)

    def test_a_missing_or_cut_file(self, path):
        (path.parent / "w.bin").write_bytes(b"123")
        with pytest.raises(ValueError, match=r"w\.bin is cut off"):
            st.load(path)
        (path.parent / "w.bin").unlink()
        with pytest.raises(ValueError, match="is missing"):
            st.load(path)


def test_a_model_cannot_have_any_file_shown_as_its_source(tmp_path):
    (tmp_path / "key").write_text("secret\n")
    proto = model("g (float[2] x) => (float[2] y) { y = Log (x) }")
    trace = f'File "{tmp_path / "key"}", line 1, in forward'
    proto.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    out = st.debug(st.load(proto), None, X, commands=["check", "ps", "ni -t"])
    assert "key:1" in out
    assert "secret" not in out


def test_big_weights_in_the_file_itself_are_read_whole(tmp_path):
    weights = {name: np.arange(3000, dtype=np.float32) * k for k, name in enumerate("uw", 1)}
    proto = model("g (float[1] x) => (float[3000] y) { t = Mul (x, u)  y = Sub (t, w) }", **weights)
    data, feeds = proto.SerializeToString(), {"x": np.float32([5])}
    (tmp_path / "m.onnx").write_bytes(data)
    sess = st.load(tmp_path / "m.onnx")
    for end in range(1, len(data), 997):
        (tmp_path / "m.onnx").write_bytes(data[:end])
        with pytest.raises(ValueError, match="cut off"):
            st.load(tmp_path / "m.onnx")
    np.testing.assert_equal(sess.run(None, feeds), natively(proto, feeds))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8e4m3fn", "float8e5m2", "int4", "float16"])
def test_narrow_types_are_fed_shown_injected_and_checked(dtype, tmp_path):
    sess = st.load(model(f"g ({dtype}[3] x) => (float[3] y) {{ y = Cast <to = 1> (x) }}", 21))
    feeds = {"x": [1, 2, -3]}
    commands = ["inject x[0] 4", "cont", "lt", "list_tensors", "stats x", "hist x", "heat x"]
    out = st.debug(
        sess, None, feeds, commands=[*commands, f"dump {tmp_path}/x.npz", "pt x", "pt y"]
    )
    assert "ERROR" not in out
    assert out.endswith("array([ 4.,  2., -3.])\n")
    assert st.check(sess, None, feeds).ok
    assert st.diff(sess, sess, feeds).ok
    assert "does not fit" in st.debug(sess, None, feeds, commands=["inject x[0] 1e39"])
    if dtype != "int4":
        assert st.check(sess, None, {"x": [1, np.nan, 2]}).index == [1]
