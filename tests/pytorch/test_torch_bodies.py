import pytest

import stepper as st

torch = pytest.importorskip("torch")
nn = torch.nn

from torch._higher_order_ops import (  # noqa: E402
    map as map_rows,
    scan,
    while_loop,
)


def branches(self, x):
    def positive(x):
        return self.fc(x)

    return torch.cond(x.sum() > 0, positive, lambda x: x.cos(), (x,)) * 2


def test_a_branch_is_a_frame(module_of, assert_same):
    module, x = module_of(branches, fc=nn.Linear(2, 2)), torch.ones(2)
    session = st.load(module, x)
    assert_same(session.run(feed_dict={"x": -x}), (-x).cos() * 2)
    with st.NodeStepper(session) as stepper:
        assert_same([stepper.cont("linear")], module.fc(x))
        assert [place.node.name for place in stepper.frame.path] == ["cond"]
        node = stepper.reached.node
        assert (node.module, node.source.code) == ("fc", "return self.fc(x)")
        stepper.override_tensor("linear", [1, 2])
        assert stepper.cont()[0].tolist() == [2, 4]


def test_a_loop_has_a_frame_for_each_pass(module_of):
    def forward(self, x, n):
        return while_loop(lambda i, x: i < n, lambda i, x: (i + 1, x * 2), (n * 0, x))[1]

    session = st.load(module_of(forward), (torch.ones(1), torch.tensor(3)))
    assert session.run(feed_dict={"n": 0}) == [1]
    with st.NodeStepper(session) as stepper:
        stepper.step(len(stepper.sorted_nodes()))
        passes = set()
        stepper.observers.append(lambda frame, node: passes.update(p.iteration for p in frame.path))
        assert stepper.cont() == [8]
        assert passes == {0, 1, 2, 3}


def test_map_and_scan_agree_with_loops(module_of, assert_same, step_through):
    def forward(self, x, y):
        last, rows = scan(lambda total, row: (total + row, total * y), torch.zeros(2), x)
        return last, map_rows(lambda row, y: row.sin() - y, rows, y)

    x, y = torch.randint(9, (3, 2)).float(), torch.randn(2)
    expected = x.sum(0), torch.stack([(total * y).sin() - y for total in x.cumsum(0) - x])
    assert_same(step_through(st.load(module_of(forward), (x, y))), expected)


def test_draws_in_a_branch_share_the_generator(module_of, assert_same, step_through):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x + torch.rand(2), lambda x: -x, (x + torch.rand(2),))
        return y, torch.rand(2)

    outputs = step_through(st.load(module_of(forward), torch.ones(2)))
    assert_same(outputs, (1 + torch.rand(2) + torch.rand(2), torch.rand(2)))
