"""A model as one flat fx graph in which no op alters its arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import fx
from torch.export import ExportedProgram

from stepper.errors import StepperError
from stepper.graph import Graph, Node, Role, State, Tensor, Value
from stepper.importers.torch import ops, private
from stepper.importers.torch.control_flow import RULES
from stepper.importers.torch.kernels import (
    Blank,
    Bound,
    Drawing,
    Fixed,
    GeneratorStore,
    OpKernel,
    VariableStore,
    copy_to_variable,
    identity,
)
from stepper.importers.torch.models import (
    GRADIENT_KINDS,
    RESULT_KINDS,
    UPDATE_KINDS,
    VARIABLE_KINDS,
    Model,
    fixed_value,
    is_input,
)
from stepper.importers.torch.origins import module_of, trace_of
from stepper.importers.torch.private import HigherOrderOperator, OpOverload, pytree
from stepper.importers.torch.tensors import dtype_of, shape_of

aten = torch.ops.aten


class Constant(NamedTuple):
    name: str
    value: Value


@dataclass
class FunctionalProgram:
    module: fx.GraphModule
    #: What each placeholder stands for.
    inputs: dict[fx.Node, str] = field(default_factory=dict)
    variables: dict[fx.Node, str] = field(default_factory=dict)
    constants: dict[fx.Node, Constant] = field(default_factory=dict)
    #: The model's flat results: nodes, or plain values that tracing has fixed.
    results: list[Any] = field(default_factory=list)
    #: By the name of a variable or input: its gradient, and its new value.
    gradients: dict[str, fx.Node] = field(default_factory=dict)
    updates: dict[str, fx.Node] = field(default_factory=dict)
    #: What else the call computes, such as the new value of an input that it alters.
    others: list[fx.Node] = field(default_factory=list)


def functional_program(model: Model) -> FunctionalProgram:
    with keeping_draws():
        exported = model.export()
        # Tracing again takes as long as the export did, and most models have no need of it.
        if model.autocasts or not all(map(_stands_alone, _calls(exported))):
            exported = exported.run_decompositions(_DECOMPOSITIONS)
    for node in filter(ops.alters_arguments, _calls(exported)):
        raise StepperError(f"torch has no form of {node.target} that leaves its arguments alone.")
    program = FunctionalProgram(exported.graph_module)
    _read_inputs(program, exported, model)
    _read_outputs(program, exported, model)
    if not (program.results or program.updates or program.others):
        raise StepperError("it returns no tensor, alone or in a list, tuple, dict or dataclass.")
    return program


@contextmanager
def keeping_draws() -> Iterator[None]:
    """Stop torch from pruning a random op whose value is unused: later draws depend on it."""
    is_impure = fx.Node.is_impure

    def is_kept(node: fx.Node, *args: Any, **kwargs: Any) -> bool:
        return is_impure(node, *args, **kwargs) or ops.is_random(node)

    with patch.object(fx.Node, "is_impure", is_kept):
        yield


def _calls(exported: ExportedProgram) -> Iterator[fx.Node]:
    for module in exported.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


def _stands_alone(node: fx.Node) -> bool:
    """Whether an op can run by itself: it alters no argument, and sets no mode for others."""
    if isinstance(node.target, OpOverload):
        return not ops.alters_arguments(node)
    if isinstance(node.target, HigherOrderOperator):
        return ops.bare_name(node.target) in RULES
    return ops.is_arithmetic(node.target)


def _eager_dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Tracing picks the fused dropout, but a CPU runs these ops, which round differently."""
    if x.device.type != "cpu" or train is False or not 0 < p < 1:
        return NotImplemented
    keep = aten.bernoulli.p(x, 1 - p)
    return x * (keep / (1 - p)), keep != 0


def _tracking_instance_norm(*args: Any) -> Any:
    """torch takes this op for functional, and would keep it whole, but it updates statistics."""
    _, _, _, running_mean, _, use_input_stats, *_ = args
    if running_mean is None or not use_input_stats:
        return NotImplemented
    return private.decomposed(aten.instance_norm.default, *args)


_DECOMPOSITIONS: dict[Any, Any] = {
    aten.native_dropout.default: _eager_dropout,
    aten.instance_norm.default: _tracking_instance_norm,
}


def _read_inputs(program: FunctionalProgram, exported: ExportedProgram, model: Model) -> None:
    names = iter(model.inputs)
    placeholders = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind in VARIABLE_KINDS:
            program.variables[node] = model.variable_at[str(spec.target)]
        elif is_input(spec):
            program.inputs[node] = next(names)
        else:
            program.constants[node] = Constant(
                spec.target or node.name, fixed_value(exported, spec)
            )


