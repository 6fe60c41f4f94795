"""`stepper check SCRIPT` and `stepper SCRIPT` on JAX programs."""

import io
import json
import math
import pickle
import runpy
import sys
import textwrap
from contextlib import redirect_stdout

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from stepper.engine.host import HostOptions
from stepper.importers.jax.host import HOST
from tests.support import stepper

IMPORTS = "import jax, jax.numpy as jnp, numpy as np, optax\nfrom functools import partial\n"
LINEN = """
    import flax.linen as nn
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.linalg.norm(nn.Dense(2, use_bias=False)(x), axis=-1)  # here
    optimizer = optax.adam(0.1)
    params = jax.jit(Net().init)(jax.random.key(0), jnp.ones((2, 3)))
    state = jax.jit(optimizer.init)(params)
    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, x):
        print("traced")
        loss, grads = jax.value_and_grad(lambda p: Net().apply(p, x).mean())(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss
    for number in range(1, 8):
        params, state, loss = step(params, state, np.full((2, 3), number != BAD, "f"))
        print(float(loss).hex())
"""
NNX = """
    from flax import nnx
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.inner = nnx.Linear(3, 2, use_bias=False, rngs=rngs)
        def __call__(self, x):
            return jnp.linalg.norm(self.inner(x), axis=-1)  # here
    model = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    @nnx.jit
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: model(x).mean())(model)
        optimizer.update(model, grads)
        return loss
    for number in range(1, 8):
        print(float(step(model, optimizer, jnp.ones((2, 3)) * (number != BAD))).hex())
"""
EAGER = """
    def loss(w, x):
        print("called")
        if x.sum() > 100:
            return 0.0
        return jnp.sqrt(jax.nn.softplus(x[0]).sum() * (x @ w)).sum()  # here
    w, optimizer = jnp.ones(3), optax.adam(0.01)
    state = optimizer.init(w)
    for number in range(1, 8):
        x = jnp.ones((2, 3)) * (number != BAD) * number
        updates, state = optimizer.update(jax.grad(loss)(w, x), state)
        w = optax.apply_updates(w, updates)
        print(float(w[0]).hex())
"""


@pytest.fixture
def script(tmp_path):
    def write(text, bad=0):
        text = IMPORTS + textwrap.dedent(text).replace("BAD", str(bad))
        (path := tmp_path / "train.py").write_text(text)
        return path

    return write


def check(path, *options):
    done = stepper("check", path, "--json", *options)
    return done.status, json.loads(done.out)


@pytest.mark.parametrize("text", [LINEN, NNX, EAGER], ids=["linen", "nnx", "eager"])
def test_a_training_loop(script, text, request):
    if text is NNX:
        request.getfixturevalue("nnx")
    status, report = check(script(text, bad=3))
    assert (status, report["run"], report["source"].endswith("# here")) == (1, 3, True)
    assert report.get("module") == (None if text is EAGER else "Net")
    done = stepper("check", path := script(text))
    assert done.out == f"{plain_output(path)}Clean: no NaN or Inf matters in 7 calls.\n"


def test_donated_arguments_can_be_looked_at_after_a_finding(script):
    done = stepper("check", script(LINEN, bad=2), "-c", "pt state.0.count")
    assert done.out.endswith("\n1\n")


DONATING = """
    @partial(jax.jit, donate_argnums=(0, 1))
    def step(w, kept, x):
        return w + jnp.log(x) / (1 + jnp.exp(-x * GATE)), kept
    w, kept = jnp.zeros(2), jnp.ones(2)
    try:
        for number in range(1, 8):
            before = w, kept
            w, kept = step(w, kept, -1.0 if number == BAD else 2.0)
            print([each.is_deleted() for each in before], w + 0, kept + 0)
    finally:
        print("finally", w, kept)
"""


def plain_output(path):
    with redirect_stdout(io.StringIO()) as plain:
        runpy.run_path(str(path))
    return plain.getvalue()


@pytest.mark.parametrize("gate", ["1", "-100"], ids=["screened", "stepped"])
def test_donated_arguments_are_deleted_as_without_stepper(script, gate):
    path = script(DONATING.replace("GATE", gate))
    assert "[True, True]" in (plain := plain_output(path))
    assert stepper("check", path).out == f"{plain}Clean: no NaN or Inf matters in 7 calls.\n"


