"""A saved PyTorch call replays as the program ran."""

import json
import os
import warnings
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest

import stepper as st
from stepper.errors import SavedCallWarning
from stepper.graph import Graph, Node, Tensor
from stepper.saving import graph_file as graph_files
from stepper.sharing.save import save_call
from tests.support import EXAMPLES, ROOT, python, stepper

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def reopened(tmp_path):
    def save_and_load(sess, name="call"):
        save_call(sess.start(), tmp_path / name)
        return st.load(tmp_path / name)

    return save_and_load


def labels(sess):
    nodes = sess.start().closure.order
    tensors = [tensor for node in nodes for tensor in node.outputs]
    return (
        [(n.name, n.op, n.role, n.module, str(n.source), repr(n.attrs)) for n in nodes],
        [n.forward and n.forward.name for n in nodes],
        [(t.name, t.dtype, t.shape, t.trainable, t.may_hold_mask) for t in tensors],
    )


def bits(sess):
    run = sess.start()
    run.advance()
    tensors = (t for node in run.closure.order for t in node.outputs if run.root.has_value(t))
    values = {t.name: run.root.value(t) for t in tensors}
    values |= {f"new {s.name}": run.root.state(s) for s in run.closure.states}
    return {name: np.asarray(sess.backend.to_numpy(v)).tobytes() for name, v in values.items()}


def assert_same(saved, original):
    assert labels(saved) == labels(original)
    assert bits(saved) == bits(original)
    for part in ("inputs", "outputs"):
        names = ([t.name for t in getattr(each.graph, part)] for each in (saved, original))
        assert next(names) == next(names)
    targets = ({t.name for t in each.start().closure.targets} for each in (saved, original))
    assert next(targets) == next(targets)


def training_step(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        assert loss.item() > 0
        return loss

    return step


@pytest.mark.parametrize("how", [{}, {"foreach": True}, {"fused": True}])
def test_a_training_step_replays_bit_for_bit(reopened, how):
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout(0.4), nn.Flatten(), nn.Linear(12, 4)
    model = nn.Sequential(*layers)
    step = training_step(model, torch.optim.AdamW(model.parameters(), **how))
    x, y = torch.randn(9, 3, 3, 2).permute(0, 3, 1, 2)[3:8], torch.tensor([0, 1, 2, 3, 0])
    step(x, y)
    before = model[4].weight.detach().clone()
    call = st.record(step, (x, y))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        saved = reopened(call)
        assert_same(saved, call)
    assert saved.run("4.weight").tobytes() == before.numpy().tobytes()
    assert np.load("call/inputs.npz")["x"].tobytes() == x.contiguous().numpy().tobytes()
    assert bits(saved)["new 4.weight"] == model[4].weight.detach().numpy().tobytes()
    assert_same(reopened(saved, "again"), call)


def views(x):
    y = torch.zeros(4, 6)
    y[:, ::2] = x[:, :3].exp()
    y.T[1].add_(x[0, 0].expand(4))
    return y, torch.add(y, 1, out=torch.empty(0)), y.masked_fill(y > 2, -torch.inf)


def own_generator(x):
    generator = torch.Generator().manual_seed(3)
    return x + torch.randn(6, generator=generator), torch.randperm(5), torch.rand_like(x)


SPARSE = torch.sparse_coo_tensor([[0, 0, 1], [1, 1, 3]], [1.0, 2, 0], (2, 4), check_invariants=True)


@pytest.mark.parametrize(
    "function",
    [
        views,
        own_generator,
        lambda x: (torch.sparse.mm(SPARSE, x), SPARSE.coalesce().values()),
        lambda x: torch.fft.fft(x).conj() * 2j,
        lambda x: x.bfloat16().to(torch.float8_e4m3fn).float() * sum(x[0].tolist()),
        lambda x: nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    ],
)
def test_other_calls_replay_bit_for_bit(reopened, function):
    call = st.record(function, (torch.randn(4, 6),))
    assert_same(reopened(call), call)


def test_a_failure_is_saved(reopened):
    call = st.record(lambda x: x.exp() @ x, (torch.ones(2, 3),))
    assert st.check(reopened(call)) == st.check(call)
    assert st.check(call).kind == "error"


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(3), nn.Dropout()

    def forward(self, x):
        x = self.drop(self.norm(x))
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).reshape(x.shape[0] * 3)


def test_an_exported_program_keeps_its_bodies_and_free_sizes(reopened):
    free = ({0: torch.export.Dim("batch", min=2)},)
    sess = st.load(torch.export.export(Branching(), (torch.randn(4, 3),), dynamic_shapes=free))
    saved = reopened(sess)
    assert_same(saved, sess)
    other = {"x": np.arange(21, dtype=np.float32).reshape(7, 3)}
    np.testing.assert_array_equal(saved.run(None, other)[0], sess.run(None, other)[0])


