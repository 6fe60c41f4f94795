"""Finds where a candidate model parts from a reference. `comparison` has the steps in order.

Throughout, `ours` is the candidate's tensor or node, and `theirs` is the reference's.
"""
