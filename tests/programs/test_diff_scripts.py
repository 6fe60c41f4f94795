"""`stepper diff` on whole programs."""

import importlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time

import psutil
import pytest

from tests.support import ROOT, stepper

pytestmark = pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")

TRAINING = """
import os, random, sys
import numpy as np
import torch
from torch import nn

flags = set(sys.argv[1:])
torch.manual_seed(0)
rows, labels = torch.randn(32, 4), torch.randn(32, 1)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 8)
        if "unseeded_head" in flags:
            torch.seed()
        self.head = nn.Linear(8, 1)  # head
        self.drop = nn.Dropout(0.5 if "dropout" in flags else 0.0)
        self.eps = 1e-5

    def forward(self, x):
        h = self.fc(x)
        h = h / 3 if "rounds" in flags else h * (1 / 3)
        h = nn.functional.layer_norm(h, [8], eps=self.eps)  # norm
        return self.head(self.drop(h.tanh()))  # drop

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        x = rows[index].numpy()
        if "augments" in flags:
            x = x + np.random.default_rng().normal(size=4).astype("f")
        return torch.from_numpy(x), labels[index]

model = Net()
torch.seed() if "unseeded_later" in flags else torch.manual_seed(1)
loader = torch.utils.data.DataLoader(
    Data(), 8, shuffle="shuffles" in flags, num_workers="workers" in flags
)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
step = 0
for epoch in range(1 if "short" in flags else 2):
    for x, y in loader:  # loader
        step += 1
        if step == 6:
            STEP_6
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if "validates" in flags:
        with torch.no_grad():
            print(model(rows).mean().item())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, tmp_path_factory, monkeypatch):
    """The current folder. No temporary file and no process may be left behind."""
    monkeypatch.chdir(tmp_path)
    # A data loader makes a socket in it, whose whole path may have only 107 bytes.
    temporary = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setenv("TMPDIR", str(temporary))
    before = {*psutil.Process().children()}
    yield tmp_path
    assert not [*temporary.glob("stepper*"), *temporary.glob("pymp*")]
    assert {*psutil.Process().children()} <= before


@pytest.fixture
def write(folder, forked):
    """Writes a script, by default one that trains for 8 steps."""

    def write(name="train.py", text=TRAINING, at_step_6="pass"):
        if "torch" in text:
            pytest.importorskip("torch")
            # Each fork would else import these for itself.
            for module in ("host", "tape.backend", "saved"):
                importlib.import_module(f"stepper.importers.torch.{module}")
            importlib.import_module("torch._dynamo")
        (folder / name).write_text(textwrap.dedent(text).replace("STEP_6", at_step_6))
        return name

    return write


def diff(*words):
    words = [part for word in words for part in word.split()]
    done = stepper("diff", "--json", *words)
    return json.loads(done.out) | {"status": done.status}


def has(report, **fields):
    assert {name: report.get(name) for name in fields} == fields, report


# One script, twice


def test_a_seeded_script_repeats_itself(write):
    done = stepper("diff", write(), "--", "dropout", "shuffles", "workers", "validates")
    assert done.status == 0
    assert done.out.endswith("The two runs agree on 10 calls, bit for bit.\n")


def test_an_unseeded_weight_is_named_with_the_line_that_made_it(write):
    report = diff(write(), "-- unseeded_head")
    has(report, status=1, run=1, weight="head.weight")
    assert report["source"].endswith("# head")
    assert "uniform_" in report["cause"] and "not seeded" in report["cause"]


def test_unseeded_dropout_is_named(write):
    report = diff(write(), "-- dropout unseeded_later")
    has(report, status=1, run=1, op="aten.bernoulli_.float", module="drop")
    assert report["source"].endswith("# drop")


def test_a_loaders_seed_that_nothing_uses_is_no_finding(write):
    has(diff(write(), "-- unseeded_later"), status=0)


@pytest.mark.parametrize("workers", ["", "workers"])
def test_an_unseeded_shuffle_is_other_data(write, workers):
    report = diff(write(), "-- shuffles unseeded_later", workers)
    has(report, status=1, run=1, summary='The data differed, first in "x".')
    assert "randperm" in report["cause"] and report["source"].endswith("# loader")


@pytest.mark.parametrize("workers", ["", "workers"])
def test_unseeded_augmentation_is_other_data(write, workers):
    report = diff(write(), "-- augments", workers)
    has(report, status=1, run=1, differing_inputs=["x"])
    assert "numpy" in report["cause"]


def test_a_number_from_pythons_random(write):
    report = diff(write(at_step_6="model.eps = random.random()"))
    has(report, status=1, run=6, agreeing_calls=5)
    assert "eps is 0." in report["cause"] and report["source"].endswith("# norm")


def test_an_op_that_is_off_by_one_bit_is_not_deterministic(write):
    text = """
        import os, torch
        @torch.library.custom_op("test::racy", mutates_args=())
        def racy(x: torch.Tensor) -> torch.Tensor:
            bits = x.clone().view(torch.int32)
            bits[os.getpid() % 1000] += 1
            return bits.view(torch.float32)
        print((racy(torch.ones(1000).exp()) * 2).tolist()[0])
        """
    report = diff(write(text=text))
    has(report, status=1, op="test.racy.default", cause="it gave other values for the same inputs")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x.relu() if is_second else x.tanh()", "takes another path"),
        ("x + torch.empty(2)", "reads memory that is not initialized"),
    ],
)
def test_other_reasons_not_to_repeat(write, code, words):
    text = f"""
        import os, torch
        # The two runs share what a command makes.
        is_second = os.system("mkdir seen 2>/dev/null") != 0
        if is_second:
            # This fills new memory with NaN.
            torch.use_deterministic_algorithms(True)
        x = torch.ones(2)
        print({code})
        """
    report = diff(write(text=text))
    assert report["status"] == 1 and words in report["summary"]


def test_calls_in_another_process_are_not_called_agreement(write):
    text = """
        import os, torch
        print(torch.ones(1))
        if not os.fork():
            torch.nn.ReLU()(torch.ones(2))
            os._exit(0)
        os.wait()
        """
    report = diff(write(text=text))
    assert report["status"] == 2 and "other processes" in report["summary"]


def test_inference_on_unseeded_weights(write):
    text = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        with torch.inference_mode():
            model(torch.ones(2))
        """
    has(diff(write(text=text)), status=1, run=1, weight="0.weight")


