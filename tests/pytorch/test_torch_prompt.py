"""PyTorch at the prompt and on the command line."""

import pytest

import stepper as st
from tests.support import stepper

torch = pytest.importorskip("torch")
nn = torch.nn

SCRIPT = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return x.log()
for x in (1.0, 0.0):
    print("got", Net()(torch.tensor(x)).item())
"""


@pytest.mark.parametrize("commands", [["cont"], ["run", "run"], ["run -n"], ["run -t 2"]])
def test_debug_leaves_the_module_and_the_generator_as_they_were(commands):
    net, x = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()), torch.randn(3, 2)
    generator = torch.get_rng_state()
    assert "ERROR" not in st.debug(net, x, commands=commands)
    assert net[0].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), generator)


def test_breaking_and_listing_by_module(module_of):
    blocks = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh()))
    net = module_of(lambda self, x: self.h(x) + 1, h=blocks)
    assert "Continued to tanh:" in st.debug(net, torch.ones(2), commands=["break -m h.1", "cont"])
    assert "Continued to linear:" in st.debug(
        st.load(net, torch.ones(2)), commands=["break -m h", "cont"]
    )
    assert "Continued to linear:" in st.debug(net, torch.ones(2), commands=["cont linear"])
    listed = st.debug(net, torch.ones(2), commands=["lt -m h.0"])
    assert ("linear" in listed, "tanh" in listed) == (True, False)


def test_a_script_stops_at_its_module_and_goes_on_natively(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    out = stepper(script, "--module", "Net", typed="inject log 5\npt x\nquit").out
    assert out.endswith("\n1.0\ngot 0.0\ngot -inf\n")
    assert "class Other" in stepper(script, "--module", "Other").err
    done = stepper("check", script, "--module", "Net")
    assert (done.status, "#2" in done.out, "log of 0" in done.out) == (1, True, True)
