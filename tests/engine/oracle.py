"""Random programs, and a plain recursive evaluator for them that knows nothing of the engine."""

from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as some

BINARY = {"add": np.add, "subtract": np.subtract, "maximum": np.maximum}
UNARY = {"negative": np.negative, "tanh": np.tanh}
UPDATES = {"assign": lambda old, new: new, "assign_add": np.add}
FRAMES = ("loop", "branch")
#: The one random stream. Its state is the number of draws so far.
STREAM = "stream"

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
    bodies: tuple = ()

    @property
    def outputs(self):
        count = {"group": 0, "print": 0, "unstack": 2, "loop": 2, "branch": 2}.get(self.op, 1)
        return [(self.name, slot) for slot in range(count)]

    @property
    def inner(self):
        return [spec for body in self.bodies for spec in body.specs.values()]

    @property
    def updates(self):
        own = {self.variable} if self.op in (*UPDATES, "random") else set()
        return own.union(*(spec.updates for spec in self.inner))

    @property
    def states(self):
        return ({self.variable} - {""}).union(*(spec.states for spec in self.inner))


@dataclass
class Program:
    """A whole graph or a body. A body takes two tensors, and gives its first two fetches."""

    specs: dict
    fetches: list
    feeds: dict = field(default_factory=dict)
    name: str = ""

    @property
    def parameters(self):
        return [(f"{self.name}/in{number}", 0) for number in range(2)]

    def tensors(self, nodes):
        return [
            t for name in nodes for t in self.specs[name].outputs if self.specs[name].op != "stack"
        ]


def named(element):
    return element if isinstance(element, str) else "{}:{}".format(*element)


def noise(draws):
    return np.random.default_rng(int(draws)).random(2, np.float32)


def goes_on(carried):
    return carried[0] < 1.5


def takes_first_branch(chooser):
    return chooser[0] > 0


def draw_frame(draw, name, op, inputs, controls, variables, depth):
    """A loop of at most `value` passes, or a branch."""
    names = ["body"] if op == "loop" else ["then", "else"]
    bodies = tuple(draw_body(draw, f"{name}/{each}", variables, depth) for each in names)
    return Spec(name, op, inputs, controls, draw(some.sampled_from([3, 4, 2, 0])), bodies=bodies)


def draw_body(draw, title, variables, depth):
    body = Program({}, [], name=title)
    specs, pool = body.specs, body.parameters
    specs.update((name, Spec(name, "placeholder")) for name, _ in pool)
    ops = ["add", "random", "tanh", "subtract", "print", *FRAMES * (depth < 2)]
    ops += ["assign_add", "read", "assign", "read"] * bool(variables)
    for number in range(draw(some.integers(1, 4))):
        name, op = f"{title}/n{number}", draw(some.sampled_from(ops))
        inputs = tuple(draw(some.sampled_from(pool[::-1])) for _ in range(2))
        controls = tuple([*specs][2:][-1:]) if draw(some.booleans()) else ()
        if op in FRAMES:
            spec = draw_frame(draw, name, op, inputs, controls, variables, depth + 1)
        else:
            count = 2 if op in BINARY else 0 if op in ("read", "random") else 1
            spec = Spec(name, op, inputs[:count], controls, variable=STREAM * (op == "random"))
            if op in (*UPDATES, "read"):
                spec.variable = draw(some.sampled_from(variables))
        specs[name] = spec
        pool += spec.outputs
    body.fetches += [draw(some.sampled_from(pool[::-1])) for _ in range(2)]
    body.fetches += [
        n
        for n, s in specs.items()
        if s.op == "print" or (s.op != "placeholder" and draw(some.booleans()))
    ]
    return body


@some.composite
def programs(draw, around_a_loop=False):
    specs, pool, feeds, variables = {}, [], {}, []

    def add(spec):
        specs[spec.name] = spec
        return spec

    for number in range(draw(some.integers(0, 2))):
        name = add(Spec(f"v{number}", "variable", value=draw(vectors))).name
        variables.append(name)
        pool += add(Spec(f"{name}/read", "read", ((name, 0),), variable=name)).outputs
    count = draw(some.integers(2, 5 if around_a_loop else 14))
    for number in range(count):
        ops = ["constant", "placeholder"]
        ops += [*BINARY, *UNARY, "unstack", "group", *FRAMES] * bool(pool)
        ops += [*UPDATES, "assign_add", "late", "late"] * bool(variables)
        if around_a_loop and number < 2:
            ops = ["loop" if number else "constant"]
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
        if op in FRAMES:
            spec = draw_frame(
                draw, name, op, (first, second), tuple(sorted(controls)), variables, 1
            )
            spec.inputs += tuple((variable, 0) for variable in variables if variable in spec.states)
            pool += add(spec).outputs
            continue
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
    fetches += [("n1", 0)] * around_a_loop
    for tensor in draw(
        some.lists(some.sampled_from(pool + [(v, 0) for v in variables]), max_size=1)
    ):
        feeds[tensor] = draw(vectors)
    return Program(specs, fetches, feeds)


