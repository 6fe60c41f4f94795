"""The Python interface: takes the user's own objects, and picks an importer for them.

What only one function needs is imported there, so that `import stepper` stays quick.
"""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

from stepper.analysis.diff.calls import compare_calls
from stepper.analysis.diff.named_values import (
    AgainstNamedValues,
    NamedValues,
    between_named_values,
    is_archive,
)
from stepper.analysis.diff.sides import with_feeds
from stepper.analysis.diff.signatures import feed_both, stored_feeds, with_second_size
from stepper.analysis.diff.whole_run import against_whole_run
from stepper.analysis.nonfinite import check as checking
from stepper.analysis.nonfinite.trials import Focus
from stepper.analysis.report import Report
from stepper.analysis.tolerance import Limits
from stepper.build import graphs
from stepper.engine import node_stepper
from stepper.engine.host import Step
from stepper.engine.run import Run
from stepper.engine.session import BaseSession, Session
from stepper.errors import SavedCallWarning, StepperError
from stepper.graph import only_tensor
from stepper.importers import open_model, recorder_for, with_keras_described
from stepper.programs.debugger import Debugger, Quit
from stepper.sharing.load import with_saved_check


def load(
    model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Session:
    """Open a model as a session, which can be run, stepped, checked or compared.

    Args:
        model: The path of a model file or a saved call, or a framework's model or function.
        args: The arguments to call a module or a function with. They are also its default feeds.
        kwargs: Its keyword arguments.
        options: `backward=True` adds the gradients of a PyTorch loss, `signature=` picks one of a
            SavedModel's, `shapes=` gives a .keras file's input shapes, and `providers=` and
            `custom_ops=` go to ONNX Runtime.

    >>> import torch
    >>> st.load(torch.nn.ReLU(), torch.tensor([-1.0, 2.0])).run()
    [array([0., 2.], dtype=float32)]
    """
    if isinstance(model, str | os.PathLike):
        from stepper.sharing.load import open_backend

        warn = partial(warnings.warn, category=SavedCallWarning, stacklevel=4)
        return graphs.Session(backend=open_backend(Path(model), warn, **options))
    return graphs.Session(backend=open_model(model, args, kwargs, **options))


def record(function: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None) -> Session:
    """Call a PyTorch module or function once, for real, and return a session that replays the call.

    The replay starts from the values that tensors had before the call, and changes none of the
    caller's tensors. If an op fails, the recording ends at that node.

    Args:
        function: The module or function. It may run a whole training step.
        args: The arguments to call it with.
        kwargs: Its keyword arguments.

    >>> import torch
    >>> sess = st.record(lambda x: x.exp().sum(), torch.zeros(3))
    >>> st.NodeStepper(sess).cont("exp")
    array([1., 1., 1.], dtype=float32)
    """
    return _recorded(function, args, kwargs, undo=False)


def _recorded(
    function: Any, args: Any, kwargs: Any, *, undo: bool, checks: bool = False
) -> Session:
    """Record one call of a function. With `undo`, its changes to tensors are undone afterwards.

    An error that the function raises outside any op is raised again. With `checks` it is dropped if
    the recording has a NaN, since that may be its cause and is then the thing to report.
    """
    if (recorder := recorder_for(function, args, kwargs)) is None:
        raise StepperError(
            f"Cannot record a {type(function).__name__}. Give a PyTorch module, or a function "
            "that uses PyTorch."
        )
    with with_keras_described():
        backend, error = recorder.record(function, args, kwargs, undo)
    sess = graphs.Session(backend=backend)
    if error is not None and (not checks or checking.check(sess.start()).ok):
        raise error
    return sess


def _session(thing: Any) -> Session:
    """The session that a session wrapper wraps, or a new one for a model or its path."""
    while isinstance(thing, BaseSession) and not isinstance(thing, Session):
        thing = thing.wrapped
    if callable(thing):
        raise StepperError("Open a module or a function with its arguments: st.load(model, args)")
    return thing if isinstance(thing, Session) else load(thing)


def _opened(thing: Any, args: Any, kwargs: Any, *, checks: bool = False) -> Session:
    """A session for one call of a module or a function, which is left as it was."""
    if recorder_for(thing, args, kwargs) is None:
        return load(thing, args, kwargs)
    return _recorded(thing, args, kwargs, undo=True, checks=checks)


def _call(
    thing: Any, fetches: Any, feed_dict: Any, args: Any, kwargs: Any, *, checks: bool = False
) -> tuple[Session, Any, Any]:
    """The session, fetches and feeds that the arguments of `debug` or `check` stand for.

    For a module or a function, `fetches` and `feed_dict` are its `args` and `kwargs`.
    """
    if callable(thing):
        args = args if fetches is None else fetches
        return _opened(thing, args, kwargs or feed_dict, checks=checks), None, None
    _refuse_arguments(args, kwargs)
    sess = _session(thing)
    return sess, _default_fetches(sess) if fetches is None else fetches, feed_dict


def _session_and_feeds(thing: Any, feed_dict: Any, args: Any, kwargs: Any) -> tuple[Session, Any]:
    """The session and feeds to use. For a module or a function, `feed_dict` is its `args`."""
    if callable(thing):
        return _opened(thing, args if feed_dict is None else feed_dict, kwargs), None
    _refuse_arguments(args, kwargs)
    return _session(thing), feed_dict


def _refuse_arguments(args: Any, kwargs: Any) -> None:
    if args is not None or kwargs is not None:
        raise StepperError("args and kwargs are for a module or a function. Give a feed_dict.")


def _default_fetches(sess: Session) -> Any:
    """None for a model, which means its outputs. For a native graph, the unused tensors."""
    graph = sess.graph
    if graph.outputs or graph.targets:
        return None
    ends = [
        tensor
        for node in graph.nodes.values()
        for tensor in node.outputs
        if node.inputs and not node.states and not tensor.consumers
    ]
    if not ends:
        raise StepperError("The graph has no outputs, so give the fetches.")
    return ends


class NodeStepper(node_stepper.NodeStepper):
    """Runs one call of a session node by node, so that you can read and change any tensor.

    Args:
        sess: A session (stepper's, TensorFlow's or ONNX Runtime's), a model, or a model's path.
        fetches: What the call computes, as in `Session.run`. By default, the model's outputs.
        feed_dict: The call's feeds.
        restore_on_exit: Whether closing it undoes its updates to variables. `finalize` keeps them.
        memory_limit: The most bytes of computed values to hold. The rest go to disk, or are
            computed again. By default, a quarter of the machine's memory.

    >>> a = st.add(1, 2, name="a")
    >>> with st.NodeStepper(sess, a * 10) as stepper:
    ...     print(stepper.cont("a"))
    ...     stepper.override_tensor("a", 5)
    ...     print(stepper.cont())
    3
    50
    """

    def __init__(
        self,
        sess: Any,
        fetches: Any = None,
        feed_dict: Mapping[Any, Any] | None = None,
        *,
        restore_on_exit: bool = True,
        memory_limit: int | None = None,
    ) -> None:
        run = _session(sess).start(fetches, feed_dict, memory_limit=memory_limit)
        super().__init__(run, restore_on_exit=restore_on_exit)


def debug(
    sess: Any,
    fetches: Any = None,
    feed_dict: Mapping[Any, Any] | None = None,
    *,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    commands: Iterable[str] | None = None,
    memory_limit: int | None = None,
) -> str | None:
    """Open the prompt on one call, like `breakpoint()`. Leaving it restores every variable.

    Args:
        sess: A session, a model or its path, a module or a function, or an open `NodeStepper`. The
            prompt starts at a stepper's current node, and leaves the stepper open.
        fetches: What the call computes. For a module or a function, this is `args`.
        feed_dict: The call's feeds. For a module or a function, this is `kwargs`.
        args: The arguments of a module or a function.
        kwargs: Its keyword arguments.
        commands: Commands to run in place of the prompt. What they print is returned.
        memory_limit: The most bytes of computed values to hold.

    >>> y = st.add([1, 2], 10, name="y")
    >>> st.debug(sess, y, commands=["cont y", "print_tensor y"]).splitlines()[-1]
    'array([11, 12])'
    """
    if isinstance(sess, node_stepper.NodeStepper):
        if any(given is not None for given in (fetches, feed_dict, args, kwargs, memory_limit)):
            raise StepperError("A NodeStepper has its fetches, feeds and memory limit already.")
        converse = partial(Debugger.borrow, stepper=sess)
    else:
        is_model = callable(sess)
        sess, fetches, feed_dict = _call(sess, fetches, feed_dict, args, kwargs)
        start = partial(sess.start, fetches, feed_dict)
        # The program will call its module itself, so even `run` must leave it as it was.
        step = Step.beside(start) if is_model else Step(start)
        converse = partial(Debugger.call, step=step, nested=True)
    scripted = commands is not None
    lines = commands.splitlines() if isinstance(commands, str) else commands or ()
    debugger = Debugger(
        lines, reads_input=not scripted, announces=not scripted, memory_limit=memory_limit
    )
    printed = io.StringIO()
    with redirect_stdout(printed) if scripted else nullcontext(), closing(debugger), suppress(Quit):
        converse(debugger)
    return printed.getvalue() if scripted else None


def check(
    sess: Any,
    fetches: Any = None,
    feed_dict: Mapping[Any, Any] | None = None,
    *,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Report:
    """Report the first NaN, Inf or error that affects a call's results. No variable changes.

    Args:
        sess: A session, a model or its path, a module or a function, or an open `NodeStepper`.
        fetches: What the call computes. For a module or a function, this is `args`.
        feed_dict: The call's feeds. For a module or a function, this is `kwargs`.
        args: The arguments of a module or a function.
        kwargs: Its keyword arguments.

    >>> x = st.placeholder(st.float32)
    >>> report = st.check(sess, st.reduce_sum(st.log(x, name="log_x")), {x: [1, -1]})
    >>> report.ok, report.node, report.cause
    (False, 'log_x', 'log of a negative number')
    """
    if isinstance(sess, node_stepper.NodeStepper):
        return with_saved_check(sess.run, checking.check(sess.run))
    sess, fetches, feed_dict = _call(sess, fetches, feed_dict, args, kwargs, checks=True)
    run = sess.start(fetches, feed_dict)
    return with_saved_check(run, checking.check(run))


def why(
    sess: Any,
    tensor: Any,
    feed_dict: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    args: Any = None,
) -> Report:
    """Report where the NaN or Inf in one tensor comes from. No variable changes.

    Args:
        sess: A session, a model or its path, a module or a function, or an open `NodeStepper`.
        tensor: The tensor, or its name.
        feed_dict: The call's feeds. For a module or a function, this is `args`.
        kwargs: The keyword arguments of a module or a function.
        args: Its arguments.

    >>> loss = st.add(st.sqrt(-1.0, name="root"), 1.0, name="loss")
    >>> st.why(sess, "loss").node
    'root'
    """
    if isinstance(sess, node_stepper.NodeStepper):
        frame, found = sess.locate_tensor(tensor)
        return checking.check(sess.run, Focus(frame.path, found))
    sess, feed_dict = _session_and_feeds(sess, feed_dict, args, kwargs)
    found = only_tensor(sess.backend.resolve(tensor))
    return checking.check(sess.start(found, feed_dict), Focus((), found))


def diff(
    reference: Any,
    candidate: Any = None,
    feed_dict: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    args: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_snr: float | None = None,
    memory_limit: int | None = None,
    runner: Callable[[Any, dict[str, Any]], Any] | str | None = None,
) -> Report:
    """Report the first node at which two models differ, given the same inputs.

    Each side is a session, a model or its path, a module or a function, an open `NodeStepper` with
    its fetches and feeds, or tensors by name in a dict or a .npz file.

    Args:
        reference: The side that is taken to be right.
        candidate: The side to test. Without it, the reference is run node by node and compared with
            its own run as a whole, in which the runtime may fuse and optimize nodes.
        feed_dict: Feeds for both sides, by the reference's input names. For any other input, a
            session or a stepper keeps its own value, and a side that has none gets the other's. For
            modules and functions, this is `args`.
        kwargs: The keyword arguments of modules and functions.
        args: Their arguments.
        rtol: The relative tolerance. By default it depends on the dtype.
        atol: The absolute tolerance. By default it depends on the dtype.
        min_snr: The signal-to-noise ratio that a quantised model's outputs need. By default, 20 dB.
        memory_limit: The most bytes of computed values to hold.
        runner: What runs a lone ONNX model as a whole: "openvino", or `runner(model_proto, feeds)`.

    >>> import torch
    >>> x = torch.tensor([-1.0, 2.0])
    >>> report = st.diff(lambda x: x.relu() + 1, lambda x: x.abs() + 1, args=x)
    >>> report.ok, report.node, report.reference["node"]
    (False, 'abs', 'relu')
    """
    from stepper.analysis.quantisation.comparison import check_min_snr, compare_models

    has_two_models = candidate is not None and not any(map(is_archive, (reference, candidate)))
    check_min_snr(min_snr, Limits(rtol, atol), has_two_models=has_two_models)
    if callable(reference) or callable(candidate):
        args, feed_dict = args if feed_dict is None else feed_dict, None
        # A recording cannot be run again as a whole, so a lone function is traced instead.
        opened = load if candidate is None else _opened
        reference, candidate = (
            opened(each, args, kwargs) if callable(each) else each
            for each in (reference, candidate)
        )
    else:
        _refuse_arguments(args, kwargs)

    def start(thing: Any) -> Run:
        if not isinstance(thing, node_stepper.NodeStepper):
            sess = _session(thing)
            return sess.start(_default_fetches(sess), memory_limit=memory_limit)
        return thing.run if memory_limit is None else thing.run.trial(memory_limit=memory_limit)

    limits, sides = Limits(rtol, atol), (reference, candidate)
    if runner is not None and candidate is not None:
        raise StepperError("With a runner there is one model, since the runner is the other side.")
    if saved := [NamedValues.of(side) for side in sides if is_archive(side)]:
        if len(saved) == 2:
            return between_named_values(saved[0], saved[1], limits)
        if candidate is None:
            raise StepperError("Tensors by name need a model, or more such, to compare with.")
        run = start(candidate if is_archive(reference) else reference)
        run = saved[0].feeding(run, stored_feeds(run.backend, feed_dict or {}))
        return AgainstNamedValues(run, saved[0], limits, None, is_archive(reference)).report()
    theirs = start(reference)
    given = stored_feeds(theirs.backend, feed_dict or {})

    def compare(calls: Sequence[Run]) -> Report:
        if candidate is None:
            return against_whole_run(calls[0], limits, runner=runner)
        by_kind = partial(compare_models, min_snr=min_snr)
        return compare_calls(calls[0], calls[1], limits, compare=by_kind)

    # The example that was saved in a file is not the user's choice of arguments.
    are_open = [isinstance(side, BaseSession | node_stepper.NodeStepper) for side in sides]
    if candidate is None:
        calls: Sequence[Run] = [with_feeds(theirs, given)]
    else:
        calls = feed_both(theirs, start(candidate), given, keeps_own=are_open[1])
    report = compare(calls)
    return report if any(are_open) else with_second_size(report, calls, compare, given)


def precision(
    model: Any,
    feed_dict: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    args: Any = None,
    to: str = "float16",
    write: str | os.PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    memory_limit: int | None = None,
) -> Report:
    """Report the nodes that must stay float32 for a model's outputs to agree in half precision.

    Args:
        model: A session, a model or its path, or a module or a function.
        feed_dict: The feeds, or a list of feed dicts on all of which the outputs must agree. For a
            module or a function, this is `args`.
        kwargs: The keyword arguments of a module or a function.
        args: Its arguments.
        to: "float16" or "bfloat16".
        write: A path to write the mixed-precision ONNX model to.
        rtol: The relative tolerance of the outputs.
        atol: Their absolute tolerance.
        memory_limit: The most bytes of computed values to hold.

    >>> import torch
    >>> st.precision(lambda x: (x + 1).exp().log(), args=torch.tensor([1.0, 20.0])).keep
    ['exp', 'log']
    """
    from stepper.analysis.precision.feeds import Calls
    from stepper.analysis.precision.search import plan_precision

    sess, feed_dict = _session_and_feeds(model, feed_dict, args, kwargs)
    start = partial(sess.start, _default_fetches(sess), memory_limit=memory_limit)
    if feed_dict is None or isinstance(feed_dict, Mapping):
        calls = {"": partial(Run.trial, start(feed_dict))}
    else:
        feeds = list(feed_dict) if isinstance(feed_dict, Iterable) else []
        if not feeds or not all(isinstance(each, Mapping) for each in feeds):
            raise StepperError("Give a feed_dict, or a list of them.")
        calls = {f"feed {number}": partial(start, each) for number, each in enumerate(feeds)}
    path = None if write is None else Path(write)
    return plan_precision(sess.backend, Calls(calls), to, Limits(rtol, atol), path)
