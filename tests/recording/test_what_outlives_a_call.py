"""Values that a program keeps from one call to the next, or takes from outside torch."""

import pytest

from tests.recording.test_training_scripts import finding
from tests.support import stepper

NET = """
net = nn.Linear(2, 2)
optimizer = torch.optim.Adam(net.parameters())
def train(x):
    optimizer.zero_grad()
    (loss := net(x).square().mean()).backward()
    optimizer.step()
    return loss.detach()
"""

KEPT = {
    "an accumulator": """
        total = 0
        with torch.no_grad():
            for step in range(4):
                y = net(torch.ones(2, 2))
                total += y[: 2 * (step != 1)].mean()  # here
        print(total)
        """,
    "a replay buffer": """
        buffer = []
        for step in range(5):
            rewards = torch.arange(2.0) * (step != 1)
            buffer.append(rewards / rewards.std())  # here
            train(buffer[max(step - 2, 0)])
        """,
    "a table from setting up": """
        weights = 1 / torch.tensor([2.0, 1.0, 0.0])  # here
        for step in range(3):
            train(torch.ones(2) * weights[step])
        """,
    "a batch in numpy's memory": """
        import numpy
        memory = numpy.ones(2, "float32")
        batch = torch.from_numpy(memory)
        unused = torch.zeros(1) / 0
        for value in (1, 2, -1):
            memory[:] = value
            train(batch.log())  # here
        """,
    "beside weights that have no memory": """
        with torch.device("meta"):
            sketch = nn.Linear(2, 2)
            shape = sketch(torch.ones(2)).tanh()
        train(torch.zeros(2) / 0)  # here
        """,
    "predictions that hide it": """
        predictions = []
        with torch.no_grad():
            for step in range(3):
                y = net(torch.ones(2)) * (step != 1)
                predictions.append((y / y.norm()).argmax())  # here
        print(torch.stack(predictions))
        """,
}


@pytest.mark.parametrize("kept", KEPT)
def test_a_fault_that_a_later_call_meets_has_the_line_that_made_it(script, kept):
    program = script(NET, KEPT[kept])
    assert finding(program)["source"].startswith(program.fault)


@pytest.mark.parametrize(
    "write", ["history[step] = loss", "history[torch.tensor([step])] = loss", "unused = loss / 0"]
)
def test_what_has_yet_to_be_filled_or_is_never_used_is_no_finding(script, write):
    text = """
        import numpy
        history = torch.from_numpy(numpy.full(9, numpy.nan, "float32"))
        for step in range(4):
            loss = train(torch.ones(2))
            WRITE
        print(net.weight)
        """
    program = script(NET, text, WRITE=write)
    done = stepper("check", program.path)
    assert (done.status, done.out.partition("Clean")[0]) == (0, program.plain_output()), done


def test_a_comparison_with_missing_labels_that_is_masked_after_the_step_is_no_finding(script):
    text = """
        labels = torch.tensor([1, torch.nan])
        for step in range(2):
            hits = (net(torch.ones(2)) > 0) == labels
            train(torch.ones(2))
            print(hits[~labels.isnan()])
        """
    assert stepper("check", script(NET, text).path).status == 0


def test_a_thread_that_only_loads_takes_no_calls_number(script):
    text = """
        import threading
        (loader := threading.Thread(target=lambda: torch.ones(2))).start()
        loader.join()
        train(torch.zeros(2) / 0)
        """
    assert finding(script(NET, text))["run"] == 1


def test_a_new_nan_beside_unfilled_memory_is_a_finding(script):
    text = """
        history = torch.tensor([0, 0, torch.nan])
        for step in range(2):
            history[torch.tensor([step])] = (train(torch.ones(2)) * 0 - step).sqrt()  # here
        """
    program = script(NET, text)
    assert finding(program)["source"].startswith(program.fault)


SOURCES = {
    "a worker": "next(iter(torch.utils.data.DataLoader(data, 3, num_workers=1)))",
    "a file": "torch.load('data.pt')",
    "a resized tensor": "data.new_empty(0).resize_as_(data).copy_(data)",
    "a deep copy": "__import__('copy').deepcopy(data)",
}


@pytest.mark.parametrize("source", SOURCES)
def test_memory_that_no_op_made_is_replayed_as_it_was(script, source):
    import torch

    torch.save(torch.tensor([[1, 1], [1, -1.0], [1, 1]]), "data.pt")
    text = """
        data = torch.tensor([[1, 1], [1, -1.0], [1, 1]])
        batch = SOURCE
        train(batch.log())  # here
        """
    program = script(NET, text, SOURCE=SOURCES[source])
    report = finding(program)
    assert (report["source"].startswith(program.fault), report["index"]) == (True, [1, 1])