def _read_outputs(program: FunctionalProgram, exported: ExportedProgram, model: Model) -> None:
    values: Any = exported.graph.output_node().args[0]
    for value, spec in zip(values, exported.graph_signature.output_specs, strict=True):
        if spec.kind in UPDATE_KINDS:
            program.updates[model.variable_at[str(spec.target)]] = value
        elif spec.kind in GRADIENT_KINDS:
            program.gradients[str(spec.target)] = value
        elif spec.kind not in RESULT_KINDS:
            program.others.append(value)
        elif value is not None:
            program.results.append(value)


class ModelGraph(NamedTuple):
    """A model's graph, with what its backend needs to know of it."""

    graph: Graph
    stores: Mapping[State, VariableStore | GeneratorStore]
    #: What each tensor is like, as `tensors.from_numpy` takes it.
    examples: Mapping[Tensor, Any]
    variables: Mapping[str, State]


class ExportBuilder:
    """Builds a model's graph, and holds what that graph shares with its bodies."""

    def __init__(self, model: Model, program: FunctionalProgram) -> None:
        self.stores: dict[State, VariableStore | GeneratorStore] = {}
        #: What tracing knew of each tensor's value: a fake tensor, or a symbolic or plain number.
        self.examples: dict[Tensor, Any] = {}
        self.variables: dict[str, State] = {}
        self._generators: dict[GeneratorStore, State] = {}
        scope = _Scope(self, program.module, model.name)
        self.graph = scope.graph
        for source, name in program.inputs.items():
            scope.add_input(source, name)
        for name in model.variables:
            self._add_variable(scope, name, partial(model.tensor, name), name in program.updates)
        for source, name in program.variables.items():
            scope.values[source] = self.variables[name].tensor
        for source, (name, value) in program.constants.items():
            scope.add_fixed(source, name, value)
        scope.add_ops()
        self.graph.outputs = [*map(scope.output, program.results)]
        self.graph.outputs += [scope.add_gradient(*each) for each in program.gradients.items()]
        self.graph.targets += [scope.values[source].node for source in program.others]
        for name, source in program.updates.items():
            scope.add_update(self.variables[name], source)

    @property
    def built(self) -> ModelGraph:
        return ModelGraph(self.graph, self.stores, self.examples, self.variables)

    def _add_variable(
        self, scope: _Scope, name: str, tensor: Callable[[], torch.Tensor], updated: bool
    ) -> None:
        op = "parameter" if isinstance(tensor(), torch.nn.Parameter) else "buffer"
        node = scope.node(name, op, [tensor()], module=name.rpartition(".")[0])
        self.variables[name] = state = self.graph.add_variable(node)
        node.outputs[0].trainable = op == "parameter" and tensor().requires_grad
        self.stores[state] = VariableStore(tensor, updated)

    def state_of(self, generator: GeneratorStore) -> State:
        if generator not in self._generators:
            self._generators[generator] = state = State("random generator")
            self.stores[state] = generator
        return self._generators[generator]


