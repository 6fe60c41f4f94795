"""`modules`: what each module has given so far in a call, and whether that is healthy.

`flow` tells activations from gradients, `borders` finds those that leave each module, and `survey`
measures and judges them.
"""
