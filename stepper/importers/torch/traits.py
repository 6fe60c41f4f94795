"""What torch's ops mean."""

from stepper.engine.traits import by_name

_MEANINGS = by_name(
    {
        "abs": "absolute",
        "batch_norm": "native_batch_norm _native_batch_norm_legit_functional "
        "_native_batch_norm_legit_no_training",
        "cast": "to _to_copy type_as",
        "clip": "clamp clamp_min clamp_max hardtanh",
        "conv": "conv1d conv2d conv3d convolution",
        "div": "divide true_divide truediv",
        "full": "full_like new_full scalar_tensor fill",
        "gather": "embedding",
        "identity": "alias clone contiguous detach detach_ lift_fresh_copy",
        "layer_norm": "native_layer_norm",
        "linear": "addmm",
        "logsoftmax": "log_softmax _log_softmax special_log_softmax",
        "matmul": "mm bmm mv dot",
        "max": "maximum amax",
        "min": "minimum amin",
        "mod": "remainder fmod",
        "mul": "multiply",
        "ne": "not_equal",
        "neg": "negative",
        "reshape": "view _unsafe_view flatten unflatten",
        "softmax": "_softmax _safe_softmax special_softmax",
        "sub": "subtract",
        "transpose": "t permute",
    }
)


def meaning(op: str) -> str:
    """The shared word for an op's name, without its namespace and overload."""
    return _MEANINGS.get(op, "slope" if op.endswith("_backward") else op)
