"""Random programs, and a plain recursive evaluator for them that knows nothing of the engine."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as some

import stepper as st

BINARY = {"add": np.add, "subtract": np.subtract, "maximum": np.maximum}
UNARY = {"negative": np.negative, "tanh": np.tanh}
UPDATES = {"assign": lambda old, new: new, "assign_add": np.add}

vectors = some.lists(some.integers(-8, 8), min_size=2, max_size=2).map(
    lambda numbers: np.float32(numbers) / 4
)


@dataclass
class Spec:
    """A node. A tensor is a `(node name, slot)` pair. Every value is a vector of two."""

    name: str
    op: str
    inputs: tuple = ()
    controls: tuple = ()
    value: object = None
    variable: str = ""

    @property
    def outputs(self):
        return [(self.name, slot) for slot in range({"group": 0, "unstack": 2}.get(self.op, 1))]


@dataclass
class Program:
    specs: dict
    fetches: list
    feeds: dict

    def tensors(self, nodes):
        return [
            t for name in nodes for t in self.specs[name].outputs if self.specs[name].op != "stack"
        ]


def named(element):
    return element if isinstance(element, str) else "{}:{}".format(*element)


@some.composite
def programs(draw):
    specs, pool, feeds, variables = {}, [], {}, []

    def add(spec):
        specs[spec.name] = spec
        return spec

    for number in range(draw(some.integers(0, 2))):
        name = add(Spec(f"v{number}", "variable", value=draw(vectors))).name
        variables.append(name)
        pool += add(Spec(f"{name}/read", "read", ((name, 0),), variable=name)).outputs
    for number in range(draw(some.integers(2, 14))):
        ops = ["constant", "placeholder"]
        ops += [*BINARY, *UNARY, "unstack", "group"] * bool(pool)
        ops += [*UPDATES, "assign_add", "late", "late"] * bool(variables)
        name, op = f"n{number}", draw(some.sampled_from(ops))
        if op in ("constant", "placeholder"):
            spec = add(Spec(name, op, value=draw(vectors)))
            feeds.update({(name, 0): spec.value} if op == "placeholder" else {})
            pool += spec.outputs
            continue
        first, second = (draw(some.sampled_from(pool[::-1])) for _ in range(2))
        waitable = [n for n, s in specs.items() if s.op not in ("placeholder", "variable")]
        controls = tuple(
            draw(some.sets(some.sampled_from(waitable[::-1]), max_size=2))
            if waitable and draw(some.booleans())
            else ()
        )
        variable = draw(some.sampled_from(variables)) if op in (*UPDATES, "late") else ""
        if op == "unstack":
            add(Spec(f"{name}_in", "stack", (first, second)))
            inputs = ((f"{name}_in", 0),)
        elif op == "late":
            op, inputs = "read", ((variable, 0),)
            controls = controls or (waitable[-1],)
        elif op in UPDATES:
            inputs = ((variable, 0), first)
        else:
            inputs = (first, second)[: {"group": 0}.get(op, 1 + (op in BINARY))]
        pool += add(Spec(name, op, inputs, tuple(sorted(controls)), variable=variable)).outputs
    groups = [name for name, spec in specs.items() if spec.op == "group"]
    fetches = draw(some.lists(some.sampled_from(pool[::-1] + groups), min_size=1, max_size=4))
    for tensor in draw(
        some.lists(some.sampled_from(pool + [(v, 0) for v in variables]), max_size=1)
    ):
        feeds[tensor] = draw(vectors)
    return Program(specs, fetches, feeds)


def build(program):
    """The program as a native graph: its session, its variables, and each spec's real name."""
    graph, variables, nodes = st.Graph(), {}, {}
    with graph.as_default():
        for name, spec in program.specs.items():
            if spec.op == "variable":
                variables[name] = st.Variable(spec.value, name=name)
            elif name not in graph.nodes:
                inputs = [nodes[node].outputs[slot] for node, slot in spec.inputs]
                with st.control_dependencies([nodes[other] for other in spec.controls]):
                    _make(spec, inputs, variables)
            nodes[name] = graph.nodes[name]
        sess = st.Session()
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


class Oracle:
    """One fresh run of a program, with `given` as its feeds."""

    def __init__(self, program, given):
        self.specs, self.given = program.specs, given
        self.running = set()
        for fetch in program.fetches:
            if fetch not in given:
                self._visit(fetch if isinstance(fetch, str) else fetch[0])
        used = [t for name in self.running for t in self.specs[name].inputs]
        self.tensors = {*used, *(f for f in program.fetches if not isinstance(f, str))}
        self.order = [n for n in self.specs if n in self.running or n in dict(self.tensors)]

    def _edges(self, name):
        spec = self.specs[name]
        return [t[0] for t in spec.inputs if t not in self.given] + list(spec.controls)

    def _visit(self, name):
        if name not in self.running:
            self.running.add(name)
            for earlier in self._edges(name):
                self._visit(earlier)

    def updates(self, variable):
        specs = (self.specs[name] for name in self.order if name in self.running)
        return [spec.name for spec in specs if spec.op in UPDATES and spec.variable == variable]

    def _previous(self, name):
        spec = self.specs[name]
        chain = self.updates(spec.variable) if spec.op in UPDATES else []
        return chain[: chain.index(name)][-1:] if name in chain else []

    def ancestors(self, name):
        found, todo = set(), [name]
        while todo:
            name = todo.pop()
            new = {*self._edges(name), *self._previous(name)} - found
            found |= new
            todo += new
        return found

    def _after(self, variable, updates):
        return self._compute(updates[-1])[0] if updates else self.specs[variable].value

    def final(self, variable):
        return self._after(variable, self.updates(variable))

    def value(self, element):
        if isinstance(element, str):
            return None
        return (
            self.given[element] if element in self.given else self._compute(element[0])[element[1]]
        )

    def _compute(self, name):
        spec = self.specs[name]
        if spec.op in ("constant", "variable"):
            return [spec.value]
        if spec.op == "read":
            if spec.inputs[0] in self.given:
                return [self.given[spec.inputs[0]]]
            before = self.ancestors(name)
            return [
                self._after(spec.variable, [u for u in self.updates(spec.variable) if u in before])
            ]
        if spec.op in UPDATES:
            old = self._after(spec.variable, self._previous(name))
            return [UPDATES[spec.op](old, self.value(spec.inputs[1]))]
        inputs = [self.value(tensor) for tensor in spec.inputs]
        if spec.op == "stack":
            return [np.stack(inputs)]
        return list(inputs[0]) if spec.op == "unstack" else [{**BINARY, **UNARY}[spec.op](*inputs)]
