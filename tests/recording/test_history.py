"""The road to a fault: what is measured of each step, and what a report and `trend` make of it."""

import json
import math
import pickle
import runpy

import pytest

from stepper.analysis.report import Report
from tests.support import stepper

# The script notes the truth itself, with stepper's own measuring none the wiser.
MODEL = """
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
truth = []

def norm(tensors):
    return sum(value**2 for tensor in tensors for value in tensor.flatten().tolist()) ** 0.5

def note(loss, layer, scale=1):
    own = [*layer.parameters()]
    truth.append([float(loss.detach()), norm(w.grad for w in own) / scale, norm(own)])

def loss_at(step):
    return model(torch.randn(6, 4).to(model[0].weight.dtype)).square().mean() / (step < BAD_STEP)
"""
LOOPS = {
    "clipped": """
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        for step in range(1, 7):
            optimizer.zero_grad()
            (loss := loss_at(step)).backward()
            note(loss, model[2])
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            optimizer.step()
        """,
    "accumulated": """
        optimizer = torch.optim.RMSprop(model.parameters())
        for step in range(1, 7):
            optimizer.zero_grad(set_to_none=False)
            losses = [loss_at(step) / 2, loss_at(step) / 2]
            for loss in losses:
                loss.backward()
            note(sum(losses), model[2])
            optimizer.step()
        """,
    "scaled": """
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for step in range(1, 7):
            optimizer.zero_grad()
            scaler.scale(loss := loss_at(step)).backward()
            note(loss, model[2], scaler.get_scale())
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(model.parameters(), 1e-3)
            scaler.step(optimizer)
            scaler.update()
        """,
    "closure in bfloat16": """
        optimizer = torch.optim.SGD(model.bfloat16().parameters(), 0.1)
        for step in range(1, 7):
            def closure():
                optimizer.zero_grad()
                (loss := loss_at(step)).backward()
                note(loss, model[2])
            optimizer.step(closure)
        """,
    "line search": """
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)
        for step in range(1, 7):
            def closure():
                optimizer.zero_grad()
                (loss := loss_at(step)).backward()
                if len(truth) < step:
                    note(loss, model[2])
                return loss
            optimizer.step(closure)
        """,
    "no optimizer": """
        for step in range(1, 7):
            model.zero_grad()
            (loss := loss_at(step)).backward()
            note(loss, model[2])
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
        """,
}
RISING = """
model = nn.ModuleDict({f"layer_{n}": nn.Linear(1, 1, bias=False) for n in range(LAYERS)})
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(1, 300):
    # From step 41 on, each step makes the error of one layer 7 times as large.
    sizes = [20.0 if step > 40 and n == 1 else 1.0 for n in range(LAYERS)]
    loss = sum((layer(torch.tensor([x])) - 1).square() for layer, x in zip(model.values(), sizes))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def finding(program, *options):
    done = stepper("check", program.path, "--json", *options)
    assert done.status == 1, done
    return json.loads(done.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.mark.parametrize("loop", LOOPS)
def test_the_history_has_what_the_script_itself_measures(script, loop):
    program = script(MODEL, LOOPS[loop], BAD_STEP=6)
    report, truth = finding(program), runpy.run_path(str(program.path))["truth"]
    history = report["history"]
    assert history["spans"][:5] == [[call, call] for call in range(1, 6)]
    series = history["loss"][""], history["gradients"]["2"], history["weights"]["2"]
    for call, theirs in enumerate(truth[:5]):
        ours = [each[call] for each in series]
        assert ours == pytest.approx(theirs, rel=1e-3)


def test_skipped_steps_are_marked_and_their_overflow_is_no_growth(script):
    loop = """
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler, skipped = torch.amp.GradScaler("cpu", 2.0**20), []
        for step in range(1, 21):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss, scale = loss_at(step), scaler.get_scale()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            skipped.append(int(scaler.get_scale() < scale))
        """
    program = script(MODEL, loop, BAD_STEP=20)
    report, skipped = finding(program), runpy.run_path(str(program.path))["skipped"]
    assert report["history"]["skipped"] == skipped and 2 < sum(skipped) < 10
    assert "the loss, gradients and weights had been steady since #1." in report["notes"][-1]


def test_models_that_are_trained_in_turn_have_a_loss_each(script):
    program = script("""
        maker, judge, gain = nn.Linear(2, 2), nn.Linear(2, 1), nn.Parameter(torch.ones(1))
        first, second = torch.optim.SGD(judge.parameters()), torch.optim.SGD([maker.weight, gain])
        for step in range(4):
            for optimizer, loss in ((first, 5.0), (second, 7.0)):
                (judge(maker(torch.ones(2) / (step < 3)) * gain).sum() * 0 + loss).backward()
                optimizer.step()
        """)
    history = finding(program)["history"]
    assert history["loss"]["judge"][:4] == [5, None, 5, None]
    assert history["loss"]["maker"][:4] == [None, 7, None, 7]
    assert history["weights"]["gain"][:2] == [None, 1]


def test_a_report_says_what_grew_first_and_survives_pickle(script):
    report = Report.from_dict(finding(script(RISING, LAYERS=3)))
    assert report.notes[-2].startswith('The gradient norm of "layer_1" grew first: from ')
    assert 'the weight norm of "layer_1" (by #4' in report.notes[-1]
    again = pickle.loads(pickle.dumps(report))
    assert (again.history, str(again)) == (report.history, str(report))


def test_trend_at_a_finding_fits_the_screen(script, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    typed = "set echo on\ntrend\ntrend -a\ntrend r_1$\ntrend none\ntrend -w road.png\n"
    done = stepper("check", script(RISING, LAYERS=14).path, "-i", typed=typed)
    fitted, whole, picked = (
        part.splitlines()[1:] for part in done.out.split("stepper> trend")[1:4]
    )
    assert len(fitted) <= 22 and max(map(len, fitted)) < 80
    assert fitted[2].startswith("layer_1 gradients *") and "more rows" in "".join(fitted)
    assert sum(line.startswith("layer_") for line in whole) == 28
    assert sum(line.startswith("layer_") for line in picked) == 2
    assert "No module that is trained matches none" in done.out + done.err
    assert (tmp_path / "road.png").read_bytes().startswith(b"\x89PNG")


def test_a_saved_call_has_its_trend_and_a_damaged_one_says_so(script, tmp_path):
    live = stepper("check", script(RISING, LAYERS=2).path, "--save", "saved", "-c", "trend").out
    again = stepper("saved", "-c", "trend").out
    assert "layer_1 gradients *" in again
    assert again[again.index("\nloss *") :] in live

    file = tmp_path / "saved" / "report.json"
    report = json.loads(file.read_text())
    report["history"]["skipped"].pop()
    file.write_text(json.dumps(report))
    assert "is damaged" in stepper("saved", "-c", "trend").err


def test_the_prompt_measures_the_calls_that_it_skips_while_it_has_time(script, monkeypatch):
    gauges = "stepper.importers.torch.monitor.stats"
    program, commands = script(RISING, LAYERS=2), ("-c", "run -t 45", "-c", "trend")
    monkeypatch.setattr(f"{gauges}._MOST_SECONDS", math.inf)
    out = stepper(program.path, *commands).out
    assert '"layer_1" grew first' in out and "now and then" not in out
    monkeypatch.setattr(f"{gauges}._MOST_SECONDS", 0)
    out = stepper(program.path, *commands).out
    assert "measured only now and then" in out


def test_inference_has_no_history(script):
    program = script("print(nn.Linear(1, 1)(torch.zeros(1).log()))")
    assert "history" not in finding(program)
    done = stepper(program.path, "-c", "trend")
    assert "There is no history" in done.out + done.err


def test_a_device_is_waited_for_once_a_step(script, monkeypatch):
    """The CPU is made to take the way of any other device."""
    readings = pytest.importorskip("stepper.importers.torch.screen")
    program = script(MODEL, LOOPS["clipped"].replace("note(", "("), BAD_STEP=7)
    waits, fetch = [], readings.DeviceScalars._fetch_all
    monkeypatch.setattr(readings, "are_on_cpu", lambda tensors: False)
    monkeypatch.setattr(
        readings.DeviceScalars, "_fetch_all", lambda self: waits.append(fetch(self))
    )
    assert (stepper("check", program.path).status, len(waits)) == (0, 6)

    program = script(MODEL, LOOPS["scaled"], BAD_STEP=6)
    from_afar = finding(program)
    monkeypatch.undo()
    assert from_afar == finding(program)
