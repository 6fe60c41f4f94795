"""Saves a JAX call as `graph.json` and `stored.npz`, and opens it again."""

from stepper.importers.jax.saved.reader import read as read
from stepper.importers.jax.saved.writer import write as write
from stepper.saving.folder import GRAPH

GRAPH_FILE = GRAPH
HAS_WEIGHTS = False
