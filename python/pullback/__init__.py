"""Backward passes that can be trusted.

The operators here take NumPy arrays, or any CPU array with DLPack, with any strides and without copying. They return
new NumPy arrays, or write to `out`. `pullback.torch` has them for PyTorch, and kernels are written with
`pullback.taichi`.
"""

from pullback._core import (
    DataRace,
    DivisionByZero,
    Error,
    FailedAssertion,
    GradientError,
    InternalError,
    InvalidArgument,
    OutOfMemory,
    OutOfRange,
    Unsupported,
    set_thread_count,
    thread_count,
)
from pullback._native import vector_target
from pullback._operators.mhc import (
    mhc_expand,
    mhc_expand_backward,
    mhc_head,
    mhc_head_backward,
    mhc_post,
    mhc_post_backward,
    mhc_pre,
    mhc_pre_backward,
    sinkhorn,
    sinkhorn_backward,
)
from pullback._operators.modulation import (
    ada_norm,
    ada_norm_backward,
    gated_residual,
    gated_residual_backward,
    modulate,
    modulate_backward,
)
from pullback._operators.padding import pad, pad_backward
from pullback._operators.slicing import Slice, slice_backward, strided_slice, strided_slice_backward
from pullback._operators.slicing import slice as slice
from pullback._warnings import PullbackWarning

__version__ = "0.1.0"

# `slice` is public too, but `import *` must not hide the built-in.
__all__ = [
    "DataRace",
    "DivisionByZero",
    "Error",
    "FailedAssertion",
    "GradientError",
    "InternalError",
    "InvalidArgument",
    "OutOfMemory",
    "OutOfRange",
    "PullbackWarning",
    "Slice",
    "Unsupported",
    "ada_norm",
    "ada_norm_backward",
    "gated_residual",
    "gated_residual_backward",
    "mhc_expand",
    "mhc_expand_backward",
    "mhc_head",
    "mhc_head_backward",
    "mhc_post",
    "mhc_post_backward",
    "mhc_pre",
    "mhc_pre_backward",
    "modulate",
    "modulate_backward",
    "pad",
    "pad_backward",
    "set_thread_count",
    "sinkhorn",
    "sinkhorn_backward",
    "slice_backward",
    "strided_slice",
    "strided_slice_backward",
    "thread_count",
    "vector_target",
]
