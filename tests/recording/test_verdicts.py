"""Recorded programs whose verdict takes more than a look for NaN and Inf in their results."""

import sys

import pytest

import stepper as st
from tests.recording.test_training_scripts import finding
from tests.support import stepper

torch = pytest.importorskip("torch")

GIVEN = """
import numpy as np
from torch.func import grad, vmap
gaps, row = torch.tensor([1, torch.nan, 3]), torch.tensor([[1.0, -1, 2, -2]])
w = nn.Parameter(torch.tensor([0.0, 1, 4]))
class Log(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("values", start)
    def forward(self, place, x):
        self.values[place] = x
        return x.exp().nan_to_num()
log = Log(torch.full((4,), torch.nan))
"""

CLEAN = [
    "print(gaps.nanquantile(0.5), torch.nanquantile(gaps, torch.tensor([0.1, 1])))",
    "with torch.inference_mode(): print(gaps.nanquantile(0.5), gaps.nanmean())",
    "print(torch.fmax(gaps, w), torch.fmin(w, gaps))",
    "(w - 0.5).log().fmax(torch.zeros(3)).sum().backward(); print(w.grad)",
    "for place in range(3): print(log(place, w[place].detach()))",
    "for place in range(3): log(torch.tensor([place]), torch.ones(1))\nprint(log.values.nanmean())",
    "log = Log(torch.ones(4) * torch.nan); log(0, w[0].detach())",
    "print(np.nanmean((w / w).detach().numpy()))",
    "print(np.nanmax(gaps * 2), np.nanmean(100 * (gaps * 2).numpy()), np.nansum(gaps.tolist()))",
    "print(np.nanmean([gaps.numpy(), (gaps + 1).numpy()]), np.nan_to_num(gaps.numpy()))",
    "print(np.nanmean(torch.stack([row[row > 9].mean(), row.mean()]).numpy()))",
    "print(grad(lambda w: w.sqrt().sum())(w).nan_to_num(posinf=0))",
    "(g,) = torch.autograd.grad(w.sqrt().sum(), w); print(torch.where(w > 0, g, 0))",
    "print(nn.LayerNorm(4)(row * 1e17), nn.LayerNorm(4).double()(row.double() * 1e20))",
    "print(nn.BatchNorm1d(4).eval()(row * 1e20))",
    "print((row * 1e9).int(), (row * 1e10).long(), (row * 1e10).bool())",
    "print(nn.Identity()(row.abs().byte().view(torch.float4_e2m1fn_x2)).dtype)",
]


@pytest.mark.parametrize("body", CLEAN)
def test_what_is_clean(script, body):
    program = script(GIVEN, body)
    done = stepper("check", program.path)
    assert (done.status, done.out.partition("Clean")[0]) == (0, program.plain_output()), done
    assert sys.getprofile() is None


FAULTY = [
    "x = (-row.abs()).log()  # here\nprint(x.nanquantile(0.5))",
    "x = row.log()  # here\nprint(x.quantile(0.5))",
    "x = row.log()  # here\nprint(x.fmax(x))",
    "log(0, w[0].detach())\nx = row[0, 1].log()  # here\nlog(1, x)",
    "x = row[0, 1].log()  # here\nlog(1, x)",
    "bn = nn.BatchNorm1d(4); bn.running_mean.fill_(torch.nan)  # here\nbn(torch.randn(2, 4))",
    "x = row.log()  # here\nprint(np.nanmean(gaps.numpy()), x.numpy().mean())",
    "x = (-row.abs()).log()  # here\nprint(np.nanmean(x.numpy()))",
    "x = 1 / (gaps - 1)  # here\nprint(np.nanmean((x * 0).numpy()), x.nansum())",
    "x = row.log().numpy()  # here\nprint(np.nanmean(x), x.mean())",
    "x = w.detach()[:, None]; x = x / x  # here\nprint(np.nanmean(nn.Linear(1, 1)(x).tolist()))",
    "def main():\n    new = w - grad(lambda w: w.sqrt().sum())(w)  # here\nmain()",
    "vmap(grad(torch.sqrt))(w.detach())  # here",
    "loss = w.sqrt().sum()  # here\nw = w - torch.autograd.grad(loss, w)[0]",
    "nn.LayerNorm(4)(row * 1e20)  # here",
    "nn.LayerNorm(4).bfloat16()(row.bfloat16() * 1e20)  # here",
    "nn.GroupNorm(1, 4)(row * 1e20)  # here",
    "with torch.inference_mode(): nn.LayerNorm(4)(row * 1e20)  # here",
    "print((row * 200).byte())  # here",
    "ids = torch.zeros(1, 4, dtype=torch.int16); ids.copy_(row * 2e4)  # here\nprint(ids)",
]


