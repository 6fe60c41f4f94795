"""`st.load`, `st.check`, `st.diff` and the prompt on JAX functions."""

import inspect
import random
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import stepper as st

X = jnp.array([[0.0, 1.0, 2.0], [3.0, -1.0, 0.5]])


def marked(thing):
    """The file and the line that ends in `# here`, as a report's source begins."""
    lines, first = inspect.getsourcelines(thing)
    number = next(n for n, line in enumerate(lines, first) if line.rstrip().endswith("# here"))
    return f"{__file__}:{number}:"


def random_program(draw, depth):
    """A function from a (2, 3) array to another, with nested transformations."""
    inner = (lambda: random_program(draw, depth - 1)) if depth else (lambda: jnp.sin)
    f, g, count, reverse = inner(), inner(), draw.randrange(4), draw.random() < 0.5
    doubled = jax.custom_vjp(f)
    doubled.defvjp(lambda x: (f(x), None), lambda _, slope: (2 * slope,))

    def scan(x):
        last, rows = lax.scan(lambda c, row: (f(c) + row, c[0] * row), x, x, reverse=reverse)
        return last + rows

    def loop_for_each_row(x):
        goes_on = lambda state: state[0] < 2  # noqa: E731
        step = lambda state: (state[0] + 1, jnp.cos(state[1]))  # noqa: E731
        x = lax.stop_gradient(x)
        return jax.vmap(lambda row: lax.while_loop(goes_on, step, (row[0], row))[1])(x)

    return draw.choice(
        [
            lambda x: f(x) * 0.5 - g(x),
            lambda x: jax.nn.softmax(f(x) @ x.T) @ g(x),
            lambda x: lax.cond(x.sum() > 1, f, g, x),
            lambda x: lax.switch(jnp.argmax(x[0]), [f, g, jnp.tanh], x),
            lambda x: lax.fori_loop(0, count, lambda i, c: f(c) + i, x),
            lambda x: jax.grad(lambda y: (f(y) * y).mean())(x),
            lambda x: jax.vmap(f)(jnp.stack([x, -x])).sum(0),
            lambda x: f(x) + jax.random.normal(jax.random.key(count), x.shape),
            lambda x: jax.nn.relu(f(x))[::-1].at[0, count].add(1.0),
            lambda x: jnp.sort(f(x), axis=1) + jnp.cumsum(g(x), axis=0),
            jax.jit(f),
            jax.checkpoint(f),
            doubled,
            scan,
            loop_for_each_row,
        ]
    )


@pytest.mark.parametrize("seed", range(24))
def test_stepping_agrees_with_jit(seed):
    program = random_program(random.Random(seed), 2)
    (stepped,) = st.load(program, (X,)).run()
    np.testing.assert_allclose(stepped, jax.jit(program)(X), rtol=1e-4, atol=1e-5)


def test_pytrees_are_named_by_their_paths():
    def model(params, batch, *, scale):
        return {"sum": (batch["x"] @ params["layers"][0]["w"] * scale).sum(), "same": batch["x"]}

    params = {"layers": [{"w": jnp.ones((3, 2))}]}
    sess = st.load(model, (params, {"x": X}), {"scale": 3})
    assert [tensor.name for tensor in sess.graph.inputs] == ["batch.x"]
    assert sess.run("output.sum") == 33
    assert sess.run("output.sum", {"batch.x": X * 2, "params.layers.0.w": np.eye(3, 2)}) == 18


def test_keys_static_and_donated_arguments_and_bfloat16():
    @partial(jax.jit, static_argnames="shape", donate_argnums=0)
    def noisy(x, key, shape):
        key, other = jax.random.split(key)
        return x + jax.random.uniform(other, shape, jnp.bfloat16), key

    x, key = jnp.ones(3, jnp.bfloat16), jax.random.key(7)
    sess = st.load(noisy, (x, key), {"shape": (3,)})
    value, words = sess.run(None, {"key": jax.random.key(8)})
    assert not x.is_deleted()
    expected, next_key = noisy(x, jax.random.key(8), shape=(3,))
    assert (value.dtype, value.tolist()) == (jnp.bfloat16, expected.tolist())
    assert words.tolist() == jax.random.key_data(next_key).tolist()


