"""Backward passes that can be trusted. Kernels are written with `pullback.taichi`."""

from pullback._core import (
    DataRace,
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
from pullback._warnings import PullbackWarning

__version__ = "0.1.0"

__all__ = [
    "DataRace",
    "Error",
    "FailedAssertion",
    "GradientError",
    "InternalError",
    "InvalidArgument",
    "OutOfMemory",
    "OutOfRange",
    "PullbackWarning",
    "Unsupported",
    "set_thread_count",
    "thread_count",
]
