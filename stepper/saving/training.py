"""`graph.training` as part of `graph.json`. Tensors go by their names, and phases are not saved."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from stepper.graph import Graph, Node, Role, Tensor
from stepper.saving.folder import Record
from stepper.saving.literals import from_literal
from stepper.training import OptimizerState, Parameter, Training, find_phases


class ParameterRecord(Record):
    value: str
    new_value: str | None = None
    gradient: str | None = None
    old_gradient: str | None = None
    optimizer: str = ""
    settings: dict[str, Any] = {}  # noqa: RUF012
    #: The value and the new value of each tensor that the optimizer keeps.
    state: dict[str, tuple[str | None, str | None]] = {}  # noqa: RUF012


class TrainingRecord(Record):
    """The loss scale is not here, since version 1 already had it in the graph's own record."""

    losses: list[str]
    parameters: list[ParameterRecord]


def training_record(
    training: Training, saved: Container[Tensor], literal: Callable[[Any], Any]
) -> TrainingRecord:
    """The record of a training step, without any tensor that is not among the `saved`.

    `literal` turns a value into JSON, and filters the text in it.
    """

    def name(tensor: Tensor | None) -> str | None:
        return tensor.name if tensor is not None and tensor in saved else None

    def record(parameter: Parameter) -> ParameterRecord:
        settings = parameter.settings if name(parameter.new_value) else {}
        state = {key: (name(s.value), name(s.new_value)) for key, s in parameter.state.items()}
        return ParameterRecord(
            parameter.value.name,
            name(parameter.new_value),
            name(parameter.gradient),
            name(parameter.old_gradient),
            literal(parameter.optimizer),
            {key: literal(value) for key, value in settings.items()},
            {literal(key): names for key, names in state.items() if any(names)},
        )

    return TrainingRecord(
        [loss.name for loss in training.losses if loss in saved],
        [record(parameter) for parameter in training.parameters if parameter.value in saved],
    )


def read_training(
    graph: Graph, record: TrainingRecord | None, loss_scale: str | None
) -> Training | None:
    """The training step that a graph was saved with, or None if it has no gradient or update."""

    def tensor(name: str | None) -> Tensor | None:
        return None if name is None else graph.tensors[name]

    def parameter(saved: ParameterRecord) -> Parameter:
        return Parameter(
            graph.tensors[saved.value],
            tensor(saved.new_value),
            tensor(saved.gradient),
            tensor(saved.old_gradient),
            saved.optimizer,
            {key: from_literal(value) for key, value in saved.settings.items()},
            {key: OptimizerState(*map(tensor, names)) for key, names in saved.state.items()},
        )

    nodes = graph.all_nodes()
    if record is not None:
        losses = [graph.tensors[name] for name in record.losses]
        parameters = [*map(parameter, record.parameters)]
    else:
        losses = [node.inputs[0] for node in graph.nodes.values() if _starts_backward_pass(node)]
        parameters = _parameters_of_version_1(graph) if graph.is_recording else []
        is_trained = any(each.gradient or each.optimizer for each in parameters)
        if not (is_trained or loss_scale or any(node.forward for node in nodes)):
            return None
    return Training(losses, tensor(loss_scale), parameters, find_phases(nodes))


def _starts_backward_pass(node: Node) -> bool:
    """Whether a node makes the 1 that torch's autograd takes as the gradient of a loss."""
    return node.op_kind == "ones_like" and any(user.forward for user in node.outputs[0].consumers)


def _parameters_of_version_1(graph: Graph) -> list[Parameter]:
    """The parameters of a PyTorch step in version 1, which marks them in its nodes' attributes.

    A gradient or an optimizer's tensor has its parameter's name in `of`, and in `holds` either
    `grad` or its key. An update has the `optimizer` and its settings. These marks are removed.
    """
    nodes = graph.nodes.values()
    parameters = {t: Parameter(t) for node in nodes if node.op == "parameter" for t in node.outputs}
    states: dict[Tensor, OptimizerState] = {}
    for node in nodes:
        if node.attrs.keys() != {"of", "holds"} or node.attrs["of"] not in graph.tensors:
            continue
        owner, key, (tensor,) = graph.tensors[node.attrs["of"]], node.attrs["holds"], node.outputs
        parameter = parameters.setdefault(owner, Parameter(owner))
        is_computed, node.attrs = node.role is Role.OP, {}
        if key == "grad" and is_computed:
            parameter.gradient = tensor
        elif key == "grad":
            parameter.old_gradient = tensor
        elif is_computed:
            parameter.state.setdefault(key, OptimizerState()).new_value = tensor
        else:
            states[tensor] = parameter.state.setdefault(key, OptimizerState())
            states[tensor].value = tensor
    for update in (node for node in nodes if node.op == "update"):
        (old, new), settings, update.attrs = update.inputs, {**update.attrs}, {}
        if old in states:
            states[old].new_value = new
        elif old in parameters:
            parameters[old].new_value = new
            parameters[old].optimizer = settings.pop("optimizer", "")
            parameters[old].settings = settings
    return [*parameters.values()]