def test_a_loop_is_a_frame():
    def countdown(x):
        def step(left, taken):
            return left - taken, jnp.log(left - taken)  # here

        return lax.scan(step, x, jnp.array([1.0, 1.0, 2.0]))

    report = st.check(countdown, (jnp.float32(3),))
    assert (report.cause, report.frames[0]["iteration"]) == ("log of a negative number", 2)
    assert report.source.startswith(marked(countdown))


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, jax.vmap, lambda f: f])
def test_no_wrapper_hides_the_line_of_a_gradient(wrap):
    def root(x):
        shifted = x + 1
        return jnp.sqrt(shifted)  # here

    report = st.check(jax.grad(lambda x: wrap(root)(x).sum()), (X,))
    assert report.source.startswith(marked(root))
    assert report.forward.startswith("sqrt")
    assert report.cause == "division by 0, as the slope of sqrt is infinite at 0"


def test_the_line_in_a_custom_derivative_is_named():
    @jax.custom_vjp
    def clipped(x):
        return x

    def backward(_, slope):
        return (slope / (slope - 1),)  # here

    clipped.defvjp(lambda x: (x, None), backward)
    report = st.check(jax.grad(lambda x: clipped(x).sum()), (X,))
    assert report.source.startswith(marked(backward))


def test_gradients_in_a_python_loop_find_their_own_forward_nodes():
    def loss(x):
        for size in (4, 5, 6):
            x = jnp.tanh(x @ jnp.ones((x.shape[1], size)))
        return x.sum()

    nodes = st.load(jax.grad(loss), (X,)).graph.nodes.values()
    backward = [node for node in nodes if node.op == "dot_general" and node.forward]
    assert [node.forward.outputs[0].shape for node in backward] == [(2, 6), (2, 5), (2, 4)]


class Head(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.log(nn.Dense(2, kernel_init=nn.initializers.zeros)(x))  # here


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.remat(Head)(name="head")(nn.Dense(3)(x)) * 0


def test_a_node_has_its_linen_modules_path():
    variables = Net().init(jax.random.key(0), X)
    report = st.check(Net().apply, (variables, X))
    assert (report.module, report.cause) == ("Net/head", "log of 0")
    assert report.source.startswith(marked(Head))
    nodes = st.load(jax.grad(lambda v: Net().apply(v, X).sum()), (variables,)).graph.all_nodes()
    dots = {node.module for node in nodes if node.op == "dot_general" and node.forward}
    assert dots == {"Net/Dense_0", "Net/head/Dense_0"}


def test_an_nnx_module_has_paths_and_is_left_as_it_was(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    sess = st.load(model, (X,))
    assert sess.graph.get("Sequential/layers/0/dot_general").node.inputs[1].name == (
        "model.layers.0.kernel"
    )
    # The same dropout mask shows that the module's generator has not moved.
    np.testing.assert_allclose(sess.run("output"), model(X), rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.where(x > 0, jnp.log(x), 0),
        lambda x: jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf)),
        lambda x: jnp.where(x > 0, x, -jnp.inf),
        lambda x: jnp.nanmean(jnp.sqrt(x)) + jnp.var(x),
        lambda x: jnp.nanmedian(jnp.sqrt(x)),
    ],
)
def test_what_is_masked_is_clean(function):
    with jax.debug_nans(), jax.debug_infs(), pytest.raises(FloatingPointError):
        function(X)
    assert st.check(function, (X,)).ok


def test_an_overflow_that_leaves_zeros_is_found():
    def normalize(x):
        squares = x * x  # here
        return x / jnp.sqrt(squares.mean())

    report = st.check(normalize, (jnp.full(4, 300, jnp.float16),))
    assert (report.cause, report.source.startswith(marked(normalize))) == (
        "overflows float16",
        True,
    )