def test_runs_that_are_both_nan_prove_nothing(write):
    report = diff(write(at_step_6="x = x * float('nan')"))
    assert report["status"] == 2 and "NaN or an Inf in call #6" in report["summary"]
    assert report["agreeing_calls"] == 5


@pytest.mark.parametrize("text", ["print(1)", "import torch\nx = torch.rand(3)"])
def test_a_program_with_no_call_cannot_tell(write, text):
    has(diff(write(text=text)), status=2, kind="cannot_tell")


def test_a_program_too_long_to_keep_is_compared_to_its_start(write, monkeypatch):
    text = """
        import torch
        print(torch.rand(1).item())
        for _ in range(100):
            torch.ones(1).item()
        """
    name = write(text=text)
    monkeypatch.setattr("stepper.importers.torch.monitor.tapes._MAX_EVENTS", 50)
    assert diff(name)["status"] != 0


# Two programs


def test_a_change_that_bites_later_and_the_prompt_there(write):
    scripts = write(), write("other.py", at_step_6="model.eps = 0.1")
    report = diff(*scripts)
    has(report, status=1, run=6, agreeing_calls=5, node="layer_norm")
    assert "other.py" in report["source"] and "train.py" in report["reference"]["source"]
    done = stepper("diff", *scripts, "-i", typed="ni -a\n")
    assert done.status == 1 and "Node layer_norm" in done.out and re.search("eps: +0.1", done.out)


@pytest.mark.parametrize("sides", ["-- -- dropout", "-- dropout unseeded_later"])
def test_the_saved_calls_give_the_same_node(write, sides):
    report = diff(write(), "--save found", sides)
    has(diff("found"), status=1, node=report["node"], run=1)


def test_the_saved_calls_still_say_that_the_data_differed(write):
    report = diff(write(at_step_6="x = x + random.random()"), "--save f")
    assert report["differing_inputs"], report
    has(diff("f"), status=1, summary=report["summary"])


def test_one_script_with_two_sets_of_arguments(write):
    report = diff(write(), "-- short -- short dropout")
    has(report, status=1, run=1, module="drop")


def test_other_weights_data_and_draws_are_traced_to_their_lines(write):
    report = diff(write(), "-- -- unseeded_head")
    has(report, status=1, run=1, weight="head.weight")
    assert report["source"].endswith("# head")
    report = diff(write(), "-- shuffles -- shuffles unseeded_later")
    assert report["summary"].startswith("The data differed") and "randperm" in report["cause"]
    report = diff(write(), "-- dropout -- dropout unseeded_later")
    assert "unseeded" in report["cause"] and report["module"] == "drop"


