"""Watches a running PyTorch program: finds where its steps end, measures them, and screens them.

1. `hooks` patches torch, so that module calls, backward passes and optimizer steps are reported to
   the thread's `observer`.
2. `monitor` is the observer that cuts the program into *calls*: training steps, or passes of
   inference. `stats` measures each call's loss and norms.
3. `tapes` records each call on a tape. When the call ends, `outcome` tests what it left behind for
   NaN and Inf, and the call is *handed over*: given as a `Step` to `check`, the prompt or `diff`.
4. Only if that step is opened does `names` name its tensors, and the `tape` package build a graph.
5. If stepper then ends the program, `rollback` first undoes the step.

The `tape` package says what *screen*, *read*, *result* and *setup* mean.
"""
