"""A graph's modules, and for the `modules` command, whether each is healthy so far in a call.

`tree` arranges the nodes by module, `flow` finds the outputs and gradients that leave each, and
`health` measures and judges those.
"""
