"""`diff` of two recordings: outputs, gradients and updates, each from its own starting values."""

import pickle
from types import SimpleNamespace

import pytest

import stepper as st
from stepper.sharing.save import save_call

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
X, Y = torch.randn(2, 3, 5, 16, generator=torch.Generator().manual_seed(0))


def attend(q, k, v, fused):
    q, k, v = (each.unflatten(-1, (2, 8)).transpose(1, 2) for each in (q, k, v))
    if fused:
        mixed = F.scaled_dot_product_attention(q, k, v)
    else:
        mixed = (q @ k.mT / 8**0.5).softmax(-1) @ v
    return mixed.transpose(1, 2).flatten(2)


class Net(nn.Module):
    def __init__(self, eps=1e-5, dropout=0.0, fused=False, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(4))
        self.norm = nn.LayerNorm(16, eps)
        self.mlp = nn.Sequential(
            nn.Linear(16, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 16)
        )
        self.fused, self.fault = fused, fault

    def forward(self, x):
        x = self.embed(x)
        if self.fault == "detach":
            x = x.detach()  # all of it
        h = self.norm(x)
        x = x + attend(self.q(h), self.k(h), self.v(h), self.fused)
        if self.fault == "residual":
            return x.detach() + self.mlp(x)  # one way
        if self.fault == "no_grad":
            with torch.no_grad():
                change = self.mlp(x)
            return x + change
        if self.fault == "checkpoint":
            return x + checkpoint(self.mlp, x, use_reentrant=False)
        return x + self.mlp(x)


class Refactored(nn.Module):
    """`Net` under other names, with one matrix for q, k and v, and its MLP written by hand."""

    def __init__(self, eps=1e-5):
        super().__init__()
        old = Net(eps)
        self.first, self.ln, self.qkv = old.embed, old.norm, nn.Linear(16, 48)
        self.qkv.weight.data = torch.cat([old.v.weight, old.k.weight, old.q.weight]).detach()
        self.qkv.bias.data = torch.cat([old.v.bias, old.k.bias, old.q.bias]).detach()
        self.up, self.up_bias = nn.Parameter(old.mlp[0].weight.T.clone()), old.mlp[0].bias
        self.down = old.mlp[3]

    def forward(self, tokens):
        x = self.first(tokens)
        v, k, q = self.qkv(self.ln(x)).chunk(3, -1)
        x = attend(q, k, v, True) + x
        return self.down(F.gelu(x @ self.up + self.up_bias)) + x


def stepping(net, optimizer=torch.optim.AdamW, clears=True, **settings):
    optimizer = optimizer(net.parameters(), **{"lr": 1e-3, **settings})

    def step(x=X, y=Y):
        prediction = net(x)
        prediction.detach().abs().mean()
        loss = F.mse_loss(prediction, y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=clears)
        return loss.detach()

    return step


def recorded(net, *args, earlier=0, seed=1, **settings):
    step = stepping(net, *args, **settings)
    torch.manual_seed(seed)
    for _ in range(earlier):
        step()
    return st.record(step, (X, Y))


@pytest.fixture(scope="module")
def plain():
    return recorded(Net())


@pytest.mark.parametrize(
    "candidate",
    [
        lambda: recorded(Net()),
        lambda: recorded(Net(fused=True)),
        lambda: recorded(Net(fused=True), clears=False),
        lambda: recorded(Net(), foreach=True),
        lambda: recorded(Net(), fused=True),
        lambda: recorded(Net(fault="checkpoint")),
        lambda: recorded(Refactored()),
    ],
    ids=["same", "sdpa", "zeroed", "foreach", "fused", "checkpoint", "refactor"],
)
def test_the_same_step_in_another_form_agrees(plain, candidate):
    candidate = candidate()
    for report in (st.diff(plain, candidate), st.diff(candidate, plain)):
        assert report.summary == "The models agree on 1 output, 14 gradients and 56 updates.", (
            report
        )


def test_a_fused_step_is_judged_on_the_references_gradients():
    assert st.diff(recorded(Net(), fused=True), recorded(Net(fused=True), fused=True)).ok


def test_a_later_step_agrees_with_its_optimizers_state():
    assert st.diff(recorded(Net(), earlier=2), recorded(Net(), earlier=2, foreach=True)).ok


def test_autocast_agrees_within_bfloat16(plain):
    report = st.diff(plain, st.record(torch.autocast("cpu")(stepping(Net()))))
    assert report.ok, report