@torch.library.custom_op("saving_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def test_a_custom_op_gives_its_stored_results_and_no_others(reopened):
    call = st.record(lambda x: twice(x.log()).sum(), (torch.tensor([-1.0, 2.0]),))
    with pytest.warns(SavedCallWarning, match="twice"):
        saved = reopened(call)
    assert_same(saved, call)
    assert st.check(saved) == st.check(call)
    with pytest.raises(st.errors.UnimplementedError, match="for other inputs"):
        saved.run(None, {"x": [1.0, 2.0]})


def test_a_harmless_nan_before_a_custom_op_stays_harmless(reopened, monkeypatch):
    def masked(x):
        return torch.where(x > 0, twice(x.log()), 0)

    call = st.record(masked, (torch.tensor([-1.0, 2.0]),))
    with pytest.warns(SavedCallWarning):
        assert st.check(reopened(call)).ok
        # With no room for what the trials gave, it must not turn into a finding.
        monkeypatch.setattr("stepper.saving.kernels._MOST_FOR_TRIALS", 0)
        assert st.check(reopened(call, "small")).kind == "cannot_tell"


def test_every_field_of_a_graph_is_saved():
    def missing(names, record):
        return {name for name in names if not name.startswith("_")} - {*record.__struct_fields__}

    assert missing((f.name for f in fields(Node)), graph_files.NodeRecord) == {
        *("compute", "rule", "rank")
    }
    assert missing((f.name for f in fields(Tensor)), graph_files.TensorRecord) == {
        *("node", "slot", "consumers")
    }
    assert missing(vars(Graph()), graph_files.GraphRecord) == {"tensors"}


def by_name(value):
    if isinstance(value, Tensor | Node):
        return value.name
    value = vars(value) if is_dataclass(value) else value
    if isinstance(value, dict):
        return {by_name(key): by_name(item) for key, item in value.items()}
    return [*map(by_name, value)] if isinstance(value, list) else value


def test_a_training_step_keeps_its_parameters_and_phases(reopened):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25)

    def step(x):
        model(x).square().sum().backward()
        optimizer.step()

    step(torch.randn(3, 2))
    call = st.record(step, (torch.randn(3, 2),))
    saved = reopened(call).graph.training
    assert by_name(saved) == by_name(call.graph.training)
    weight = saved.parameters[0]
    assert (weight.optimizer, weight.settings["lr"]) == ("Adam", 0.25)
    assert {*weight.state} == {"step", "exp_avg", "exp_avg_sq"}


def test_a_training_step_of_version_1_has_its_parameters():
    training = st.load(ROOT / "tests/cases/saved_call_version_1/torch").graph.training
    weight, bias = by_name(training.parameters)
    assert by_name(training.losses) == ["sum"] and bias["value"] == "0.bias"
    assert weight.pop("settings")["lr"] == 0.1
    assert weight == {
        "value": "0.weight",
        "new_value": "add_4",
        "gradient": "0.weight.grad",
        "old_gradient": "0.weight.grad/before",
        "optimizer": "SGD",
        "state": {},
    }
    assert [by_name(training.phase)[name] for name in ("sqrt", "mm")] == ["forward", "backward"]


def test_a_training_step_of_version_2_has_its_parameters():
    saved = st.load(ROOT / "tests/cases/saved_step_version_2")
    (weight,) = saved.graph.training.parameters
    assert (weight.optimizer, weight.settings["momentum"]) == ("SGD", 0.5)
    # The step before had the gradient of sqrt(w) at 1, and a learning rate of 0.25.
    assert saved.run(weight.state["momentum_buffer"].value).item() == 0.5
    assert saved.run(weight.value).item() == 1 - 0.25 * 0.5
    assert st.check(saved).kind == "inf"


def test_a_scripts_finding_opens_without_the_script():
    Path("train.py").write_text((EXAMPLES / "train.py").read_text() + "TOKEN = 'not for you'\n")
    first = stepper("check", "train.py", "--json", "--save", "bug")
    Path("train.py").write_text("another = 'file'\n" * 50)
    again = stepper("check", "bug", "--json")
    assert (again.status, json.loads(again.out)) == (1, json.loads(first.out))
    assert json.loads(again.out)["run"] == 12 and "stepper check bug" in first.err
    shown = stepper("check", "bug", "-c", f"print_source {json.loads(again.out)['forward']}").out
    assert "->   16  distance = " in shown and "17  loss = " in shown and "another" not in shown
    assert not any(b"not for you" in file.read_bytes() for file in Path("bug").iterdir())
    assert np.isfinite(st.load("bug").run("0.weight")).all()
    assert stepper("diff", "bug", "bug").status != 1
    trend = stepper("bug", typed="trend")
    assert not trend.status and json.loads(again.out)["history"]["call"] == 12


FORKING = """
import multiprocessing, os, torch
os.chdir("elsewhere")
work = lambda: print(torch.nn.Identity()(-torch.ones(1)).log())
(child := multiprocessing.get_context("fork").Process(target=work, name="worker")).start()
child.join()
"""


