"""Finds where two models part."""
