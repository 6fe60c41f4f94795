"""Compares a quantised model with its float original. `comparison` has the steps in order.

As in `diff`, `ours` is the candidate's tensor or node, and `theirs` is the reference's.
"""
