import pytest

CELLS = [
    "import torch, stepper as st\ndef loss(x):\n    return (x - 1).log().sum()",
    "print(st.check(loss, torch.zeros(2)))",
    "call = st.record(loss, torch.full((2,), 2.0))\n"
    "with st.NodeStepper(call) as stepper:\n    print(stepper.cont('sub'))",
]


def test_a_function_from_a_cell_is_checked_and_recorded():
    manager = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    kernel, client = manager.start_new_kernel()
    printed = []

    def note(message):
        printed.append(message["content"].get("text", ""))

    try:
        replies = [client.execute_interactive(c, output_hook=note, timeout=120) for c in CELLS]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert [reply["content"]["status"] for reply in replies] == ["ok"] * 3
    text = "".join(printed)
    assert 'NaN starts at node "log"' in text
    assert ":3: return (x - 1).log().sum()" in text
    assert text.endswith("[1. 1.]\n")
