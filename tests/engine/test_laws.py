"""The laws of stepping, over random graphs and random commands."""

import contextlib
import io
import sys
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings, strategies as some

import stepper as st
from tests.engine.building import build
from tests.engine.interrupting import interrupt_at
from tests.engine.oracle import STREAM, Oracle, named, programs, vectors

# Shrinking a failing program with bodies takes minutes, so it is left out.
seeded = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    phases=["generate"],
    report_multiple_bugs=False,
)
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
    assert sess.draws() == oracle.final(STREAM)


def untouched(program, sess, variables):
    for name, variable in variables.items():
        same(sess.run(variable), program.specs[name].value)
    assert sess.draws() == 0


def path_of(frame):
    return tuple((place.body.name, place.iteration) for place in frame.path)


def open_passes(stepper, oracle):
    """The oracle of each open frame, as far in as a fresh run would go."""
    found = [oracle]
    for frame in stepper.run.frames[1:]:
        if path_of(frame) not in found[-1].passes():
            assert frame.path[-1].node.name not in found[-1].running
            break
        found.append(found[-1].passes()[path_of(frame)])
    return found


def used_tensors(oracle):
    return [t for t in oracle.program.tensors(oracle.order) if t in oracle.tensors]


def shows_only_true_values(stepper, oracle):
    for each in open_passes(stepper, oracle):
        for tensor in used_tensors(each):
            if each.specs[tensor[0]].op != "variable":
                with contextlib.suppress(st.errors.NotComputedError):
                    same(stepper.get_tensor_value(named(tensor)), each.value(tensor))


def wander(data, program, stepper, *, inject, moves=()):
    """Give random commands, checking each value seen. Returns the oracle of where they lead."""
    oracle = plain = Oracle(program, program.feeds)
    injected = {(): {}}
    moves = [*moves, "step", "cont", "cont", "back", "restart", "restore", "end"]
    moves += ["inject", "inject", "inject", "uninject"] * inject
    for move in data.draw(some.lists(some.sampled_from(moves), min_size=3, max_size=12)):
        # A tensor of the innermost pass or of any round it, skipped ones too at the top.
        where = data.draw(some.sampled_from([*open_passes(stepper, oracle)[:0:-1], plain]))
        tensors = used_tensors(where)
        tensor = data.draw(some.sampled_from(tensors)) if tensors else None
        if move in ("step", "stride") and not stepper.at_end:
            stepper.step(data.draw(some.integers(1, 3) if move == "step" else some.integers(4, 12)))
        elif move == "back" and stepper.run.root.has_begun:
            stepper.back(data.draw(some.integers(1, 6)))
        elif move == "restart":
            stepper.restart()
        elif move == "restore":
            stepper.restore_variable_values()
        elif move == "end":
            stepper.cont()
        elif move == "cont" and tensor:
            stepper.cont(named(tensor))
        elif move == "inject" and tensor:
            value = injected.setdefault(where.path, {})[tensor] = data.draw(vectors)
            stepper.override_tensor(named(tensor), value)
        elif move == "uninject" and any(injected.values()):
            uninject(data, stepper, injected)
        oracle = Oracle(program, program.feeds | injected[()], injected)
        shows_only_true_values(stepper, oracle)
        assert stepper.sorted_nodes() == plain.order
    return oracle


def uninject(data, stepper, injected):
    """An injection goes from the open pass if it has one, and else from every pass."""
    tensor = data.draw(some.sampled_from([t for each in injected.values() for t in each]))
    paths = [path for path in injected if tensor in injected[path]]
    for path in [p for p in map(path_of, stepper.run.frames) if p in paths] or paths:
        del injected[path][tensor]
    stepper.remove_override(named(tensor))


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
    assert sorted(sess.printed) == sorted(Oracle(program, program.feeds).printed())


@seeded
@given(programs())
def test_a_plain_run_agrees_with_the_oracle(program):
    sess, variables = build(program)
    feeds = {named(tensor): value for tensor, value in program.feeds.items()}
    results = sess.run([*map(named, program.fetches)], feeds)
    agree(program, Oracle(program, program.feeds), results, sess, variables)
    assert sorted(sess.printed) == sorted(Oracle(program, program.feeds).printed())


