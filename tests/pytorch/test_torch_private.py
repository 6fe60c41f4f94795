"""Pins what stepper uses of torch that is not public."""

import inspect
import pkgutil
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest

import stepper as st

torch = pytest.importorskip("torch")
private = pytest.importorskip("stepper.importers.torch.private")
aten = torch.ops.aten


def test_every_name_is_pinned_here():
    defined = re.findall(
        r"(?m)^(?:def |class )?([A-Za-z]\w*)(?=\(|:| =)", inspect.getsource(private)
    )
    used = re.findall(r"private\.(\w+)", Path(__file__).read_text())
    assert len(defined) > 30
    assert set(defined) - set(used) == set()


def test_ops():
    x = torch.tensor([3.0, 4.0])
    assert private.schema_of(aten.add_.Tensor).arguments[0].alias_info.is_write
    assert private.kernel_of(aten.add.Tensor)(x, x).tolist() == [6, 8]
    assert private.decomposed(aten.square.default, x).tolist() == [9, 16]
    assert private.norms_of([x, 2 * x]) == [5, 10]
    with pytest.raises(RuntimeError):
        private.metadata_check(x, dtype=torch.int32)


def test_kernels():
    assert private.has_kernel(aten.add.Tensor, "cpu") and not private.has_kernel(aten.add.int)
    assert private.has_kernel(aten.cudnn_batch_norm.default)
    assert not private.has_kernel(aten.cudnn_batch_norm.default, "cpu")


def test_sparse_parts():
    repeated = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [part.tolist() for part in private.sparse_parts(repeated)] == [[[1, 1]], [2, 3]]


def test_kinds_of_tensor():
    x = torch.ones(1)
    assert private.is_zero_tensor(torch._efficientzerotensor(1)) and not private.is_zero_tensor(x)
    assert private.negated_view(x).is_neg() and private.negated_view(x).item() == -1
    assert torch.Tensor.__torch_dispatch__ is private.no_dispatch_override
    assert private.pytree.tree_leaves({"a": [1, 2]}) == [1, 2]


def test_unwrapping():
    def look(row):
        with private.without_transforms():
            assert not private.is_transforming() and private.unwrapped(row).tolist() == [1, 2]
        return row

    torch.func.vmap(torch.func.grad(look))(torch.tensor([1.0, 2.0]))


def test_autocast():
    assert "cpu" in private.autocast_devices()
    with torch.autocast("cpu"):
        assert private.is_autocasting()
        with private.without_autocast():
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype is torch.float32


def test_modes():
    seen = []

    class Noting(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x, mode = torch.ones(1), Noting()
    private.push_mode(mode)
    try:
        assert (private.mode_count(), private.mode_at(0)) == (1, mode)
        x.neg()
        with private.without_modes():
            x.exp()
    finally:
        private.pop_mode(None)
    assert seen == [aten.neg.default] and not private.mode_count()


def test_transforms():
    traced = [private.is_tracing()]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.jit.trace(lambda x: traced.append(private.is_tracing()) or -x, torch.ones(1))
    assert traced[:2] == [False, True]
    seen = [private.is_transforming()]
    torch.vmap(lambda x: seen.append(private.is_transforming()) or x)(torch.ones(1))
    assert seen == [False, True]


def test_autograd():
    x, seen = torch.ones((), requires_grad=True), []
    number = private.next_sequence_number()
    y = x.exp()

    def note(_):
        assert private.BACKWARD_CODE in [frame.frame.f_code for frame in inspect.stack(0)]
        seen.append(private.sequence_number_of(private.running_grad_fn()))

    y.register_hook(note)
    x.register_hook(note)
    y.backward()
    assert seen == [number, private.ACCUMULATION] and private.running_grad_fn() is None
    with torch.enable_grad():
        private.set_grad_enabled(False)
        assert not torch.is_grad_enabled()


def test_a_custom_forward_can_be_told_from_no_grad():
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * private.is_forward_ad_enabled()

    with torch.no_grad():
        assert private.is_forward_ad_enabled() and Asking.apply(torch.ones(())) == 0


def test_modules_and_named_code():
    module = torch.nn.BatchNorm1d(1)
    assert dict(private.own_parameters(module)).keys() == dict(module.named_parameters()).keys()
    assert dict(private.own_buffers(module)).keys() == dict(module.named_buffers()).keys()
    assert private.own_modules(torch.nn.Sequential(module)) == {"0": module}
    assert callable(getattr(module, private.MODULE_CALL))
    for name in (private.CHECKPOINT_GENERATOR, private.COMPILER):
        assert pkgutil.resolve_name(name)


@pytest.mark.parametrize("name", sorted(private.MODE_MODULES))
def test_the_modules_that_set_modes(name):
    if "predispatch" in name and torch.__version__ < "2.9":
        pytest.skip("torch 2.8 has no such module")
    assert pkgutil.resolve_name(name)


def test_unpacking_a_sequence_goes_through_one_function():
    rnn, original = torch.nn.utils.rnn, getattr(*private.PAD_PACKED)
    with mock.patch.object(*private.PAD_PACKED, side_effect=original) as spy:
        rnn.pad_packed_sequence(rnn.pack_sequence([torch.ones(2), torch.ones(1)]))
    spy.assert_called_once()


def test_optimizers_and_scalers():
    weight, scaler = torch.nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu", 4.0)
    optimizer = torch.optim.SGD([weight])
    assert not private.has_other_step_hooks(optimizer)
    optimizer.register_step_pre_hook(lambda *call: None)
    assert private.has_other_step_hooks(optimizer)
    scaler.scale(weight * torch.inf).backward()
    scaler.unscale_(optimizer)
    assert (private.scale_of(scaler), private.overflow_flags(scaler)) == (4, [1])


def test_the_store_of_a_process_group():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        private.shared_store().set("key", "value")
        assert private.shared_store().get("key") == b"value"
    finally:
        torch.distributed.destroy_process_group()


def test_exported_programs(tmp_path):
    sizes = [{0: torch.export.Dim("rows", min=3, max=9)}]
    program = torch.export.export(torch.nn.Tanh(), (torch.ones(4),), dynamic_shapes=sizes)
    bounds = private.size_bounds(next(iter(program.graph.nodes)).meta["val"].shape[0])
    assert (bounds.lower, bounds.upper) == (3, 9)
    module = torch.fx.symbolic_trace(lambda x: torch.tanh(x))
    line = next(n for n, text in enumerate(module.code.split("\n"), 1) if "tanh(" in text)
    assert private.node_at_line(module, line) == 1
    torch.export.save(program, tmp_path / "m.pt2")
    with private.Serde().archive_reader(str(tmp_path / "m.pt2")) as archive:
        assert "models/model.json" in archive.get_file_names()


def test_a_files_numbers_that_depend_on_the_data_may_be_below_two(tmp_path, module_of):
    # The op in place has the program traced again, which turns its bounds into assertions.
    module = module_of(lambda self, x: x[x > 0].add_(x.min().item()))
    torch.export.save(torch.export.export(module, (torch.ones(3),)), tmp_path / "m.pt2")
    loaded, x = torch.export.load(tmp_path / "m.pt2"), torch.tensor([-1.0, 0, 3])
    private.restore_bounds(loaded)
    for session in (st.load(loaded, (x,)), st.load(tmp_path / "m.pt2")):
        assert session.run(feed_dict={"x": x})[0].tolist() == [2]
