"""Builds a model's graph from the fx graph that `torch.export` gives."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from stepper.errors import StepperError
from stepper.graph import Graph, Node, Role, State, Tensor, Value
from stepper.importers.torch import ops, private
from stepper.importers.torch.kernels import (
    RULES,
    Blank,
    Bound,
    ConstantKernel,
    GeneratorStore,
    OpKernel,
    copy_to_variable,
)
from stepper.importers.torch.models import (
    GRADIENT_KINDS,
    RESULT_KINDS,
    UPDATE_KINDS,
    VARIABLE_KINDS,
    ModelGraph,
    TorchModel,
    fixed_value,
    is_input,
)
from stepper.importers.torch.nodes import NodeFactory, assign_name
from stepper.importers.torch.origins import module_of, trace_of
from stepper.importers.torch.private import HigherOrderOperator, OpOverload, pytree
from stepper.patches import Patch, around, patched

aten = torch.ops.aten


def _functional_program(model: TorchModel) -> ExportedProgram:
    """The model as one flat fx graph in which no op alters its arguments."""
    with patched(PATCHES):
        exported = model.export()
        # Tracing again takes as long as the export did, and most models have no need of it.
        if model.autocasts or not all(map(_stands_alone, _calls(exported))):
            exported = exported.run_decompositions(_DECOMPOSITIONS)
    for node in filter(ops.alters_arguments, _calls(exported)):
        raise StepperError(f"torch has no form of {node.target} that leaves its arguments alone.")
    return exported


def _is_impure(original: Any, node: fx.Node, *args: Any, **kwargs: Any) -> bool:
    """A random op must not be pruned even if its value is unused, as later draws depend on it."""
    return bool(original(node, *args, **kwargs)) or ops.is_random(node)


PATCHES = [Patch(fx.Node, "is_impure", around(_is_impure), "keep unused random ops in an export")]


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


# Building the graph


def export_model(model: TorchModel) -> ModelGraph:
    """Export a model with `torch.export`, and build a graph on the model's own variables."""
    exported = _functional_program(model)
    signature, scope = exported.graph_signature, _Scope(exported.graph_module, model.name)
    returned: Any = exported.graph.output_node().args[0]
    results, others, gradients, updates = [], [], {}, {}
    for value, spec in zip(returned, signature.output_specs, strict=True):
        if spec.kind in UPDATE_KINDS:
            updates[model.variable_at[str(spec.target)]] = value
        elif spec.kind in GRADIENT_KINDS:
            gradients[f"{spec.target}.grad"] = value
        elif spec.kind not in RESULT_KINDS:
            # Such as the new value of an input that the call alters.
            others.append(value)
        elif value is not None:
            results.append(value)
    if not (results or updates or others):
        raise StepperError("it returns no tensor, alone or in a list, tuple, dict or dataclass.")

    variables, graph = _add_sources(scope, exported, model), scope.graph
    scope.add_ops()
    graph.outputs = [*map(scope.output, results)]
    for name, source in gradients.items():
        graph.outputs += graph.add(scope.alias(scope.output(source), name).node).outputs
    graph.targets += [scope.values[source].node for source in others]
    for name, source in updates.items():
        update = scope.update(variables[name], scope.output(source), copy_to_variable)
        graph.targets.append(graph.add(update))
    return model.with_graph(graph, scope, variables)


def _add_sources(scope: _Scope, exported: ExportedProgram, model: TorchModel) -> dict[str, State]:
    """Add the inputs, the variables and the constants. Returns the variables by name."""
    placeholders = exported.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))
    inputs = [source for source, spec in specs.items() if is_input(spec)]
    for source, name in zip(inputs, model.inputs, strict=False):
        scope.add_input(source, name)
    variables = {name: scope.add_variable(model, name) for name in model.variables}
    for source, spec in specs.items():
        if spec.kind in VARIABLE_KINDS:
            scope.values[source] = variables[model.variable_at[str(spec.target)]].tensor
        elif not is_input(spec):
            scope.add_fixed(source, spec.target or source.name, fixed_value(exported, spec))
    return variables


