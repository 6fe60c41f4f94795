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
