"""Takes over the calls of every framework in this process."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import util
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from stepper.engine.host import Host, HostOptions, OnStep, SessionHost, Step
from stepper.errors import StepperError
from stepper.importers import FRAMEWORKS, Framework
from stepper.internal_errors import guard, handled_by
from stepper.sources import is_users


@contextmanager
def watching(
    on_step: OnStep,
    options: HostOptions,
    in_fork: Callable[[], OnStep],
    on_internal_error: Callable[[Exception], NoReturn],
) -> Iterator[Callable[[BaseException | None], None]]:
    """Hand each framework's calls to `on_step`, from now or from when it is imported.

    A forked process hands them to what `in_fork` makes, since it has none of its parent's threads.
    This gives a function to call when the program has ended, with its error if it had one.
    """
    # Neither hook can be taken back, so they look here to see whether they still apply.
    handlers = [on_step]
    hosts: list[Host] = []
    unwatched: dict[Framework, str] = {}

    def watch(framework: Framework, module: object) -> None:
        if not handlers:
            return
        with guard:
            try:
                undo.enter_context(framework.host.watching(handle, options))
            except (StepperError, ImportError, AttributeError) as error:
                # A version that stepper does not know may be one that some library merely imports.
                unwatched[framework] = f"The calls of {framework.name} were not watched. {error}"
            else:
                hosts.append(framework.host)

    def handle(call: Step) -> Any:
        with guard:
            return handlers[0](call) if handlers else call.unwatched()

    def finish(error: BaseException | None) -> None:
        with guard:
            for host in hosts:
                host.finish(error)
            for framework in filter(_is_imported_by_the_user, unwatched):
                options.note_unseen(unwatched[framework])

    def before_fork() -> None:
        if handlers and gc.isenabled():
            # So that no collection is due in the fork before `after_fork` has run.
            gc.collect(0)

    def after_fork() -> None:
        if handlers:
            # Watching leaves sessions in reference cycles. To free one here would wait for ever
            # for its threads, which only the parent has.
            gc.freeze()
            with guard:
                handlers[0] = in_fork()
                at_end_of_child(finish)

    with ExitStack() as undo:
        undo.callback(handlers.clear)
        undo.enter_context(handled_by(on_internal_error))
        undo.enter_context(SessionHost().watching(handle, options))
        for framework in FRAMEWORKS:
            wrapt.register_post_import_hook(partial(watch, framework), framework.packages[0])
        if os.name == "posix":
            os.register_at_fork(before=before_fork, after_in_child=after_fork)
        yield finish


def _is_imported_by_the_user(framework: Framework) -> bool:
    modules = [each for each in [*sys.modules.values()] if type(each) is ModuleType]
    own = (vars(each) for each in modules if is_users(vars(each).get("__file__") or "<frozen >"))
    imported = (value for names in own for value in names.values() if isinstance(value, ModuleType))
    return any(module.__name__.partition(".")[0] in framework.packages for module in imported)


def at_end_of_child(finish: Callable[[BaseException | None], None]) -> None:
    """Call `finish` as this process ends. One of multiprocessing's runs no `atexit` handler."""

    def end() -> None:
        # The process is leaving already, and its other finalizers are still to run.
        with suppress(SystemExit):
            finish(sys.exception())

    def register(owner: object) -> None:
        util.Finalize(None, end, exitpriority=100)

    # multiprocessing forgets its finalizers as a process starts, and then calls these.
    register(None)
    util.register_after_fork(finish, register)
