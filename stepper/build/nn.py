"""Activations, dropout and losses."""

from __future__ import annotations

from typing import Any

from stepper.build import arrays, math
from stepper.build.math import sigmoid as sigmoid, tanh as tanh
from stepper.build.nodes import check_kind, emit
from stepper.build.operands import aliased, apply, convert_like, convert_to_tensor, integer, unify
from stepper.build.random import draw
from stepper.build.scopes import op_scope
from stepper.build.tensor import Operand, Tensor
from stepper.errors import StepperError
from stepper.kernels import nn as kernels
from stepper.kernels.op import FLOATS, INTEGERS
from stepper.kernels.state import RANDOM_UNIFORM


def relu(features: Any, name: str | None = None) -> Tensor:
    """`max(features, 0)`, for each element of `features`. `name` names the node.

    >>> print(st.nn.relu([-1.0, 2.0]).eval())
    [0. 2.]
    """
    return apply(kernels.RELU, name, {"features": features})


def softplus(features: Any, name: str | None = None) -> Tensor:
    """`log(1 + exp(features))`, for each element of `features`. `name` names the node.

    >>> print(st.nn.softplus(0.0).eval().round(3))
    0.693
    """
    return apply(kernels.SOFTPLUS, name, {"features": features})


def bias_add(value: Any, bias: Any, *, name: str | None = None) -> Tensor:
    """`value` plus a `bias` that is broadcast against it. `name` names the node.

    >>> st.nn.bias_add([[1, 2], [3, 4]], [10, 20]).eval().tolist()
    [[11, 22], [13, 24]]
    """
    return math.add(value, bias, name or "BiasAdd")


def l2_loss(t: Any, name: str | None = None) -> Tensor:
    """Half the sum of the squares of the elements of `t`. `name` names the node.

    >>> print(st.nn.l2_loss([3.0, 4.0]).eval())
    12.5
    """
    with op_scope(name, "L2Loss", [t]) as scope:
        return math.divide(math.reduce_sum(math.square(t)), 2, scope)


def _class_axis(axis: Any, dim: Any) -> Any:
    axis = aliased(axis=axis, dim=dim)
    return -1 if axis is None else integer(axis, "axis")


def softmax(logits: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
    """Probabilities from `logits`, along `axis`, by default the last.

    `dim` is an older name for `axis`, and `name` names the node.

    >>> print(st.nn.softmax(st.log([1.0, 3.0])).eval().round(2))
    [0.25 0.75]
    """
    return apply(kernels.SOFTMAX, name, {"logits": logits}, axis=_class_axis(axis, dim))


def log_softmax(logits: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
    """The logarithm of the softmax of `logits` along `axis`, as one op that does not underflow.

    `dim` is an older name for `axis`, and `name` names the node.

    >>> print(st.nn.log_softmax([0.0, 1000.0]).eval())
    [-1000.     0.]
    """
    return apply(kernels.LOG_SOFTMAX, name, {"logits": logits}, axis=_class_axis(axis, dim))


def softmax_cross_entropy_with_logits_v2(
    labels: Any, logits: Any, axis: Any = None, name: str | None = None, dim: Any = None
) -> Tensor:
    """The cross entropy between the probabilities `labels` and the softmax of `logits`.

    Gradients flow into both. The classes lie along `axis`, by default the last. `dim` is an older
    name for `axis`, and `name` names the node.

    >>> print(st.nn.softmax_cross_entropy_with_logits_v2([1.0, 0.0], [0.0, 0.0]).eval().round(3))
    0.693
    """
    name = name or "softmax_cross_entropy_with_logits"
    operands = {"logits": logits, "labels": labels}
    return apply(kernels.SOFTMAX_CROSS_ENTROPY, name, operands, axis=_class_axis(axis, dim))


def softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, axis: Any = None, name: str | None = None, dim: Any = None
) -> Tensor:
    """The cross entropy between the probabilities `labels` and the softmax of `logits`.

    No gradient flows into the labels. The classes lie along `axis`, by default the last. `dim` is
    an older name for `axis`, and `name` names the node.

    >>> loss = st.nn.softmax_cross_entropy_with_logits(labels=[1.0, 0.0], logits=[0.0, 0.0])
    >>> print(loss.eval().round(3))
    0.693
    """
    with op_scope(name, "softmax_cross_entropy_with_logits", [labels, logits]) as scope:
        logits, labels = unify(logits=logits, labels=labels)
        labels = arrays.stop_gradient(labels)
        return softmax_cross_entropy_with_logits_v2(labels, logits, axis, scope, dim)


def sparse_softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """The cross entropy of the softmax of `logits`, where `labels` are class indices.

    The classes lie along the last axis. `name` names the node.

    >>> loss = st.nn.sparse_softmax_cross_entropy_with_logits(labels=[1], logits=[[0.0, 0.0]])
    >>> print(loss.eval().round(3))
    [0.693]
    """
    with op_scope(name, "SparseSoftmaxCrossEntropyWithLogits", [labels, logits]) as scope:
        logits = convert_to_tensor(logits, name="logits")
        labels = convert_to_tensor(labels, name="labels")
        check_kind("labels", labels, INTEGERS)
        dense = emit(kernels.DENSE_LABELS, logits, labels)
        return softmax_cross_entropy_with_logits_v2(dense, logits, name=scope)


def sigmoid_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """The binary cross entropy between `labels` and the sigmoid of `logits`, for each element.

    `name` names the node.

    >>> print(st.nn.sigmoid_cross_entropy_with_logits(labels=[1.0], logits=[0.0]).eval().round(3))
    [0.693]
    """
    operands = {"logits": logits, "labels": labels}
    return apply(kernels.SIGMOID_CROSS_ENTROPY, name or "logistic_loss", operands)


def dropout(
    x: Any,
    keep_prob: Any = None,
    noise_shape: Any = None,
    seed: int | None = None,
    name: str | None = None,
    rate: Any = None,
) -> Tensor:
    """Zero some elements at random, and scale up the rest so that the expected sum stays the same.

    Args:
        x: A float tensor.
        keep_prob: `1 - rate`. Give one of the two.
        noise_shape: The shape of the random mask, which is broadcast to that of `x`.
        seed: The op's random seed.
        name: The node's name.
        rate: The probability that an element is zeroed.

    >>> print(np.unique(st.nn.dropout(st.ones([100]), rate=0.5, seed=0).eval()))
    [0. 2.]
    """
    if aliased(keep_prob=keep_prob, rate=rate) is None:
        raise StepperError("dropout needs a rate or a keep_prob.")
    with op_scope(name, "dropout", [x, keep_prob, noise_shape, rate]) as scope:
        x = convert_to_tensor(x, name="x")
        check_kind("dropout", x, FLOATS)
        rate = 1 - keep_prob if rate is None else rate
        if not isinstance(rate, Operand) and not 0 <= rate < 1:
            raise StepperError(f"The dropout rate, 1 - keep_prob, must be in [0, 1), not {rate}.")
        shape = arrays.shape(x) if noise_shape is None else noise_shape
        noise = draw(RANDOM_UNIFORM, shape, x.dtype, seed)
        return emit(kernels.DROPOUT, x, noise, convert_like(x, rate, "rate"), name=scope)