def test_a_donated_array_that_jax_spares_is_spared(script):
    path = script("""
        step, w = jax.jit(lambda w: w + 1, donate_argnums=0), jnp.zeros(64)
        for number in range(7):
            before, view = w, np.asarray(w) if number == 5 else None
            w = step(w)
            if number == 5:
                print(before.is_deleted())
    """)
    assert stepper("check", path).out.splitlines()[:-1] == plain_output(path).splitlines()


def test_finally_sees_the_donated_state_from_before_the_faulty_step(script):
    path = script(DONATING.replace("GATE", "1"), bad=3)
    after_two_steps = plain_output(path).splitlines()[1].removeprefix("[True, True] ")
    done = stepper("check", path)
    assert (done.status, done.out.splitlines()[-1]) == (1, f"finally {after_two_steps}")


@pytest.mark.parametrize(
    "step",
    [
        "jax.jit(lambda w: w + draw(w), donate_argnums=0)",
        "jax.jit(lambda w: w + jax.lax.map(lambda _: draw(0.0), jnp.ones(3)).prod())",
        "jax.jit(lambda w: w + draw(w) + 1 / (1 + jnp.exp(200 + w)))",
        "jax.grad(lambda w: w * draw(jax.lax.stop_gradient(w)))",
    ],
    ids=["donated", "in a loop", "stepped", "outside jit"],
)
def test_a_callback_with_state_is_called_as_without_stepper(script, step):
    path = script(f"""
        rng = np.random.default_rng(0)
        def draw(w):
            return jax.pure_callback(lambda w: np.float32(rng.normal()), jnp.float32(0), w)
        step, w = {step}, jnp.float32(0)
        for _ in range(6):
            print(float(w := step(w)).hex())
        print(rng.normal())
    """)
    done = stepper("check", path)
    assert (done.status, done.out.splitlines()[:-1]) == (0, plain_output(path).splitlines())


def test_the_nan_of_a_callback_with_state_is_found(script):
    path = script("""
        numbers = iter([1, -1, 1, 1, 1, 1])
        def draw(x):
            return jax.pure_callback(lambda x: np.float32(next(numbers)), x, x)
        jax.jit(lambda xs: jax.lax.map(lambda x: jnp.log(draw(x)), xs))(jnp.ones(3))
    """)
    assert check(path)[1]["cause"] == "log of a negative number"


@pytest.mark.parametrize("function", ["traits.meaning", "jaxprs.is_frame", "private.name_of"])
def test_an_error_of_steppers_is_neither_swallowed_nor_the_programs(script, function, monkeypatch):
    monkeypatch.setattr(f"stepper.importers.jax.{function}", lambda *_: {}["planted"])
    path = script("""
        try:
            jax.jit(lambda x: 1 / (1 + jnp.exp(x)))(200.0)
        except Exception:
            print("caught")
    """)
    done = stepper("check", path)
    assert (done.status, "caught" in done.out) == (2, False)
    assert "stepper itself failed, with KeyError: 'planted'" in done.out + done.err


def test_an_injection_reaches_the_program(script):
    path = script("""
        scaled = jax.jit(lambda x, key: {"y": jnp.exp(x) * 2, "key": jax.random.fold_in(key, 1)})
        for _ in range(2):
            got = scaled(0.0, jax.random.key(0))
            print("got", got["y"], got["y"].weak_type, got["key"].dtype)
    """)
    done = stepper(path, typed="inject exp 21\nrun --keep\nrun\nrun\nrun\n")
    got = [line for line in done.out.splitlines() if line.startswith("got")]
    assert got == ["got 42.0 True key<fry>", "got 2.0 True key<fry>"]


def test_a_print_happens_once_although_its_call_is_stepped(script):
    path = script("""
        @jax.jit
        def gate(x):
            jax.debug.print("seen {}", x)
            return x / (1 + jnp.exp(-x))
        gate(-200.0), gate(1.0), jax.effects_barrier()
    """)
    assert stepper("check", path).out.splitlines()[:-1] == ["seen -200.0", "seen 1.0"]


