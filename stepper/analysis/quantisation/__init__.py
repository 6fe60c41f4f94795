"""Compares a quantised model with its float original. Start reading at `comparison`.

- A code is what a quantised tensor stores in place of a real value, such as an int8.
- A grid is the real values that a tensor's codes can stand for, and a step is their spacing.
- A segment is some nodes of the quantised model that do the work of some of the float model's.

As in `diff`, the candidate is the model under test and the reference is the one that is trusted.
`ours` is the candidate's tensor or node, and `theirs` is the reference's.
"""
