"""All that is used of JAX's private names. A test pins each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax._src import api, array, callback, core, pjit, source_info_util, traceback_util, util
from jax._src.interpreters import ad, partial_eval
from jax._src.lax import lax
from jax._src.lib import xla_client
from jax._src.random import prng
from jax._src.source_info_util import Scope, Transform
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from stepper.internal_errors import forward

#: `jax.jit` as it is before a host has taken it over.
jit: Callable[..., Any] = api.jit
#: The class of the arrays that a program holds.
ARRAY = array.ArrayImpl
#: The trace that computes each primitive at once.
EvalTrace = core.EvalTrace
#: The module whose `current()` gives a new equation its stack and its scopes.
SOURCE_INFO = source_info_util
#: The module whose `try_constant_folding` casts a plain number at once.
FOLDING = partial_eval
#: The module whose `pure_callback_impl` calls the Python function of a `pure_callback`.
CALLBACKS = callback
#: The kinds of random keys by name, and primitives that only compute and that JAX does not list.
GENERATORS = prng.prngs
MORE_PRIMITIVES = (prng.random_wrap_p, prng.random_unwrap_p, lax.stack_p, lax.unstack_p)
#: Whether no transformation, such as `jit`, `grad` or `vmap`, is in progress.
is_outermost = core.trace_state_clean


class Staged(NamedTuple):
    """A traced call of a jitted function: its jaxpr, and the arguments that are not static."""

    jaxpr: ClosedJaxpr
    arguments: Sequence[Any]
    donated: Sequence[bool]
    results_tree: Any


@traceback_util.api_boundary  # type: ignore[untyped-decorator]
def stage(jitted: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Staged:
    """Trace a call. The call itself uses the same cache, so the Python code runs only once."""
    found, arguments = forward(
        pjit._infer_params, jitted._fun, jitted._jit_info, args, dict(kwargs)
    )
    return Staged(found.params["jaxpr"], arguments, found.params["donated_invars"], found.out_tree)


def name_of(jitted: Any) -> str:
    """What the equation is called that a jitted function leaves in another's jaxpr."""
    return str(util.fun_name(jitted._fun))


def new_equation(
    primitive: Any, inputs: Sequence[Any], outputs: Sequence[Any], params: Mapping[str, Any]
) -> JaxprEqn:
    """An equation that has the stack, the scopes and the settings of this moment."""
    return core.new_jaxpr_eqn(
        inputs, outputs, primitive, params, core.no_effects, source_info_util.current()
    )


def new_jaxpr(
    constants: Sequence[Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    equations: Sequence[Any],
) -> Jaxpr:
    """A jaxpr of these variables and equations."""
    notes = core.DebugInfo("stepper", "recording", None, None)
    return Jaxpr(constants, inputs, outputs, equations, core.no_effects, notes)


def like(value: Any, kind: Any) -> Any:
    """A value as an array of JAX's that is weakly typed if this type is."""
    return lax._convert_element_type(value, kind.dtype, weak_type=kind.weak_type)


def without_dead_equations(closed: ClosedJaxpr) -> ClosedJaxpr:
    """A jaxpr with the same inputs, and only what its results and effects need."""
    live, _ = partial_eval.dce_jaxpr(closed.jaxpr, True, instantiate=True)
    return ClosedJaxpr(live, closed.consts)


def bind(equation: JaxprEqn, inputs: Sequence[Any], params: Mapping[str, Any]) -> Sequence[Any]:
    """An equation's outputs for other inputs, under the settings that it was traced with."""
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


def scopes_of(equation: JaxprEqn) -> list[str]:
    """The named scopes that an equation was made in, from the outside in."""
    stack = equation.source_info.name_stack.stack
    if equation.primitive.name == "remat2" and stack.count(Transform("jvp")) > 1:
        # Its gradient has the scopes of its call twice over.
        stack = stack[: -1 - stack[::-1].index(Transform("jvp"))]
    return [each.name for each in stack if isinstance(each, Scope)]


def transforms_of(equation: JaxprEqn) -> set[str]:
    """The transformations that made an equation, such as `jvp` and `transpose`."""
    stack = equation.source_info.name_stack.stack
    return {each.name for each in stack if isinstance(each, Transform)}


def frames_of(equation: JaxprEqn) -> list[tuple[CodeType, int]]:
    """The code and the instruction of each frame that made an equation, innermost last."""
    traceback = equation.source_info.traceback
    return [*zip(*traceback.raw_frames(), strict=True)][::-1] if traceback else []


def line_of(code: CodeType, instruction: int) -> int:
    """The line of one of `frames_of`."""
    return int(xla_client.Traceback.code_addr2line(code, instruction))


def is_interpreter(code: CodeType) -> bool:
    """Whether a frame is one that goes through a jaxpr, and lends each equation's stack."""
    return code.co_filename == ad.__file__ or code is core.eval_jaxpr.__code__


def with_this_stack(source_info: Any) -> Any:
    """What an equation notes of its origin, with Python's real stack and not one that was lent."""
    return source_info.replace(traceback=xla_client.Traceback.get_traceback())


def known_value(tracer: Any) -> Any:
    """The number that `try_constant_folding` has found behind one of its inputs."""
    return tracer.get_const()


def generator_name(kind: Any) -> str:
    """The name in `GENERATORS` for a type of keys."""
    return str(kind.dtype._impl.name)


def is_generator(param: Any) -> bool:
    """Whether a primitive's parameter is one of `GENERATORS`."""
    return isinstance(param, prng.PRNGImpl) and param.name in GENERATORS


def is_partitionable(equation: JaxprEqn) -> bool:
    """What the option `jax_threefry_partitionable` was when an equation was made."""
    with equation.ctx.manager:
        return bool(jax.config.jax_threefry_partitionable)


def scan_sizes(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are the same in every pass, and how many are carried."""
    if jax.__version_info__ < (0, 11):
        return params["num_consts"], params["num_carry"]
    shared, carried, _ = params["ft_in"].unpack()
    return len(shared), len(carried)