def test_validation_on_one_side_is_passed_over(write):
    report = diff(write(), "-- -- validates")
    has(report, status=0, agreeing_calls=8, unpaired_calls={"the candidate": 2})


def test_validation_that_uses_up_random_numbers(write):
    report = diff(write(), "-- dropout -- dropout validates")
    has(report, status=1, run=6, reference_run=5, optimizer_step=5, module="drop")


@pytest.mark.parametrize("sides", ["-- short --", "-- -- short"])
def test_one_program_ends_earlier(write, sides):
    report = diff(write(), sides)
    has(report, status=1, run=5, agreeing_calls=4)
    assert "ends after 4 calls" in report["summary"]


@pytest.mark.parametrize(
    ("crash", "words"),
    [
        ("raise KeyError('lr')", "fails with KeyError: 'lr'"),
        ("sys.exit(3)", "exits with 3"),
        ("os.kill(os.getpid(), 9)", "is killed"),
    ],
)
def test_a_crash_is_the_candidates_fault_and_not_the_references(write, crash, words):
    scripts = write(), write("other.py", at_step_6=crash)
    report = diff(*scripts)
    has(report, status=1, kind="error", run=6)
    assert f"other.py {words}" in report["summary"]
    report = diff(*scripts[::-1])
    has(report, status=2, agreeing_calls=5)
    assert f"other.py {words}" in report["summary"]


def test_an_op_that_fails_in_the_candidate(write):
    scripts = write(), write("other.py", at_step_6="x = x[:, :3]")
    has(diff(*scripts), status=1, kind="error", run=6, module="fc")
    has(diff(*scripts[::-1]), status=2)


CHAOS = """
import sys, torch
torch.manual_seed(0)
flags = set(sys.argv[1:])

class Map(torch.nn.Module):
    def __init__(self):
        super().__init__()
        setattr(self, "a" if "renamed" in flags else "b", torch.nn.Parameter(torch.rand(16)))

    def forward(self):
        (w,) = self.parameters()
        # A step takes w to 3.9 w (1 - w), which makes any error grow.
        cube = w**3 * 1.3 if "rounds" in flags else w * w * 3.9 * w / 3
        return (cube - 1.45 * w * w).sum()

model = Map()
optimizer = torch.optim.SGD(model.parameters(), 1.0)
for step in range(1, 31):
    if step == 16 and "shrinks" in flags:
        for w in model.parameters():
            w.data = w.data * 3
    optimizer.zero_grad()
    (model() * (0.99 if step == 16 and "scales" in flags else 1)).backward()
    optimizer.step()
print(next(model.parameters()).tolist())
"""


def test_rounding_that_adds_up_is_no_fault(write):
    done = stepper("diff", write(text=CHAOS), "--", "--", "rounds", "renamed")
    theirs, ours, *report = done.out.splitlines()
    ends = [json.loads(line.partition("|")[2]) for line in (theirs, ours)]
    assert max(abs(a - b) for a, b in zip(*ends, strict=True)) > 0.01
    assert done.status == 0, done.out
    assert report[0] == "The programs agree on 30 calls." and "no fault" in report[1]
    assert "judged on the reference's own values" in report[2]


def test_drift_hides_no_fault(write):
    report = diff(write(text=CHAOS), "-- -- rounds scales")
    has(report, status=1, run=16, op="aten.mul.Tensor")
    assert report["drift"]["share"] > 1e-5
    has(diff(write(text=CHAOS), "-- -- rounds shrinks"), status=1, run=16, weight="b")


STATEFUL = """
import copy, io, sys, torch
from torch import nn
flags = set(sys.argv[1:])
torch.manual_seed(0)
cell, norm = nn.GRUCell(4, 4), nn.BatchNorm1d(4)
optimizer = torch.optim.Adam([*cell.parameters(), *norm.parameters()], 0.1, fused="rounds" in flags)
batches, h = torch.randn(4, 8, 4), torch.zeros(8, 4)
if "looks" in flags:
    with torch.no_grad():
        norm.eval()(h)
    norm.train()
for step, x in enumerate(batches, 1):
    if step == 2:
        torch.save(cell.state_dict(), best := io.BytesIO())
    if step == 4:
        cell.load_state_dict(torch.load(io.BytesIO(best.getvalue())))
        h = torch.zeros(8, 4) if "forgets" in flags else h
    h = cell(x, h.detach())
    optimizer.zero_grad()
    (norm(h) - x).square().mean().backward()
    optimizer.step()
"""


