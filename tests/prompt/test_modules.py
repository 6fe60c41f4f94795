"""`modules`, held to values that numpy or the framework itself computes."""

import re

import numpy as np
import pytest

import stepper as st
from stepper.prompt.terminal import Terminal

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 4)).astype("f")
W = RNG.normal(size=(4, 4)).astype("f")


def last(*opened, commands, **options):
    """What the last command prints."""
    marked = [*commands[:-1], "eval 'MARK'", commands[-1]]
    return st.debug(*opened, commands=marked, **options).split("'MARK'\n")[1]


def rows(text):
    """Each row's cells by heading. Figures end where their headings do."""
    _, head, *lines = (line for line in text.splitlines())
    ends = {
        m[0] + "G" * (m[0] == "Zero" and "Grad" in head[: m.start()]): m.end()
        for m in re.finditer(r"\S+", head)
    }
    health = head.index("Health")
    return {
        line.split()[0]: {
            **{name: line.ljust(end)[:end].rpartition(" ")[2] for name, end in ends.items()},
            "Health": line[health:],
        }
        for line in lines
        if line.startswith(" ")
    }


def healths(text):
    return {name: row["Health"] for name, row in rows(text).items() if name != "(other)"}


def layer(name, x, bias=0.0, activation=st.nn.relu, weights=W):
    with st.name_scope(name):
        w, b = st.Variable(weights, name="w"), st.Variable(np.full(4, bias, "f"), name="b")
        return activation(st.matmul(x, w) + b)


@pytest.fixture
def trained():
    """Gives commands on one training step of a model."""

    def give(model, *commands, **options):
        with st.Session(st.Graph()) as own:
            x = st.placeholder(st.float32, (None, 4), name="x")
            loss = st.reduce_sum(model(x), name="loss")
            step = st.train.AdamOptimizer().minimize(loss)
            own.run(st.global_variables_initializer())
            return last(own, [loss, step], {x: X}, commands=commands, **options)

    return give


def with_a_dead_layer(x):
    with st.name_scope("net"):
        x = layer("first", x)
        with st.name_scope("block"):
            x = x + layer("after", layer("dead", x, bias=-100), bias=1)
        return layer("last", x, activation=st.identity)


def test_the_figures_are_numpys(trained):
    out = trained(lambda x: layer("b", layer("a", x), activation=st.identity), "cont", "modules")
    hidden = np.maximum(X @ W, 0)
    a, b = rows(out)["a"], rows(out)["b"]
    assert [*map(float, a["Outputs"].split(".."))] == pytest.approx([0, hidden.max()], rel=0.05)
    assert a["Zero"] == f"{(hidden == 0).mean():.0%}"
    assert float(b["|Grad|"]) == pytest.approx(max(hidden.sum(0).max(), len(X)), rel=0.05)
    assert (a["Params"], rows(out)["(all)"]["Params"]) == ("20", "40")
    assert healths(out) == {"a": "ok", "b": "ok", "(all)": "ok"}
    counts = [int(row["Nodes"]) for row in rows(out).values()]
    assert sum(counts[:-1]) == counts[-1]


def test_a_dead_layer_shows_from_the_top(trained):
    out = trained(with_a_dead_layer, "cont", "modules")
    assert out.startswith("The graph has 3 modules, in net:")
    assert healths(out) == {"first": "ok", "block": "has dead", "last": "ok", "(all)": "has dead"}
    assert "Dead, every output is 0: net/block/dead\n" in out
    assert out.endswith("modules net/block\n")
    inside = trained(with_a_dead_layer, "cont", "modules block")
    assert healths(inside) == {"dead": "dead", "after": "ok", "(all)": "has dead"}


def test_it_is_the_same_under_a_memory_limit(trained):
    def without_times(**options):
        table = rows(trained(with_a_dead_layer, "cont", "modules block", **options))
        return {name: {**row, "Time": ""} for name, row in table.items()}

    assert without_times(memory_limit=1) == without_times()