@pytest.mark.parametrize(("kind", "module"), [(Net, "norm"), (Refactored, "ln")])
def test_a_changed_epsilon(plain, kind, module):
    report = st.diff(plain, recorded(kind(eps=1e-3)))
    assert (report.module, report.reference["module"]) == (module, "norm"), report
    assert report.cause == "its attribute eps is 0.001, not 1e-05"
    assert "self.norm(x)" in report.reference["source"]
    assert f"self.{module}(x)" in report.source
    assert report.source in str(report) and report.reference["source"] in str(report)


def test_eval_against_train():
    report = st.diff(recorded(Net(dropout=0.5).eval()), recorded(Net(dropout=0.5)))
    assert report.module == "mlp.2", report
    assert report.cause.startswith("the candidate is in training mode")
    norm = nn.BatchNorm1d(5)
    report = st.diff(st.record(norm.eval(), X), st.record(norm.train(), X))
    assert report.cause.startswith("the candidate is in training mode"), report


def test_dropout_agrees_only_with_the_same_seed():
    reference = recorded(Net(dropout=0.5))
    assert st.diff(reference, recorded(Net(dropout=0.5, fused=True, fault="checkpoint"))).ok
    report = st.diff(reference, recorded(Net(dropout=0.5), seed=2))
    assert (report.module, report.op) == ("mlp.2", "aten.bernoulli_.float"), report
    assert "random" in report.cause and "differed at the start" in report.cause


def test_a_buffer_that_is_updated_otherwise():
    runs = (st.record(nn.BatchNorm1d(5, momentum=momentum), X) for momentum in (0.1, 0.11))
    report = st.diff(*runs)
    assert report.cause == "its attribute momentum is 0.11, not 0.1", report
    assert report.output_gap["tensor"] == "running_mean"


@pytest.mark.parametrize(
    ("fault", "line", "effect"),
    [
        ("detach", "# all of it", "has no gradient for embed.weight, embed.bias"),
        ("residual", "# one way", "the gradient of embed.weight, embed.bias,"),
        ("no_grad", "change = ", "has no gradient for mlp.0.weight"),
    ],
)
def test_a_gradient_that_is_cut_off(plain, fault, line, effect):
    faulty = recorded(Net(fault=fault))
    report = st.diff(plain, faulty)
    assert line in report.source and effect in report.cause, report
    report = st.diff(faulty, plain)
    assert line in report.reference["source"], report


def test_a_frozen_weight(plain):
    net = Net()
    net.norm.weight.requires_grad_(False)
    report = st.diff(plain, recorded(net))
    assert report.module == "norm" and report.cause.startswith("norm.weight is frozen"), report


def test_a_wrong_backward_is_not_put_down_to_a_detach_for_logging(plain):
    net = Net()
    net.mlp[0].register_full_backward_hook(lambda module, wrt_input, _: (wrt_input[0] * 2,))
    report = st.diff(plain, recorded(net))
    assert "wrt_input[0] * 2" in report.source, report


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lr": 1.01e-3}, "the optimizer's lr is 0.00101, not 0.001"),
        ({"betas": (0.9, 0.99)}, "the optimizer's betas is [0.9, 0.99], not [0.9, 0.999]"),
        ({"weight_decay": 0.0101}, "the optimizer's weight_decay is 0.0101, not 0.01"),
        ({"weight_decay": 0, "foreach": True}, "the optimizer's weight_decay is 0, not 0.01"),
        ({"amsgrad": True}, "the optimizer's amsgrad is True, not False"),
        ({"optimizer": torch.optim.SGD, "weight_decay": 0.01}, "the optimizer is SGD, not AdamW"),
    ],
)
def test_another_optimizer_setting(plain, settings, cause):
    report = st.diff(plain, recorded(Net(), **settings))
    assert report.cause == cause, report
    assert "optimizer.step()" in report.source
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize(("rate", "agrees"), [(1e-3, True), (1.1e-3, False), (None, False)])
def test_a_step_that_is_written_by_hand_is_judged_at_its_own_size(rate, agrees):
    net = Net()

    def step():
        loss = F.mse_loss(net(X), Y)
        loss.backward()
        for parameter in net.parameters() if rate else ():
            parameter.data -= rate * parameter.grad
        return loss

    report = st.diff(recorded(Net(), torch.optim.SGD), st.record(step))
    assert report.status == int(not agrees), report
    if not agrees:
        assert "-= rate" in report.source if rate else "only the reference" in report.cause


