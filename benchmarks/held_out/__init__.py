"""Counts `diff`'s wrong verdicts on models and faults that it was not developed against.

These cases are frozen. To keep the score honest, mend a miss with a test of its own, and do not
change a case or a seed. The frameworks' own runs decide which pairs differ.
"""

import logging
import warnings

import torch

from benchmarks.held_out import exports, steps
from benchmarks.measuring import Row

SEEDS = (7919, 104729)


def rows(seeds=SEEDS):
    # The exporters have much to say.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # Results do not then depend on the number of cores, and it is safe to fork.
    torch.set_num_threads(1)
    tallies = exports.tallies(seeds) | {"training steps": steps.tally(seeds)}
    for title, tally in tallies.items():
        against = f"{tally['faults']} faulty and {tally['healthy']} healthy pairs"
        tally["false agreement"] += tally["false clean"]
        for wrong in ("false agreement", "false alarm", "cannot tell", "wrong place"):
            count = tally[wrong]
            yield Row(f"Held out, {title}: {wrong}", str(count), against, "", "0", not count)
    crashes = tallies["training steps"]["crash"]
    yield Row("Held out, training steps: pairs that crash", str(crashes), "", "", "0", not crashes)
