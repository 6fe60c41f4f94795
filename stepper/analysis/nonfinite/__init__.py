"""Finds the NaNs and Infs that matter."""