class Oracle:
    """One fresh run of a program, or one pass through a body, with `given` as its feeds.

    `injected` has more feeds for passes, by path: a tuple of each body's name and pass number.
    """

    def __init__(self, program, given, injected=None, outer=None, path=(), start=None):
        self.program, self.specs, self.given = program, program.specs, given
        self.injected, self.path = injected or {}, path
        self.root = self if outer is None else outer.root
        variables = {n: spec.value for n, spec in self.specs.items() if spec.op == "variable"}
        self.start = {**variables, STREAM: 0} if start is None else start
        #: Values in computed ones' places, by path and tensor. Unlike feeds, they skip nothing.
        self.substituted = {}
        self._results, self._passes = {}, {}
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

    def updates(self, state):
        return [n for n in self.order if n in self.running and state in self.specs[n].updates]

    def _updates_before(self, name, state):
        chain = self.updates(state)
        return chain[: chain.index(name)]

    def _previous(self, name):
        states = self.specs[name].updates if name in self.running else ()
        return [other for state in states for other in self._updates_before(name, state)]

    def ancestors(self, name):
        found, todo = set(), [name]
        while todo:
            name = todo.pop()
            new = {*self._edges(name), *self._previous(name)} - found
            found |= new
            todo += new
        return found

    def _after(self, state, updates):
        return self._compute(updates[-1])[1][state] if updates else self.start[state]

    def _seen_by(self, name, state):
        if state in self.specs[name].updates:
            return self._after(state, self._updates_before(name, state))
        before = self.ancestors(name)
        return self._after(state, [update for update in self.updates(state) if update in before])

    def final(self, state):
        return self._after(state, self.updates(state))

    def value(self, element):
        if isinstance(element, str):
            return None
        if element in self.given:
            return self.given[element]
        computed = self._compute(element[0])[0][element[1]]
        return self.root.substituted.get((self.path, element), computed)

    def passes(self):
        """The oracles of the passes that this one makes itself, by path."""
        for name in self.running:
            if self.specs[name].bodies:
                self._compute(name)
        return self._passes

    def printed(self):
        prints = (self.specs[name] for name in self.running if self.specs[name].op == "print")
        own = [(spec.name, *self.value(spec.inputs[0])) for spec in prints]
        return own + [line for inner in self.passes().values() for line in inner.printed()]

    def _compute(self, name):
        """A node's outputs, and the states that it leaves."""
        if name not in self._results:
            self._results[name] = self._evaluate(name, self.specs[name])
        return self._results[name]

    def _evaluate(self, name, spec):
        if spec.op in ("constant", "variable"):
            return [spec.value], {}
        if spec.op == "read" and (spec.variable, 0) in self.root.given:
            return [self.root.given[spec.variable, 0]], {}
        states = {state: self._seen_by(name, state) for state in spec.states}
        if spec.op == "read":
            return [states[spec.variable]], {}
        if spec.op == "random":
            return [noise(states[STREAM])], {STREAM: states[STREAM] + 1}
        inputs = [self.value(tensor) for tensor in spec.inputs]
        if spec.op in UPDATES:
            new = UPDATES[spec.op](states[spec.variable], inputs[-1])
            return [new], {spec.variable: new}
        if spec.op == "branch":
            body = spec.bodies[0 if takes_first_branch(inputs[0]) else 1]
            return self._pass(body, 0, inputs[:2], states)
        if spec.op == "loop":
            carried, total = inputs[:2]
            for number in range(spec.value):
                given = [carried, inputs[1]]
                (carried, term), states = self._pass(spec.bodies[0], number, given, states)
                total = total + term
                if not goes_on(carried):
                    break
            return [carried, total], states
        if spec.op in ("stack", "unstack"):
            return [np.stack(inputs)] if spec.op == "stack" else list(inputs[0]), {}
        return [{**BINARY, **UNARY}[spec.op](*inputs)], {}

    def _pass(self, body, number, inputs, states):
        path = (*self.path, (body.name, number))
        given = dict(zip(body.parameters, inputs, strict=True)) | self.injected.get(path, {})
        inner = self._passes[path] = Oracle(body, given, self.injected, self, path, states)
        return [*map(inner.value, body.fetches[:2])], {s: inner.final(s) for s in states}
