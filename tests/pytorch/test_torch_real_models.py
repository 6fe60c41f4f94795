import pytest

import stepper as st

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_distilgpt2(assert_same, step_through):
    model = pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    ids, mask = torch.randint(50257, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    session = st.load(model, ids, {"attention_mask": mask})
    assert [tensor.name for tensor in session.graph.inputs] == ["input_ids", "attention_mask"]
    assert_same(step_through(session), model(ids, attention_mask=mask).logits)
    attention = [n for n in session.graph.nodes.values() if n.module == "transformer.h.3.attn"]
    assert any(node.meaning == "scaled_dot_product_attention" for node in attention)
    assert all("transformers" in node.source.file for node in attention)


def test_resnet_50(assert_same, step_through):
    model = pretrained(transformers.AutoModelForImageClassification, "microsoft/resnet-50")
    image = torch.randn(1, 3, 224, 224)
    assert_same(step_through(st.load(model, image)), model(image).logits)


def test_diff_of_distilgpt2_and_its_export(module_of, tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")
    gpt2 = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    net = module_of(lambda self, ids: self.gpt2(ids, use_cache=False).logits, gpt2=gpt2).eval()
    program = torch.export.export(net, (torch.arange(1000, 1008)[None],))
    reference, export = st.load(program), torch.onnx.export(program, verbose=False).model_proto
    st.testing.assert_same(reference, export)

    # This one lies inside what is a single attention node in PyTorch.
    softmax = [node for node in export.graph.node if node.op_type == "Softmax"][3]
    softmax.attribute[0].i = 2
    report = st.diff(reference, export)
    assert (report.node, report.reference["module"]) == (softmax.name, "gpt2.transformer.h.3.attn")
    assert "modeling_gpt2.py" in report.reference["source"]

    gemm = [node for node in export.graph.node if node.op_type == "Gemm"][6]
    weight = next(each for each in export.graph.initializer if each.name == gemm.input[1])
    changed = onnx.numpy_helper.to_array(weight).copy()
    changed[0] += 0.1
    weight.CopyFrom(onnx.numpy_helper.from_array(changed, weight.name))
    report = st.diff(reference, export)
    assert (report.node, report.weight) == (gemm.name, weight.name)