def test_a_gradient_that_fades_has_vanished(trained):
    def model(x):
        for number in range(16):
            x = layer(f"s{number}", x, activation=st.sigmoid, weights=W / 4)
        return x

    found = healths(trained(model, "cont", "modules"))
    assert (found["s0"], found["s15"], found["(all)"]) == ("vanished", "ok", "has vanished")


def test_a_mask_and_a_layer_that_starts_at_zero_are_not_dead(trained):
    def model(x):
        with st.name_scope("mask"):
            mask = st.cast(x > 100, st.float32) * 1e9
        return layer("fresh", x - mask, activation=st.identity, weights=0 * W)

    out = trained(model, "cont", "modules")
    assert {row["Zero"] for name, row in rows(out).items() if "(" not in name} == {"100%"}
    assert healths(out) == {"mask": "ok", "fresh": "ok", "(all)": "ok"}


def test_a_nan_names_its_first_module(trained):
    out = trained(lambda x: layer("b", layer("a", x, activation=st.sqrt)), "cont", "modules")
    assert healths(out)["a"] == "NaN"
    assert "NaN in outputs: a, b\n" in out


def test_it_shows_only_what_has_run_and_moves_nothing(trained):
    start = trained(with_a_dead_layer, "modules")
    assert set(healths(start).values()) == {"not run"}
    assert "Outputs" not in start
    midway = trained(with_a_dead_layer, "cont net/first/Relu", "modules")
    assert [*healths(midway).values()] == ["partly run", "not run", "not run", "partly run"]
    assert "Grad" not in midway
    moves = ["cont net/first/Relu", "lt"]
    assert trained(with_a_dead_layer, moves[0], "modules", "lt") == trained(
        with_a_dead_layer, *moves
    )


def test_an_injection_is_what_the_module_gives(trained):
    out = trained(with_a_dead_layer, "inject net/first/Relu np.full((16, 4), 7)", "cont", "modules")
    assert rows(out)["first"]["Outputs"] == "7"


def test_list_tensors_words_zeros(trained):
    out = trained(with_a_dead_layer, "cont", "list_tensors")
    found = {line.split()[0]: line.rpartition("  ")[2] for line in out.splitlines()}
    assert found["net/block/dead/Relu:0"] == "all zeros"
    assert found["net/first/Relu:0"] == found["net/first/b/read:0"] == "ok"
    assert {v for k, v in found.items() if "dead/MatMul_grad" in k} == {"zero gradient"}


def test_a_wrong_path(trained):
    assert "Did you mean net/block" in trained(with_a_dead_layer, "modules net/blok")


def test_minilm_fits_a_small_screen(minilm, monkeypatch):
    from tests.onnx_support import tokens

    monkeypatch.setattr(Terminal, "width", 79)
    with st.NodeStepper(st.load(minilm), None, tokens()) as stepper:
        result = stepper.cont()[0]
        top, layers, several = (
            last(stepper, commands=[f"modules {p}"]) for p in ("", "encoder", "self")
        )
    assert healths(top) == {"embeddings": "ok", "encoder": "ok", "(all)": "ok"}
    assert rows(top)["(all)"]["Params"] == "22.6M"
    assert [*rows(layers)] == [*(f"layer.{number}" for number in range(6)), "(all)"]
    ends = [*map(float, rows(layers)["layer.5"]["Outputs"].split(".."))]
    assert ends == pytest.approx([result.min(), result.max()], rel=0.05)
    assert max(map(len, (top + layers).splitlines())) < 80
    assert "encoder.layer.5.attention.self" in several


def test_modules_inside_a_loop_are_measured_over_its_passes():
    from tests.onnx_support import LOOP, model

    loop = model(LOOP)
    for node in loop.graph.node[0].attribute[0].g.node:
        node.name = {"left": "/count/Sub", "logged": "/log/Log"}.get(node.output[0], node.name)
    out = last(st.load(loop), None, {"n": 3, "x": [1, 2]}, commands=["cont", "modules"])
    assert (rows(out)["count"]["Outputs"], rows(out)["log"]["Outputs"]) == ("1..3", "0..1.1")


