"""Pairs of training steps: rewrites that should change nothing, and planted faults."""

import multiprocessing
import sys
from collections import Counter
from functools import partial
from itertools import product

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.held_out.families import FAMILIES
from benchmarks.two_runs import Case, outcome, verdicts
from benchmarks.verdicts.families import build

#: The families that are trained, each with the layer that gets the faults.
LAYERS = {
    "UNet": "up",
    "Rotary": "qkv",
    "Experts": "router",
    "Tagger": "norm",
    "Depthwise": "narrow",
}
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=1e-2, weight_decay=0.1)


class Learner(nn.Module):
    """A model with its loss and optimizer, after a plain step that gives the optimizer a state."""

    def __init__(self, family, seed, optimizer=ADAMW, change=None, settings=(), **loop):
        super().__init__()
        self.net, (self.x,) = build(family, seed, FAMILIES)
        self.layer, self.loss = (
            partial(self.net.get_submodule, LAYERS[family]),
            nn.CrossEntropyLoss(),
        )
        scores = self.net(self.x)[0]
        self.labels = torch.randint(scores.shape[-1], scores.shape[:-1])
        self.optimizer = optimizer(self.requires_grad_().train().parameters())
        self.step()
        self.optimizer.param_groups[0].update(settings)
        if change:
            change(self)
        self.step = partial(self.step, **loop)

    def forward(self, x, labels, recompute):
        (scores,) = checkpoint(self.net, x, use_reentrant=False) if recompute else self.net(x)
        return self.loss(scores.flatten(0, -2).float(), labels.flatten())

    def step(self, parts=1, divisor=None, recompute=False, autocast=False, clear=True, norm=None):
        if clear:
            self.zero_grad()
        for x, labels in zip(self.x.chunk(parts), self.labels.chunk(parts), strict=True):
            with torch.autocast("cpu", enabled=autocast):
                loss = self(x, labels, recompute)
            (loss / (divisor or parts)).backward()
        if norm:
            nn.utils.clip_grad_norm_(self.parameters(), 0.05, norm)
        self.optimizer.step()

    def results(self):
        """The gradients and the updates of one step in PyTorch's own run, each as one vector."""
        before = torch.cat([each.flatten() for each in self.state_dict().values()])
        self.step()
        gradients = [0 * p if p.grad is None else p.grad for p in self.parameters()]
        after = torch.cat([each.flatten() for each in self.state_dict().values()])
        return torch.cat([each.detach().flatten() for each in gradients]), after - before


def ending_with(function):
    return lambda learner: learner.layer().register_forward_hook(lambda _, __, y: function(y))


def half_the_gradient(y):
    return y / 2 + y.detach() / 2


def frozen(learner):
    learner.layer().requires_grad_(False)


def smoothed(learner):
    learner.loss.label_smoothing = 0.05


def without_state(learner):
    learner.optimizer.state.clear()


def pairs(layer):
    """Names, the options of both sides, those of the candidate, and a pattern for the place.

    A rewrite has None for its place. An empty pattern is for a fault that lies in no one node.
    With the sides swapped an extra op is a missing one, so a cause that names it is right too.
    """
    layer, sgd, fused = rf"\b{layer}\b", {"optimizer": SGD}, partial(ADAMW, fused=True)
    clamped, doubled = ending_with(lambda y: y.clamp(min=-0.4)), ending_with(lambda y: 2 * y)
    yield "accumulation", {}, {"parts": 2}, None
    yield "checkpointing", {}, {"recompute": True}, None
    yield "accumulation and checkpointing", sgd, {"parts": 4, "recompute": True}, None
    yield "autocast", sgd, {"autocast": True}, None
    yield "fused AdamW", {}, {"optimizer": fused}, None
    yield "fused SGD, clipped", sgd | {"norm": 2}, {"optimizer": partial(SGD, fused=True)}, None
    yield "summed micro-batches", sgd | {"parts": 2}, {"divisor": 1}, ""
    yield "stale gradients", sgd, {"clear": False}, ""
    yield "clipping by another norm", sgd | {"norm": 2}, {"norm": 1}, ""
    yield "lost state", {}, {"change": without_state}, ""
    yield "Nesterov momentum", sgd, {"settings": {"nesterov": True}}, "nesterov"
    yield (
        "fused, other betas",
        {},
        {"optimizer": fused, "settings": {"betas": (0.8, 0.999)}},
        "betas",
    )
    yield "label smoothing", {}, {"change": smoothed}, r"^loss$|label_smoothing"
    yield "a frozen layer", {}, {"change": frozen}, layer
    yield "half a gradient", sgd, {"change": ending_with(half_the_gradient)}, layer
    yield "a clamp, checkpointed", {}, {"change": clamped, "recompute": True}, f"{layer}|clamp"
    yield "a factor, under autocast", sgd, {"change": doubled, "autocast": True}, rf"{layer}|\bmul"


def outcomes(name, sides, place):
    """What is wrong with the verdict on a pair, and on its sides swapped."""
    case, found = Case(name, *(side().step for side in sides), place), []
    for report, order in zip(verdicts(case), ("", ", swapped"), strict=True):
        found.append(outcome(case, report))
        if found[-1]:
            print(f"\n{found[-1].upper()} of diff: {name}{order}\n{report}", file=sys.stderr)
    return found


def in_a_child(name, *pair):
    """A pair's outcomes, from a forked process, since a kernel that crashes would end the count."""
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    child = context.Process(target=lambda: queue.put(outcomes(name, *pair)))
    child.start()
    child.join()
    if not child.exitcode:
        return queue.get()
    print(f"\nCRASH of diff: {name}, with status {child.exitcode}", file=sys.stderr)
    return ["crash"]


def tally(seeds):
    """The outcomes of every pair that PyTorch's own runs show to be the same, or to differ."""
    counts = Counter()
    for seed, family in product(seeds, LAYERS):
        for name, shared, own, place in pairs(LAYERS[family]):
            sides = [partial(Learner, family, seed, **each) for each in (shared, shared | own)]
            results = zip(*(side().results() for side in sides), strict=True)
            distance = max((a - b).norm() / a.norm() for a, b in results)
            near, far = (2e-2, 0.2) if "autocast" in own else (1e-4, 1e-3)
            if distance > far:
                # A rewrite can be a fault too, as accumulation is under a batch norm.
                place = place or ""
            elif distance > near or place is not None:
                continue
            counts["healthy" if place is None else "faults"] += 2
            counts.update(in_a_child(f"{family} {seed}, {name}", sides, place))
    return counts