def test_other_inputs_are_named_and_no_node_is_blamed(plain):
    report = st.diff(plain, st.record(stepping(Net()), (X, Y + 1)))
    assert (report.node, report.differing_inputs) == ("y", ["y"]), report
    assert report.cause.endswith("on the same inputs the models agree")
    report = st.diff(plain, st.record(stepping(Net(eps=1e-3)), (X, Y + 1)))
    assert (report.module, report.differing_inputs) == ("norm", ["y"]), report


@pytest.mark.parametrize(("kind", "name"), [(Net, "mlp.3.bias"), (Refactored, "down.bias")])
def test_other_starting_weights_are_named(plain, kind, name):
    net = kind()
    net.get_parameter(name).data[3] += 0.5
    report = st.diff(plain, recorded(net))
    assert report.summary == "The outputs differ, and so do the starting weights."
    assert (report.weight, report.differing_weights) == (name, [name])


def test_the_second_step_of_one_model_began_elsewhere():
    step = stepping(Net())
    report = st.diff(st.record(step), st.record(step))
    assert report.summary == "The outputs differ, and so do the starting weights."


def test_functions_are_compared_from_one_start_and_change_nothing():
    net = Net(dropout=0.5)
    before = net.q.weight.clone()
    assert st.diff(stepping(net), stepping(net, foreach=True), args=(X, Y)).ok
    assert "lr" in st.diff(stepping(net), stepping(net, lr=0.1), args=(X, Y)).differing_settings
    assert torch.equal(net.q.weight, before)


def test_outputs_pair_by_key_and_what_python_read_counts():
    assert st.diff(lambda x: {"a": x + 1, "b": x * 2}, lambda x: {"b": x + x, "a": 1 + x}, X).ok
    assert st.diff(lambda x: x.sin().sum().item(), lambda x: x.cos().sum().item(), X).node == "cos"
    assert st.diff(lambda x: x.sum().item(), lambda x: [x.sum()][1:], X).status == 2


def test_state_that_only_one_side_has_is_not_called_agreement():
    net = Net()

    def step():
        loss = F.mse_loss(net(X), Y)
        loss.backward()
        for parameter in net.parameters():
            parameter.data -= 1e-3 * parameter.grad
        return loss

    report = st.diff(recorded(Net(), torch.optim.SGD, momentum=0.9), st.record(step))
    assert report.status == 2 and "momentum_buffer" in report.summary, report


def test_a_candidate_that_fails(plain):
    report = st.diff(plain, st.record(stepping(Net()), (X[..., :8], Y)))
    assert (report.kind, report.module) == ("error", "embed"), report


def test_saved_calls_give_the_same_verdict(plain, tmp_path):
    runs = {"plain": plain, "cut": recorded(Net(fault="detach")), "fast": recorded(Net(), lr=0.1)}
    for name, sess in runs.items():
        save_call(sess.start(), tmp_path / name)
    for name in ("cut", "fast"):
        saved = st.diff(st.load(tmp_path / "plain"), st.load(tmp_path / name))
        assert str(saved) == str(st.diff(plain, runs[name]))


@pytest.mark.parametrize(("error", "agrees"), [(2e-7, True), (0.1, False)])
def test_a_relu_that_rounding_switches(error, agrees):
    def run(shift):
        x = torch.tensor([1.0, -1.0, 1e-7, 2.0], requires_grad=True)
        return st.record(lambda x: (x - shift).relu().sum().backward(), x), x.grad.tolist()

    (reference, expected), (candidate, actual) = run(0.0), run(error)
    assert expected != actual
    report = st.diff(reference, candidate)
    assert report.ok == agrees, report


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda y: y.numpy().mean(0), lambda y: y.numpy().sum(0)),
        (lambda y: {"loss": y.sum().item() / 3}, lambda y: {"loss": y.sum().item() / 2}),
        (lambda y: sorted(y[0, 0].tolist()), lambda y: y[0, 0].tolist()),
        (lambda y: (y, "cat"), lambda y: (y, "dog")),
        (lambda y: (y, ["a", "b"]), lambda y: (y, ["a"])),
        (lambda y: (y, SimpleNamespace(z=y)), lambda y: (y, SimpleNamespace(z=-y))),
        (lambda y: (0.5, y), lambda y: (0.5, -y)),
    ],
    ids=["array", "number", "list", "text", "words", "namespace", "tensor after a number"],
)
def test_all_that_a_function_returns_is_compared(right, wrong):
    reference = st.record(lambda: right(X.exp()))
    assert st.diff(reference, st.record(lambda: right(1 / (-X).exp()))).ok
    assert st.diff(reference, st.record(lambda: wrong(X.exp()))).kind == "mismatch"


