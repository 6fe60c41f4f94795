"""Where in the user's program an equation comes from, and which one a gradient belongs to.

The patches here make JAX keep more of that while it traces.
"""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, wraps
from types import CodeType, FrameType, FunctionType
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from stepper.engine.traits import traits_of
from stepper.graph import Node, Role
from stepper.importers.jax import private
from stepper.importers.jax.jaxprs import helper_of
from stepper.importers.jax.values import holds_inf
from stepper.internal_errors import guard
from stepper.patches import Patch, patched
from stepper.sources import MARKER, SourceLine, belongs_to, is_plumbing, is_users, read_markers

# Scopes that JAX opens for itself. `einsum` has one too, named by its subscripts.
_RECOMPUTED = "rematted_computation"
_OWN_SCOPES = ("checkpoint", _RECOMPUTED)


@dataclass(frozen=True)
class Location:
    """An equation's source lines, named scopes and transformations.

    JAX notes these only as far out as the function that the equation is in. So a location is that
    of the function's call, with the equation's own added to it.
    """

    lines: tuple[SourceLine, ...] = ()
    scopes: tuple[str, ...] = ()
    transforms: frozenset[str] = frozenset()
    #: The functions of JAX's own that it is in, such as `_var`.
    helpers: tuple[str, ...] = ()
    #: The instructions that led to it within its own function.
    instructions: tuple[tuple[int, int], ...] = ()

    def inside(self, equation: JaxprEqn) -> Location:
        """The location of an equation in a function that is called from here."""
        frames = private.frames_of(equation)
        lines = [line for frame in frames if (line := _line(*frame)) is not None]
        scopes = [s for s in private.scopes_of(equation) if s not in _OWN_SCOPES and "->" not in s]
        transforms = self.transforms | private.transforms_of(equation)
        if _RECOMPUTED in private.scopes_of(equation):
            # It runs in the backward pass, but is part of the forward one.
            transforms -= {"transpose"}
        return Location(
            (*self.lines, *lines),
            (*self.scopes, *scopes),
            transforms,
            (*self.helpers, *filter(None, [helper_of(equation)])),
            tuple(_up_to_bind(frames)),
        )

    @property
    def origin(self) -> Hashable:
        """Equal for an equation and those of its gradient."""
        return self.instructions, self.lines[-1:], self.scopes

    @property
    def module_and_trace(self) -> tuple[str, list[SourceLine]]:
        """The path of the module, and the stack."""
        layer, lines = read_markers(self.lines)
        return layer or "/".join(self.scopes), lines


@lru_cache(maxsize=8192)
def _line(code: CodeType, instruction: int) -> SourceLine | None:
    file = code.co_filename
    if belongs_to(file, "jax") or (is_plumbing(file) and not code.co_name.startswith(MARKER[:-1])):
        return None
    return SourceLine(file, private.line_of(code, instruction), code.co_name)


def _up_to_bind(frames: list[tuple[CodeType, int]]) -> list[tuple[int, int]]:
    """The frames up to the one in which JAX's function for the op binds its primitive."""
    end = len(frames)
    for number, (code, _) in reversed([*enumerate(frames)]):
        if not belongs_to(code.co_filename, "jax", "stepper"):
            break
        end = number if code.co_name == "bind" else end
    return [(id(code), instruction) for code, instruction in frames[:end]]


def link_gradients(locations: Mapping[Node, Location]) -> None:
    """Set `forward` on the nodes that are part of a gradient. They come in program order.

    A jaxpr does not link them. But the equations of a derivative have the origin of the equation
    that they differentiate. Some run beside it, to work out its slope, and the rest run backward,
    which JAX calls transposed.
    """
    forwards: dict[Hashable, list[Node]] = defaultdict(list)
    position = {node: number for number, node in enumerate(locations)}
    reached = len(locations)
    for node, location in locations.items():
        candidates = forwards[location.origin]
        if "transpose" in location.transforms:
            node.forward = _by_input(node, candidates) or next(
                # A line in a Python loop makes many nodes. The backward pass takes them in turn.
                (each for each in reversed(candidates) if position[each] <= reached),
                candidates[-1] if candidates else None,
            )
            reached = position[node.forward] if node.forward else reached
        elif (
            "jvp" in location.transforms
            and candidates
            and _is_slope(node, candidates[-1], locations)
        ):
            node.forward = candidates[-1]
        else:
            candidates.append(node)
            reached = len(locations)


