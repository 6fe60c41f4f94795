"""Finds where a candidate model parts from a reference, in four stages.

1. **Match** (`match`). Run both models, and find each of the candidate's tensors among the
   reference's, in any of its `layouts`. The result is a `Matching`, which never changes.
2. **Locate** (`locate`). If an output is wrong, inject the reference's values at suspects until
   later tensors match again (`search`). The result is a `Divergence`: the fewest wrong nodes.
3. **Judge** (`judge`). Measure how far rounding alone moves the outputs, and let that much pass.
4. **Word** (`causes`). Say what differs in those nodes: a mode, a weight, an attribute or an op.

`comparison` runs the stages on two calls with the same inputs. Start reading there. It looks into
loops through `bodies`, and `windows` takes the same stages for calls on other shapes.

`calls` is the way in for two calls that may begin differently. For training steps it matches their
`variables` and their `results` first, and `training_steps` has the causes that only those have.
`whole_run` and `named_values` compare one model with another runtime, or with saved tensors.

Throughout, `ours` is the candidate's tensor or node, and `theirs` is the reference's.
"""
