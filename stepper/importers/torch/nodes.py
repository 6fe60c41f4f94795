"""Makes the nodes that an exported graph and a recorded one have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stepper.graph import Graph, Kernel, Node, Role, State, Tensor
from stepper.importers.torch import ops
from stepper.importers.torch.kernels import GeneratorStore, RandomKernel, identity
from stepper.importers.torch.tensors import dtype_of, shape_of


class NodeFactory:
    """Makes the nodes of one graph. A subclass extends `node` to say where each goes.

    The factory of a loop's or a branch's body is given that of the `outer` graph.
    """

    def __init__(self, outer: NodeFactory | None = None) -> None:
        #: Something with each tensor's dtype, shape and device: a `Layout`, a real or a fake
        #: tensor, or a number. A value that is fed or injected is converted to be like it.
        self.examples: dict[Tensor, Any] = outer.examples if outer else {}
        #: The state that stands for each random generator that the graph draws from.
        self.generators: dict[GeneratorStore, State] = outer.generators if outer else {}
        self.last_draws: dict[State, Node] = {}

    def node(self, name: str, op: str, examples: Sequence[Any], **fields: Any) -> Node:
        """A node with an output like each example. `assign_name` names the outputs."""
        node = Node(name, op, **fields)
        node.outputs = [
            Tensor("", node, slot, dtype_of(each), shape_of(each))
            for slot, each in enumerate(examples)
        ]
        self.examples.update(zip(node.outputs, examples, strict=True))
        return node

    def op_node(self, name: str, op: Any, examples: Sequence[Any], **fields: Any) -> Node:
        """A node for one of torch's ops."""
        fields.setdefault("meaning", ops.meaning(op))
        return self.node(name, ops.full_name(op), examples, computed_by="torch", **fields)

    def variable(self, name: str, kind: str, example: Any, real: torch.Tensor, **at: Any) -> State:
        """The variable for `real`, which is a parameter, a buffer or an optimizer's state."""
        node = self.node(name, kind, [example], role=Role.VARIABLE, compute=identity, **at)
        state = State(node.name, node.outputs[0])
        node.reads = (state,)
        node.outputs[0].trainable = isinstance(real, torch.nn.Parameter) and real.requires_grad
        return state

    def alias(self, value: Tensor, name: str, module: str | None = None) -> Tensor:
        """The same value under another name, such as `weight.grad`, at the line that made it."""
        made_by = value.node
        return self.node(
            name,
            "identity",
            [self.examples[value]],
            inputs=[value],
            compute=identity,
            trace=made_by.trace,
            module=made_by.module if module is None else module,
            forward=made_by.forward,
            rank=made_by.rank,
        ).outputs[0]

    def update(self, state: State, value: Tensor, compute: Kernel) -> Node:
        """The node that gives a variable its new value."""
        assert state.tensor is not None
        return self.node(
            f"{state.name}/update",
            "update",
            [],
            inputs=[state.tensor, value],
            compute=compute,
            updates=(state,),
            trace=value.node.trace,
            module=state.tensor.node.module,
            rank=value.node.rank,
        )

    def draw_from(self, generator: GeneratorStore, node: Node) -> None:
        """Make a random op's node read and advance a generator, as a variable of the graph."""
        assert node.compute is not None
        node.updates = (self.generators.setdefault(generator, State("random generator")),)
        node.compute = RandomKernel(generator, node.compute, len(node.outputs))

    def order_draws(self, node: Node) -> None:
        """Have a node draw after every earlier one, whatever is fetched, as in an eager run."""
        earlier = (self.last_draws[state] for state in node.updates if state in self.last_draws)
        node.control_inputs = [*node.control_inputs, *dict.fromkeys(earlier)]
        self.last_draws |= dict.fromkeys(node.updates, node)


def assign_name(node: Node, graph: Graph) -> None:
    """Make a node's name unique in a graph, and name its outputs after it."""
    node.name = graph.unique_name(node.name)
    for tensor in node.outputs:
        tensor.name = node.name if len(node.outputs) == 1 else f"{node.name}:{tensor.slot}"
