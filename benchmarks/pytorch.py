"""PyTorch graphs, beside torch's own interpreter and eager calls."""

import torch
import transformers

import stepper as st
from benchmarks.measuring import medians, ratio, timed, timing


class Chain(torch.nn.Module):
    def forward(self, x):
        for _ in range(5_000):
            x = torch.tanh(x + 1)
        return x


def continuing(sess):
    def measure():
        with st.NodeStepper(sess) as stepper:
            return timed(stepper.cont)

    return measure


@torch.no_grad()
def rows():
    x = torch.ones(4)
    program = torch.export.export(Chain(), (x,))
    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    ours, theirs = medians(continuing(st.load(program)), timing(lambda: interpreter.run(x)))
    yield ratio(
        "`cont`, 10,000 tiny PyTorch ops, values kept", ours, "`fx.Interpreter`", theirs, 0.7
    )

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    ids, options = torch.arange(1000, 1064)[None], {"use_cache": False}
    ours, theirs = medians(
        continuing(st.load(model, ids, options)), timing(lambda: model(ids, **options)), rounds=31
    )
    yield ratio("`cont`, distilgpt2, 64 tokens", ours, "eager PyTorch", theirs, 1.15)
