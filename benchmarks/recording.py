"""What watching costs a healthy PyTorch training program."""

import time
from contextlib import nullcontext

import torch
from torch import nn

from benchmarks.measuring import Row, in_own_process, medians, megabytes, ratio, resident, seconds
from benchmarks.scripts import checked, prompted


def gpt():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=1024,
        n_positions=128,
        n_embd=384,
        n_layer=4,
        n_head=6,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model, ids = transformers.GPT2LMHeadModel(config), torch.randint(1024, (8, 128))
    return model, lambda: model(ids, labels=ids).loss


def resnet():
    import transformers

    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2], "layer_type": "basic"}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(2, (8,))
    return model, lambda: model(images, labels=labels).loss


def mlp():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    x, labels = torch.randn(32, 32), torch.randint(10, (32,))
    return model, lambda: nn.functional.cross_entropy(model(x), labels)


def training(make):
    """A function that takes some steps of AdamW, and returns the seconds that one took."""
    model, loss = make()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def train(steps):
        started = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        return (time.perf_counter() - started) / steps

    return train


def _times(make, steps, rounds):
    train = training(make)

    def warmed(context=nullcontext):
        with context():
            train(1)
            return train(steps)

    return medians(
        warmed,
        lambda: checked(warmed),
        lambda: warmed(lambda: torch.autograd.set_detect_anomaly(True)),
        lambda: checked(warmed, "--from", "1000000"),
        rounds=rounds,
    )


def _times_at_the_prompt():
    train = training(mlp)

    def warmed():
        # At first every step is measured for `trend`, until that has taken a tenth of a second.
        train(2000)
        return train(500)

    return medians(lambda: prompted(warmed), warmed, rounds=7)


def peak_of_gpt(is_checked):
    def work():
        return training(gpt)(3)

    checked(work) if is_checked else work()
    return resident()


def growth_of_mlp():
    def work():
        train = training(mlp)
        train(200)
        before = resident("VmRSS")
        train(1000)
        return resident("VmRSS") - before

    return checked(work)


def rows():
    for name, make, steps, rounds in (
        ("GPT, 4 layers of 384, batch 8×128", gpt, 2, 9),
        ("ResNet-18, batch 8 of 64×64", resnet, 3, 9),
        ("A tiny MLP", mlp, 200, 25),
    ):
        plain, watched, anomaly, skipped = _times(make, steps, rounds)
        if make is gpt:
            yield ratio(f"A step under `check`: {name}", watched, "a plain step", plain, 1.25)
        peer = f"`detect_anomaly` (plain: {seconds(plain)})"
        yield ratio(f"A step under `check`: {name}", watched, peer, anomaly, 1)
        yield ratio(f"A step that `--from` skips: {name}", skipped, "a plain step", plain, 1.03)
    skipped, plain = _times_at_the_prompt()
    yield ratio("A step that `run -t` skips: a tiny MLP", skipped, "a plain step", plain, 1.03)
    peaks = [in_own_process(peak_of_gpt, is_checked) for is_checked in (True, False)]
    yield ratio(
        "Peak memory of that GPT under `check`", peaks[0], "plain", peaks[1], 1.5, megabytes
    )
    growth = in_own_process(growth_of_mlp)
    yield Row(
        "Growth over 1,000 checked steps of the MLP",
        megabytes(growth),
        "",
        "",
        "< 2 MB",
        growth < 2e6,
    )