def test_a_finding_in_a_forked_process_is_saved_where_the_command_began():
    Path("s.py").write_text(FORKING)
    Path("elsewhere").mkdir()
    assert python("-m", "stepper", "check", "s.py", "--save", "bug", cwd=".").returncode == 1
    done = stepper("check", "bug", "-i", typed="pt log")
    assert "process   worker" in done.out and "nan" in done.out and not done.err


def test_a_clean_script_saves_nothing():
    Path("s.py").write_text("import torch\ntorch.nn.Linear(1, 1)(torch.ones(1))")
    done = stepper("check", "s.py", "--save", "bug")
    assert done.status == 0 and "Nothing was saved" in done.out and not os.path.exists("bug")


def test_two_saved_calls_are_compared_on_their_own_inputs(reopened):
    x = torch.randn(3, 5)
    for name, epsilon in (("a", 1e-5), ("b", 0.1)):
        reopened(st.record(nn.LayerNorm(5, eps=epsilon), (x,)), name)
    done = stepper("diff", "a", "b")
    assert done.status == 1 and "eps" in done.out
    assert stepper("diff", "a", "a").status == 0


def test_an_exported_program_against_its_whole_run():
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(3, 2),)), "m.pt2")
    first = stepper("diff", "m.pt2", "--json", "--save", "bug")
    assert first.status == 0 and stepper("diff", "bug", "--json").out == first.out


def test_a_part_of_a_recording_opens():
    x = torch.tensor([1.0, 4.0])
    st.debug(lambda x: (x + 5).sqrt().neg().exp(), (x,), commands=["extract sqrt neg -w part"])
    assert st.load("part").run()[0].tolist() == (x + 5).sqrt().neg().tolist()


# No GPU is at hand, so these save on a CPU as if it were one, and then rename the device.


def as_if_on_a_gpu(data):
    return data.replace(b'"cpu"', b'"cuda:7"')


def dropped(x):
    x = torch.native_dropout(x, 0.25, True)[0] + nn.functional.dropout(x) + torch.rand(8)
    return torch.poisson(x.abs()) + x.to("cpu", torch.float64).sum().item()


def test_a_call_from_a_gpu_runs_on_the_cpu_with_its_own_random_numbers(
    reopened, rewrite, monkeypatch
):
    monkeypatch.setattr("stepper.importers.torch.saved.writer.EVERYWHERE", ())
    call = st.record(dropped, (torch.randn(8),))
    reopened(call)
    rewrite("call/graph.json", as_if_on_a_gpu)
    with pytest.warns(SavedCallWarning) as said:
        saved = st.load("call")
    assert "saved on cuda:7, and runs here on the CPU" in str(said[0].message)
    assert "aten.poisson" in str(said[1].message)
    assert saved.run()[0].tolist() == call.run()[0].tolist()
    other = {"x": np.arange(8.0)}
    for name in ("native_dropout:0", "add_1"):
        np.testing.assert_allclose(saved.run(name, other), call.run(name, other), 1e-6)
    with pytest.raises(st.errors.UnimplementedError, match=r"(?s)poisson.*other inputs"):
        saved.run("poisson", other)
    assert "saved on cuda:7" in stepper("check", "call").out


@pytest.mark.parametrize("function", [torch.rand_like, torch.exp])
def test_what_a_cpu_cannot_repeat_is_never_given_a_value(reopened, rewrite, function):
    reopened(st.record(function, (torch.ones(2),)))
    rewrite("call/graph.json", lambda d: d.replace(b"aten.exp", b"aten.cudnn_grid_sampler"))
    rewrite("call/graph.json", as_if_on_a_gpu)
    done = stepper("check", "call")
    assert done.status == 2 and "cannot be replayed" in done.err


def test_only_an_op_that_failed_on_the_gpu_too_is_a_finding(reopened, rewrite):
    x = torch.ones(2, 3, dtype=torch.half)
    reopened(st.record(lambda x: x.softmax(1), (x,)), "wide")
    rewrite("wide/graph.json", lambda data: as_if_on_a_gpu(data).replace(b"1, false]", b"1, true]"))
    done = stepper("check", "wide")
    assert done.status == 2 and "ran on its own device, but not here" in done.err
    reopened(st.record(lambda x: x @ x, (x,)), "failed")
    rewrite("failed/graph.json", as_if_on_a_gpu)
    assert stepper("check", "failed").status == 1


def test_a_fault_that_does_not_show_here_is_not_clean(rewrite):
    st.debug(torch.log, (-torch.ones(2),), commands=["save call"])
    rewrite("call/graph.json", lambda data: data.replace(b"aten.log.", b"aten.exp."))
    done = stepper("check", "call")
    assert done.status == 2 and "When it was saved: " in done.out
    assert st.check("call").kind == "cannot_tell"
