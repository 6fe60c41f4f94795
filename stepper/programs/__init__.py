"""Debugging a whole program, in all of its threads and processes.

`scripts` runs a script, `hosts` takes over its frameworks' calls, and `driver` numbers those. They
then go to `check_step` for `stepper check`, to `debugger` for the prompt, or to `diff`.
`wrappers` does the same for one session that a program has wrapped itself.
"""
