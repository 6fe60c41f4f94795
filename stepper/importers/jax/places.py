"""Where in the user's program an equation comes from."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from jax.extend.core import JaxprEqn

from stepper.importers.jax import private
from stepper.importers.jax.jaxprs import helper_of
from stepper.sources import MARKER, SourceLine, belongs_to, is_plumbing, read_markers

# Scopes that JAX opens for itself. `einsum` has one too, named by its subscripts.
_RECOMPUTED = "rematted_computation"
_OWN_SCOPES = ("checkpoint", _RECOMPUTED)


@dataclass(frozen=True)
class Place:
    """JAX notes an equation's stack only as far out as the function that it is in.

    So a place is that of the call of that function, with the equation's own added to it.
    """

    lines: tuple[SourceLine, ...] = ()
    scopes: tuple[str, ...] = ()
    transforms: frozenset[str] = frozenset()
    #: The functions of JAX's own that it is in, such as `_var`.
    helpers: tuple[str, ...] = ()
    #: The instructions that led to it within its own function.
    instructions: tuple[tuple[int, int], ...] = ()

    def inside(self, equation: JaxprEqn) -> Place:
        """The place of an equation in a function that is called from here."""
        frames = private.frames_of(equation)
        lines = [line for frame in frames if (line := _line(*frame)) is not None]
        scopes = [s for s in private.scopes_of(equation) if s not in _OWN_SCOPES and "->" not in s]
        transforms = self.transforms | private.transforms_of(equation)
        if _RECOMPUTED in private.scopes_of(equation):
            # It runs in the backward pass, but is part of the forward one.
            transforms -= {"transpose"}
        return Place(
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