def test_buffers_a_hidden_state_and_a_checkpoint_carry_rounding(write):
    has(diff(write(text=STATEFUL), "-- -- rounds looks"), status=0, agreeing_calls=4)
    has(diff(write(text=STATEFUL), "-- -- rounds forgets"), status=1, run=4)


REFACTORS = """
import copy, sys, torch
from torch import nn
flags = set(sys.argv[1:])
torch.manual_seed(0)

def build():
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    return net, torch.optim.Adagrad(net.parameters(), 0.1)

rows, labels = torch.randn(3, 8, 8), torch.randint(4, (3, 8))
net, optimizer = build()
scaler = torch.amp.GradScaler("cpu", enabled="scales" in flags)
sizes = [6, 2] if "uneven" in flags else [4, 4] if "halves" in flags else [8]
history, smooth = torch.zeros(3), torch.zeros(())
for step in range(3):
    if step == 2 and "resumes" in flags:
        weights, state = copy.deepcopy([net.state_dict(), optimizer.state_dict()])
        net, optimizer = build()
        net.load_state_dict(weights)
        if "forgets" not in flags:
            optimizer.load_state_dict(state)
    optimizer.zero_grad()
    total = 0.0
    for x, y in zip(rows[step].split(sizes), labels[step].split(sizes)):
        with torch.autocast("cpu", enabled="bfloat16" in flags):
            logits = net(x)
        loss = nn.functional.cross_entropy(logits.float(), y)  # loss
        loss = loss / len(sizes) if "averages" in flags else loss * len(x) / 8
        scaler.scale(loss).backward()
        total += loss.item()
    scaler.step(optimizer)
    scaler.update()
    history[step] = total * (1.2 if "inflates" in flags else 1)  # log
    smooth = 0.9 * smooth + total
print(history.mean().exp(), smooth)
"""


@pytest.mark.parametrize(
    "sides",
    [
        "-- -- halves",
        "-- halves -- uneven",
        "-- -- scales bfloat16",
        "-- -- halves bfloat16",
        "-- -- resumes",
        "-- resumes -- bfloat16",
    ],
)
def test_the_same_training_in_another_form_agrees(write, sides):
    has(diff(write(text=REFACTORS), sides), status=0, agreeing_calls=3)


def test_micro_batches_of_unequal_sizes_that_weigh_the_same(write):
    report = diff(write(text=REFACTORS), "-- -- uneven averages")
    has(report, status=1, run=1, summary="The gradients differ.")
    assert "labels: 6, 2" in report["cause"] and report["source"].endswith("# loss")


def test_rounding_hides_no_wrong_logged_number(write):
    report = diff(write(text=REFACTORS), "-- -- bfloat16 inflates")
    assert report["status"] == 1 and report["source"].endswith("# log"), report


def test_a_resumed_optimizer_that_has_lost_its_state(write):
    report = diff(write(text=REFACTORS), "-- -- resumes forgets")
    has(report, status=1, run=3, summary="The candidate's optimizer has lost its state.")
    report = diff(write(text=REFACTORS), "-- resumes forgets -- bfloat16")
    has(report, status=1, run=3, summary="The reference's optimizer has lost its state.")


POLICY = """
import sys, torch
torch.manual_seed(0)

class Policy(torch.nn.Linear):
    def forward(self, x):
        mean = super().forward(x)
        spread = mean.sigmoid() if "sigmoid" in sys.argv else mean.exp()  # spread
        spread = spread / 3 * 3 if "rounds" in sys.argv else spread
        lazy = (row for row in x) if "lazy" in sys.argv else None
        return mean, torch.distributions.Normal(mean, spread, validate_args=False), lazy

Policy(4, 4)(torch.randn(8, 4))
"""


def test_the_objects_that_a_module_returns(write):
    has(diff(write(text=POLICY), "-- -- rounds"), status=0)
    has(diff(write(text=POLICY), "-- -- sigmoid"), status=1, node="sigmoid")
    report = diff(write(text=POLICY), "-- lazy")
    assert report["status"] == 2 and "result[2] (generator)" in report["summary"]


CACHE = """
import sys, torch
torch.manual_seed(0)

class Cache:
    def __init__(self, rows):
        self.rows = rows

class Decoder(torch.nn.Linear):
    def forward(self, x, cache):
        y = super().forward(x) + cache.rows[1:].sum(0)
        rows = y.tanh()
        for row in map(int, sys.argv[1:]):
            rows[row] *= 2  # spoils
        return y, Cache(rows)

model, cache = Decoder(4, 4), Cache(torch.zeros(3, 4))
with torch.no_grad():
    for x in torch.randn(3, 3, 4):
        _, cache = model(x, cache)
"""