@pytest.mark.parametrize("body", FAULTY)
def test_what_is_a_finding(script, body):
    program = script(GIVEN, body + "\n")
    assert finding(program)["source"].startswith(program.fault)
    assert sys.getprofile() is None


def test_an_unfilled_buffer_is_replayed_in_the_first_calls_only(script, monkeypatch):
    from stepper.importers.torch.monitor.tapes import TapeKeeper

    opened, original = [], TapeKeeper._open
    monkeypatch.setattr(TapeKeeper, "_open", lambda *args: opened.append(1) or original(*args))
    text = "log = Log(torch.tensor([torch.nan] * 99))\nfor place in range(9): log(place, row[0, 0])"
    assert stepper("check", script(GIVEN, text).path).status == 0
    assert 0 < len(opened) <= 2


def test_packed_float4_can_be_recorded_and_replayed():
    def pack(x):
        return x.byte().view(torch.float4_e2m1fn_x2).clone()

    assert st.check(pack, torch.ones(4)).ok


@pytest.mark.parametrize("body", ["nn.LayerNorm(4)(row * 1e20)", "print((row * 3e9).int())"])
def test_an_overflow_that_leaves_no_inf_can_be_saved_and_shown(script, tmp_path, body):
    program = script(GIVEN, body)
    done = stepper("check", program.path, "--save", "call", "--html", "page.html")
    again = stepper("check", "call")
    assert (done.status, again.status) == (1, 1)
    assert "overflows" in again.out and "overflows" in (tmp_path / "page.html").read_text()


def test_a_masked_label_is_blamed_where_it_gets_into_the_gradient():
    def step(w, labels):
        missing = labels.isnan()
        errors = (labels - w) ** 2
        torch.where(missing, 0.0, errors).mean().backward()

    report = st.check(step, (torch.ones(2, requires_grad=True), torch.tensor([0, torch.nan])))
    line = step.__code__.co_firstlineno + 2
    assert report.source.endswith("errors = (labels - w) ** 2")
    assert f"gradient of pow at test_verdicts.py:{line}: 0 * NaN" in report.cause


def test_a_zero_that_a_nan_gradient_meets_is_no_mask():
    def step(w):
        w.square().sum().sqrt().mul(0).backward()

    report = st.check(step, torch.zeros(2, requires_grad=True))
    assert report.cause == "0 / 0, as the slope of sqrt is infinite at 0"


@pytest.mark.parametrize(
    "second",
    [
        "torch.autograd.grad(f(w), w, create_graph=True)[0].sum().backward()",
        "grad(lambda w: grad(f)(w).sum())(w)",
        "grad(lambda w: grad(f)(w).sum())(w.detach())",
    ],
)
def test_a_second_derivative_has_the_line_of_its_forward_op(script, second):
    text = """
        def f(w):
            doubled = w * 2
            steep = doubled.pow(1.5)  # here
            return steep.cos().sum()
        SECOND
        """
    program = script(GIVEN, text, SECOND=second)
    report = finding(program)
    assert report["source"].startswith(program.fault) and report["forward"] == "pow"


def test_a_gradient_under_func_grad_has_its_own_forward_op():
    def step(x):
        return torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))((x * 2).tanh())

    graph = st.record(step, (torch.ones(2, 3, requires_grad=True),)).graph
    assert graph.find("cos").node.forward.op_kind == "sin"
