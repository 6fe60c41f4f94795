"""stepper: a debugger for tensor graphs."""

# First, since the other imports take long enough for Ctrl-C to land in them.
from stepper.programs import early_interrupt as _early_interrupt  # noqa: F401

# isort: split
import typing as _typing

from stepper import errors as errors, testing as testing, train as train
from stepper.analysis.filters import has_inf_or_nan as has_inf_or_nan
from stepper.analysis.report import Report as Report
from stepper.api import (
    NodeStepper as NodeStepper,
    check as check,
    debug as debug,
    diff as diff,
    load as load,
    precision as precision,
    record as record,
    why as why,
)
from stepper.build import (
    math as math,
    nn as nn,
    ragged as ragged,
    random as random,
    strings as strings,
)
from stepper.build.arrays import (
    concat as concat,
    expand_dims as expand_dims,
    fill as fill,
    gather as gather,
    identity as identity,
    newaxis as newaxis,
    one_hot as one_hot,
    ones as ones,
    ones_like as ones_like,
    range as range,
    reshape as reshape,
    shape as shape,
    size as size,
    split as split,
    squeeze as squeeze,
    stack as stack,
    stop_gradient as stop_gradient,
    transpose as transpose,
    unstack as unstack,
    with_dependencies as with_dependencies,
    zeros as zeros,
    zeros_like as zeros_like,
)
from stepper.build.backprop import gradients as gradients
from stepper.build.dtypes import (
    as_dtype as as_dtype,
    bool as bool,
    complex64 as complex64,
    complex128 as complex128,
    double as double,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    half as half,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    string as string,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from stepper.build.graphs import (
    Graph as Graph,
    Session as Session,
    get_default_graph as get_default_graph,
    reset_default_graph as reset_default_graph,
)
from stepper.build.math import (
    abs as abs,
    add as add,
    add_n as add_n,
    argmax as argmax,
    argmin as argmin,
    cast as cast,
    ceil as ceil,
    clip_by_value as clip_by_value,
    cos as cos,
    div as div,
    divide as divide,
    equal as equal,
    exp as exp,
    floor as floor,
    floordiv as floordiv,
    greater as greater,
    greater_equal as greater_equal,
    is_finite as is_finite,
    is_inf as is_inf,
    is_nan as is_nan,
    less as less,
    less_equal as less_equal,
    log as log,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    matmul as matmul,
    maximum as maximum,
    minimum as minimum,
    mod as mod,
    multiply as multiply,
    negative as negative,
    not_equal as not_equal,
    pow as pow,
    reduce_all as reduce_all,
    reduce_any as reduce_any,
    reduce_max as reduce_max,
    reduce_mean as reduce_mean,
    reduce_min as reduce_min,
    reduce_sum as reduce_sum,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sign as sign,
    sin as sin,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
    tanh as tanh,
    where as where,
)
from stepper.build.nodes import (
    group as group,
    no_op as no_op,
)
from stepper.build.operands import (
    constant as constant,
    convert_to_tensor as convert_to_tensor,
    placeholder as placeholder,
)
from stepper.build.random import (
    normal as random_normal,  # noqa: F401
    set_random_seed as set_random_seed,
    truncated_normal as truncated_normal,
    uniform as random_uniform,  # noqa: F401
)
from stepper.build.scopes import (
    control_dependencies as control_dependencies,
    name_scope as name_scope,
)
from stepper.build.sparse import (
    SparseTensor as SparseTensor,
    sparse_add as sparse_add,
    sparse_placeholder as sparse_placeholder,
    sparse_tensor_to_dense as sparse_tensor_to_dense,
)
from stepper.build.strings import print as print
from stepper.build.tensor import (
    Operation as Operation,
    Tensor as Tensor,
    TensorShape as TensorShape,
)
from stepper.build.variables import (
    Variable as Variable,
    assign as assign,
    assign_add as assign_add,
    assign_sub as assign_sub,
    global_variables as global_variables,
    global_variables_initializer as global_variables_initializer,
    trainable_variables as trainable_variables,
    variables_initializer as variables_initializer,
)
from stepper.engine.session import (
    RunMetadata as RunMetadata,
    get_default_session as get_default_session,
)
from stepper.programs.wrappers import (
    LocalCLIDebugHook as LocalCLIDebugHook,
    LocalCLIDebugWrapperSession as LocalCLIDebugWrapperSession,
    TensorBoardDebugWrapperSession as TensorBoardDebugWrapperSession,
)
from stepper.values.arrays import (
    RaggedTensorValue as RaggedTensorValue,
    SparseTensorValue as SparseTensorValue,
)
from stepper.version import __version__ as __version__

if _typing.TYPE_CHECKING:
    bfloat16 = as_dtype("bfloat16")
else:

    def __getattr__(name):
        # It comes from ml_dtypes, which only the extras install.
        if name == "bfloat16":
            return as_dtype(name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
