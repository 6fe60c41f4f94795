"""`stepper check` on whole programs: each has a fault at one step, or none."""

import json

import pytest

from tests.support import python, stepper

MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.drop, self.out = nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1)

    def forward(self, x, offset):
        h = self.drop(self.fc(x).relu())
        return self.out((h * h + offset).sqrt())  # here

def offset(step):
    return torch.tensor(0.0 if step == BAD_STEP else 1.0)

model = Net()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
"""
REPORT = "print([p.tolist() for p in model.parameters()], torch.rand(1).item())\n"

LOOPS = {
    "plain": """
        for step in range(1, 5):
            model(torch.randn(6, 4), offset(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    "accumulation": """
        for step in range(1, 5):
            optimizer.zero_grad(set_to_none=False)
            for part in range(3):
                model(torch.randn(2, 4), offset(step if part == 1 else -1)).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        """,
    "scaler": """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        for step in range(1, 12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(6, 4), offset(step)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            print(norm.item())
        assert 1 < scaler.get_scale() < 2.0**20
        """,
    "checkpoint": """
        from torch.utils.checkpoint import checkpoint
        for step in range(1, 5):
            x = torch.randn(6, 4, requires_grad=True)
            checkpoint(model, x, offset(step), use_reentrant=step % 2 == 1).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    "fused": """
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for step in range(1, 5):
            model(torch.randn(6, 4), offset(step)).mean().backward()
            optimizer.step()
        """,
    "closure": """
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)
        for step in range(1, 5):
            def closure():
                optimizer.zero_grad()
                loss = model(torch.ones(6, 4), offset(step)).square().mean()
                loss.backward()
                return loss
            optimizer.step(closure)
        """,
    "workers": """
        data = torch.utils.data.TensorDataset(torch.randn(24, 4))
        loader = torch.utils.data.DataLoader(data, 6, shuffle=True, num_workers=2)
        for step, (x,) in enumerate(loader, 1):
            model(x, offset(step)).mean().backward()
            optimizer.step()
        """,
    "compiled": """
        fast = torch.compile(model, backend="eager", fullgraph=True)
        for step in range(1, 5):
            fast(torch.randn(6, 4), offset(step)).mean().backward()
            optimizer.step()
        """,
    "thread": """
        import threading
        def train():
            for step in range(1, 5):
                model(torch.randn(6, 4), offset(step)).mean().backward()
                optimizer.step()
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        """,
    "trainer": """
        import transformers
        class WithLoss(nn.Module):
            def __init__(self):
                super().__init__()
                self.net, self.calls = model, 0
            def forward(self, x):
                self.calls += 1
                return {"loss": self.net(x, offset(self.calls)).mean()}
        settings = transformers.TrainingArguments(
            "out", max_steps=4, report_to=[], save_strategy="no", disable_tqdm=True, use_cpu=True
        )
        data = [{"x": x} for x in torch.randn(32, 4)]
        trainer = transformers.Trainer(WithLoss(), settings, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        """,
    "lightning": """
        import lightning
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model
            def training_step(self, x, index):
                loss = self.net(x, offset(index + 1)).mean()
                self.log("loss", loss)
                return loss
            def configure_optimizers(self):
                return optimizer
        lightning.Trainer(
            max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False,
            enable_progress_bar=False, enable_model_summary=False,
        ).fit(Task(), torch.utils.data.DataLoader(torch.randn(24, 4), 6))
        """,
}
NEEDS = {"trainer": "accelerate", "lightning": "lightning"}


def finding(program, *options):
    done = stepper("check", program.path, "--json", *options)
    assert done.status == 1, done
    return json.loads(done.out)


@pytest.mark.parametrize("loop", LOOPS)
def test_the_line_and_the_call_are_named(script, loop):
    pytest.importorskip(NEEDS.get(loop, "torch"))
    program = script(MODEL, LOOPS[loop], BAD_STEP=3)
    report = finding(program)
    assert report["source"].startswith(program.fault), report
    assert (report["run"], report.get("at_any_scale")) == (3, loop == "scaler" or None)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_program_is_clean_and_the_same_bit_for_bit(script, loop):
    pytest.importorskip(NEEDS.get(loop, "torch"))
    program = script(MODEL, LOOPS[loop], REPORT, BAD_STEP=0)
    done, calls = stepper("check", program.path), 11 if loop == "scaler" else 4
    assert done.out == program.plain_output() + f"Clean: no NaN or Inf matters in {calls} calls.\n"
    assert done.err.count("torch.compile runs eagerly") == (loop == "compiled")


def test_a_gradient_that_a_later_optimizer_takes_names_its_forward_line(script):
    program = script("""
        maker, judge = nn.Linear(2, 2), nn.Linear(2, 1)
        first, second = (torch.optim.SGD(net.parameters(), 0.1) for net in (judge, maker))
        for step in range(3):
            fake = (maker(torch.ones(1, 2)) * (step != 1)).square().sqrt()  # here
            judge(fake.detach()).sum().backward()
            first.step()
            judge(fake).sum().backward()
            second.step()
        """)
    report = finding(program)
    assert report["source"].startswith(program.fault)
    assert (report["run"], report["optimizer_step"]) == (4, 2)


def test_an_optimizers_own_fault_has_the_line_of_its_step(script):
    program = script("""
        net = nn.Linear(2, 1).half()
        optimizer = torch.optim.Adam(net.parameters())
        (net(torch.ones(1, 2).half()) * 1e-4).sum().backward()
        optimizer.step()  # here
        """)
    report = finding(program)
    assert report["source"].startswith(program.fault)
    assert (report["op"], report["cause"]) == ("aten.addcdiv_.default", "division by 0")


def test_validation_calls_are_counted_and_the_step_is_given_too(script):
    program = script(
        MODEL,
        """
        for step in range(1, 4):
            model(torch.randn(6, 4), torch.tensor(1.0)).mean().backward()
            optimizer.step()
            with torch.inference_mode():
                model(torch.randn(6, 4), torch.tensor(-9.0 * (step == 2)))
        """,
        BAD_STEP=0,
    )
    report = finding(program)
    assert (report["run"], report["after_optimizer_step"]) == (4, 2)
    assert finding(program, "--from", "4")["run"] == 4
    assert "from #5 on, of 6 calls" in stepper("check", program.path, "--from", "5").out
    assert stepper("check", program.path, "--from", "7").status == 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("nn.functional.cross_entropy(y, torch.full((3,), -100))", "every label is ignored"),
        ("y[:1].std(0).sum()", "the variance of one element"),
        ("y.sum() * float('nan')", "given as `other` is NaN"),
        ("(y * torch.tensor([1, torch.nan])).sum()", "1 of 2 elements when this line takes it"),
        ("(y * (torch.eye(2)[0] / torch.eye(2)[0])).nansum()", "0 / 0"),
        ("(y / False).sum()", "division by 0"),
        ("y[y > 99].mean()", "the mean of an empty tensor"),
        ("nn.functional.cross_entropy(y, torch.tensor([0, 1, 7]))", "index 7 at"),
        ("y[torch.tensor([0]), torch.tensor([5])]", "has the size 2 on axis 1"),
        ("nn.functional.cross_entropy(y, torch.tensor([0, 1]))", "match target batch_size (2)"),
        ("nn.functional.mse_loss(y, torch.ones(3))", "must match the size of tensor b (3)"),
        ("nn.BatchNorm1d(2)(y[:1])", "more than 1 value per channel"),
    ],
)
def test_causes(script, body, cause):
    program = script(f"""
        y = nn.Linear(2, 2)(torch.ones(3, 2))
        loss = {body}  # here
        loss.backward()
        """)
    report = finding(program)
    assert report["source"].startswith(program.fault)
    assert cause in report["cause"]


@pytest.mark.parametrize(
    "body",
    [
        # An overflow that leaves finite results.
        """
        with torch.no_grad():
            h = nn.Identity()(torch.full((4,), 300.0).half())
            square = h * h  # here
            print(h / square.mean().sqrt())
        """,
        # The script sees the NaN, and hides it.
        """
        w = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([w], 0.1)
        for sign in (1, -1, 1):
            loss = (w * sign).log().sum()  # here
            if not torch.isfinite(loss):
                continue
            loss.backward()
            optimizer.step()
        """,
        # It becomes an error that is no op's.
        """
        mean = nn.Linear(2, 2)(torch.ones(2)).sub(9).log()  # here
        torch.distributions.Normal(mean, 1.0, validate_args=True)
        """,
        # It is made while setting up.
        """
        data = torch.ones(8, 2)
        data = (data - data.mean(0)) / data.std(0)  # here
        net = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        net(data[:4]).sum().backward()
        optimizer.step()
        """,
        # There is no optimizer, and no module.
        """
        w = torch.ones(1, requires_grad=True)
        for step in range(4000):
            (w - 1e-3 * step).sqrt().sum().backward()  # here
            w.data.sub_(0 * w.grad)
            w.grad = None
        """,
        # A buffer is replaced.
        """
        class Average(nn.Module):
            def forward(self, x):
                self.seen = self.seen + x.log()  # here
                return x
        average = Average()
        average.register_buffer("seen", torch.zeros(1))
        average(torch.tensor([-1.0]))
        """,
        # The script's own backward.
        """
        class Sign(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return x.sign()
            @staticmethod
            def backward(context, gradient):
                return gradient / context.saved_tensors[0].abs()  # here
        Sign.apply(torch.zeros(2, requires_grad=True)).sum().backward()
        """,
    ],
)
def test_faults_that_are_easy_to_miss(script, body):
    program = script(body)
    assert finding(program)["source"].startswith(program.fault)


@pytest.mark.parametrize(
    "body",
    [
        "print(nn.Identity()(torch.ones(3).masked_fill(torch.arange(3) > 0, -torch.inf)))",
        "best = torch.tensor(torch.inf); print(best); print(torch.minimum(best, torch.ones(1)))",
        "x = torch.tensor([-1.0, 2]); print(torch.where(x > 0, x.log(), 0))",
        "x = torch.eye(3) / torch.eye(3); print(x.nanmean(), x.nansum(1), x.nanmedian(0))",
        "print(1 / (1 + torch.tensor([200.0]).half().exp()))",
        "try:\n    torch.ones(2) @ torch.ones(3)\nexcept RuntimeError:\n    print(torch.ones(1))",
        "x = torch.ones(2, requires_grad=True)\n"
        "torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).sum().backward(); print(x.grad)",
        "print(torch.func.vmap(torch.func.grad(lambda x: nn.Tanh()(x).sum()))(torch.ones(2, 3)))",
        "e = nn.Embedding(4, 2, sparse=True); o = torch.optim.SparseAdam(e.parameters())\n"
        "e(torch.tensor([1])).sum().backward(); o.step(); print(e.weight)",
        "print(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)).module()(torch.ones(2)))",
        "print(torch.jit.trace(nn.Linear(2, 2), torch.ones(2))(torch.ones(2)))",
        # Its op gives the observer's empty buffers their size.
        "from torch.ao.quantization import default_fused_per_channel_wt_fake_quant as fake\n"
        "print(fake()(torch.randn(3, 2)))",
    ],
)
def test_what_is_no_finding(script, body):
    program = script(body)
    done = stepper("check", program.path)
    assert (done.status, done.out.partition("Clean")[0]) == (0, program.plain_output()), done


def test_an_error_of_the_programs_own_is_not_put_down_to_torch(script):
    done = stepper("check", script("nn.Linear(2, 2)(torch.ones(2)).tolist()[5]").path)
    assert (done.status, "IndexError" in done.out) == (2, True)


def test_a_nan_that_no_replay_gives_is_still_a_finding(script):
    program = script("""
        x = torch.ones(2) * 2
        x.numpy()[0] = float("nan")
        print((x + 1).tolist())
        """)
    assert finding(program)["real_results"] == "nan"
    assert "cannot be replayed" in stepper(program.path, "-c", "cont").out


def test_generate_with_its_cache(script):
    pytest.importorskip("transformers")
    text = """
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = dict(hidden_size=64, intermediate_size=16, num_hidden_layers=1)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=30, **sizes)).eval()
        def cool(ids, scores):
            return scores / (ids.shape[1] - BAD_LENGTH)  # here
        ids = torch.tensor([[1, 5]])
        sampling = dict(do_sample=True, top_k=5, top_p=0.9, logits_processor=[cool])
        print(model.generate(ids, max_new_tokens=4, eos_token_id=None, **sampling))
        """
    program = script(text, BAD_LENGTH=4)
    assert finding(program)["source"].startswith(program.fault)
    program = script(text, BAD_LENGTH=0)
    done = stepper("check", program.path)
    assert (done.status, done.out.partition("Clean")[0]) == (0, program.plain_output())


def test_under_torchrun_the_rank_where_it_starts_reports_it(script):
    program = script("""
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(1, 6):
            y = model(torch.randn(4, 2) + rank)
            (y.square() + (1 if (step, rank) != (3, 1) else -99)).sqrt().mean().backward()  # here
            optimizer.step()
            optimizer.zero_grad()
        """)
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    done = python(
        *launch.split(),
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "-m",
        "stepper",
        "check",
        program.path,
        "--json",
    )
    reports = {report["rank"]: report for report in map(json.loads, done.stdout.splitlines())}
    assert (reports[1]["run"], reports[1]["source"].startswith(program.fault)) == (3, True), done
    assert [reports[rank].get("was_received") for rank in (0, 1)] == [True, None]


def test_a_healthy_step_is_not_replayed(script, monkeypatch):
    monkeypatch.setattr(
        "stepper.importers.torch.monitor.tapes.TapeKeeper._open", lambda *call: 1 / 0
    )
    assert stepper("check", script(MODEL, LOOPS["plain"], BAD_STEP=0).path).status == 0
