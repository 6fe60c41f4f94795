"""Checks or counts the calls of a process that the program has forked or spawned."""

from __future__ import annotations

import io
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import psutil  # type: ignore[import-untyped]

from stepper.analysis.report import Report
from stepper.engine.host import HostOptions, OnStep, Step
from stepper.engine.run import Run
from stepper.internal_errors import describe
from stepper.programs.check_step import StepChecker
from stepper.programs.debugger import open_at_finding
from stepper.programs.findings import PageFile, save_finding, write_page
from stepper.programs.hosts import at_end_of_child, watching
from stepper.programs.interrupts import shield_worker
from stepper.programs.processes import watching_children
from stepper.programs.shared_state import SharedState
from stepper.programs.shutdown import Quit, is_unwinding

_for_life = ExitStack()


def watch_this_process(folder: str) -> None:
    """Watch a spawned process for the rest of its life. startup/sitecustomize.py calls this."""
    shared = SharedState(folder)
    options = HostOptions(note_unseen=shared.note_unseen)
    handler = partial(child_handler, shared, options)
    _for_life.enter_context(watching_children(shared))
    watch = watching(handler(), options, handler, partial(fail_in_child, shared))
    at_end_of_child(_for_life.enter_context(watch))


def child_handler(shared: SharedState, options: HostOptions) -> OnStep:
    """What takes the calls of a process that is not the main one. It has no prompt."""

    def let_by(step: Step) -> Any:
        if step.extent == "whole":
            shared.count_call()
        return step.unwatched()

    def handle(step: Step) -> Any:
        if not shared.is_shutdown:
            return driver(step) if shared.options.checks else let_by(step)
        if is_part_of_clean_up or is_unwinding() or step.extent == "piece":
            return step.unwatched()
        raise Quit

    if shared.options.has_prompt:
        shield_worker()
    is_part_of_clean_up = shared.is_shutdown
    driver = StepChecker(shared, partial(_send_finding, shared), shared.count_call).driver
    options.module_class = shared.options.module_class
    options.is_stepped = options.stops_at_errors = False
    options.checksums = None
    options.skips_next = driver.skips_next if shared.options.checks else lambda: True
    return handle


def fail_in_child(shared: SharedState, error: Exception) -> NoReturn:
    """Have the main process report an error of stepper's, and end the program."""
    shared.note_internal_error(describe(error))
    _quit_with_the_program(shared)


def _send_finding(
    shared: SharedState, report: Report, run: Run | None, shown: Callable[[], None]
) -> NoReturn:
    """Give a finding to the main process, with the files and the commands' output for it."""
    name = multiprocessing.current_process().name
    report.process = str(os.getpid()) if name == "MainProcess" else name
    if report.was_received:
        # The program has one finding, and that is for the process in which it began.
        shown()
    if shared.claim(report):
        printed, watch = io.StringIO(), shared.options
        try:
            tell = partial(print, file=sys.stderr, flush=True)
            if watch.save is not None:
                save_finding(report, run, Path(watch.save), tell)
            if watch.page is not None:
                write_page(report, run, PageFile(*watch.page), tell)
            if watch.commands and run is not None and report.site is not None:
                with redirect_stdout(printed):
                    open_at_finding(report, run, watch.commands, False, watch.memory_limit)
        except Exception as error:
            # Before the finding is handed over, after which the main process may end at once.
            shared.note_internal_error(describe(error))
        finally:
            shared.hand_over(printed.getvalue())
    _quit_with_the_program(shared)


def _quit_with_the_program(shared: SharedState) -> NoReturn:
    """Wait until the program is being ended, and then quit. Sooner, it would look like a crash."""
    while not shared.is_shutdown and shared.folder.exists() and psutil.pid_exists(shared.main_pid):
        time.sleep(0.1)
    raise Quit