def test_the_nan_of_an_index_out_of_range_says_so():
    report = st.check(lambda table, ids: jnp.take(table, ids, axis=0), (X, jnp.array([1, 2])))
    assert "index 2 " in report.cause
    assert "table has the size 2 on axis 0" in report.cause


def test_an_effect_happens_once():
    calls = []

    def next_number():
        calls.append(None)
        return np.float32(-len(calls))

    def root(x):
        return jnp.sqrt(io_callback(next_number, jax.ShapeDtypeStruct((), jnp.float32)) + x)

    assert st.check(root, (X,)).cause == "square root of a negative number"
    assert len(calls) == 1


def test_what_cannot_be_seen_is_refused():
    mesh = jax.make_mesh((1,), ["devices"])
    spread = jax.shard_map(jnp.log, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with pytest.raises(st.errors.StepperError, match="cannot look inside pmap or shard_map"):
        st.check(spread, (X,))
    with pytest.raises(st.errors.StepperError, match="cannot trace <lambda>: TracerBoolConv"):
        st.check(lambda x: x if x[0, 0] else -x, (X,))


def test_the_prompt_injects_and_goes_back():
    commands = ["inject exp np.ones((2, 3))", "cont output", "pt output", "back"]
    assert "\n6.0\n" in st.debug(lambda x: jnp.exp(x).sum(), (X,), commands=commands)


def test_stepping_is_held_against_jit():
    assert st.diff(lambda x: jax.nn.gelu(x) @ x.T, args=(X,)).ok


@pytest.mark.parametrize("jax_is_reference", [False, True])
def test_a_port_from_pytorch_is_checked(jax_is_reference):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 8), torch.nn.GELU(), torch.nn.Linear(8, 8)
    original, x = torch.nn.Sequential(*layers), torch.randn(5, 3)
    params = [(each.weight.detach().numpy().T, each.bias.detach().numpy()) for each in layers[::2]]

    def port(params, data, approximate=False):
        hidden = data @ params[0][0] + params[0][1]
        hidden = jax.nn.gelu(hidden, approximate=approximate)  # here
        return hidden @ params[1][0] + params[1][1]

    def compare(params, **options):
        sides = original, partial(port, params, **options)
        return st.diff(
            *(sides[::-1] if jax_is_reference else sides), args=(x,), rtol=1e-5, atol=1e-6
        )

    assert compare(params).ok
    report = compare(params, approximate=True)
    assert (report.reference["source"] if jax_is_reference else report.source).startswith(
        marked(port)
    )
    report = compare([params[0], (params[1][0].T, params[1][1])])
    assert report.cause.startswith(
        f"the weight {'2.weight' if jax_is_reference else 'params.1.0'} is"
    )


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: jnp.median(jnp.log(x - 0.25)), "log of a negative number"),
        (lambda x: jax.random.choice(jax.random.key(0), 3, p=x[0] * 0 / x[0, 0]), "0 / 0"),
        (lambda x: jnp.linalg.slogdet(jnp.outer(x[0], x[0]))[1], "the matrix is singular"),
        (lambda x: jnp.linalg.cholesky(-x @ x.T), "the matrix is not positive definite"),
        (lambda x: jnp.var(x[0, :1], ddof=1), "the variance of too few elements"),
        (lambda x: (x[1] * 20000).astype(jnp.float16) / 70000, "overflows float16"),
        (lambda x: jnp.where(x > 0, x, -jnp.inf).mean(), "the constant"),
        (jax.value_and_grad(lambda x: -jnp.where(x > 0, x, -jnp.inf)[0, 0]), "the constant"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_the_causes_in_jaxs_own_functions(function, cause, capfd):
    assert st.check(function, (X,)).cause.startswith(cause)
    assert capfd.readouterr().err == ""
