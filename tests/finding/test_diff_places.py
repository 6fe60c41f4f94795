"""A fault is planted in a random graph whose ops are written in other, equal forms."""

import numpy as np
import pytest

import stepper as st
from tests.onnx_support import model, natively

# For each step: its equal forms, and what a converter might get wrong. `a` and `b` are inputs, `y`
# is the result, `s` and `t` are its own tensors, and a capital letter is one of its constants.
STEPS = [
    (
        ["y = Clip (a, L, H)", "s = Max (a, L); y = Min (s, H)", "s = Min (a, H); y = Max (s, L)"],
        ["L", "H"],
    ),
    (
        ["y = Gemm (a, W, B)", "s = MatMul (a, W); y = Add (s, B)"],
        ["W", "B"],
    ),
    (
        ["y = Sub (a, b)", "s = Neg (b); y = Add (a, s)"],
        ["y = Sub (b, a)", "s = Neg (a); y = Add (s, b)"],
    ),
    (
        ["y = Add (a, b)", "y = Sum (b, a)", "s = Add (b, a); y = Identity (s)"],
        ["y = Mul (a, b)", "y = Mean (a, b)"],
    ),
    (
        ["y = Mul (a, K)", "s = Reciprocal (K); y = Div (a, s)"],
        ["K"],
    ),
    (
        ["y = Sigmoid (a)", "t = Exp (a); u = Add (t, O); y = Div (t, u)"],
        ["y = HardSigmoid (a)", "t = Exp (a); u = Add (t, O); y = Reciprocal (u)"],
    ),
    (
        ["y = Softmax <axis = 1> (a)", "s = Exp (a); t = ReduceSum (s, A); y = Div (s, t)"],
        ["y = Softmax <axis = 0> (a)", "s = Exp (a); t = ReduceMean (s, A); y = Div (s, t)"],
    ),
    (
        ["y = Tanh (a)", "s = Sinh (a); t = Cosh (a); y = Div (s, t)"],
        ["y = Softsign (a)", "s = Sin (a); t = Cosh (a); y = Div (s, t)"],
    ),
    (
        ["y = LeakyRelu <alpha = 0.375> (a)", "s = Mul (a, Q); y = Max (a, s)"],
        ["y = LeakyRelu (a)", "s = Mul (a, Q); y = Min (a, s)"],
    ),
    (
        [
            "s = Transpose (a); y = Mul (s, b)",
            "s = Transpose (b); t = Mul (a, s); y = Transpose (t)",
        ],
        ["s = Transpose <perm = [0, 1]> (a); y = Mul (s, b)"],
    ),
]


def written(form, at, inputs, output):
    """One step's nodes. All their names begin with the step's number."""
    names = {"y": output, **dict(zip("ab", inputs, strict=True))}
    for line in form.split("; "):
        result, call = line.split(" = ", 1)
        op, operands = call.rstrip(")").rsplit(" (", 1)
        named = (names.get(name, f"{name}{at}") for name in (result, *operands.split(", ")))
        yield f"[step{at}_{result}] {next(named)} = {op} ({', '.join(named)})"


def case(seed):
    """A reference, an equal copy, a faulty copy, the feeds, and the step with the fault."""
    random = np.random.default_rng(seed)

    def pick(options):
        return options[random.integers(len(options))]

    def normal(*shape):
        return np.float32(random.standard_normal(shape))

    steps = [pick(STEPS) for _ in range(random.integers(3, 12))]
    sources = [(at, random.integers(at + 1)) for at in range(len(steps))]
    constants = {}
    for at in range(len(steps)):
        own = {"L": -0.5, "H": 0.7, "K": 1.5, "Q": 0.375, "O": 1, "W": normal(4, 4) / 2}
        constants |= {f"{name}{at}": np.float32(value) for name, value in own.items()}
        constants |= {f"B{at}": normal(4), f"A{at}": np.int64([1])}

    def built(forms, prefix, **changed):
        names = ["x", *(f"{prefix}{at}" for at in range(len(forms) - 1)), "y"]
        lines = (
            line
            for at, form in enumerate(forms)
            for line in written(form, at, [names[i] for i in sources[at]], names[at + 1])
        )
        text = f"g (float[4, 4] x) => (float[4, 4] y) {{ {' '.join(lines)} }}"
        return model(text, **constants | changed)

    original, forms = ([pick(forms) for forms, _ in steps] for _ in range(2))
    at = random.integers(len(steps))
    fault = pick(steps[at][1])
    if len(fault) == 1:
        name = f"{fault}{at}"
        faulty = built(forms, "c", **{name: constants[name] * np.float32(pick([0.5, 2]))})
    else:
        faulty = built([*forms[:at], fault, *forms[at + 1 :]], "c")
    return built(original, "r"), built(forms, "c"), faulty, {"x": normal(4, 4)}, at