@pytest.mark.parametrize("reads", [False, True])
def test_a_small_number_is_not_lost_beside_a_narrow_tensor(reads):
    def returning(rate):
        y = X.bfloat16().exp
        return st.record(lambda: (y(), y().sum().item() if reads else 0, {"lr": rate}))

    assert st.diff(returning(1e-4), returning(1e-4)).ok
    assert st.diff(returning(1e-4), returning(3e-3)).output_gap["tensor"] == "result[2]['lr']"


def test_objects_of_two_classes_are_named():
    normal, laplace = torch.distributions.Normal, torch.distributions.Laplace
    report = st.diff(lambda x: normal(x, 1.0), lambda x: laplace(x, 1.0), args=(X,))
    assert "is Laplace, not Normal" in str(report)


def test_an_error_within_bfloat16s_tolerance_is_not_put_down_to_the_cast():
    torch.manual_seed(0)
    logits, bump = torch.randn(16, 64) - 75, torch.zeros(64, dtype=torch.bfloat16)
    bump[::2] = 2
    report = st.diff(lambda x: x * 1, lambda x: (x.bfloat16() * 1 + bump).float(), args=(logits,))
    assert (report.status, report.node) == (1, "add"), report


def test_a_batch_norm_that_is_folded_into_the_weights_agrees():
    net = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU())
    net(X[0] * 3)
    net.eval()
    folded = nn.Sequential(nn.utils.fuse_linear_bn_eval(net[0], net[1]), nn.Identity(), nn.ReLU())
    assert torch.allclose(net(X[1]), folded(X[1]), atol=1e-5)
    report = st.diff(st.record(net, (X[1],)), st.record(folded, (X[1],)))
    assert report.ok and "0.weight" in report.differing_weights, report


def test_a_saved_call_keeps_what_its_function_returned(tmp_path):
    cat, dog = (st.record(lambda word=word: (X.exp(), word)) for word in ("cat", "dog"))
    save_call(cat.start(), tmp_path / "cat")
    saved = st.load(tmp_path / "cat")
    assert st.diff(saved, cat).ok and st.diff(saved, dog).output_gap["tensor"] == "result[1]"


def test_a_result_that_only_one_function_returns_is_listed():
    report = st.diff(lambda x: {"y": x + 1}, lambda x: {"y": 1 + x, "seconds": 0.1}, X)
    assert report.ok and report.uncompared == ["result['seconds']"], report


def test_a_gradient_that_was_not_cleared():
    def record(clears):
        net = Net()
        net(X).sum().backward()
        if clears:
            net.zero_grad()
        return st.record(lambda: net(X).sum().backward())

    assert "no zero_grad() has cleared" in st.diff(record(True), record(False)).cause


def small_step(sizes=(3,), divisor=1, clips=""):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 16))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def step():
        for x, y in zip(X.split(sizes), Y.split(sizes), strict=True):
            (F.mse_loss(net(x), y) / divisor).backward()
        if clips == "before":
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
        optimizer.step()
        if clips == "after":
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)

    return st.record(step)


def test_clipping_after_the_step_is_no_clipping():
    assert st.diff(small_step(), small_step(clips="after")).output_gap is None
    report = st.diff(small_step(clips="after"), small_step(clips="before"))
    assert report.output_gap["tensor"].endswith(".grad") and "clip_grad_norm_" in report.source


def test_micro_batches_whose_losses_are_weighted_wrongly():
    whole = small_step()
    assert st.diff(whole, small_step((1, 1, 1), 3)).ok
    report = st.diff(whole, small_step((1, 1, 1)))
    assert report.summary == "Every gradient is 3 times the reference's.", report
    report = st.diff(whole, small_step((2, 1), 2))
    assert (report.summary, report.node) == ("The gradients differ.", None), report


