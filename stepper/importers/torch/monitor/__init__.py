"""Watches a running PyTorch program: finds where its steps end, measures them, and screens them.

`hooks` patches torch so that it reports to an `observer`. The `monitor` is the observer that cuts
a program into calls. It has `stats` measure each, and `tapes` record those that are wanted.
"""
