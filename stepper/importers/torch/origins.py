"""Where a traced op came from: the user's call stack, and the path of its module."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from itertools import takewhile
from types import FrameType
from typing import Any

from torch import fx
from torch.fx.experimental.proxy_tensor import PythonKeyTracer

from stepper.importers.torch import private
from stepper.patches import Patch, around, patched
from stepper.sources import SourceLine, belongs_to, is_plumbing

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)(?:\n(?! *File ") +(.*))?', re.MULTILINE)
_GENERATED = "<eval_with_key>"


def trace_of(meta: Mapping[str, Any]) -> tuple[SourceLine, ...]:
    """The user's frames, innermost last. torch's own layers stand in only if there are none."""
    lines = _parse(meta.get("stack_trace") or "")
    return _users(lines) or tuple(line for line in lines if line.function == "forward")


@lru_cache(maxsize=1024)
def _parse(stack_trace: str) -> tuple[SourceLine, ...]:
    return tuple(
        SourceLine(file, int(line), function, code.strip())
        for file, line, function, code in _FRAME.findall(stack_trace)
        if not file.startswith(_GENERATED)
    )


def _users(lines: Iterable[SourceLine]) -> tuple[SourceLine, ...]:
    # The tracer calls through a lambda that it makes with `eval`.
    shim = ("<string>", "<lambda>")
    return tuple(
        each for each in lines if is_models(each.file) and (each.file, each.function) != shim
    )


def is_models(file: str) -> bool:
    """Whether a file can hold a model's own code, be it the user's or a library's."""
    return not (is_plumbing(file) or belongs_to(file, "torch") or file.startswith(_GENERATED))


def module_of(meta: Mapping[str, Any]) -> str:
    """The path of the module that a node with this `meta` was traced in."""
    paths = [path for path, _ in (meta.get("nn_module_stack") or {}).values()]
    return str(paths[-1]) if paths else ""


def user_line_of(error: Exception) -> SourceLine | None:
    """The innermost line of a model's own code that an error passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    if not any(frame.name == private.MODULE_CALL for frame in frames):
        return None
    lines = (SourceLine(frame.filename, frame.lineno or 0, frame.name) for frame in frames[::-1])
    return next(iter(_users(lines)), None)


def recording_origins(paths: Mapping[int, str]) -> AbstractContextManager[None]:
    """Have torch's tracers note the stack and the module on each node. `paths` is by module id.

    On their own they keep only functions named `forward`, and lose the lines of a nested graph.
    """
    return patched(PATCHES, _OriginNoter(paths))


class _OriginNoter:
    def __init__(self, paths: Mapping[int, str]) -> None:
        self._paths = paths
        #: The frames that led to the trace, which are no part of the model.
        self._outside = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}
        self._nodes_of = cache(lambda module: list(module.graph.nodes))

    def create_node(self, original: Callable[..., fx.Node], *args: Any, **kwargs: Any) -> fx.Node:
        node = original(*args, **kwargs)
        if node.op != "call_function":
            return node
        stack, module = [], None
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        for frame in takewhile(lambda frame: frame not in self._outside, frames):
            code = frame.f_code
            if code.co_name == private.MODULE_CALL:
                module = module or self._paths.get(id(frame.f_locals["self"]))
            elif not code.co_filename.startswith(_GENERATED):
                if code.co_name == "forward" or is_models(code.co_filename):
                    stack.append(_describe(frame))
            elif replayed := self._replayed_node(frame):
                stack.append(replayed.meta.get("stack_trace") or "")
                module = module or _replayed_module(replayed, self._paths)
        stack_trace = "\n".join(reversed(stack))
        # When a graph is traced again, the stack is torch's alone and the node has its old one.
        if _users(_parse(stack_trace)) or (any(stack) and not node.meta.get("stack_trace")):
            node.meta["stack_trace"] = stack_trace
        if module and module != module_of(node.meta):
            known = node.meta.get("nn_module_stack") or {}
            node.meta["nn_module_stack"] = {**known, module: (module, "torch.nn.Module")}
        return node

    def _replayed_node(self, frame: FrameType) -> fx.Node | None:
        """A nested graph runs as generated code, each line of which stands for a node."""
        owner = frame.f_locals.get("self")
        if not isinstance(owner, fx.GraphModule):
            return None
        position = private.node_at_line(owner, frame.f_lineno)
        return None if position is None else self._nodes_of(owner)[position]


PATCHES = [
    Patch(PythonKeyTracer, "create_node", around(_OriginNoter.create_node), "note an op's lines")
]


def _describe(frame: FrameType) -> str:
    line = SourceLine(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return f'  File "{line.file}", line {line.line}, in {line.function}\n    {line.code}'


def _replayed_module(node: fx.Node, paths: Mapping[int, str]) -> str | None:
    # In a branch, torch knows a module by its id, and its path only from the branch's closure.
    key = next(reversed(node.meta.get("nn_module_stack") or {}), "").partition("@")[0]
    return paths.get(int(key)) if key.isdigit() else module_of(node.meta)
