"""What torch's ops mean."""

from stepper.engine.traits import by_name, traits_named

_MEANINGS = by_name(
    {
        "abs": "absolute",
        "batch_norm": "native_batch_norm _native_batch_norm_legit_functional "
        "_native_batch_norm_legit_no_training",
        "cast": "to _to_copy type_as",
        "clip": "clamp clamp_min clamp_max hardtanh",
        "conv": "conv1d conv2d conv3d convolution",
        "div": "divide true_divide truediv addcdiv",
        "empty": "empty_like empty_strided empty_permuted new_empty new_empty_strided",
        "full": "full_like new_full scalar_tensor fill",
        "gather": "embedding index index_select take _embedding_bag _embedding_bag_forward_only",
        "identity": "alias clone contiguous detach detach_ lift_fresh_copy",
        "kinked_slope": "threshold_backward leaky_relu_backward hardtanh_backward",
        "layer_norm": "native_layer_norm",
        "label_loss": "nll_loss nll_loss_forward nll_loss2d_forward nll_loss_nd cross_entropy_loss",
        "linear": "addmm",
        "logsoftmax": "log_softmax _log_softmax special_log_softmax",
        "loss": "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy",
        "matmul": "mm bmm mv dot",
        "max": "maximum amax",
        "min": "minimum amin",
        "mod": "remainder fmod",
        "mul": "multiply",
        "ne": "not_equal",
        "neg": "negative",
        "random_normal": "randn randn_like",
        "random_uniform": "rand rand_like",
        "reshape": "view _unsafe_view flatten unflatten",
        "scatter": "index_put index_add index_copy index_fill scatter_add scatter_reduce",
        "softmax": "_softmax _safe_softmax special_softmax",
        "sub": "subtract",
        "transpose": "t permute",
        "variance": "var std var_mean std_mean",
    }
)

#: The ops that pass a NaN or an Inf on in torch, besides those that do so in every framework.
_PASSING_ON = """
    rsub sqrt log log1p lerp addcmul linalg_vector_norm norm baddbmm convolution_backward copy
    _to_copy to repeat flip roll constant_pad_nd tril triu masked_fill index index_select gather
    embedding index_put index_add scatter scatter_add embedding_dense_backward select_backward
    slice_backward relu leaky_relu gelu silu dropout native_dropout native_dropout_backward
    threshold_backward leaky_relu_backward gelu_backward silu_backward tanh_backward
    sigmoid_backward softmax _softmax log_softmax _log_softmax _softmax_backward_data
    _log_softmax_backward_data nll_loss_forward nll_loss_backward mse_loss mse_loss_backward
    layer_norm native_layer_norm native_layer_norm_backward native_group_norm
    native_group_norm_backward native_batch_norm_backward cudnn_batch_norm_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
    _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
    fill zero bernoulli uniform normal empty_like zeros_like ones_like full_like rand_like
    randn_like new_empty new_empty_strided new_zeros new_ones new_full _local_scalar_dense item
    _safe_softmax amax logsumexp
"""
_PASS_ON = frozenset(_PASSING_ON.split())
#: For these, the arguments whose NaNs and Infs they can hide. Attention's mask is not among them.
HIDING_ARGUMENTS = {
    "div": ("other",),
    "addcdiv": ("tensor2",),
    "native_batch_norm": ("running_var",),
    "cudnn_batch_norm": ("running_var",),
    "scaled_dot_product_attention": ("query", "key"),
    "_scaled_dot_product_flash_attention_for_cpu": ("query", "key"),
    "_scaled_dot_product_efficient_attention": ("query", "key"),
    "_scaled_dot_product_cudnn_attention": ("query", "key"),
}


def passes_on(name: str) -> bool:
    """Whether an op, by its `plain_name`, cannot hide a NaN or an Inf that matters.

    One that goes in shows in the result, or is left out unused, or is a -Inf that adds nothing.
    """
    return name in _PASS_ON or traits_named(meaning(name)).propagates


def plain_name(op: str) -> str:
    """An op's name without the marks of its in-place and its many-tensor forms."""
    return (
        op.removeprefix("_foreach_")
        if op.endswith("__")
        else op.removeprefix("_foreach_").removesuffix("_")
    )


def meaning(op: str) -> str:
    """The shared op kind for an op's name, without its namespace and overload."""
    name = plain_name(op)
    return _MEANINGS.get(name, "slope" if name.endswith("_backward") else name)