@pytest.mark.parametrize("seed", range(60))
def test_an_equal_copy_agrees_and_a_fault_is_placed_at_its_step(seed):
    reference, equal, faulty, feeds, at = case(seed)
    report = st.diff(reference, equal, feeds)
    assert report.ok, report
    (expected,), (actual,) = natively(reference, feeds), natively(faulty, feeds)
    if np.abs(expected - actual).max() > 1e-2 * np.abs(expected).max() + 1e-5:
        report = st.diff(reference, faulty, feeds)
        assert report.kind == "mismatch" and report.node.startswith(f"step{at}_"), report


X = {"x": np.float32(np.random.default_rng(0).standard_normal((4, 4)))}


def chain(nodes):
    weights = {"zero": np.float32(0), "one": np.float32(1), "w": X["x"].T / 2, "b": X["x"][0]}
    return model(f"g (float[4, 4] x) => (float[4, 4] y) {{ {nodes} }}", **weights)


def test_a_branch_that_wrongly_gives_zero_does_not_hide_behind_its_residual_sum():
    text = """h = Add (x, b)  a = Tanh (h)  %s  r = Add (h, k)  s = Sin (r)  y = Mul (s, x)"""
    reference = chain(text % "k = MatMul (a, w)")
    candidate = chain(text % "c = Min (a, zero)  z = Relu (c)  k = MatMul (z, w)")
    report = st.diff(reference, candidate, X)
    assert {report.node, *report.stretch} <= {"c_node", "z_node", "k_node"}, report


def test_a_product_with_zero_does_not_vouch_for_the_steps_before_it():
    rest = "g = Sigmoid (h)  z = Mul (g, zero)  t = Tanh (h)  y = Add (z, t)"
    reference = chain(f"h = Gemm (x, w, b)  {rest}")
    candidate = chain(f"m = MatMul (x, w)  r = Relu (m)  h = Add (r, b)  {rest}")
    report = st.diff(reference, candidate, X)
    assert "r_node" in {report.node, *report.stretch}, report


def test_a_step_that_wrongly_changes_nothing_is_in_the_stretch():
    text = "e = Exp (x)  %s  y = Mul (x, r)"
    reference = chain(text % "h = Constant <value_float = -0.5> ()  r = Pow (e, h)")
    report = st.diff(reference, chain(text % "s = Sqrt (e)  r = Div (s, one)"), X)
    assert "r_node" in {report.node, *report.stretch}, report


def test_a_branch_is_not_taken_for_the_one_beside_it():
    weights = {"narrow": X["x"][:, :1], "wide": X["x"].T}
    text = "g (float[4, 4] x) => (float[4, 4] y) { %s }"
    reference = "a = MatMul (x, narrow)  b = Relu (a)  c = MatMul (x, wide)  y = Add (b, c)"
    candidate = "a = MatMul (x, wide)  b = Relu (a)  c = MatMul (x, narrow)  d = Relu (c)"
    models = (
        model(text % nodes, **weights) for nodes in (reference, f"{candidate} y = Add (b, d)")
    )
    assert st.diff(*models, X).node == "b_node"
