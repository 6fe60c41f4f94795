"""The laws of stepping, over random graphs and random commands."""

import contextlib
import io
import sys

import numpy as np
import pytest
from hypothesis import given, settings, strategies as some

import stepper as st
from tests.engine.oracle import UPDATES, Oracle, build, named, programs, vectors

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
limits = some.sampled_from([None, 0, 16])


def opened(program, sess, **options):
    feeds = {named(tensor): value for tensor, value in program.feeds.items()}
    return st.NodeStepper(sess, [*map(named, program.fetches)], feeds, **options)


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def agree(program, oracle, results, sess, variables):
    for fetch, result in zip(program.fetches, results, strict=True):
        same(result, oracle.value(fetch))
    for name, variable in variables.items():
        same(sess.run(variable), oracle.final(name))


def untouched(program, sess, variables):
    for name, variable in variables.items():
        same(sess.run(variable), program.specs[name].value)


def wander(data, program, stepper, *, inject):
    """Give random commands, checking each value seen. Returns what is given at the end."""
    plain, overrides = Oracle(program, program.feeds), {}
    tensors = [t for t in program.tensors(plain.order) if t in plain.tensors]
    moves = ["step", "cont", "cont", "back", "restart", "restore", "end"]
    moves += ["inject", "inject", "inject", "uninject"] * inject
    for move in data.draw(some.lists(some.sampled_from(moves), max_size=12)):
        tensor = data.draw(some.sampled_from(tensors)) if tensors else None
        if move == "step" and not stepper.at_end:
            stepper.step(data.draw(some.integers(1, 3)))
        elif move == "back" and stepper.run.root.done:
            stepper.back(data.draw(some.integers(1, 3)))
        elif move == "restart":
            stepper.restart()
        elif move == "restore":
            stepper.restore_variable_values()
        elif move == "end":
            stepper.cont()
        elif move == "cont" and tensor:
            stepper.cont(named(tensor))
        elif move == "inject" and tensor:
            overrides[tensor] = data.draw(vectors)
            stepper.override_tensor(named(tensor), overrides[tensor])
        elif move == "uninject" and overrides:
            stepper.remove_override(named(overrides.popitem()[0]))
        oracle = Oracle(program, program.feeds | overrides)
        for each in tensors:
            if each in oracle.tensors and program.specs[each[0]].op != "variable":
                with contextlib.suppress(st.errors.NotComputedError):
                    same(stepper.get_tensor_value(named(each)), oracle.value(each))
        assert stepper.sorted_nodes() == plain.order
    return program.feeds | overrides


@settings(seeded, max_examples=400)
@given(programs())
def test_the_closure_is_what_the_fetches_need_in_creation_order(program):
    oracle = Oracle(program, program.feeds)
    stepper = opened(program, build(program)[0])
    order = stepper.sorted_nodes()
    assert order == oracle.order
    assert set(stepper.closure_elements()) == {*order, *map(named, oracle.tensors)}
    for name in oracle.running:
        assert all(order.index(earlier) < order.index(name) for earlier in oracle.ancestors(name))


@seeded
@given(programs(), limits, some.data())
def test_looking_changes_nothing(program, limit, data):
    sess, variables = build(program)
    with opened(program, sess, memory_limit=limit) as stepper:
        wander(data, program, stepper, inject=False)
        agree(program, Oracle(program, program.feeds), stepper.finalize(), sess, variables)


@seeded
@given(programs())
def test_a_plain_run_agrees_with_the_oracle(program):
    sess, variables = build(program)
    feeds = {named(tensor): value for tensor, value in program.feeds.items()}
    results = sess.run([*map(named, program.fetches)], feeds)
    agree(program, Oracle(program, program.feeds), results, sess, variables)


@settings(seeded, max_examples=400)
@given(programs(), limits, some.booleans(), some.data())
def test_injection_is_a_feed(program, limit, keep, data):
    sess, variables = build(program)
    with opened(program, sess, memory_limit=limit) as stepper:
        injected = wander(data, program, stepper, inject=True)
        agree(program, Oracle(program, injected), stepper.cont(), sess, variables)
        results = stepper.finalize(keep_overrides=keep)
    agree(program, Oracle(program, injected if keep else program.feeds), results, sess, variables)


