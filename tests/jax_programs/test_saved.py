"""A JAX call that is saved and opened again."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stepper as st
from stepper.values.checksums import file_digest
from tests.support import ROOT, stepper


class Net(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.max_pool(nn.Conv(4, 2)(nn.Embed(5, 4)(ids)), (2,))
        x = nn.Dropout(0.25, deterministic=False)(x)
        return lax.scan(lambda total, row: (total + row.max(), None), 0.0, x)[0]


def saved(function, args, folder):
    st.debug(function, args, commands=[f"save {folder}"])
    return folder


def edit_graph(folder, old, new):
    graph, manifest = folder / "graph.json", folder / "call.json"
    graph.write_text(graph.read_text().replace(old, new))
    listing = json.loads(manifest.read_text())
    listing["files"]["graph.json"] = file_digest(graph)
    manifest.write_text(json.dumps(listing))


def test_a_training_step_gives_the_same_values(tmp_path):
    def step(params, ids, key):
        return jax.value_and_grad(Net().apply)(params, ids, rngs={"dropout": key})

    ids, key = jnp.array([[0, 1, 4], [2, 2, 3]]), jax.random.key(3)
    params = jax.jit(Net().init)(key, ids)
    opened = st.load(saved(step, (params, ids, key), tmp_path / "call"))
    other = jax.random.key(4)
    expected = jax.tree.leaves(jax.jit(step)(params, ids, other))
    for value, right in zip(opened.run(None, {"key": other}), expected, strict=True):
        np.testing.assert_allclose(value, right, rtol=1e-5, atol=1e-6)


def test_a_parameter_that_is_an_enum_stays_one(tmp_path):
    folder = saved(
        lambda x: jnp.fft.rfft(jnp.round(x)), (jnp.array([0.5, 1.5]),), tmp_path / "call"
    )
    assert st.load(folder).run("output").tolist() == [2, -2]


def test_a_callback_gives_its_stored_result(tmp_path):
    def shifted(x):
        return jnp.log(jax.pure_callback(lambda x: x - 2, x, x))

    folder = saved(shifted, (jnp.ones(2),), tmp_path / "call")
    with pytest.warns(st.errors.SavedCallWarning, match="stored results: pure_callback"):
        assert st.check(folder).cause == "log of a negative number"


@pytest.mark.parametrize("op", ["ffi_call", "pure_callback", "debug_print"])
def test_a_folder_can_name_only_what_computes(tmp_path, op):
    folder = saved(lambda x: jnp.sin(x), (jnp.ones(2),), tmp_path / "call")
    edit_graph(folder, '"op": "sin"', f'"op": "{op}"')
    with pytest.raises(st.errors.StepperError, match=f"'{op}' is not a primitive"):
        st.load(folder)


def test_float64_is_not_narrowed_in_silence(tmp_path):
    with jax.enable_x64():
        folder = saved(lambda x: jnp.exp(x), (np.float64([700]),), tmp_path / "call")
        assert st.check(folder).ok
    with pytest.raises(st.errors.StepperError, match="JAX_ENABLE_X64=1"):
        st.load(folder)


@pytest.mark.parametrize(
    ("name", "cause"), [("jax", "slope of sqrt is infinite at 0"), ("jax_0_12", "log of 0")]
)
def test_a_call_that_another_version_of_jax_saved_opens(name, cause):
    """The first was saved with JAX 0.10. The second has primitives and parameters of 0.12."""
    folder = ROOT / "tests/cases/saved_call_version_1" / name
    done = stepper("check", folder)
    assert (done.status, cause in done.out, "When it was saved" in done.out) == (1, True, False)
    sess, actual = st.load(folder), np.load(folder / "actual.npz")
    in_outer_graph = actual.keys() & sess.graph.tensors.keys()
    assert in_outer_graph
    for tensor in in_outer_graph:
        np.testing.assert_allclose(sess.run(tensor), actual[tensor], 1e-5)


def test_a_parameter_that_this_jax_lacks_is_no_finding(tmp_path):
    folder = saved(lambda x: jnp.sin(x), (jnp.ones(2),), tmp_path / "call")
    edit_graph(folder, '"accuracy"', '"unheard_of"')
    done = stepper("check", folder)
    assert done.status == 2
    assert f"stepper cannot compute it with JAX {jax.__version__}" in done.out + done.err
