"""Plants seeded faults in MiniLM, and counts how often `check` and `diff` name the right node."""

import sys
import tempfile

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import stepper as st
from benchmarks.measuring import Row, minilm_path, tokens

FEEDS = tokens(2, 16)
FEEDS["attention_mask"][1, -4:] = 0
EACH = 16


def pick(random, options):
    return options[random.integers(len(options))]


def change_a_weight(model, random, change, ops=("MatMul", "Add", "Mul")):
    """Returns the weight and the node that uses it."""
    weights = {weight.name: weight for weight in model.graph.initializer}
    uses = [
        (weights[i], n)
        for n in model.graph.node
        if n.op_type in ops
        for i in n.input
        if i in weights
    ]
    weight, node = pick(random, uses)
    array = numpy_helper.to_array(weight).copy()
    change(array.reshape(-1))
    weight.CopyFrom(numpy_helper.from_array(array, weight.name))
    return weight, node


def nan_in_a_weight(model, random):
    return change_a_weight(
        model, random, lambda flat: flat.put(random.integers(flat.size), np.nan)
    )[0]


def overflow(model, random):
    """Scales a tensor past float32's range, in a new node."""
    nodes = model.graph.node
    at = pick(random, [i for i, node in enumerate(nodes) if node.op_type == "MatMul"])
    tensor, nodes[at].output[0] = nodes[at].output[0], "before"
    model.graph.initializer.append(numpy_helper.from_array(np.float32(3e38), "huge"))
    nodes.insert(at + 1, onnx.helper.make_node("Mul", ["before", "huge"], ["huger"], "planted"))
    nodes.insert(at + 2, onnx.helper.make_node("Mul", ["huger", "huge"], [tensor], "planted_too"))
    # Whichever of the two first leaves the range is the origin.
    largest = np.abs(run(model, "before")[-1]).max()
    return nodes[at + 1 + (float(largest) * 3e38 < float(np.finfo(np.float32).max))]


def perturbed_weight(model, random):
    def perturb(flat):
        places = random.choice(flat.size, pick(random, [1, 10, flat.size]), replace=False)
        flat[places] += (
            pick(random, [0.01, 0.1, 1]) * flat.std() * random.standard_normal(places.size)
        )

    return change_a_weight(model, random, perturb)[1]


def changed_attribute(model, random):
    op = pick(random, ["Softmax", "ReduceMean", "Transpose"])
    node = pick(random, [node for node in model.graph.node if node.op_type == op])
    attribute = node.attribute[0]
    if op == "Softmax":
        attribute.i = 2
    elif op == "ReduceMean":
        attribute.ints[:] = [1]
    else:
        attribute.ints[:] = [*attribute.ints[1::-1], *attribute.ints[2:]]
    return node


def swapped_operands(model, random):
    node = pick(
        random, [node for node in model.graph.node if node.op_type in ("Sub", "Div", "Pow")]
    )
    node.input.reverse()
    return node


def scramble(model, random):
    graph = model.graph
    named = [*graph.input, *graph.output, *graph.initializer, *graph.node]
    names = sorted(
        {thing.name for thing in named} | {name for n in graph.node for name in n.output}
    )
    new = dict(zip(names, (f"t{number}" for number in random.permutation(len(names))), strict=True))
    for node in graph.node:
        node.input[:], node.output[:] = map(new.get, node.input), map(new.get, node.output)
    for thing in named:
        thing.name = new[thing.name]
    del graph.value_info[:]


def run(model, *more):
    """onnxruntime's own outputs, or None if the model fails."""
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in more)
    data = model.SerializeToString()
    del model.graph.output[1:]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(data, options).run(None, FEEDS)
    except Exception:
        return None


def hits(path, plants, find, scrambles):
    """How many planted faults changed the output, and how many of those were named."""
    (expected,), changed, named = run(onnx.load(path)), 0, 0
    for kind, plant in enumerate(plants):
        for seed in range(EACH):
            model, random = onnx.load(path), np.random.default_rng([kind, seed])
            planted, outputs = plant(model, random), run(model)
            if (
                outputs
                and outputs[0].shape == expected.shape
                and np.allclose(outputs[0], expected, 0, 1e-4)
            ):
                continue
            if scrambles and seed % 2:
                scramble(model, random)
            report = find(model)
            changed += 1
            named += report.node == planted.name
            if report.node != planted.name:
                print(f"{plant.__name__} {seed} at {planted.name}: {report}", file=sys.stderr)
    return changed, named


def rows():
    path = minilm_path()
    reference = st.load(path)
    finders = {
        "check": ([nan_in_a_weight, overflow], lambda model: st.check(model, None, FEEDS)),
        "diff": (
            [perturbed_weight, changed_attribute, swapped_operands],
            lambda model: st.diff(reference, model, FEEDS),
        ),
    }
    for name, (plants, find) in finders.items():
        changed, named = hits(path, plants, find, scrambles=name == "diff")
        measure = f"`{name}` names the node, of {len(plants) * EACH} faults planted"
        against = f"{changed} change the output"
        yield Row(
            measure, str(named), against, f"{named / changed:.0%}", "≥ 95%", named >= 0.95 * changed
        )
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = f"{folder}/optimised.onnx", 3
        onnxruntime.InferenceSession(path, options)
        healthy = (path, options.optimized_model_filepath)
        alarms = sum(not find(model).ok for _, find in finders.values() for model in healthy)
    yield Row(
        "Alarms on MiniLM and its optimised copy", str(alarms), "4 reports", "", "0", not alarms
    )
