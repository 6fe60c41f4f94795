"""Pins what is used of JAX's private names."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import set_current_trace

from stepper.importers.jax import private


def equations(function, *args):
    return private.stage(private.jit(function), args, {}).jaxpr.eqns


def test_a_staged_call_is_traced_once_and_has_no_static_argument():
    traced = []

    def scaled(x, factor, y):
        traced.append(factor)
        return {"sum": x * factor + y}

    jitted = private.jit(scaled, static_argnums=1, donate_argnums=2)
    staged = private.stage(jitted, (1.0, 3), {"y": 2.0})
    assert (staged.arguments, staged.donated) == ([1.0, 2.0], (False, True))
    assert staged.results_tree.unflatten([5]) == jitted(1.0, 3, y=2.0)
    assert (traced, private.name_of(jitted)) == ([3], "scaled")


def test_an_equation_has_its_scopes_transforms_and_frames():
    def inner(x):
        with jax.named_scope("layer"):
            return jnp.sin(x)

    last = equations(jax.grad(inner), 1.0)[-1]
    assert (private.scopes_of(last), private.transforms_of(last)) == (
        ["layer"],
        {"jvp", "transpose"},
    )
    (frame,) = [each for each in private.frames_of(last) if each[0] is inner.__code__]
    assert private.line_of(*frame) == inner.__code__.co_firstlineno + 2


def test_a_nested_function_has_no_frame_of_its_first_caller():
    (call,) = equations(lambda x: jnp.linalg.norm(x), jnp.ones(2))
    files = {
        code.co_filename for e in call.params["jaxpr"].eqns for code, _ in private.frames_of(e)
    }
    assert files
    assert __file__ not in files


def test_dead_equations_go_and_inputs_stay():
    jaxpr = jax.make_jaxpr(lambda x, y: (jnp.sin(y), jnp.cos(x))[1])(1.0, 2.0)
    live = private.without_dead_equations(jaxpr)
    assert (len(live.in_avals), [each.primitive.name for each in live.eqns]) == (2, ["cos"])
    assert private.bind(live.eqns[0], [0.0], live.eqns[0].params) == [1]


def test_a_trace_of_ones_own_is_not_the_outermost():
    assert private.is_outermost()
    with set_current_trace(private.EvalTrace()):
        assert not private.is_outermost()


@pytest.mark.parametrize("name", ["threefry2x32", "rbg"])
def test_a_key_names_its_generator(name):
    assert private.generator_name(jax.random.key(0, impl=name)) == name
    assert private.is_generator(private.GENERATORS[name])