@settings(seeded, max_examples=400)
@given(programs(), limits, some.booleans(), some.data())
def test_injection_is_a_feed(program, limit, keep, data):
    sess, variables = build(program)
    with opened(program, sess, memory_limit=limit) as stepper:
        injected = wander(data, program, stepper, inject=True)
        agree(program, injected, stepper.cont(), sess, variables)
        results = stepper.finalize(keep_overrides=keep)
    agree(program, injected if keep else Oracle(program, program.feeds), results, sess, variables)


@settings(seeded, max_examples=250)
@given(programs(around_a_loop=True), limits, some.data())
def test_an_injection_in_a_body_is_a_feed_for_that_pass(program, limit, data):
    sess, variables = build(program)
    with opened(program, sess, memory_limit=limit) as stepper:
        stepper.step(data.draw(some.integers(3, 20)))
        moves = ["inject", "back", "stride"] * 4
        injected = wander(data, program, stepper, inject=True, moves=moves)
        agree(program, injected, stepper.finalize(keep_overrides=True), sess, variables)
    assert set(sess.printed) >= set(injected.printed())


@seeded
@given(programs(around_a_loop=True), limits, some.data())
def test_going_back_retraces_the_steps_with_their_updates(program, limit, data):
    def position():
        frames = [(path_of(frame), [*frame.done]) for frame in stepper.run.frames]
        return frames, [sess.run(v).tolist() for v in variables.values()], sess.draws()

    program.feeds = {t: v for t, v in program.feeds.items() if t[0] not in ("v0", "v1")}
    sess, variables = build(program)
    with opened(program, sess, memory_limit=limit) as stepper:
        trail = [position()]
        for _ in range(data.draw(some.integers(5, 40))):
            if not stepper.at_end:
                stepper.step()
                # A loop or branch that has finished is undone as one node.
                while len(trail[-1][0]) > len(stepper.run.frames):
                    trail.pop()
                trail.append(position())
        for earlier in trail[-2::-1]:
            stepper.back()
            assert position() == earlier
        agree(program, Oracle(program, program.feeds), stepper.finalize(), sess, variables)
    assert sorted(sess.printed) == sorted(Oracle(program, program.feeds).printed())


@seeded
@given(programs(around_a_loop=True), limits, some.data())
def test_a_substituted_value_lasts_whatever_is_evicted(program, limit, data):
    plain = Oracle(program, program.feeds)
    where = data.draw(some.sampled_from([*plain.passes().values(), plain]))
    tensors = [t for t in used_tensors(where) if t not in where.given]
    if not (tensors := [t for t in tensors if where.specs[t[0]].op != "variable"]):
        return
    tensor, value = data.draw(some.sampled_from(tensors)), data.draw(vectors)

    def substitute(frame, node):
        if (path_of(frame), node.name) == (where.path, tensor[0]):
            frame.substitute(node, tensor[1], value)

    sess, variables = build(program)
    oracle = Oracle(program, program.feeds)
    oracle.substituted[where.path, tensor] = value
    with opened(program, sess, memory_limit=limit) as stepper:
        stepper.observers.append(substitute)
        agree(program, oracle, stepper.cont(), sess, variables)
        shows_only_true_values(stepper, oracle)


@seeded
@given(programs(around_a_loop=True), limits, some.data())
def test_ctrl_c_on_any_line_of_a_move_spoils_nothing(program, limit, data):
    sess, variables = build(program)
    oracle = Oracle(program, program.feeds)
    with opened(program, sess, memory_limit=limit) as stepper:
        for _ in range(4):
            moves = [partial(stepper.step, 9)] * (not stepper.at_end)
            moves += [partial(stepper.back, 5), stepper.restart] * stepper.run.root.has_begun
            interrupt_at(data.draw(some.integers(1, 900)), data.draw(some.sampled_from(moves)))
            shows_only_true_values(stepper, oracle)
        agree(program, oracle, stepper.finalize(), sess, variables)


@seeded
@given(programs(), some.data())
def test_only_what_follows_an_injection_is_computed_again(program, data):
    oracle = Oracle(program, program.feeds)
    tensors = [t for t in program.tensors(oracle.order) if t in oracle.tensors]
    if not tensors or any(spec.updates for spec in program.specs.values()):
        return
    tensor, again = data.draw(some.sampled_from(tensors)), []
    stepper = opened(program, build(program)[0])
    stepper.cont()
    stepper.override_tensor(named(tensor), data.draw(vectors))
    stepper.observers.append(lambda frame, node: frame.path or again.append(node.name))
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
    ops = [
        name for name in ops if (name, 0) not in program.feeds and not program.specs[name].bodies
    ]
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
