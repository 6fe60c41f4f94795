"""Records the ops that PyTorch really runs, and turns that record into a graph.

1. `tape`: a `TorchDispatchMode` appends `events` to a tape. It notes each op with its arguments and
   its source line, and keeps the tensors that came from outside, such as weights and the batch. It
   keeps no activation.
2. `recording`: a finished tape, with the names of the program's modules and tensors.
3. `builder` makes a node for each op. `memory` turns in-place writes and views into immutable
   tensors, and `results` finds the tensors that leave the call.
4. `backend` replays that graph, which computes the activations again.

Nothing here knows where a training step begins or ends. The `monitor` package decides that.

Both packages use these words:

- To *screen* tensors is to test them for NaN and Inf as the program runs, with no replay.
- A *read* hands a tensor's numbers to Python, as `item`, `tolist` and `print` do.
- A *result* of a call is a value that leaves it: an output, a loss, a gradient, a write to the
  program's memory, or a read. A NaN is a finding only if it affects a result.
- *Setup* is the ops before the first call of a module, which make weights or prepare data.
- A *fingerprint* is a tensor's sum and sum of magnitudes. It shows if a replay gives other values.
"""
