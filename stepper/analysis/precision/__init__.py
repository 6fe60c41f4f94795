"""Finds the nodes that must stay float32 when a model is converted to float16 or bfloat16.

`planning` has the steps, and is the place to start reading.
"""
