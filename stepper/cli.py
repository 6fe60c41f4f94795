"""The command line."""

from __future__ import annotations

import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepper.analysis.check import check
from stepper.analysis.diff import Comparison, against_whole_run, start_beside
from stepper.analysis.pairing import Limits
from stepper.analysis.report import Report
from stepper.api import load
from stepper.errors import BadCallError, OpError, StepperError, UnimplementedError, import_extra
from stepper.feeds import feeds_from_archive, feeds_from_options
from stepper.graph import Tensor, Value
from stepper.made_up import make_up
from stepper.options import parse
from stepper.programs.debugger import Debugger, Quit
from stepper.programs.hosts import Request
from stepper.programs.scripts import ScriptError, run_script
from stepper.programs.wrappers import record_for_tensorboard
from stepper.render.pictures import save_drift
from stepper.render.progress import NodeCounter, Ticker
from stepper.render.tracer import Tracer
from stepper.run import Run
from stepper.session import Session
from stepper.text import counted, printable
from stepper.values import describe


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = Namespace(verb="step", json=False)
    try:
        options = parse(arguments)
        return {"step": _step, "check": _check, "diff": _diff}[options.verb](options)
    except ScriptError as error:
        sys.stderr.write(printable(str(error)))
        status, reason = 1 if options.verb == "step" else 2, str(error).strip().splitlines()[-1]
    except StepperError as error:
        status, reason = 2, str(error)
        print(
            printable(f"ERROR: {reason.replace(chr(10) + 'Did you', ' Did you')}"), file=sys.stderr
        )
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        status, reason = 2, f"{error.filename}: {error.strerror}."
        print(printable(f"ERROR: {reason}"), file=sys.stderr)
    if options.json:
        print(json.dumps({"ok": False, "error": reason}))
    return status


@dataclass
class _Model:
    """A model file, with the feeds that the options give it."""

    sess: Session
    fetches: Any
    feeds: dict[Tensor, Value]
    made_up: list[str] = field(default_factory=list)

    def start(self, **how: Any) -> Run:
        return self.sess.start(self.fetches, self.feeds, **how)


def _is_script(options: Namespace) -> bool:
    is_script: bool = options.file.suffix.lower() == ".py"
    for_models = ("feed", "feeds", "fetch", "dim", "signature", "backward")
    for name in for_models if is_script else ("module", "arguments"):
        if getattr(options, name):
            option = "what follows --" if name == "arguments" else f"--{name}"
            kind = "a script, which makes its own calls" if is_script else "a model file"
            raise StepperError(f"{option} does not apply to {kind}.")
    return is_script


def _open(path: Path, options: Namespace) -> Session:
    if path.suffix.lower() == ".py":
        raise StepperError(
            f"{path} is a script. diff compares model files; in Python, use st.diff."
        )
    extras: dict[str, Any] = {"backward": True} if options.backward else {}
    # Of two models, only a SavedModel has signatures.
    if options.signature and (path.is_dir() or options.verb != "diff"):
        extras["signature"] = options.signature
    return load(path.expanduser(), **extras)


def _feed(
    sess: Session, options: Namespace, archive: Path | None, *, quiet: bool = False
) -> _Model:
    def tell(text: str) -> None:
        if not quiet:
            print(printable(text), file=sys.stderr if options.json else sys.stdout)

    feeds = {} if archive is None else feeds_from_archive(sess.graph, archive, tell)
    feeds |= feeds_from_options(sess.graph, options.feed)
    fetches = options.fetch
    invented = make_up(sess, fetches, feeds, dict(options.dim))
    if invented and (options.verb == "step" or options.interactive):
        listed = ", ".join(f"{t.name} {describe(value)}" for t, value in invented.items())
        tell(f"Made up inputs: {listed}. Give real ones with --feed or --feeds.")
    return _Model(sess, fetches, feeds | invented, [tensor.name for tensor in invented])


def _debugger(options: Namespace, model: _Model | None = None) -> Debugger:
    debugger = Debugger(options.command, memory_limit=options.memory_limit)
    debugger.made_up = model.made_up if model else ()
    return debugger


def _step(options: Namespace) -> int:
    model = (
        None if _is_script(options) else _feed(_open(options.file, options), options, options.feeds)
    )
    with closing(_debugger(options, model)) as debugger, suppress(Quit):
        traces = options.trace is not None or options.brief or options.trace_file
        if traces:
            tracer = Tracer(
                options.trace or "", options.trace_mode, options.trace_file, options.brief
            )
            debugger.repl.set_tracer(tracer)
        if options.tensorboard:
            record_for_tensorboard(debugger, options.tensorboard)
        if (traces or options.tensorboard) and not options.command:
            debugger.order = None
        if model is None:
            run_script(options.file, options.arguments, debugger.call, options.module)
        else:
            try:
                debugger.call(Request(model.start))
            except OpError as error:
                print(printable(f"ERROR: {error}"), file=sys.stderr)
                return 1
    return int(debugger.failed)


def _conclude(options: Namespace, report: Report, run: Run | None, **more: Any) -> int:
    """Print a report or, with -i, open the prompt at its finding."""
    opens = options.interactive and run is not None and report.site is not None
    if isinstance(report.error, UnimplementedError) and not opens:
        raise StepperError(f"Cannot run the node {report.node}: {report.cause}")
    if options.json:
        print(json.dumps(report.to_dict() | more))
    elif not opens:
        print(report)
    if opens and run is not None:
        with closing(_debugger(options)) as debugger, suppress(Quit, OpError):
            debugger.finding, debugger.made_up = report, report.made_up
            debugger.number = (report.run or 1) - 1
            with redirect_stdout(sys.stderr) if options.json else nullcontext():
                debugger.call(Request(lambda **how: run))
    return int(not report.ok)


