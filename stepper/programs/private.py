"""The steps of Python's own exit, which have no public names. A test pins each."""

import atexit
import importlib
import threading


def join_threads() -> None:
    """Tell idle executors to finish, and wait for every thread that is not a daemon."""
    # These refuse to be imported from here on, and checking a late call may need them.
    for kind in ("thread", "process"):
        importlib.import_module(f"concurrent.futures.{kind}")
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """Run the `atexit` handlers, and forget them."""
    atexit._run_exitfuncs()
