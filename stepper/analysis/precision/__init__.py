"""Finds the nodes that must stay float32 when a model is converted to float16 or bfloat16.

A node in the 16-bit dtype is narrow, and one in float32 is wide. A plan is the set of the names of
the wide nodes. Start reading at `search`.
"""