def _check(options: Namespace) -> int:
    if _is_script(options):
        return _check_script(options)
    sess = _open(options.file, options)
    if options.feeds is not None and options.feeds.is_dir():
        return _check_folder(sess, options)
    return _conclude(options, *_check_model(_feed(sess, options, options.feeds), options))


def _check_model(model: _Model, options: Namespace) -> tuple[Report, Run]:
    run = model.start(memory_limit=options.memory_limit)
    with NodeCounter() as counter:
        report = check(run, watch=counter)
    report.made_up = model.made_up
    return report, run


def _check_folder(sess: Session, options: Namespace) -> int:
    from rich.console import Console
    from rich.progress import track

    # Names that begin with a dot are the litter of file managers.
    files = sorted(p for p in options.feeds.glob("[!.]*") if p.suffix.lower() == ".npz")
    if not files:
        raise StepperError(f"{options.feeds} has no .npz files.")
    first: tuple[Report, Run | None] | None = None
    failed, unread = {}, {}
    made_up: dict[str, None] = {}
    console = Console(stderr=True)
    for file in track(
        files, "Checking", console=console, transient=True, disable=not console.is_terminal
    ):
        try:
            model = _feed(sess, options, file, quiet=True)
            run = model.start(memory_limit=options.memory_limit)
        except StepperError as error:
            unread[file.name] = str(error)
            continue
        made_up |= dict.fromkeys(model.made_up)
        if not (report := check(run)).ok:
            failed[file.name] = report.summary
            first = first or (report, run)
    checked = len(files) - len(unread)
    summary = f"No NaN or Inf matters in the {counted(checked, 'file')} that could be checked."
    report, at = first or (Report(not unread, summary), None)
    if failed:
        report.notes.append(
            f"That is {next(iter(failed))}. {len(failed)} of {counted(checked, 'file')} fail:"
        )
    report.notes += [f"  {name}: {text}" for name, text in failed.items()]
    report.notes += [f"Could not check {name}: {text}" for name, text in unread.items()]
    report.made_up = list(made_up)
    status = _conclude(options, report, at, checked=checked, failed=[*failed], unread=[*unread])
    return 2 if unread and not failed else status


def _check_script(options: Namespace) -> int:
    calls, stdout, status = 0, sys.stdout, 0

    def check_call(request: Request) -> Any:
        nonlocal calls, status
        calls += 1
        try:
            run = request.start(keep=False, memory_limit=options.memory_limit)
            report = check(run)
        except BadCallError as error:
            run, report = None, Report(False, f"The call fails. {error}", "error")
        if run is None or not (report.ok or request.is_routine(report.error)):
            report.run = calls
            # The prompt opens here, while the script's session is still open.
            with redirect_stdout(stdout):
                status = _conclude(options, report, run)
            raise Quit
        try:
            return request.complete(run)
        except OpError as error:
            raise request.exception_for(error) from None

    with redirect_stdout(sys.stderr) if options.json else nullcontext():
        try:
            with nullcontext() if options.interactive else Ticker(lambda: f"Run #{calls}"):
                run_script(options.file, options.arguments, check_call, options.module)
        except SystemExit as end:
            if end.code:
                raise StepperError(
                    f"{options.file} exited with {end.code!r} after {counted(calls, 'call')}."
                ) from end
    summary = f"Clean: no NaN or Inf matters in {counted(calls, 'call')}."
    return status or _conclude(options, Report(True, summary), None)


def _diff(options: Namespace) -> int:
    if options.plot is not None:
        if options.candidate is None:
            raise StepperError("--plot needs two models.")
        import_extra("matplotlib", "plot")
    reference = _open(options.reference, options)
    limits = Limits(options.rtol, options.atol)
    if options.candidate is None:
        model = _feed(reference, options, options.feeds)
        run = model.start(memory_limit=options.memory_limit)
        with NodeCounter() as counter:
            report = against_whole_run(run, limits, counter)
    else:
        candidate = _open(options.candidate, options)
        model, theirs, run = _feed_both(reference, candidate, options)
        with NodeCounter() as counter:
            comparison = Comparison(theirs, run, limits, counter)
            report = comparison.report
            if options.plot is not None:
                save_drift(options.plot, comparison.drift(), report.node)
    report.made_up = model.made_up
    return _conclude(options, report, run)


def _feed_both(
    reference: Session, candidate: Session, options: Namespace
) -> tuple[_Model, Run, Run]:
    """Feeds may use either model's names. One that is to be made up fits the stricter model."""

    def fixed_sizes(sess: Session) -> int:
        return sum(isinstance(size, int) for t in sess.graph.inputs for size in t.shape or ())

    first, second = reference, candidate
    if not reference.runtime.example_feeds and (
        candidate.runtime.example_feeds or fixed_sizes(candidate) > fixed_sizes(reference)
    ):
        first, second = candidate, reference
    try:
        model = _feed(first, options, options.feeds)
    except StepperError as error:
        first, second = second, first
        try:
            model = _feed(first, options, options.feeds)
        except StepperError:
            raise error from None
    run = model.start(memory_limit=options.memory_limit)
    other = start_beside(second, run, memory_limit=options.memory_limit)
    return (model, run, other) if first is reference else (model, other, run)
