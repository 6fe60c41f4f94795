"""Records the ops that PyTorch really runs, and turns that record into a graph.

A dispatch mode appends `events` to a `tape`. A finished tape with its names is a `recording`, from
which the `builder` makes a graph, and the `backend` replays that. Nothing here knows where a
training step begins or ends.
"""
