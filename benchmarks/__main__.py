"""Prints the table. Exits with 1 if a target is missed."""

import argparse
import importlib
import subprocess
import sys

GROUPS = (
    "engine",
    "programs",
    "minilm",
    "pytorch",
    "recording",
    "jax_programs",
    "keras_fit",
    "keras_fit_jax",
    "keras_fit_torch",
    "diffing",
    "two_programs",
    "precision",
    "quantisation",
    "two_runs",
    "memory",
    "data_sets",
    "replay",
    "saving",
    "verdicts",
    "held_out",
)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default, all")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    if options.here:
        rows = importlib.import_module(f"benchmarks.{options.groups[0]}").rows()
        return max([row.show() for row in rows])
    print(
        "| Measure | stepper | Against | Result | Target | |\n|---|---|---|---|---|---|", flush=True
    )
    # Each group has a process of its own, so that one framework's threads do not slow another's.
    commands = ([sys.executable, "-m", "benchmarks", "--here", g] for g in options.groups or GROUPS)
    return max([subprocess.call(command) for command in commands])


sys.exit(main())
