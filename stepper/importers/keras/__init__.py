"""Keras 3. Its ops are those of the framework beneath it, whose importer computes them."""

from stepper.importers.keras import startup  # noqa: F401
