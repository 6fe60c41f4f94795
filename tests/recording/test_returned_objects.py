"""`diff` and `check` look into the objects that a call returns, or say that they cannot."""

import enum
import functools
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest

import stepper as st
from stepper.sharing.save import save_call
from tests.support import stepper

torch = pytest.importorskip("torch")
nn, D = torch.nn, torch.distributions
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


class Box:
    def __init__(self, **contents):
        vars(self).update(contents)


class Slotted:
    __slots__ = ("__hidden", "unset")

    def __init__(self, value):
        self.__hidden = value


@dataclass
class Record:
    value: object


Mode = enum.Enum("Mode", "FAST EXACT")


def ring(value):
    first, second = Box(), Box(value=value)
    first.next, second.next = second, first
    return first


def squashed(loc):
    transform = D.TanhTransform(cache_size=1)
    return D.TransformedDistribution(D.Normal(loc, 1), [transform.inv.inv])


HOLDERS = {
    "attribute": lambda y: Box(value=y),
    "slot": Slotted,
    "object in a dataclass": lambda y: Record([Box(value={"deep": y})]),
    "cycle": ring,
    "deque": lambda y: deque([y]),
    "deep lists": lambda y: [[[[[[[[y]]]]]]]],
    "normal": lambda y: D.Normal(X, y),
    "categorical": lambda y: D.Categorical(logits=y),
    "transformed": squashed,
    "number": lambda y: Box(total=y.sum().item()),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_what_an_object_holds_is_compared(hold):
    reference = st.record(lambda: (X + 1, hold(X.exp())))
    report = st.diff(reference, st.record(lambda: (X + 1, hold(1 / (-X).exp()))))
    assert report.ok and not report.uncompared, report
    report = st.diff(reference, st.record(lambda: (X + 1, hold(X.exp2()))))
    assert (report.status, report.node) == (1, "exp2"), report


def test_an_object_alone_is_a_result_and_is_saved(tmp_path):
    save_call(st.record(lambda: D.Normal(X.sin(), 1)).start(), tmp_path / "call")
    saved = st.load(tmp_path / "call")
    assert st.diff(saved, st.record(lambda: D.Normal(X.sin(), 1))).ok
    report = st.diff(saved, st.record(lambda: D.Normal(X.cos(), 1)))
    assert (report.node, report.output_gap["tensor"]) == ("cos", "result.loc"), report


@pytest.mark.parametrize(
    ("right", "wrong", "path"),
    [
        (lambda: D.Normal(X, 1), lambda: D.Laplace(X, 1), "type(result)"),
        (lambda: Box(y=+X, mode=Mode.FAST), lambda: Box(y=+X, mode=Mode.EXACT), "result.mode"),
        (lambda: (+X, {1, 2}), lambda: (+X, {1, 3}), "result[1]"),
    ],
)
def test_an_objects_class_and_settings_count(right, wrong, path):
    assert st.diff(right, right).ok
    assert st.diff(right, wrong).output_gap["tensor"] == path


def chain(length):
    return functools.reduce(lambda rest, _: Box(rest=rest), range(length), None)


@pytest.mark.parametrize(
    "thing",
    [
        lambda: X,
        functools.partial(torch.add, X),
        (row for row in X),
        np.array([None]),
        nn.Linear(2, 2),
        chain(2000),
        Box(rows=[Box(label=1) for _ in range(5000)]),
    ],
    ids=["closure", "partial", "generator", "array of objects", "module", "deep", "large"],
)
def test_what_cannot_be_looked_into_is_not_called_agreement(thing, tmp_path):
    call = st.record(lambda: (X.exp(), thing))
    save_call(call.start(), tmp_path / "call")
    for side in (call, st.load(tmp_path / "call")):
        report = st.diff(side, side)
        assert report.status == 2 and report.opaque[0].startswith("result[1]"), report
        assert report.opaque[0] in report.summary
    assert st.diff(call, st.record(lambda: (X.sin(), thing))).node == "sin"


def test_tensors_that_the_candidate_does_not_return_are_not_called_agreement():
    def logits():
        return X.sum(), D.Categorical(logits=X)

    for other in (lambda: (X.sum(), D.Categorical(X.softmax(-1))), lambda: (X.sum(), None)):
        report = st.diff(logits, other)
        assert report.status == 2 and "result[1].logits" in report.summary, report


def test_an_array_that_the_candidate_does_not_return_is_not_called_agreement():
    report = st.diff(lambda: (X.sum(), X.exp().numpy()), lambda: (X.sum(), X.sin()))
    assert report.status == 2 and "result[1]" in report.summary, report


def test_the_model_within_a_result_is_not_a_result():
    first = nn.Linear(4, 4)
    second = nn.Sequential(first)
    assert st.diff(lambda: Box(y=first(X), by=first), lambda: Box(y=second(X), by=second)).ok


@pytest.mark.filterwarnings("ignore")
def test_a_transformers_cache():
    pytest.importorskip("transformers")
    from benchmarks import two_runs

    eager, fused = (two_runs.build("llama", attention) for attention in ("eager", "sdpa"))
    ids = two_runs.tokens(2, 5)

    def spoiled(ids):
        result = fused(ids)
        result.past_key_values.layers[1].values *= 2
        return result

    # The hidden states, and the keys and values of two layers.
    assert st.diff(eager, fused, ids).summary == "The models agree on 5 outputs."
    assert st.diff(eager, torch.autocast("cpu")(fused), ids).ok
    assert st.diff(*[lambda ids: Box(result=eager(ids), config=eager.config)] * 2, ids).ok
    report = st.diff(eager, spoiled, ids)
    assert "values *= 2" in report.source, report
    assert report.output_gap["tensor"].endswith(".layers[1].values")


def test_an_export_need_not_return_the_objects():
    class Net(nn.Module):
        def forward(self, x):
            return x.sin(), Box(cache=x.cos())

    class Exported(nn.Module):
        def forward(self, x):
            return x.sin() if self.training else (x.sin(), x.tan())

    report = st.diff(Net(), st.load(Exported(), X), X)
    assert report.ok and report.uncompared == ["result[1].cache"], report
    assert st.diff(Net(), st.load(Exported().eval(), X), X).status == 2
    loaded = st.load(Net(), X)
    assert st.diff(loaded, st.load(Exported(), X)).ok
    report = st.diff(loaded, loaded)
    assert report.status == 2 and "the Box that st.load leaves out" in report.summary, report


POLICY = """
class Result:
    def __init__(self, value, rows):
        self.policy = torch.distributions.Normal(value, 1, validate_args=False)
        self.rows = rows

class Policy(nn.Module):
    rows = torch.tensor([1.0, float("nan")])

    def forward(self, x):
        value = x.sqrt()  # here
        return Result(value, self.rows)

Policy()(torch.tensor([4.0, LAST]))
"""


def test_check_sees_a_nan_in_a_returned_object(script):
    assert st.check(lambda x: Slotted(x.log()), X).node == "log"
    faulty = script(POLICY, LAST=-1.0)
    done = stepper("check", str(faulty.path))
    assert done.status == 1 and faulty.fault in done.out, done.out
    assert stepper("check", str(script(POLICY, LAST=1.0).path)).status == 0
