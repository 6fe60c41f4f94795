"""The watch in a process that the program has forked or spawned."""

from __future__ import annotations

import io
import multiprocessing
import os
import time
from contextlib import ExitStack, redirect_stdout
from functools import partial
from typing import Any, NoReturn

import psutil  # type: ignore[import-untyped]

from stepper.analysis.report import Report
from stepper.engine.host import OnCall, PendingCall
from stepper.engine.run import Run
from stepper.programs.call_checker import CallChecker
from stepper.programs.debugger import open_at_finding
from stepper.programs.ending import exit_at_once
from stepper.programs.hosts import watching
from stepper.programs.ledger import Ledger
from stepper.programs.processes import passing_on

_for_life = ExitStack()


def watch_this_process(folder: str) -> None:
    """Watch a spawned process for the rest of its life. startup/sitecustomize.py calls this."""
    ledger = Ledger(folder)
    handler = partial(child_handler, ledger)
    _for_life.enter_context(passing_on(ledger))
    _for_life.enter_context(watching(handler(), ledger.watch.module_class, handler))


def child_handler(ledger: Ledger) -> OnCall:
    """What takes the calls of a process that is not the main one. It has no prompt."""

    def let_by(pending: PendingCall) -> Any:
        ledger.count_call()
        return pending.unwatched()

    if not ledger.watch.checks:
        return let_by
    return CallChecker(ledger, partial(_hand_over, ledger), ledger.count_call)


def _hand_over(ledger: Ledger, report: Report, run: Run | None) -> NoReturn:
    name = multiprocessing.current_process().name
    report.process = str(os.getpid()) if name == "MainProcess" else name
    if ledger.claim(report):
        printed, watch = io.StringIO(), ledger.watch
        try:
            if watch.commands and run is not None and report.site is not None:
                with redirect_stdout(printed):
                    open_at_finding(report, run, watch.commands, False, watch.memory_limit)
        finally:
            ledger.hand_over(printed.getvalue())
    # The main process ends this one. To leave first would look to the program like a crash.
    try:
        while ledger.folder.exists() and psutil.pid_exists(ledger.main_pid):
            time.sleep(0.1)
    finally:
        exit_at_once(1)