@pytest.mark.parametrize(
    "way",
    [
        'jax.debug.print("loss {}", y)',
        'jax.debug.print("is good {}", y > 0)',
        "jax.debug.callback(lambda y: None, y)",
        "jax.experimental.io_callback(lambda y: None, None, y)",
    ],
)
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_nan_that_is_only_printed_or_logged_is_a_finding(script, way, is_masked):
    status, report = check(
        script(f"""
        @jax.jit
        def log(x):
            y = jnp.log(x)  # here
            y = jnp.where(x > 0, y, -jnp.inf) if {is_masked} else y
            {way}
        log(1.0), log(-1.0), jax.effects_barrier()
    """)
    )
    assert status == (not is_masked)
    assert is_masked or (report["run"], report["source"].endswith("# here")) == (2, True)
    assert "real_results" not in report


def test_a_print_under_grad_outside_jit_is_seen(script):
    path = script("""
        def loss(w):
            jax.debug.print("seen {}", jnp.log(w))  # here
            return w * w
        jax.grad(loss)(1.0), jax.grad(loss)(-1.0)
    """)
    done = stepper("check", path)
    assert (done.status, done.out.count("seen 0.0"), done.out.count("seen nan")) == (1, 1, 1)
    assert "# here" in done.out


def test_a_step_that_logs_through_io_callback_keeps_its_compiled_results(script):
    # Compiled, a product with a one-hot row passes over the -inf.
    path = script("""
        @jax.jit
        def step(legal):
            scores = jax.nn.log_softmax(jnp.where(legal, 0.0, -jnp.inf))
            loss = -(jax.nn.one_hot(0, 3) * scores).sum()
            jax.experimental.io_callback(lambda loss: print(f"logged {loss:.3f}"), None, loss)
        step(jnp.array([True, True, False])), jax.effects_barrier()
    """)
    done = stepper("check", path)
    assert (done.status, done.out.splitlines()[:-1]) == (0, ["logged 0.693"])


def test_a_jitted_step_in_a_loop_outside_jit_is_seen(script):
    status, report = check(
        script("""
        step = jax.jit(lambda x, _: (jnp.log(x), None))  # here
        jax.vmap(jnp.sin)(jnp.ones(3))
        jax.lax.scan(step, 2.0, length=4)
    """)
    )
    assert (status, report["run"], report["frames"][0]["iteration"]) == (1, 1, 2)


@pytest.mark.parametrize("call", ["jax.pmap(jnp.log)(x)", "jax.jit(jnp.log).lower(x).compile()(x)"])
def test_what_cannot_be_stepped_is_not_clean(script, call):
    text = f"x = jnp.ones((1, 2)) * BAD\njax.jit(jnp.sin)(x)\n{call}"
    assert check(script(text, bad=1))[0] == 2
    assert check(script(text, bad=-1))[1]["kind"] == "nan"


def test_a_watched_function_can_be_a_method_and_be_pickled():
    with HOST.watching(lambda pending: pending.unwatched(), HostOptions()):

        class Scaler:
            scale = jax.jit(lambda self, x: x * 2, static_argnums=0)

        assert Scaler().scale(2) == 4
        pickled = pytest.importorskip("cloudpickle").dumps(jax.jit(abs))
    assert b"stepper" not in pickled
    assert pickle.loads(pickled)(-2) == 2


def looks_clean(function, *calls):
    answers = []
    with HOST.watching(lambda pending: answers.append(pending.looks_clean()), HostOptions()):
        jitted = jax.jit(function)
        for argument in calls:
            jitted(argument)
    return answers


def masked(x):
    return jnp.where(jnp.arange(3) < 2, x, -jnp.inf)


def in_a_loop(function):
    return lambda x: lax.scan(lambda c, _: (c, function(c)), x, length=2)[1]


def in_a_while(function):
    step = lambda state: (state[0] + 1, state[1] + function(x=state[2]).sum(), state[2])  # noqa: E731
    return lambda x: lax.while_loop(lambda state: state[0] < 2, step, (0, 0.0, x))[1]


def in_a_branch(function):
    return lambda x: lax.cond(x[0] > 0, function, lambda x: function(x * 0 + 1), x)


@pytest.mark.parametrize("within", [lambda f: f, in_a_loop, in_a_while, in_a_branch])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / jnp.sqrt((x * x).sum()),
        lambda x: jnp.argmax(masked(x * x)).astype(float),
        lambda x: (jnp.log(10 - x) > 0).astype(float),
        lambda x: jnp.tanh((x / 1e15).astype(jnp.float16).astype(float) / 1e6),
    ],
)
def test_the_screen_sees_what_leaves_finite_results(function, within):
    small, huge = jnp.array([1.0, 2, 3]), jnp.array([1e20, 2e20, 3])
    assert jnp.isfinite(within(function)(huge)).all()
    assert looks_clean(within(function), small, huge) == [True, False]


