import collections
import dataclasses
import inspect
import math

import numpy as np
import pytest

import stepper as st
from stepper.errors import OpError, StepperError

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def in_place_through_a_view(self, x):
    y = x.sin()
    y[1:, 0].mul_(3)
    return y.relu_(), y.t()


def without_grad(self, x):
    with torch.no_grad():
        y = x.exp()
    return y + x


def under_autocast(self, x):
    with torch.autocast("cpu"):
        y = x @ x.t()
    return y.float() @ x


def with_scalars(self, x):
    count = (x > 0).sum().item()
    return torch.arange(count) * x.max().item(), count + 1


FORWARDS = {
    "several outputs": lambda self, x: (*x.split(2, 1), *x.max(0), x.sort().indices),
    "one output in a list": lambda self, x: x.split(9)[0],
    "keywords": lambda self, x: torch.add(x, x.flip(0), alpha=2).sum(0, dtype=torch.float64),
    "tensor keyword": lambda self, x: torch.searchsorted(x[0], x[1], sorter=x[0].argsort()),
    "lists": lambda self, x: torch.cat([x, x * 2, x])[:, torch.tensor([2, 0])],
    "scalar first": lambda self, x: 2**x + torch.where(x > 0, 1.0, x),
    "masks": lambda self, x: x[x > 0],
    "plain outputs": lambda self, x: {"a": [x, None, 3], "b": (x, 0.5)},
    "complex": lambda self, x: torch.fft.fft(x).conj(),
    "vmap": lambda self, x: torch.vmap(torch.dot)(x, x),
    "linalg": lambda self, x: torch.linalg.inv(x @ x.t()).add_(1),
    "in place": in_place_through_a_view,
    "no_grad": without_grad,
    "autocast": under_autocast,
    "scalars": with_scalars,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_steps_to_the_values_of_eager(name, module_of, assert_same, step_through):
    if name == "vmap" and torch.__version__ < "2.9":
        pytest.skip("torch 2.8 cannot export vmap")
    module, x = module_of(FORWARDS[name]), torch.randn(3, 4)
    session = st.load(module, x)
    assert_same(step_through(session), module(x))
    assert_same(step_through(session, memory_limit=0), module(x))
    other = torch.randn(3, 4)
    assert_same(session.run(feed_dict={"x": other}), module(other))
    assert_same(session.backend.run_whole({session.graph.inputs[0]: other}), module(other))


def test_in_place_ops_alter_neither_seen_values_nor_the_argument(module_of, assert_same):
    module = module_of(lambda self, x: x.add_(1).neg().relu_())
    x = torch.tensor([-3.0, 2.0])
    with st.NodeStepper(st.load(module, x)) as stepper:
        assert_same(stepper.cont(), module(x.clone()))
        assert stepper.get_tensor_value("neg").tolist() == [2, -3]
        assert stepper.get_tensor_value("x").tolist() == x.tolist() == [-3, 2]


def test_inputs_keep_their_names_and_are_private(module_of, assert_same):
    Pair = collections.namedtuple("Pair", "left right")

    def forward(self, X, batch, *rest, scale, mode, mask=None):
        return (X + batch["ids"][0] * batch["pair"].right - rest[0]) * scale + mask * len(mode)

    x, y, z = torch.randn(3, 2)
    args, kwargs = (x, {"ids": [x], "pair": Pair(y, z)}, y), {"mode": "ab", "mask": z, "scale": 2}
    module = module_of(forward)
    session, expected = st.load(module, args, kwargs), module(*args, **kwargs)
    names = ["X", "batch_ids_0", "batch_pair_left", "batch_pair_right", "rest_0", "mask"]
    assert [tensor.name for tensor in session.graph.inputs] == names
    # One tensor given twice is still two inputs.
    assert_same(session.run(feed_dict={"X": z}), module(z, *args[1:], **kwargs))
    x.zero_()
    assert_same(session.run(), expected)


def test_a_dataclass_is_opened_and_other_objects_are_left_out(module_of, assert_same):
    Result = dataclasses.make_dataclass("Result", ["value", "cache"])
    x = torch.randn(2)
    assert_same(st.load(module_of(lambda self, x: Result(-x, object())), x).run(), -x)
    with pytest.raises(StepperError, match="returns no tensor"):
        st.load(module_of(lambda self, x: object()), x)


def test_dynamic_shapes_are_free_within_their_range(module_of, assert_same, step_through):
    module = module_of(lambda self, x, n: x.reshape(x.shape[0] * 2, 2) / x.shape[0] + n)
    shapes = ({0: torch.export.Dim("rows", max=9)}, torch.export.Dim.DYNAMIC)
    session = st.load(torch.export.export(module, (torch.randn(3, 4), 5), dynamic_shapes=shapes))
    rows, columns = session.graph.inputs[0].shape
    assert isinstance(rows, str) and columns == 4
    for x in torch.randn(7, 4), torch.randn(1, 4):
        assert_same(step_through(session, {"x": x, "n": 6}), module(x, 6))
    with pytest.raises(StepperError, match="at most 9"):
        session.run(feed_dict={"x": np.zeros((10, 4))})
    with pytest.raises(StepperError, match="does not fit"):
        session.run(feed_dict={"x": np.zeros((3, 5))})


def test_a_python_scalar_can_be_seen_and_injected(module_of):
    module = module_of(lambda self, x: torch.ones(x.sum().item()))
    with st.NodeStepper(st.load(module, torch.tensor([1, 2]))) as stepper:
        assert stepper.cont("item") == 3
        stepper.override_tensor("item", 5)
        assert stepper.cont()[0].shape == (5,)


@pytest.mark.parametrize("in_place", [False, True])
def test_assertions_fire(in_place, module_of):
    def forward(self, x):
        torch._assert_async((x > 0).all(), "not positive")
        torch._check(x.max().item() < 9)
        return x.neg().abs_() if in_place else x

    session = st.load(module_of(forward), torch.tensor([1, 2]))
    assert session.run()[0].tolist() == [1, 2]
    with pytest.raises(OpError, match="not positive"):
        session.run(feed_dict={"x": [1, -2]})
    with pytest.raises(OpError, match="Runtime assertion"):
        session.run(feed_dict={"x": [1, 20]})


def test_a_failing_op_is_a_stop_that_an_injection_repairs(assert_same):
    module = nn.Embedding(4, 2)
    with st.NodeStepper(st.load(module, torch.tensor([1, 7]))) as stepper:
        with pytest.raises(OpError, match="index out of range"):
            stepper.cont()
        stepper.override_tensor("input", [1, 3])
        assert_same(stepper.cont(), module(torch.tensor([1, 3])))


def test_an_injected_value_has_the_strides_that_a_view_needs(module_of, assert_same):
    module = module_of(lambda self, x: x.permute(2, 0, 1).sin().permute(1, 2, 0).view(-1))
    value = torch.randn(4, 2, 3)
    with st.NodeStepper(st.load(module, torch.randn(2, 3, 4))) as stepper:
        stepper.override_tensor("sin", value.numpy())
        assert_same(stepper.cont(), value.permute(1, 2, 0).flatten())


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float16", "uint16", "bool"])
def test_every_dtype_crosses_to_numpy_and_back(name, module_of):
    x = torch.tensor([[1, 0], [1, 1]]).to(getattr(torch, name))
    session = st.load(module_of(lambda self, x: x.t()), x)
    (value,) = session.run()
    assert value.dtype.name == name and value.astype(int).tolist() == [[1, 1], [0, 1]]
    assert session.run(feed_dict={"x": value})[0].astype(int).tolist() == [[1, 0], [1, 1]]
    assert session.backend.to_numpy(x).ctypes.data == x.data_ptr()
    with pytest.raises(StepperError, match="Cannot feed x"):
        session.run(feed_dict={"x": "text"})


def test_sparse_tensors_are_shown_dense(module_of, assert_same, step_through):
    module = module_of(lambda self, x, y: torch.sparse.mm(x * 2, y))
    x, y = torch.eye(3).to_sparse(), torch.randn(3, 2)
    assert_same(step_through(st.load(module, (x, y))), module(x, y))


def test_uninitialized_memory_is_zeros(module_of):
    session = st.load(
        module_of(lambda self, x: (x * math.nan).sum() + x.new_empty(64)), torch.ones(64)
    )
    for _ in range(5):
        torch.full((64,), math.nan)
        assert not session.run("new_empty").any()


def test_autocast_belongs_to_the_call_that_was_opened(assert_same):
    module, x = nn.Linear(8, 8), torch.randn(2, 8)
    plain, expected = st.load(module, x), module(x)
    with torch.autocast("cpu"):
        mixed, expected_mixed = st.load(module, x), module(x).float()
        assert_same(plain.run(), expected)
        assert_same(plain.backend.run_whole({}), expected)
    assert_same([mixed.run()[0].astype(np.float32)], expected_mixed)
    assert_same([mixed.backend.run_whole({})[0].float()], expected_mixed)


def safe_log(x):
    return x.masked_fill(x < 0, -math.inf).log_softmax(-1)


@pytest.mark.parametrize("in_place", [False, True])
def test_nodes_know_their_module_line_meaning_and_attributes(in_place, module_of):
    def forward(self, x):
        return safe_log(self.h[0](x))

    block = nn.Sequential(nn.Linear(2, 2), nn.ReLU(in_place))
    graph = st.load(module_of(forward, h=nn.ModuleList([block])), torch.randn(1, 2)).graph
    linear, fill = graph.nodes["linear"], graph.nodes["masked_fill"]
    assert (linear.op, linear.module, linear.computed_by) == (
        "aten.linear.default",
        "h.0.0",
        "torch",
    )
    assert [line.code for line in linear.trace] == ["return safe_log(self.h[0](x))"]
    assert [line.function for line in fill.trace] == ["forward", "safe_log"]
    assert fill.source[:2] == (__file__, inspect.getsourcelines(safe_log)[1] + 1)
    assert (fill.module, fill.attrs) == ("", {"value": -math.inf})
    assert graph.outputs[0].node.meaning == "logsoftmax"


def test_an_exported_program_takes_other_arguments(module_of, assert_same):
    module = module_of(lambda self, x, *, a, b, k: (x - a) / b * k)
    x, a, b = torch.randn(3, 2)
    exported = torch.export.export(module, (x,), {"a": a, "b": b, "k": 2})
    assert_same(st.load(exported).run(), module(x, a=a, b=b, k=2))
    assert_same(st.load(exported, b, {"k": 2, "b": a, "a": x}).run(), module(b, a=x, b=a, k=2))
    with pytest.raises(StepperError, match="exported for k=2, not 3"):
        st.load(exported, x, {"a": a, "b": b, "k": 3})
    with pytest.raises(StepperError, match="nested as"):
        st.load(exported, x)


def test_a_module_that_cannot_be_exported_gives_a_short_reason(module_of, capfd):
    def forward(self, x):
        return x if x.sum() > 0 else -x

    with pytest.raises(StepperError, match="Cannot export Net: Could not guard") as raised:
        st.load(module_of(forward), torch.ones(2))
    assert "return x if x.sum() > 0 else -x" in str(raised.value)
    assert len(str(raised.value).splitlines()) <= 5
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (torch.ones(2),), "Cannot step a Tensor"),
        (lambda: (nn.ReLU(),), "missing a required argument"),
        (lambda: (nn.ReLU(), {"input": torch.ones(2)}), "go in kwargs"),
        (lambda: (nn.ReLU(), (np.ones(2),)), "input is a ndarray"),
        (lambda: (nn.LazyLinear(2), torch.ones(2)), "weight has no value yet"),
    ],
)
def test_a_wrong_call_is_explained(arguments, message):
    with pytest.raises(StepperError, match=message):
        st.load(*arguments())
