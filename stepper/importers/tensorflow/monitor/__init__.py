"""Watches a program's `tf.function` calls, which run in TensorFlow and are stepped only on need.

`calls` takes them over. `rewriting` makes a copy of each function that also looks at the tensors
that `hiding` picks and keeps what its effects gave, `execution` runs that, and `replay` steps it.
"""