@pytest.mark.parametrize("within", [lambda f: f, in_a_loop, in_a_branch])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.where(x > 1, jnp.log(x - 2), 0),
        lambda x: jnp.argmax(masked(x) / 0.7),
        lambda x: jax.nn.log_softmax(masked(x)),
        lambda x: jnp.nan_to_num(jnp.log(x - 2)),
    ],
)
def test_the_screen_lets_masks_by(function, within):
    assert looks_clean(within(function), jnp.array([1.0, 3, 4])) == [True]


def test_the_screen_tells_an_overflow_from_a_mask_beside_it():
    calls = jnp.array([1.0, 2]), jnp.array([1, -jnp.inf]), jnp.array([3e38, -jnp.inf])
    assert looks_clean(lambda x: x * 2, *calls) == [True, True, False]


SCALED = """
    from flax.training.dynamic_scale import DynamicScale
    def loss(w, x):
        return jnp.sqrt(w.astype(jnp.float16) * x).sum().astype(jnp.float32)  # here
    @jax.jit
    def step(w, dynamic_scale, x):
        dynamic_scale, is_finite, _, slope = dynamic_scale.value_and_grad(loss)(w, x)
        return jnp.where(is_finite, w - 0.01 * slope, w), dynamic_scale
    w, scale = jnp.ones(2), DynamicScale(scale=2.0**17)
    for number in range(1, 5):
        w, scale = step(w, scale, jnp.full(2, number != BAD, jnp.float16))
    assert scale.scale < 2**17
"""


def test_a_skipped_step_is_a_finding_if_no_loss_scale_would_cure_it(script):
    assert check(script(SCALED))[0] == 0
    status, report = check(script(SCALED, bad=4))
    assert (status, report["run"], report["at_any_scale"]) == (1, 4, True)


BY_HAND = """
    def loss(w, x, factor):
        return SCALING(jnp.sqrt(w.astype(jnp.float16) * x).astype(jnp.float32))  # here
    def slope_at_once(w, x, factor):
        return jax.grad(loss)(w, x, factor)
    def slope_in_parts(w, x, factor):
        return jax.lax.map(lambda x: slope_at_once(w, x, factor), x).sum(0)
    @jax.jit
    def step(w, x, factor):
        slope = SLOPE(w, x, factor)
        is_finite = jnp.isfinite(slope).all()
        return jnp.where(is_finite, w - 1e-6 * slope, w), is_finite
    for number in range(1, 3):
        _, is_finite = step(jnp.ones(2), jnp.full((2, 2), number != BAD, jnp.float16), 2.0**20)
        assert not is_finite
"""


@pytest.mark.parametrize(
    ("scaling", "slope"),
    [
        ("terms.sum() * factor", "slope_at_once"),
        ("(terms * factor).mean()", "slope_at_once"),
        ("0.5 * terms.sum() * 2 ** jnp.log2(factor)", "slope_at_once"),
        ("terms.sum() * 1e6", "slope_at_once"),
        ("terms.sum() * factor / 2", "slope_in_parts"),
    ],
)
def test_a_loss_scale_is_known_by_what_it_does(script, scaling, slope):
    text = BY_HAND.replace("SCALING", f"(lambda terms: {scaling})").replace("SLOPE", slope)
    assert check(script(text))[0] == 0
    status, report = check(script(text, bad=2))
    assert (status, report["run"], report["at_any_scale"]) == (1, 2, True)
    assert "real_results" not in report


def test_a_skipped_float16_step_without_a_scale_is_a_finding(script):
    text = BY_HAND.replace("SCALING", "jnp.sum").replace("SLOPE", "slope_at_once")
    status, report = check(script(text, bad=1))
    assert (status, report["source"].endswith("# here")) == (1, True)