def test_a_cache_that_differs_is_judged_by_the_calls_that_take_it(write):
    # No call reads row 0.
    has(diff(write(text=CACHE), "-- -- 0"), status=0, agreeing_calls=3)
    report = diff(write(text=CACHE), "-- -- 1")
    has(report, status=1, run=1, agreeing_calls=0)
    assert report["source"].endswith("# spoils")


# Sessions

ONNX = """
import sys
import numpy as np, onnx, onnxruntime
op = "Sub" if "subtracts" in sys.argv else "Add"
model = onnx.parser.parse_model(
'<ir_version: 8, opset_import: ["": 17]>'
'g (float[2] x) => (float[2] y) { r = Relu(x) y = OP(x, r) }'.replace("OP", op)
)
sess = onnxruntime.InferenceSession(model.SerializeToString())
for x in ([-1, -2], [-3, -4], [1, 2]):
    sess.run(None, {"x": np.float32(x)})
"""


def test_onnxruntime_sessions(write):
    pytest.importorskip("onnxruntime")
    has(diff(write(text=ONNX)), status=0, agreeing_calls=3)
    has(diff(write(text=ONNX), "-- -- subtracts"), status=1, run=3, op="Sub")


NATIVE = """
import sys
import numpy as np
import stepper as st
x, v = st.placeholder(st.float32, (2,), name="x"), st.Variable([0.0, 0.0], name="v")
step = st.assign_add(v, x)
with st.Session() as sess:
    sess.run(st.global_variables_initializer())
    for i in range(4):
        sess.run(step, {x: np.random.rand(2) if i == 2 and sys.argv[1:] else [1, 2]})
"""


def test_a_native_graph(write):
    has(diff(write(text=NATIVE)), status=0, agreeing_calls=4)
    has(diff(write(text=NATIVE), "-- unseeded"), status=1, run=3, differing_inputs=["x:0"])


def test_updates_that_differ_are_never_taken_for_rounding(write):
    text = NATIVE.replace("sess.run(step, ", "sess.run([x * 1, step.node], ")
    done = diff(write(text=text), write("other.py", text=text.replace("(v, x)", "(v, 2 * x)")))
    has(done, status=2, run=1)
    assert "v:0 is not updated to the same bits" in done["summary"]


# The processes

TALKATIVE = """
import sys, stepper as st
with st.Session() as sess, open("log.txt", "a", buffering=1) as log:
    for i in range(2):
        print("step", i)
        print("0%\\r50%\\r100%", file=sys.stderr)
        print(sys.argv[0], file=log)
        sess.run(st.constant(1.0) + 1)
"""


def test_programs_take_turns_and_their_lines_are_labelled(write, folder):
    done = stepper("diff", write("a.py", TALKATIVE), write("b.py", TALKATIVE))
    lines = [f"{name} | step {step}" for step in (0, 1) for name in ("a.py", "b.py")]
    assert done.out.splitlines() == [*lines, "The programs agree on 2 calls, bit for bit."]
    assert done.err == "a.py | 100%\nb.py | 100%\n" * 2
    assert (folder / "log.txt").read_text().split() == ["a.py", "a.py", "b.py", "b.py"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_the_command_is_stopped(folder, number):
    text = """
        import subprocess, time, stepper.programs.pending_writes
        stepper.programs.pending_writes.PATIENCE = 1
        subprocess.Popen(["sleep", "600"])
        print("ready")
        time.sleep(600)
        """
    (folder / "slow.py").write_text(textwrap.dedent(text))
    command = [sys.executable, "-m", "stepper", "diff", "slow.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as running:
        assert running.stdout.readline() == "the first run | ready\n"
        family = running.children(recursive=True)
        running.send_signal(number)
        assert running.wait(60) == (130 if number == signal.SIGINT else -number)
    assert len(family) == 3
    deadline = time.monotonic() + 30 * (number == signal.SIGKILL)
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(_is_alive, family))


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.py missing.py", "Cannot read missing.py"),
        ("a.py model.onnx", "can only be compared with a script"),
        ("a.py --feed x=1", "--feed does not apply to a script"),
        ("a.py --rtol 0.1", "bit for bit"),
        ("a.py --lr 0.1", "arguments go after --"),
        ("model.onnx -- 1", "what follows -- does not apply"),
    ],
)
def test_what_is_refused(write, words, message):
    write("a.py", "")
    done = stepper("diff", *words.split())
    assert done.status == 2 and message in done.err