def _by_input(node: Node, candidates: list[Node]) -> Node | None:
    """The candidate whose slope or result a backward node takes."""
    makers = (t.node.forward if t.node.forward in candidates else t.node for t in node.inputs)
    return min((m for m in makers if m in candidates), key=candidates.index, default=None)


def _is_slope(node: Node, forward: Node, locations: Mapping[Node, Location]) -> bool:
    """Whether a node only computes the derivative of `forward`, for the backward pass to use.

    JAX computes it during the forward pass and at the same source line, as `cos(x)` for `sin(x)`.
    """
    traits = traits_of(forward)
    if node.op == forward.op or node.role is not Role.OP or traits.adds or traits.layout:
        return False
    users = (user for tensor in node.outputs for user in tensor.consumers if user in locations)
    return all(
        user.bodies
        or "transpose" in locations[user].transforms
        or locations[user].origin == locations[node].origin
        for user in users
    )


class _SharedPatches:
    """Several threads may trace at once. The first applies the patches, the last undoes them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undo.enter_context(patched([*PATCHES, *_nnx_patches()]))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


#: A `with` block in which equations get their NNX modules, and the lines of custom derivatives.
noting_locations = _SharedPatches().applied


def _nnx_patches() -> Iterator[Patch]:
    """A patch for each class of NNX module that the program has defined so far."""
    nnx = sys.modules.get("flax.nnx")
    for cls in _subclasses(nnx.Module) if nnx and hasattr(nnx, "Module") else ():
        if isinstance(vars(cls).get("__call__"), FunctionType):
            yield Patch(cls, "__call__", _scoped, "give each equation its module")


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


def _with_own_line(current: Callable[[], Any]) -> Callable[[], Any]:
    """Keep the user's lines in a custom derivative, which JAX gives the forward call's stack."""

    def source_info() -> Any:
        frame: FrameType | None = sys._getframe(1)
        with guard:
            while frame is not None and not private.is_interpreter(frame.f_code):
                if is_users(frame.f_code.co_filename):
                    return private.with_this_stack(current())
                frame = frame.f_back
        return current()

    return source_info


def _keeping_overflows(fold: Callable[..., Any]) -> Callable[..., Any]:
    """Stop JAX folding a cast that overflows, which would look like an Inf that was written."""

    def fold_if_it_fits(primitive: Any, tracers: Sequence[Any], *rest: Any) -> Any:
        with np.errstate(over="ignore"):
            folded = fold(primitive, tracers, *rest)
        with guard:
            is_inf = folded and holds_inf(folded[0])
            overflows = is_inf and not holds_inf(private.known_value(tracers[0]))
        return None if overflows else folded

    return fold_if_it_fits


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[Any] = []


_running = _Running()


def _scoped(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an NNX module's `__call__` in a named scope, as Linen does by itself.

    The scope is the module's path within the module that calls it.
    """

    @wraps(call)
    def scoped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        running = _running.modules
        if running and running[-1] is self:
            return call(self, *args, **kwargs)
        inside = sys.modules["flax.nnx"].iter_modules(running[-1]) if running else ()
        path = next((path for path, module in inside if module is self), [type(self).__name__])
        running.append(self)
        try:
            with jax.named_scope("/".join(map(str, path))):
                return call(self, *args, **kwargs)
        finally:
            running.pop()

    return scoped


PATCHES = [
    Patch(private.SOURCE_INFO, "current", _with_own_line, "keep the lines of a custom derivative"),
    Patch(
        private.FOLDING, "try_constant_folding", _keeping_overflows, "keep a cast that overflows"
    ),
]
