"""Counts the wrong verdicts of `check` and `diff`, on healthy conversions and on planted faults."""

import logging
import warnings
import zlib
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from benchmarks.measuring import Row
from benchmarks.verdicts import conversions, portable
from benchmarks.verdicts.families import FAMILIES, build
from benchmarks.verdicts.judging import Tally

# How many faults are planted in each pair for `diff`, and in each model for `check`.
EACH = 5

#: Each reference with its candidate, as far as a family has both.
PAIRS = [
    ("module", "module"),
    ("module", "dynamo"),
    ("module", "TorchScript"),
    ("module", "optimised"),
    ("module", "module in float16"),
    ("program", "dynamo"),
    ("dynamo", "module"),
    ("dynamo", "TorchScript"),
    ("TorchScript", "dynamo"),
    ("TorchScript", "optimised"),
    ("dynamo", "float16"),
    ("module", "one node"),
    ("one node", "one node"),
    ("one node", "dynamo"),
]


def converted(family, seed=0):
    """A family's module and all that is made of it, by name, and which of them to compare."""
    module = conversions.Torch(*build(family, seed))
    models = {
        "module": module,
        "program": replace(module, is_exported=True),
        "dynamo": conversions.by_dynamo(module),
        "TorchScript": conversions.by_torchscript(module, scripted="loops" in family),
    }
    models["optimised"] = conversions.optimised(models["TorchScript"])
    if "float16" not in family:
        models["float16"] = conversions.in_float16(models["dynamo"])
        models["module in float16"] = conversions.in_float16(module)
    if "tree" in family:
        models["one node"] = conversions.as_tree_ensemble(module)
    return models, [pair for pair in PAIRS if models.keys() >= set(pair)]


def in_every_framework(family, seed=0):
    """A portable model in each framework, by name, and every pairing of them."""
    steps, x = portable.written_out(family, seed)
    module = conversions.Torch(portable.Module(steps).eval(), (torch.tensor(x),))
    others = conversions.Native(steps, x), conversions.TensorFlow(steps, x)
    models = {model.framework: model for model in (module, conversions.by_dynamo(module), *others)}
    return models, [*product(models, repeat=2)]


def judge(family, models, pairs, check, diff, each=EACH, seed=0):
    """Adds the verdicts on some models to the tallies of the two commands."""
    for tally, names in [*((check, [name]) for name in models), *((diff, pair) for pair in pairs)]:
        title, sides = f"{family}, {' to '.join(names)}", [models[name] for name in names]
        random = np.random.default_rng([seed, zlib.crc32(title.encode())])
        tally.healthy(title, *sides)
        # Each faulty copy of a program would take an export of its own.
        count = 0 if names[-1] == "program" else each
        tally.faulty(title, *sides, count=count, random=random, is_float16="float16" in title)


def rows_of(tally):
    """One command's rows of the table."""
    name, faults, healthy = f"`{tally.command}`", tally["faults"], tally["healthy"]
    shown = f"{faults} faults that show, of {tally['planted']} planted"
    things = f"{healthy} healthy {'pairs' if tally.command == 'diff' else 'models'}"
    for measure, outcome, against in [
        ('false "clean"', "false clean", shown),
        ("false alarms", "false alarm", things),
        ('"cannot tell"', "cannot tell", f"{faults + healthy} verdicts"),
    ]:
        yield Row(f"{name}: {measure}", str(tally[outcome]), against, "", "0", not tally[outcome])
    share, against = tally["wrong place"] / faults, f"{faults} faults"
    against += f", {tally['stretch']} placed only by a stretch" * bool(tally["stretch"])
    wrong = str(tally["wrong place"])
    yield Row(f"{name}: wrong places", wrong, against, f"{share:.1%}", "< 2%", share < 0.02)


def rows(seed=0):
    # The exporters have much to say.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    check, diff = Tally("check"), Tally("diff")
    for family in FAMILIES:
        judge(family, *converted(family, seed), check, diff, seed=seed)
    for family in ("encoder", "detector's head"):
        judge(f"portable {family}", *in_every_framework(family, seed), check, diff, seed=seed)
    yield from rows_of(check)
    yield from rows_of(diff)
