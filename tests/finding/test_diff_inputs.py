"""Random draws, second sizes, and inputs that only one side has."""

import json

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model, natively, onnx
from tests.support import stepper

X = {"x": np.float32(np.random.default_rng(0).uniform(0.2, 0.8, 64))}


def noisy(draw="RandomNormalLike (x)", last="Tanh"):
    return model(
        f"g (float[64] x) => (float[64] y) {{ n = {draw}  z = Add (x, n)  y = {last} (z) }}"
    )


DRAWS = ["RandomNormalLike (x)", "RandomUniform <shape = [64], high = 3.0> ()"]


@pytest.mark.parametrize("draw", DRAWS)
def test_both_sides_get_the_same_draws(draw):
    assert st.diff(noisy(draw), None, X).ok
    assert st.diff(noisy(draw), None, X, runner=natively).ok
    assert st.diff(noisy(draw), noisy(draw), X).ok
    assert st.diff(noisy(draw), noisy(draw, "Sigmoid"), X).node == "y_node"


def test_a_draw_whose_shape_comes_from_an_earlier_draw():
    proto = model("""g (float[64] x) => (float[?] y) {
        n = RandomNormalLike (x)  is_kept = Greater (n, x)  kept = Compress (x, is_kept)
        m = RandomNormalLike (kept)  y = Add (kept, m)
    }""")
    assert all(st.diff(proto, proto, X).ok for _ in range(3))


def test_noise_hides_no_fault_of_another_runtime():
    def careless(proto, feeds):
        for node in proto.graph.node:
            node.op_type = node.op_type.replace("Tanh", "Sigmoid")
        return natively(proto, feeds)

    assert st.diff(noisy(), None, X, runner=careless).node == "y_node"


def test_another_distribution_is_a_finding():
    report = st.diff(noisy(), noisy("RandomNormalLike <scale = 2.0> (x)"), X)
    assert (report.status, report.node, "scale" in report.cause) == (1, "n_node", True)
    assert st.diff(noisy(), noisy("RandomUniformLike (x)"), X).status == 1


def test_draws_that_depend_on_values_cannot_be_shared():
    proto = noisy("Bernoulli (x)")
    for report in (st.diff(proto, proto, X), st.diff(proto, None, X)):
        assert (report.status, report.draws_random) == (2, True), report
        assert "n_node" in report.summary


def test_a_sample_that_agrees_by_chance_is_held_to_its_distribution():
    def sampling(step, k):
        text = f"z = {step} (x, k)  y = Multinomial <seed = 1.0> (z)"
        return model(f"g (float[1, 2] x) => (int32[1, 1] y) {{ {text} }}", k=np.float32(k))

    # The same seed draws the same class, and adding to every logit changes no probability.
    feeds = {"x": np.float32([[6, 0]])}
    assert st.diff(sampling("Add", 0), sampling("Add", 5), feeds).ok
    report = st.diff(sampling("Mul", 1), sampling("Mul", 2), feeds)
    assert report.node == "z_node" and "agree by chance" in report.summary, report


def test_a_temperature_is_found_whatever_is_drawn():
    torch = pytest.importorskip("torch")

    def sampling(temperature):
        return lambda x: torch.multinomial((x / temperature).softmax(-1), 1)

    logits, by_chance = torch.tensor([[3.0, 0.0, -1.0]]), 0
    for seed in range(4):
        torch.manual_seed(seed)
        report = st.diff(sampling(1.0), sampling(0.5), args=(logits,))
        assert (report.status, report.node) == (1, "div"), report
        by_chance += "agree by chance" in report.summary
    assert by_chance
    assert st.diff(sampling(1.0), lambda x: torch.multinomial(x.exp(), 1), args=(logits,)).ok
    certain = (torch.tensor([[90.0, 0.0]]),)
    assert st.diff(sampling(1.0), lambda x: x.argmax(-1, keepdim=True), args=certain).status == 2


def test_a_generator_against_a_key_proves_nothing():
    torch, jax = map(pytest.importorskip, ("torch", "jax"))
    report = st.diff(
        lambda x: x + torch.randn_like(x),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
        args=(torch.ones(8, 4),),
    )
    assert (report.status, report.draws_random) == (2, True), report


def test_a_mixed_model_that_draws_is_checked_with_the_same_draws(tmp_path):
    assert st.precision(noisy(), X, write=tmp_path / "half.onnx").ok
    written = onnx.load(tmp_path / "half.onnx")
    draws = [node for node in written.graph.node if node.op_type == "RandomNormalLike"]
    assert [attribute.name for node in draws for attribute in node.attribute] == []


def test_a_module_and_its_export_get_the_same_draws():
    torch = pytest.importorskip("torch")

    class Noisy(torch.nn.Module):
        def forward(self, x):
            return (x + torch.randn_like(x)).tanh()

    args = (torch.from_numpy(X["x"]),)
    assert st.diff(Noisy(), noisy(), args).ok
    assert st.diff(st.load(Noisy(), args), noisy()).ok
    assert st.diff(Noisy(), noisy(last="Sigmoid"), args).node == "y_node"