class _Scope:
    """One fx graph on its way to becoming a `Graph`: the model's own, or a body."""

    def __init__(self, builder: ExportBuilder, module: fx.GraphModule, name: str) -> None:
        self.graph = Graph(name, sources_float=True)
        #: What each fx node has become: a tensor, a list of tensors, or a fixed Python object.
        self.values: dict[fx.Node, Any] = {}
        self._builder = builder
        self._module = module
        self._last_draws: dict[State, Node] = {}

    def node(self, name: str, op: str, examples: Sequence[Any], **fields: Any) -> Node:
        """A node with an output for each example, not yet in the graph."""
        node = Node(self.graph.unique_name(name), op, **fields)
        outputs = []
        for slot, example in enumerate(examples):
            label = node.name if len(examples) == 1 else f"{node.name}:{slot}"
            dtype = dtype_of(example)
            tensor = Tensor(label, node, slot, dtype, shape_of(example), feedable=dtype is not None)
            self._builder.examples[tensor] = example
            outputs.append(tensor)
        node.outputs = outputs
        return node

    def add_input(self, source: fx.Node, name: str) -> None:
        node = self.node(name, "placeholder", [source.meta.get("val")], role=Role.PLACEHOLDER)
        self.values[source] = self.graph.add(node).outputs[0]
        self.graph.inputs.append(self.values[source])

    def add_fixed(self, source: fx.Node, name: str, value: Value) -> None:
        """A tensor becomes a constant. Anything else is written into the calls that take it."""
        is_tensor = isinstance(value, torch.Tensor)
        self.values[source] = self._add_constant(name, value.detach()) if is_tensor else value

    def _add_constant(self, name: str, value: Value) -> Tensor:
        node = self.node(name, "constant", [value], compute=Fixed([value]), role=Role.CONSTANT)
        return self.graph.add(node).outputs[0]

    def output(self, result: Any) -> Tensor:
        value = self.values[result] if isinstance(result, fx.Node) else result
        return value if isinstance(value, Tensor) else self._add_constant("output", value)

    def add_ops(self) -> None:
        for source in self._module.graph.nodes:
            if source.op == "get_attr":
                value = operator.attrgetter(source.target)(self._module)
                self.add_fixed(source, source.name, value)
            elif source.target is operator.getitem and type(self.values[source.args[0]]) is list:
                self.values[source] = self.values[source.args[0]][source.args[1]]
            # A feed or an injection has the traced dtype and device, so that check cannot fail.
            elif source.op == "call_function" and source.target is not private.metadata_check:
                self._add_op(source)
        self.graph.targets += self._last_draws.values()

    def _add_op(self, source: fx.Node) -> None:
        op: Any = source.target
        example: Any = source.meta.get("val")
        several = isinstance(example, list | tuple)
        arguments: Any = fx.map_arg((source.args, source.kwargs), self._blank_or_fixed)
        args, kwargs = arguments
        taken = map(self.values.get, ops.nodes_in((source.args, source.kwargs)))
        node = self.node(
            source.name,
            ops.full_name(op),
            example if several else [example] if example is not None or source.users else [],
            inputs=[value for value in taken if isinstance(value, Tensor)],
            attrs=ops.attributes(source),
            meaning=ops.meaning(op),
            computed_by="torch",
            trace=trace_of(source.meta),
            module=module_of(source.meta),
        )
        if ops.bare_name(op) in RULES:
            given = [self._body(node, a) if isinstance(a, fx.GraphModule) else a for a in args]
            node.bodies = [argument for argument in given if isinstance(argument, Graph)]
            node.rule = Bound(RULES[ops.bare_name(op)], given, kwargs)
        else:
            node.compute = OpKernel(op, args, kwargs, several=several)
            if ops.bare_name(op) == "with_effects" or not (node.outputs or ops.is_assertion(op)):
                node.role = Role.EFFECT
            elif ops.is_random(source):
                generator = _generator_of((arguments, example))
                node.updates = (self._builder.state_of(generator),)
                node.compute = Drawing(generator, node.compute, len(node.outputs))
        self.graph.add(node)
        self.values[source] = list(node.outputs) if several else next(iter(node.outputs), None)
        if not node.outputs:
            self.graph.targets.append(node)
        # A draw follows every earlier one, whatever is fetched or injected, as it does in eager.
        draws = self._last_draws
        node.control_inputs = [*dict.fromkeys(draws[s] for s in node.updates if s in draws)]
        draws.update(dict.fromkeys(node.updates, node))

    def _blank_or_fixed(self, source: fx.Node) -> Any:
        value = self.values[source]
        return Blank() if isinstance(value, Tensor) else value

    def _body(self, owner: Node, module: fx.GraphModule) -> Graph:
        name = next(name for name, child in self._module.named_children() if child is module)
        scope = _Scope(self._builder, module, name)
        for source in module.graph.find_nodes(op="placeholder"):
            scope.add_input(source, source.name)
        scope.add_ops()
        results = pytree.tree_leaves(module.graph.output_node().args[0])
        scope.graph.outputs = [*map(scope.output, results)]
        for node in scope.graph.nodes.values():
            node.trace, node.module = node.trace or owner.trace, node.module or owner.module
        return scope.graph

    def add_gradient(self, name: str, source: fx.Node) -> Tensor:
        value = self.output(source)
        origin = value.node
        node = self.node(
            f"{name}.grad",
            "identity",
            [self._builder.examples[value]],
            inputs=[value],
            compute=identity,
            trace=origin.trace,
            module=origin.module,
            rank=origin.rank,
        )
        return self.graph.add(node).outputs[0]

    def add_update(self, state: State, source: fx.Node) -> None:
        assert state.tensor is not None
        value = self.output(source)
        node = self.node(
            f"{state.name}/update",
            "update",
            [],
            inputs=[state.tensor, value],
            compute=copy_to_variable,
            updates=(state,),
            trace=value.node.trace,
            module=state.tensor.node.module,
            rank=value.node.rank,
        )
        self.graph.targets.append(self.graph.add(node))


def _generator_of(arguments_and_example: Any) -> GeneratorStore:
    leaves = pytree.tree_leaves(arguments_and_example)
    if own := next((leaf for leaf in leaves if isinstance(leaf, torch.Generator)), None):
        return GeneratorStore(own)
    devices = (leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor))
    return GeneratorStore.default(next(devices, torch.device("cpu")))
