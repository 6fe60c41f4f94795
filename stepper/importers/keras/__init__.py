"""Keras 3. Its ops are those of the framework beneath it, whose importer computes them."""
