"""Takes over the calls of every framework in this process."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import wrapt

from stepper.engine.host import OnCall, SessionHost
from stepper.importers import FRAMEWORKS, Framework


@contextmanager
def watching(
    on_call: OnCall, module_class: str | None, in_fork: Callable[[], OnCall]
) -> Iterator[None]:
    """Hand each framework's calls to `on_call`, from now or from when it is imported.

    A forked process hands them to what `in_fork` makes, since it has none of its parent's threads.
    """
    # Neither hook can be taken back, so they look here to see whether they still apply.
    handlers = [on_call]

    def watch(framework: Framework, module: object) -> None:
        if handlers:
            undo.enter_context(framework.host.watching(handle, module_class))

    def before_fork() -> None:
        if handlers and gc.isenabled():
            # So that no collection is due in the fork before `after_fork` has run.
            gc.collect(0)

    def after_fork() -> None:
        if handlers:
            # Watching leaves sessions in reference cycles. To free one here would wait for ever
            # for its threads, which only the parent has.
            gc.freeze()
            handlers[0] = in_fork()

    handle: OnCall = lambda call: handlers[0](call) if handlers else call.unwatched()  # noqa: E731
    with ExitStack() as undo:
        undo.callback(handlers.clear)
        undo.enter_context(SessionHost().watching(handle, module_class))
        for framework in FRAMEWORKS:
            wrapt.register_post_import_hook(partial(watch, framework), framework.packages[0])
        if os.name == "posix":
            os.register_at_fork(before=before_fork, after_in_child=after_fork)
        yield
