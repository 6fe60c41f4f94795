from stepper.graph import Graph, Node, Tensor
from stepper.training import find_phases


def add(graph, name, *inputs, forward=None):
    node = Node(name, name, [graph.tensors[each] for each in inputs])
    node.forward = forward and graph.nodes[forward]
    node.outputs = [Tensor(name, node, trainable=name == "w")]
    graph.add(node)


def test_the_phases_of_a_step_that_uses_a_weight_twice():
    graph = Graph()
    add(graph, "x")
    add(graph, "normalised", "x")
    add(graph, "w")
    add(graph, "hidden", "normalised", "w")
    add(graph, "loss", "hidden", "w")
    add(graph, "d_hidden", "w", forward="loss")
    add(graph, "d_twice", "hidden", forward="loss")
    add(graph, "sum", "d_hidden", "d_twice")
    add(graph, "d_w", "sum", "normalised", forward="hidden")
    add(graph, "clipped", "d_w")
    add(graph, "new_w", "w", "clipped")
    names = {}
    for node, phase in find_phases(graph.all_nodes()).items():
        names.setdefault(phase, []).append(node.name)
    assert names == {
        "data": ["x", "normalised"],
        "forward": ["w", "hidden", "loss"],
        "backward": ["d_hidden", "d_twice", "sum", "d_w"],
        "update": ["clipped", "new_w"],
    }
