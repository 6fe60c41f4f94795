"""The onnxruntime sessions that stepper opens: their providers, custom ops and memory."""

from __future__ import annotations

import faulthandler
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, helper

from stepper.errors import StepperError
from stepper.graph import Value
from stepper.importers.onnx.types import from_ortvalue, is_raw, to_ortvalue
from stepper.patches import replaced
from stepper.values.arrays import size_of
from stepper.values.dtypes import Array

#: An execution provider's name, alone or with its options.
Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]
#: Takes a model's feeds, and gives all its outputs.
Runner: TypeAlias = Callable[[Mapping[str, Value]], Sequence[Value]]

_SUFFIX = "ExecutionProvider"
_CPU = f"CPU{_SUFFIX}"
_OPTIONS_FROM_MODEL = "ORT_LOAD_CONFIG_FROM_MODEL"
_ADDRESS = re.compile("compute_stream|gpu_external")
#: The bytes that the arenas of one model's sessions may hold between them.
_ARENA_BUDGET = 192 << 20
#: Outputs smaller than this are cheap to allocate without an arena.
_BIG = 1 << 18
# onnxruntime's messages begin with a status code and a place in its C++ source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\[\w+InferenceError\] |\(op_type:\w+\): "
    r"|Non-zero status code returned while running \S+ node. Name:'[^']*' Status Message: "
    r"|\S+\.(?:cc|h|cpp):\d+ (?:(?:\S+ )*?\S*onnxruntime::.*?\)(?: const)?(?: \[with .*?\])? |\w+ )"
    r"(?:[^.]{0,200} was false\. (?=\S))?"
)


class OwnSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """A session that stepper opened, whose calls are therefore never the program's."""


class Runtime:
    """Opens the sessions of one model, all with the same providers and custom op libraries."""

    def __init__(
        self,
        providers: str | Sequence[Provider] = (),
        custom_ops: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
        borrowed_options: Any = None,
    ) -> None:
        """`borrowed_options` are a program's own, for custom ops whose libraries are not known."""
        named = [providers] if isinstance(providers, str) else providers
        paths = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
        self._providers = [*map(_provider, named or [_CPU])]
        #: Those of the custom ops.
        self.libraries = [os.fspath(path) for path in paths]
        self._borrowed_options = borrowed_options
        self._arena_bytes: Counter[Any] = Counter()
        others = [name.removesuffix(_SUFFIX) for name, _ in self._providers if name != _CPU]
        #: The providers that are tried before the CPU.
        self.accelerators = tuple(others)
        #: What `ni` says computed a node.
        self.name = f"onnxruntime, trying {', '.join(others)} first" if others else "onnxruntime"
        if others or self.libraries:
            self._check_that_all_loads()
        if not faulthandler.is_enabled():
            # A kernel that crashes ends the process. This prints the stack, which names the node.
            faulthandler.enable(2)

    def __getstate__(self) -> dict[str, Any]:
        """What another process gets: the providers without any addresses, and the libraries."""
        providers = [
            (name, {key: value for key, value in options.items() if not _ADDRESS.search(key)})
            for name, options in self._providers
        ]
        return {"_providers": providers, "libraries": self.libraries}

    def _check_that_all_loads(self) -> None:
        options = self.options()
        try:
            loaded = self.open(empty_model(), options).get_providers()
        except Exception as error:
            raise StepperError(f"onnxruntime cannot start: {plain_reason(error)}") from error
        # onnxruntime would go on without it, on the CPU.
        for name in {name for name, _ in self._providers} - set(loaded):
            raise StepperError(f"onnxruntime cannot load {name}. Are its libraries installed?")

    def options(self) -> Any:
        """New `SessionOptions` that know the custom ops."""
        options = onnxruntime.SessionOptions()
        # Errors come back as exceptions, so they need no logging.
        options.log_severity_level = 4
        # onnxruntime ignores this variable, by which other libraries are told to share the cores.
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            options.intra_op_num_threads = int(threads)
        for library in self.libraries:
            # A bare name would be looked for among the system's libraries only.
            path = Path(library).expanduser()
            try:
                options.register_custom_ops_library(
                    str(path.absolute()) if path.exists() else library
                )
            except Exception as error:
                reason = plain_reason(error)
                raise StepperError(f"Cannot load custom ops from {library}: {reason}") from error
        return options

    def open(self, model: bytes | str, options: Any) -> OwnSession:
        """A session on these providers. It ignores options in the model, which can write files."""
        setting = os.environ.pop(_OPTIONS_FROM_MODEL, None)
        try:
            session = OwnSession(model, options, self._providers, enable_fallback=0)
        finally:
            if setting is not None:
                os.environ[_OPTIONS_FROM_MODEL] = setting
        # Older versions ignore the keyword, and would move a failing run to the CPU.
        session.disable_fallback()
        return session

    def runner(self, model: ModelProto, *, has_state: bool = False) -> Runner:
        """Runs a model of one node, unoptimised. One that `has_state` stays in one session."""
        data = model.SerializeToString()
        try:
            plain = self._open_node(data, arena=False)
        except Exception:
            if self._borrowed_options is None or not model.graph.node[0].domain:
                raise
            with writing_no_files(self._borrowed_options) as options:
                return runner_of(self.open(data, options))
        if has_state:
            return plain
        return _Pooled(plain, partial(self._open_node, data, arena=True), self._arena_bytes).run

    def _open_node(self, model: bytes, *, arena: bool) -> Runner:
        options = self.options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = arena
        options.enable_mem_pattern = False
        # Dozens of sessions are alive, so their threads spin only in a run.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return runner_of(self.open(model, options))


