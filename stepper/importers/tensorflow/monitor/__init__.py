"""Watches a program's `tf.function` calls, which run in TensorFlow and are stepped only on need.

`calls` takes them over. `copies` makes a copy of each function that also tests the tensors that
`screen` picks, measures what `stats` asks for, and logs what its effects gave. `execution` runs
that copy, and `replay` steps a call that looks wrong.
"""