@seeded
@given(programs(), some.data())
def test_only_what_follows_an_injection_is_computed_again(program, data):
    oracle = Oracle(program, program.feeds)
    tensors = [t for t in program.tensors(oracle.order) if t in oracle.tensors]
    if not tensors or any(spec.op in UPDATES for spec in program.specs.values()):
        return
    tensor, again = data.draw(some.sampled_from(tensors)), []
    stepper = opened(program, build(program)[0])
    stepper.cont()
    stepper.override_tensor(named(tensor), data.draw(vectors))
    stepper.observers.append(lambda frame, node: again.append(node.name))
    stepper.cont()
    users = {name for name in oracle.running if tensor in program.specs[name].inputs}
    assert all(name in users or users & oracle.ancestors(name) for name in again)


@seeded
@given(programs(), limits, some.data())
def test_no_order_of_cont_changes_what_reads_see(program, limit, data):
    sess, variables = build(program)
    oracle = Oracle(program, program.feeds)
    with opened(program, sess, memory_limit=limit) as stepper:
        for name in data.draw(some.permutations(oracle.order)):
            stepper.cont(name)
        agree(program, oracle, stepper.cont(), sess, variables)


@seeded
@given(programs(), limits, some.data())
def test_leaving_restores_even_by_an_exception(program, limit, data):
    sess, variables = build(program)
    with pytest.raises(KeyError), opened(program, sess, memory_limit=limit) as stepper:
        wander(data, program, stepper, inject=True)
        stepper.cont(invalidate_from_updated_variables=data.draw(some.booleans()))
        raise KeyError
    untouched(program, sess, variables)


@seeded
@given(programs(), limits, some.data())
def test_finalizing_drops_the_effects_of_reading_updated_variables(program, limit, data):
    sess, variables = build(program)
    oracle = Oracle(program, program.feeds)
    with opened(program, sess, memory_limit=limit) as stepper:
        for name in data.draw(some.lists(some.sampled_from(oracle.order), max_size=6)):
            stepper.cont(name, invalidate_from_updated_variables=data.draw(some.booleans()))
        agree(program, oracle, stepper.finalize(), sess, variables)


@seeded
@given(programs(), limits, some.sampled_from([ArithmeticError, KeyboardInterrupt]), some.data())
def test_failure_is_a_stop(program, limit, trouble, data):
    sess, variables = build(program)
    oracle = Oracle(program, program.feeds)
    ops = [n for n in oracle.order if n in oracle.running and program.specs[n].inputs]
    ops = [name for name in ops if (name, 0) not in program.feeds]
    if not ops:
        return
    node = sess.graph.nodes[data.draw(some.sampled_from(ops))]
    kernel = node.compute

    def fail(*arguments):
        raise trouble

    with opened(program, sess, memory_limit=limit) as stepper:
        node.compute = fail
        with pytest.raises(
            KeyboardInterrupt if trouble is KeyboardInterrupt else st.errors.OpError
        ):
            stepper.cont()
        ran = [each.name for each in stepper.run.root.done]
        assert ran == oracle.order[: oracle.order.index(node.name)]
        node.compute = kernel
        agree(program, oracle, stepper.cont(), sess, variables)


@seeded
@given(limits, some.lists(some.integers(-6, 6).filter(bool), max_size=12))
def test_going_back_and_forward_gives_the_same_bits_and_prints_once(limit, moves):
    def session():
        with st.Graph().as_default():
            st.set_random_seed(7)
            total = st.Variable([0.0, 0.0, 0.0], name="total")
            noise = st.nn.dropout(st.random_normal([3]) + st.random_uniform([3]), rate=0.3)
            with st.control_dependencies([st.print(noise, output_stream=sys.stdout)]):
                fetches = [st.assign_add(total, noise), st.tanh(noise)]
            sess = st.Session()
            sess.run(total.initializer)
        return sess, fetches

    sess, fetches = session()
    with contextlib.redirect_stdout(io.StringIO()) as plain:
        expected = [sess.run(fetches), sess.run(fetches)]
    sess, fetches = session()
    with contextlib.redirect_stdout(io.StringIO()) as stepped:
        with st.NodeStepper(sess, fetches, memory_limit=limit) as stepper:
            for move in moves:
                if move > 0 and not stepper.at_end:
                    stepper.step(move)
                elif move < 0 and stepper.run.root.done:
                    stepper.back(-move)
            first = stepper.finalize()
        same([first, sess.run(fetches)], expected)
    assert stepped.getvalue() == plain.getvalue()
