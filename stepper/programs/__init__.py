"""Debugging a whole program: wrappers, hooks, and running a script."""