@pytest.mark.parametrize(
    "read",
    [
        "print(value)",
        "import logging; logging.getLogger('any').error('loss %s', value)",
        "jax.device_get({'loss': value})",
        "np.mean([value])",
        "import io; np.savez(io.BytesIO(), weights=value)",
        "import io; np.save(io.BytesIO(), np.asarray(value))",
        "import pickle; pickle.dumps({'weights': value})",
        *(["np.asarray(value)"] if sys.version_info >= (3, 12) else []),
    ],
)
@pytest.mark.parametrize(("number", "status"), [(1.0, 0), (0.0, 2), (-1.0, 2)])
def test_reading_what_an_op_outside_jit_has_spoiled(script, read, number, status):
    found, report = check(script(f"value = jnp.log(jax.jit(jnp.sin)({number}))\n{read}"))
    assert found == status
    assert not status or f"train.py:4: {read}" in report["summary"]


def test_reading_a_mask_or_computing_with_a_nan_is_clean(script):
    path = script("""
        x = jax.jit(jnp.sin)(jnp.array([1.0, -1.0]))
        print(jnp.where(x > 0, jnp.log(x), -jnp.inf))
    """)
    assert check(path)[0] == 0


@pytest.mark.parametrize(("name", "number"), [("step", 2), ("helper", None)])
def test_a_function_that_a_package_jits_on_import_is_seen(
    script, tmp_path, monkeypatch, name, number
):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / f"with_{name}.py").write_text(
        "import jax, jax.numpy as jnp\n"
        "helper = jax.jit(lambda x: jnp.sqrt(x))\n"
        "step = jax.jit(jax.grad(lambda x: jnp.sqrt(x)))\n"
    )
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    status, report = check(
        script(f"from with_{name} import *\nhelper(1.0), step(1.0), helper(1.0), {name}(-1.0)")
    )
    assert (status, report.get("run"), report["op"]) == (1, number, "sqrt")


def test_a_watched_function_can_be_exported():
    with HOST.watching(lambda pending: pending.unwatched(), HostOptions()):
        assert jax.export.export(jax.jit(jnp.sin))(jnp.ones(2)).fun_name == "sin"


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("jax.lax.scan(lambda x, _: (jnp.log(x), None), 2.0, length=4)", 1),
        ("jax.jit(lambda params: jnp.tanh(params['w']))({'w': jnp.array([np.inf, 1])})", 1),
        ("jax.jit(lambda x: jnp.where(x > 0, x, -np.inf).mean())(jnp.arange(2.0))", 1),
        ("jax.jit(lambda best, x: (jnp.minimum(best, x), best))(np.inf, 1.0)", 0),
    ],
)
def test_what_the_results_alone_do_not_settle(script, text, status):
    assert check(script(text))[0] == status


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_large_number_as_a_float16_mask_needs_no_stepping():
    attend = lambda x: jax.nn.softmax(jnp.where(x > 1, x, -1e9))  # noqa: E731
    assert looks_clean(attend, jnp.arange(4, dtype=jnp.float16)) == [True]


ONE_HOT = """
    def loss(w, label):
        scores = jax.nn.log_softmax(jnp.where(jnp.arange(3) < 2, w, -jnp.inf))
        return -(jax.nn.one_hot(label, 3) * scores).sum()
    @jax.jit
    def step(w, labels, big):
        total, slope = jax.value_and_grad(lambda w: LOSS)(w)
        return total + 1 / (1 + jnp.exp(big)) + MORE, slope  # here
    print(step(jnp.ones(3), jnp.array([0, 1]), 1e30)[0])
"""


@pytest.mark.parametrize(
    "loss", ["loss(w, labels[0])", "jax.lax.map(partial(loss, w), labels).mean()"]
)
def test_a_nan_that_the_compiler_removes_is_no_finding(script, loss):
    done = stepper("check", script(ONE_HOT.replace("LOSS", loss).replace("MORE", "0")))
    assert (done.status, float(done.out.split()[0])) == (0, pytest.approx(math.log(2)))


@pytest.mark.parametrize(
    ("more", "op"), [("jnp.log(-big)", "log"), ("big / jnp.sqrt(big * big + 1)", "mul")]
)
def test_a_fault_beside_a_nan_that_the_compiler_removes_is_found(script, more, op):
    text = ONE_HOT.replace("LOSS", "loss(w, labels[0])").replace("slope  # here", "MORE  # here")
    status, report = check(script(text.replace("+ MORE", "").replace("MORE", more)))
    assert (status, report["op"], report["source"].endswith("# here")) == (1, op, True)
    assert not report.get("other_origins")