class _Pooled:
    """Gives big outputs from a second session that has an arena, as far as the budget goes.

    Without an arena each is fresh pages from the system, which nearly doubles the time. But an
    arena never gives memory back, and the only one that sessions can share is the program's.
    """

    def __init__(self, plain: Runner, with_arena: Callable[[], Runner], held: Counter[Any]) -> None:
        """`held` has the bytes in the arena of each of a model's sessions."""
        self._plain = plain
        self._with_arena = cache(with_arena)
        self._held, self._key = held, object()
        self._sizes: dict[tuple[Any, ...], int] = {}
        self._in_use: WeakValueDictionary[int, Array] = WeakValueDictionary()

    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        shapes = tuple([getattr(value, "shape", None) for value in feeds.values()])
        # The outputs are likely as big as they last were or, the first time, as the inputs.
        size = self._sizes[shapes] if shapes in self._sizes else size_of([*feeds.values()])
        if size < _BIG or not self._fits(self._bytes_in_use() + size):
            outputs = self._plain(feeds)
        else:
            outputs = self._with_arena()(feeds)
            self._note(outputs)
        if max(size, actual := size_of(outputs)) >= _BIG:
            self._sizes[shapes] = actual
        return outputs

    def _note(self, outputs: Sequence[Value]) -> None:
        self._in_use.update({id(o): o for o in outputs if isinstance(o, np.ndarray)})
        if self._fits(in_use := self._bytes_in_use()):
            self._held[self._key] = max(self._held[self._key], in_use)
        else:
            # The arena goes when the last of its values does.
            self._with_arena.cache_clear()

    def _bytes_in_use(self) -> int:
        return sum(array.nbytes for array in self._in_use.values())

    def _fits(self, size: int) -> bool:
        return self._held.total() - self._held[self._key] + size <= _ARENA_BUDGET


def runner_of(session: Any) -> Runner:
    """Runs a session on numpy's values and ml_dtypes', unseen by any debugger."""
    # The base class's methods, since a script that is being debugged has the others replaced.
    base: Any = super(onnxruntime.InferenceSession, session)
    names = [output.name for output in session.get_outputs()]
    types = [each.type for each in (*session.get_inputs(), *session.get_outputs())]
    if any("complex" in name for name in types):
        raise TypeError("onnxruntime cannot exchange complex numbers with Python")
    if not any(map(is_raw, types)):
        if any("seq" in each.type or each.name in names for each in _feedable(session)):
            # Before 1.26, what is passed on as it came points into the feed, and is freed with it.
            return lambda feeds: deepcopy(base.run(names, feeds))
        return partial(base.run, names)
    if not all(name.startswith("tensor") and "string" not in name for name in types):
        raise TypeError("onnxruntime cannot exchange these types with Python in one call")

    def run(feeds: Mapping[str, Value]) -> Sequence[Value]:
        values = {name: to_ortvalue(value) for name, value in feeds.items()}
        return [*map(from_ortvalue, base.run_with_ort_values(names, values))]

    return run


def _feedable(session: Any) -> list[Any]:
    return [*session.get_inputs(), *session.get_overridable_initializers()]


@contextmanager
def writing_no_files(options: Any) -> Iterator[Any]:
    """A program's own options, changed for a moment so that a session writes and logs nothing."""
    with (
        replaced(options, "optimized_model_filepath", ""),
        replaced(options, "enable_profiling", False),
        replaced(options, "log_severity_level", 4),
    ):
        yield options


def empty_model() -> bytes:
    """A model that any session can open, for trying out options."""
    value = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    graph = helper.make_graph([], "empty", [value], [value])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    data: bytes = model.SerializeToString()
    return data


def _provider(given: Provider) -> tuple[str, dict[str, Any]]:
    """A provider's full name, from one such as `cuda`, and its options."""
    name, options = (given, {}) if isinstance(given, str) else given
    available = {each.removesuffix(_SUFFIX): each for each in onnxruntime.get_available_providers()}
    for short, full in available.items():
        if name.lower() in (short.lower(), full.lower()):
            # A captured CUDA graph replays the buffers of its first run, whatever is fed later.
            return full, {key: v for key, v in options.items() if not key.endswith("cuda_graph")}
    raise StepperError(
        f"This onnxruntime has no execution provider {name}. It has: {', '.join(available)}."
    )


def plain_reason(error: Exception) -> str:
    """An error of onnxruntime's, without its status code and its place in the C++ source."""
    return " ".join(_NOISE.sub("", str(error)).split()) or type(error).__name__