def test_going_over_a_loop_again_fires_no_effect():
    jax = pytest.importorskip("jax")
    seen = []

    def each(total, row):
        with jax.named_scope("cell"):
            jax.debug.callback(seen.append, row[0])
            return total + row, None

    def summed(rows):
        return jax.lax.scan(each, rows[0], rows)[0]

    out = last(summed, (np.float32([[1, 2], [3, 4]]),), commands=["cont", "modules"])
    assert rows(out)["cell"]["Outputs"] == "2..8"
    assert seen == [1, 3]


def test_a_recorded_pytorch_step():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    nn.init.constant_(model[2].bias, -100)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()

    out = last(st.record(step, (torch.from_numpy(X),)), commands=["cont", "modules"])
    assert [*healths(out).values()] == [*["vanished"] * 3, "dead", "ok", "has dead"]
    largest = max(float(weight.grad.abs().max()) for weight in model[4].parameters())
    assert float(rows(out)["4"]["|Grad|"]) == pytest.approx(largest, rel=0.05)
    assert rows(out)["(all)"]["Params"] == str(sum(p.numel() for p in model.parameters()))


def test_a_jax_step_does_not_count_its_optimizers_state():
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    optimizer, params = optax.adam(0.1), {"params": {"a": W, "b": -np.abs(W)}}

    def loss(params, x):
        for name, weights in params["params"].items():
            with jax.named_scope(name):
                x = jax.nn.relu(x @ weights)
        return x.sum()

    def step(params, opt_state, x):
        updates, opt_state = optimizer.update(jax.grad(loss)(params, x), opt_state)
        return optax.apply_updates(params, updates), opt_state, loss(params, x)

    out = last(step, (params, optimizer.init(params), X), commands=["cont", "modules"])
    assert healths(out) == {"a": "vanished", "b": "dead", "(all)": "vanished"}
    assert [row["Params"] for row in rows(out).values()] == ["16", "16", "", "32"]


def test_a_layer_that_is_made_but_never_called_is_not_ok():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.unused = (torch.nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            return self.b(self.a(x))

    def step(x):
        Net()(x).sum().backward()

    out = last(st.record(step, (torch.from_numpy(X),)), commands=["cont", "modules"])
    assert healths(out) == {"a": "ok", "b": "ok", "(all)": "ok"}


def test_a_layer_before_one_that_starts_at_zero_has_not_vanished(trained):
    def model(bias):
        return lambda x: layer("b", layer("a", x), bias=bias, weights=0 * W)

    assert healths(trained(model(1), "cont", "modules")) == {"a": "ok", "b": "ok", "(all)": "ok"}
    # Behind this relu, b is never going to learn.
    assert healths(trained(model(-1), "cont", "modules"))["a"] == "vanished"


def test_a_layer_that_is_cut_off_has_no_gradient(trained):
    out = trained(lambda x: layer("b", st.stop_gradient(layer("a", x))), "cont", "modules")
    assert healths(out) == {"a": "no grad", "b": "ok", "(all)": "has no grad"}


@pytest.mark.parametrize(
    ("frozen", "stepped", "health"),
    [(False, True, "no grad"), (True, True, "ok"), (False, False, "ok")],
)
def test_no_gradient_is_a_fault_only_in_a_weight_that_the_step_trains(frozen, stepped, health):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    net[0].requires_grad_(not frozen)
    net[0].register_forward_hook(lambda module, args, result: result.detach())
    optimizer = torch.optim.SGD((net if stepped else net[1]).parameters())

    def step(x):
        net(x).sum().backward()
        optimizer.step()

    out = last(st.record(step, (torch.from_numpy(X),)), commands=["cont", "modules"])
    assert [*healths(out).values()][:2] == [health, "ok"]