@pytest.fixture
def diff(tmp_path):
    def diff(reference, candidate, *more):
        for name, proto in {"a": reference, "b": candidate}.items():
            onnx.save(proto, tmp_path / f"{name}.onnx")
        done = stepper("diff", tmp_path / "a.onnx", tmp_path / "b.onnx", "--json", *more)
        return st.Report.from_dict(json.loads(done.out))

    return diff


def pooling(body="y = ReduceMean (x, last)", shape="N, L", **weights):
    signature = f"g (float[{shape}] x) => (float[?, 1] y)"
    return model(f"{signature} {{ {body} }}", last=np.int64([1]), **weights)


BAKED = {
    "divisor": ("s = ReduceSum (x, last)  y = Div (s, k)", np.float32(3)),
    "slice": ("s = Gather <axis = 1> (x, k)  y = ReduceMean (s, last)", np.arange(3)),
    "reshape": ("s = Reshape (x, k)  y = ReduceMean (s, last)", np.int64([2, 3])),
}


@pytest.mark.parametrize("how", BAKED)
def test_a_size_that_is_baked_in_shows_at_a_second_size(diff, how):
    baked = pooling(BAKED[how][0], k=BAKED[how][1])
    report = diff(pooling(), baked)
    assert (report.status, report.second_size) == (1, {"x": [4, 6]}), report
    assert "only at a second size: x (4, 6)" in str(report)
    for chosen in (["--dim", "N=2", "--dim", "L=3"], ["--feed", "x=np.ones((2, 3))"]):
        report = diff(pooling(), baked, *chosen)
        assert (report.ok, report.second_size) == (True, {})


def test_an_axis_that_either_model_fixes_keeps_its_size(diff):
    fixed = pooling(BAKED["divisor"][0], "B, 3", k=np.float32(3))
    report = diff(pooling(), fixed)
    assert (report.ok, report.second_size) == (True, {"x": [4, 3]})
    assert "at one size only: the candidate fixes axis 1 of x at 3." in str(report)


def test_one_dimension_is_resized_if_the_reference_takes_no_other_of_the_rest(diff):
    fussy = pooling("y = MatMul (x, w)", w=np.ones((3, 1), np.float32))
    assert diff(fussy, fussy).second_size == {"x": [4, 3]}


def test_a_reference_that_takes_one_size_is_said_to(diff):
    fussy = pooling(BAKED["reshape"][0], k=BAKED["reshape"][1])
    report = diff(fussy, fussy)
    assert report.ok and "Only one size was tried" in str(report)


def test_a_saved_example_is_no_choice_of_size(tmp_path):
    torch = pytest.importorskip("torch")

    class Pool(torch.nn.Module):
        def forward(self, x):
            return x.mean(1, keepdim=True)

    dynamic = ({1: torch.export.Dim("length")},)
    program = torch.export.export(Pool(), (torch.rand(2, 3),), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "a.pt2")
    report = st.diff(tmp_path / "a.pt2", pooling(BAKED["divisor"][0], k=np.float32(3)))
    assert (report.node, report.second_size) == ("y_node", {"x": [2, 6]})
    assert st.diff(tmp_path / "a.pt2", pooling()).ok


def test_an_input_that_the_candidate_lacks_is_named():
    text = "g (float[4] x%s) => (float[4] y) { e = Exp (x)  %s }"
    reference = model(text % (", float[4] mask", "m = Mul (e, mask)  y = Softmax (m)"))
    candidate = model(text % ("", "y = Softmax (e)"))
    for mask, status in ([1, 1, 0, 0], 1), ([1, 1, 1, 1], 0):
        report = st.diff(reference, candidate, {"x": [0, 1, 2, 3], "mask": mask})
        assert (report.status, report.missing_inputs) == (status, ["mask"])
        assert "The candidate has no input mask" in str(report)


@pytest.mark.parametrize("inputs", ["", ", bool flip"], ids=["lost", "ignored"])
def test_a_flag_is_tried_both_ways_unless_it_is_fed(diff, inputs):
    text = "g (float[4] x%s) => (float[4] y) { %s }"
    reference = model(text % (", bool flip", "n = Neg (x)  y = Where (flip, n, x)"))
    candidate = model(text % (inputs, "y = Neg (x)"))
    report = diff(reference, candidate)
    assert report.status == 1 and "flip: False" in report.summary, report
    assert diff(reference, candidate, "--feed", "flip=True").ok
    assert diff(reference, reference).ok


def test_a_baked_reshape_is_not_blamed_on_the_node_after_it():
    text = "g (float[N, T] x) => (float[?, ?] y) { %s }"
    baked = model(text % "r = Reshape (x, k)  y = Relu (r)", k=np.int64([2, -1]))
    feeds = {"x": np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 6)}
    assert st.diff(model(text % "y = Relu (x)"), baked, feeds).node == "r_node"