def classifier_step(parts=1, by_labels=True, dropout=0.0, scaler=False, weight=1.0):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Dropout(dropout), nn.Linear(16, 8), nn.Dropout(dropout))
    optimizer, scaler = (
        torch.optim.Adam(net.parameters()),
        torch.amp.GradScaler("cpu", 8.0, enabled=scaler),
    )
    labels = torch.tensor([1, -100, -100, -100, 2, 3, 4, -100])

    def step():
        for x, y in zip(X.flatten(0, 1)[:8].chunk(parts), labels.chunk(parts), strict=True):
            share = (y >= 0).sum() / 4 if by_labels else 1 / parts
            loss = F.cross_entropy(net(x * weight), y) * share
            scaler.scale(loss).backward()
        scaler.step(optimizer)

    return st.record(step)


def test_a_mean_of_means_is_named_only_if_it_is_the_whole_cause():
    whole = classifier_step()
    report = st.diff(whole, classifier_step(2))
    assert report.ok and len(report.uncompared) >= 2, report
    report = st.diff(whole, classifier_step(2, by_labels=False))
    assert "unequal numbers of labels: 1, 3" in report.cause and "cross_entropy" in report.source
    report = st.diff(whole, classifier_step(2, by_labels=False, weight=2.0))
    assert report.status == 1 and "labels" not in report.cause, report


def test_micro_batches_with_other_dropout_masks_prove_nothing():
    assert st.diff(classifier_step(dropout=0.5), classifier_step(2, dropout=0.5)).status == 2


def test_a_loss_scaler_changes_nothing_and_hides_nothing():
    assert st.diff(classifier_step(), classifier_step(scaler=True)).ok
    report = st.diff(classifier_step(), classifier_step(scaler=True, weight=2.0))
    assert "x * weight" in report.source, report


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("kind", ["SparseAdam", "Adagrad", "SGD"])
def test_sparse_gradients(kind):
    def record(passes=1, lr=0.1, square=torch.square):
        torch.manual_seed(0)
        table = nn.Embedding(20, 4, sparse=True)
        optimizer = getattr(torch.optim, kind)(table.parameters(), lr)
        weights = torch.ones(4, 1)

        def step(ids):
            optimizer.zero_grad()
            for _ in range(passes):
                (square(table(ids)) * weights / passes).sum().backward()
            optimizer.step()

        step(ids := torch.tensor([1, 2, 2, 5]))
        # SparseAdam's momentum moves a row whose gradient is there but 0.
        weights[3] = 0
        return st.record(step, ids)

    reference = record()
    for candidate in (record(), record(passes=2), record(square=lambda x: x * x * 3 / 3)):
        for report in (st.diff(reference, candidate), st.diff(candidate, reference)):
            assert report.ok, report
    assert st.diff(reference, record(lr=0.2)).status == 1


def written_in_parts(first, second, fills):
    def step(x):
        h = x.exp()
        h[0, :, first].fill_(0) if fills else h[0, :, first].mul_(0.5)  # first
        h[1, :, second].fill_(0) if fills else h[1, :, second].mul_(0.5)  # second
        return h.tanh().sum(1)

    return st.record(step, X)


@pytest.mark.parametrize("fills", [False, True])
@pytest.mark.parametrize("wrong", [slice(4), slice(2), slice(1, 4)], ids=str)
def test_a_write_to_another_slice_is_named_at_its_line(wrong, fills):
    right = slice(3)
    reference = written_in_parts(right, right, fills)
    for parts, line in (((wrong, right), "# first"), ((right, wrong), "# second")):
        report = st.diff(reference, written_in_parts(*parts, fills))
        assert report.source.endswith(line) and "padding" not in (report.cause or ""), report


def test_what_python_reads_pairs_by_its_line():
    def record(is_talkative, power=2):
        def evaluate():
            y = X.exp()
            if is_talkative:
                y.max().item()
            y.pow(power).mean().item()
            return y

        return st.record(evaluate)

    assert st.diff(record(False), record(True)).ok
    assert st.diff(record(False), record(True, power=3)).node == "pow"


@pytest.mark.parametrize(("factor", "agrees"), [(1, True), (1.2, False)])
def test_a_tensor_of_logged_losses_has_their_rounding(factor, agrees):
    net = Net()

    def evaluate(is_narrow, factor):
        with torch.autocast("cpu", enabled=is_narrow):
            losses = [net(x[None]).float().square().mean().item() * factor for x in X]
        return torch.tensor(losses).mean()

    assert st.diff(lambda: evaluate(False, 1), lambda: evaluate(True, factor)).ok == agrees
