"""The oracle's programs as graphs. Native graphs have no loop op, so bodies are made by hand."""

import numpy as np

import stepper as st
from stepper.build.nodes import add_output, new_node
from stepper.build.scopes import builder_for
from stepper.graph import Graph, Node, Pass, Role, State, Tensor
from tests.engine.oracle import (
    BINARY,
    STREAM,
    UNARY,
    UPDATES,
    goes_on,
    named,
    noise,
    takes_first_branch,
)


def build(program):
    """The program as a native graph: its session, and its variables by name."""
    graph, variables, nodes = st.Graph(), {}, {}
    states, printed = {STREAM: State(STREAM)}, []
    with graph.as_default():
        for name, spec in program.specs.items():
            if spec.op == "variable":
                variables[name] = st.Variable(spec.value, name=name)
                states[name] = variables[name].state
            elif spec.bodies:
                _add_frame(spec, nodes, states, printed)
            elif name not in graph.nodes:
                inputs = [nodes[node].outputs[slot] for node, slot in spec.inputs]
                with st.control_dependencies([nodes[other] for other in spec.controls]):
                    _make(spec, inputs, variables)
            nodes[name] = graph.nodes[name]
        sess = st.Session()
        sess.printed, sess.draws = printed, lambda: sess.backend.read([states[STREAM]])[0] or 0
        sess.run(st.global_variables_initializer())
    return sess, variables


def _make(spec, inputs, variables):
    if spec.op == "constant":
        st.constant(spec.value, name=spec.name)
    elif spec.op == "placeholder":
        st.placeholder(st.float32, [2], name=spec.name)
    elif spec.op == "read":
        # Used under control dependencies, a variable gets a read of its own.
        read = st.identity(variables[spec.variable]).node.inputs[0].node
        st.get_default_graph().nodes[spec.name] = read
        read.name, read.outputs[0].name = spec.name, f"{spec.name}:0"
        st.get_default_graph().tensors[f"{spec.name}:0"] = read.outputs[0]
    elif spec.op in UPDATES:
        getattr(st, spec.op)(variables[spec.variable], inputs[1], name=spec.name)
    elif spec.op == "stack":
        st.stack(inputs, name=spec.name)
    elif spec.op == "group":
        st.no_op(name=spec.name)
    else:
        getattr(st, spec.op)(*inputs, name=spec.name)


def _add_frame(spec, nodes, states, printed):
    builder = builder_for()
    node = new_node(builder, spec.op, spec.name)
    node.inputs = [nodes[name].outputs[slot] for name, slot in spec.inputs]
    node.control_inputs = [nodes[name] for name in spec.controls]
    _give_bodies(node, spec, states, printed)
    for _ in spec.outputs:
        add_output(node, node.inputs[0].dtype, (2,))
    builder.graph.add(node)


def _give_bodies(node, spec, states, printed):
    bodies = node.bodies = [_body(body, states, printed) for body in spec.bodies]

    def branch(first, second, *variables):
        return (yield Pass(bodies[0 if takes_first_branch(first) else 1], [first, second]))

    def loop(carried, captured, *variables):
        total = captured
        for number in range(spec.value):
            carried, term = yield Pass(bodies[0], [carried, captured], number)
            total = total + term
            if not goes_on(carried):
                break
        return [carried, total]

    node.rule = loop if spec.op == "loop" else branch


def _body(program, states, printed):
    graph = Graph(program.name)
    for spec in program.specs.values():
        node = Node(spec.name, spec.op, [graph.tensors[named(tensor)] for tensor in spec.inputs])
        node.control_inputs = [graph.nodes[name] for name in spec.controls]
        node.outputs = [Tensor(named(t), node, t[1], np.dtype("float32")) for t in spec.outputs]
        _define(node, spec, states, printed)
        graph.add(node)
    graph.inputs = [graph.tensors[named(tensor)] for tensor in program.parameters]
    graph.outputs = [graph.tensors[named(tensor)] for tensor in program.fetches[:2]]
    graph.targets = [graph.nodes[name] for name in program.fetches[2:]]
    return graph


def _define(node, spec, states, printed):
    if spec.bodies:
        _give_bodies(node, spec, states, printed)
    elif spec.op == "placeholder":
        node.role = Role.PLACEHOLDER
    elif spec.op == "print":
        node.role, node.compute = Role.EFFECT, lambda x: printed.append((spec.name, *x)) or ()
    elif spec.op == "read":
        node.reads, node.compute = (states[spec.variable],), lambda value: [value]
    elif spec.op == "random":
        node.updates = (states[STREAM],)
        node.compute = lambda draws: [noise(draws or 0), np.int64(draws or 0) + 1]
    elif spec.op in UPDATES:
        node.updates = (states[spec.variable],)
        node.compute = lambda x, old: [UPDATES[spec.op](old, x)] * 2
    else:
        node.compute = lambda *inputs: [{**BINARY, **UNARY}[spec.op](*inputs)]