class _Scope(NodeFactory):
    """One fx graph on its way to becoming a `Graph`: the model's own, or a body."""

    def __init__(self, module: fx.GraphModule, name: str, outer: _Scope | None = None) -> None:
        super().__init__(outer)
        self.graph = Graph(name, sources_float=True)
        #: What each fx node has become: a tensor, a list of tensors, or a fixed Python object.
        self.values: dict[fx.Node, Any] = {}
        self._module = module

    def node(self, name: str, op: str, examples: Sequence[Any], **fields: Any) -> Node:
        """Make a node and give it its final name. The caller adds it to the graph."""
        node = super().node(name, op, examples, **fields)
        assign_name(node, self.graph)
        for tensor in node.outputs:
            tensor.feedable = tensor.dtype is not None
        return node

    def add_variable(self, model: TorchModel, name: str) -> State:
        real = model.tensor(name)
        state = self.variable(name, model.kind_of(name), real, real, module=model.module_of(name))
        assert state.tensor is not None
        self.graph.add(state.tensor.node)
        return state

    def add_input(self, source: fx.Node, name: str) -> None:
        node = self.node(name, "placeholder", [source.meta.get("val")], role=Role.PLACEHOLDER)
        self.values[source] = self.graph.add(node).outputs[0]
        self.graph.inputs.append(self.values[source])

    def add_fixed(self, source: fx.Node, name: str, value: Value) -> None:
        """A tensor becomes a constant. Anything else is written into the calls that take it."""
        is_tensor = isinstance(value, torch.Tensor)
        self.values[source] = self._add_constant(name, value.detach()) if is_tensor else value

    def _add_constant(self, name: str, value: Value) -> Tensor:
        node = self.node(
            name, "constant", [value], compute=ConstantKernel([value]), role=Role.CONSTANT
        )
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
        self.graph.targets += self.last_draws.values()

    def _add_op(self, source: fx.Node) -> None:
        op: Any = source.target
        example: Any = source.meta.get("val")
        several = isinstance(example, list | tuple)
        arguments: Any = fx.map_arg((source.args, source.kwargs), self._blank_or_fixed)
        args, kwargs = arguments
        taken = map(self.values.get, ops.nodes_in((source.args, source.kwargs)))
        node = self.op_node(
            source.name,
            op,
            example if several else [example] if example is not None or source.users else [],
            inputs=[value for value in taken if isinstance(value, Tensor)],
            attrs=ops.attributes(source),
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
                self.draw_from(_generator_of((arguments, example)), node)
        self.graph.add(node)
        self.values[source] = list(node.outputs) if several else next(iter(node.outputs), None)
        if not node.outputs:
            self.graph.targets.append(node)
        self.order_draws(node)

    def _blank_or_fixed(self, source: fx.Node) -> Any:
        """What an fx node is among an op's arguments: a blank for a tensor, or a fixed value."""
        value = self.values[source]
        return Blank() if isinstance(value, Tensor) else value

    def _body(self, owner: Node, module: fx.GraphModule) -> Graph:
        name = next(name for name, child in self._module.named_children() if child is module)
        scope = _Scope(module, name, self)
        for source in module.graph.find_nodes(op="placeholder"):
            scope.add_input(source, source.name)
        scope.add_ops()
        results = pytree.tree_leaves(module.graph.output_node().args[0])
        scope.graph.outputs = [*map(scope.output, results)]
        for node in scope.graph.nodes.values():
            node.trace, node.module = node.trace or owner.trace, node.module or owner.module
        return scope.graph


def _generator_of(arguments_and_example: Any) -> GeneratorStore:
    leaves = pytree.tree_leaves(arguments_and_example)
    if own := next((leaf for leaf in leaves if isinstance(leaf, torch.Generator)), None):
        return GeneratorStore(own)
    devices = (leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor))
    return GeneratorStore.default(next(devices, torch.device("cpu")))
