"""The prompt on a training step."""

import pytest

from tests.support import stepper

TRAINING = """
import collections
layers = collections.OrderedDict(emb=nn.Embedding(10, 2), fc=nn.Linear(2, 1, bias=False))
model = nn.Sequential(layers)
nn.init.ones_(model.emb.weight), nn.init.ones_(model.fc.weight)
optimizer = torch.optim.SGD(model.fc.parameters(), 0.25, momentum=0.5)
try:
    for step, batch in enumerate(torch.tensor([[1, 2], [3, 4], [5, LAST], [7, 8]]), 1):
        loss = model(batch).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print("step", step, model.fc.weight.tolist())
finally:
    print("left", model.fc.weight.tolist())
"""


def at_prompt(program, *commands, options=()):
    return stepper(*options, program.path, typed="\n".join(commands))


def test_gradients_and_optimizer_state_have_their_own_names(script):
    commands = [
        "run -t 2",
        "pt fc.weight.grad",
        "pt fc.weight.momentum_buffer",
        "pt fc.weight",
        "pt loss",
    ]
    done = at_prompt(script(TRAINING, LAST=6), *commands)
    assert done.status == 0
    for shown in (
        "Run #1: start",
        "Run #2: end",
        "[[2., 2.]]",
        "[[3., 3.]]",
        "[[-0.25, -0.25]]",
        "\n2.0\n",
    ):
        assert shown in done.out


def test_quit_undoes_the_call(script):
    assert at_prompt(script(TRAINING, LAST=6), "run -t 2", "quit").out.endswith(
        "left [[0.5, 0.5]]\n"
    )


@pytest.mark.parametrize(("run", "weight"), [("run --keep", [[0.0, 1.0]]), ("run", [[0.5, 0.5]])])
def test_only_run_keep_writes_an_injection_into_the_program(script, run, weight):
    done = at_prompt(script(TRAINING, LAST=6), "inject fc.weight.grad [[4, 0]]", run, "run")
    assert f"step 1 {weight}" in done.out


def test_breakpoints_filters_and_going_back(script):
    program = script(TRAINING.replace(".sum()", ".sum() * torch.tensor(2.5 - step).sqrt()"), LAST=6)
    done = at_prompt(
        program, "break -m fc", "cont", "back", "delete", "run -f has_inf_or_nan", "why loss"
    )
    assert "Breakpoint 1: -m fc" in done.out
    assert "Run #3: end" in done.out
    assert "square root of a negative number" in done.out


def test_an_index_out_of_range_is_repaired_and_the_program_goes_on(script):
    healthy = script(TRAINING, LAST=6).plain_output()
    program = script(TRAINING, LAST=12)
    done = at_prompt(program, "run -n", "run -n", "run", "inject input[1] 6", "run", "run -t 9")
    assert "index 12 at" in done.out
    assert [
        line for line in done.out.splitlines() if line.startswith(("step ", "left "))
    ] == healthy.splitlines()
    assert done.out.count("Run #3: end") == 1
    done = at_prompt(program, "inject input[1] 6", "run", options=["check", "-i"])
    assert (done.status, done.out.endswith("".join(healthy.splitlines(True)[2:]))) == (1, True), (
        done
    )


def test_with_no_repair_the_program_gets_its_error(script):
    done = at_prompt(script(TRAINING, LAST=12), "run -n", "run -n", "run", "run")
    assert (done.status, "IndexError: index out of range" in done.err) == (1, True)


def test_a_failed_ops_output_can_be_injected(script):
    program = script("print('got', (torch.ones(2, 3) @ torch.ones(2, 3)).tolist())")
    assert at_prompt(program, "run", "inject mm np.eye(2)", "run").out.endswith(
        "got [[1.0, 0.0], [0.0, 1.0]]\n"
    )


def test_an_injection_that_changes_what_python_read_says_so(script):
    program = script("""
        x = torch.ones(2)
        print(x.exp() if x.sum() > 0 else x.neg())
        """)
    assert "recorded path" not in at_prompt(program, "inject ones [2, 2]", "cont exp").out
    assert "Note: Python read gt at" in at_prompt(program, "inject ones [-2, -2]", "cont exp").out


def test_trace_and_tensorboard_cover_every_step(script, tmp_path):
    program = script(TRAINING, LAST=6)
    out = stepper(program.path, "--trace", "^fc.weight.grad$", "-m", "max-abs").out
    assert out.count("max-abs 2") == 4
    pytest.importorskip("tensorflow")
    assert stepper(program.path, "--tensorboard", tmp_path / "log").status == 0
    (traces,) = (tmp_path / "log").glob("*.graph_execution_traces")
    assert b"fc.weight.grad" in traces.read_bytes()


def test_run_stops_at_a_breakpoint_in_a_later_step(script):
    commands = ["break loss if value < 3", "run -t 4", "pt", "delete", "run -t 9"]
    done = at_prompt(script(TRAINING, LAST=6), *commands)
    # The weights go from 1 to 0.5, so the loss of 4 is halved.
    assert "Run #2: breakpoint" in done.out
    assert "\n2.0\n" in done.out
    assert "step 4 [[-2.0625, -2.0625]]" in done.out


def test_break_nan_passes_over_memory_that_is_not_filled_yet(script):
    program = script(
        "model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())\n"
        "torch.use_deterministic_algorithms(True)  # so empty memory holds NaN\n"
        "try: model(torch.ones(2)).sum().backward()\n"
        "finally: torch.use_deterministic_algorithms(False)\n"
    )
    out = at_prompt(program, "break nan", "run", "p np.isnan(empty_like).all()").out
    assert "Run #1: end" in out
    assert out.endswith("True\n")
